"""Whole blocks of KV in a folder, which workers of any model may share.

An entry is one file, `MAKER-HASH.kv` in hexadecimal: the header below, then the block as the cache
lays it out. MAKER is a digest of the model, back end and precision, and HASH is the block hash.
Whatever is wrong with an entry or with the disk is a miss, and never an error.
"""

import logging
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from .events import KvEvents

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_HEADER = struct.Struct("<12sI16s16sQ")  # Magic, version, maker, hash, checksum of the block.
_MAGIC = b"twinpool kv\n"
_ENTRY = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})\.kv")
_LOW_WATER = 0.9  # Evict down to this share of the limit, so that few writes list the folder.
_LOCK_SECONDS = 2.0


class Disk:
    def __init__(self, folder: Path, limit: int, maker: str, events: KvEvents) -> None:
        """Raises OSError if the folder cannot be used at all."""
        self.bytes = 0  # In the folder, when we last looked.
        self._folder = folder
        self._limit = limit
        self._maker = blake2b(f"{FORMAT_VERSION} {maker}".encode(), digest_size=16).digest()
        self._events = events
        self._known: dict[bytes, object] = {}
        self._complained = False
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives prompts away.
        self._lock = FileLock(folder / "kv.lock", timeout=_LOCK_SECONDS)
        self._tally = folder / "kv.bytes"  # So that all who share the folder keep to one limit.
        self._scan()
        try:
            with self._lock:
                self._make_room(0, recount=True)
        except OSError as error:
            self._complain(error)

    def read(self, block_hash: bytes, block: NDArray[np.uint8]) -> bool:
        path = self._path(block_hash)
        with suppress(OSError):
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                size = file.readinto(block.data)
                rest = file.read(1)
            if size == block.nbytes and not rest and header == self._header(block_hash, block):
                self._note(block_hash, True)
                return True
            path.unlink()  # Or it would never be written again.
        self._note(block_hash, False)
        return False

    def refresh(self, block_hash: bytes) -> bool:
        """Whether the block is here. If so, it becomes the most recently used."""
        with suppress(OSError):
            os.utime(self._path(block_hash))
            self._note(block_hash, True)
            return True
        return False

    def write(self, block_hash: bytes, block: NDArray[np.uint8]) -> None:
        if (size := _HEADER.size + block.nbytes) > self._limit:
            return
        header, partial = self._header(block_hash, block), self._folder / "kv.partial"
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)  # It may have been deleted.
            with self._lock:
                self._make_room(size)
                try:
                    with open(partial, "wb", opener=_open_private) as file:
                        file.write(header)
                        file.write(block.data)
                    # No fsync: after a power cut, the checksum finds what the disk had not kept.
                    partial.replace(self._path(block_hash))
                finally:
                    partial.unlink(missing_ok=True)
            self._note(block_hash, True)
            self._complained = False
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            log.warning("Cannot write to the disk cache in %s: %s.", self._folder, error)
        self._complained = True

    def _make_room(self, size: int, recount: bool = False) -> None:
        try:
            self.bytes = int(self._tally.read_bytes())
        except (OSError, ValueError):
            recount = True
        if recount or not 0 <= self.bytes <= self._limit - size:
            entries = self._scan()
            goal = self._limit if self.bytes + size <= self._limit else _LOW_WATER * self._limit
            for _, length, file in sorted(entries):
                if self.bytes + size <= goal:
                    break
                (self._folder / file).unlink(missing_ok=True)
                self.bytes -= length
                self._note(self._hash_in(file), False)
        self.bytes += size
        self._tally.write_text(str(self.bytes))

    def _scan(self) -> list[tuple[int, int, str]]:
        """The time, size and file name of each entry. Other files are not ours to touch."""
        entries: list[tuple[int, int, str]] = []
        for file in filter(_ENTRY.fullmatch, os.listdir(self._folder)):
            with suppress(OSError):
                stat = os.stat(self._folder / file)
                entries.append((stat.st_mtime_ns, stat.st_size, file))
        self.bytes = sum(size for _, size, _ in entries)
        present = {self._hash_in(file) for _, _, file in entries}
        for block_hash in [*present, *list(self._known)]:
            self._note(block_hash, block_hash in present)
        return entries

    def _note(self, block_hash: bytes | None, present: bool) -> None:
        """Report a change as a KV event. Two threads call this, so each test is also the update."""
        if block_hash is None:
            return
        mine = object()
        if present and self._known.setdefault(block_hash, mine) is mine:
            self._events.count(block_hash, 1)
        elif not present and self._known.pop(block_hash, None):
            self._events.count(block_hash, -1)

    def _hash_in(self, file: str) -> bytes | None:
        maker, _, block_hash = file.removesuffix(".kv").partition("-")
        return bytes.fromhex(block_hash) if maker == self._maker.hex() else None

    def _path(self, block_hash: bytes) -> Path:
        return self._folder / f"{self._maker.hex()}-{block_hash.hex()}.kv"

    def _header(self, block_hash: bytes, block: NDArray[np.uint8]) -> bytes:
        checksum = xxhash.xxh3_64_intdigest(block.data)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, self._maker, block_hash, checksum)


class SplittingDisk(Disk):
    """For one KV group of several. It also takes its layers out of an entry that has all of them.

    Entries were written so before each group had its own.
    """

    def __init__(
        self, whole: Disk, layers: Sequence[int], all_layers: int, events: KvEvents
    ) -> None:
        super().__init__(whole._folder, whole._limit, f"{whole._maker.hex()} {layers}", events)
        self._whole, self._layers, self._all_layers = whole, list(layers), all_layers

    def read(self, block_hash: bytes, block: NDArray[np.uint8]) -> bool:
        if super().read(block_hash, block):
            return True
        own = block.reshape(2, len(self._layers), -1)
        whole = np.empty((2, self._all_layers, own.shape[2]), np.uint8)
        if found := self._whole.read(block_hash, whole.reshape(-1)):
            own[:] = whole[:, self._layers]
        return found

    def refresh(self, block_hash: bytes) -> bool:
        return super().refresh(block_hash) or self._whole.refresh(block_hash)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
