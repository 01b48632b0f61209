"""KV through shared memory, between workers that see one /dev/shm.

A buffer's file has a name only until its peer has opened it. After that, its memory lasts as long
as one of the two maps it, however they end.
"""

import mmap
import os
import secrets
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .base import HOST_SLOT_BYTES, OutOfReach, Pull, TransportError

_FOLDER = Path("/dev/shm" if sys.platform == "linux" else tempfile.gettempdir())
_PREFIX, _STALE_SECONDS = "twinpool-kv-", 60


class SharedMemory:
    name, slot_bytes = "shm", HOST_SLOT_BYTES

    def __init__(self, folder: Path = _FOLDER, was_named: bool = False) -> None:
        self._folder, self.was_named = folder, was_named
        for path in folder.glob(f"{_PREFIX}*"):  # Of senders that were killed as they offered them.
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()

    def stage(self, contents: NDArray[np.uint8]) -> "_Staging":
        handle = secrets.token_bytes(16)
        try:
            return _Staging(self._path(handle), handle, contents)
        except OSError as error:
            self._path(handle).unlink(missing_ok=True)
            raise TransportError(f"{self._folder}: {error.strerror}") from None

    def attach(self, handle: bytes, size: int) -> "_Reader":
        try:
            with self._path(handle).open("rb") as file:
                os.unlink(file.name)
                return _Reader(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            raise OutOfReach(f"the two do not share {self._folder}") from None
        except (OSError, ValueError) as error:
            raise TransportError(str(error)) from None

    def _path(self, handle: bytes) -> Path:
        return self._folder / f"{_PREFIX}{handle.hex()}"


class _Staging:
    def __init__(self, path: Path, handle: bytes, contents: NDArray[np.uint8]) -> None:
        self._path, self.handle = path, handle
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
            file.write(contents.data)  # A full folder is an error now, and not SIGBUS later.
            file.flush()
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), contents.size), np.uint8)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


class _Reader:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memoryview(memory)

    def pull(self, start: int, end: int) -> Pull:
        return lambda: self._memory[start:end]

    def close(self) -> None:
        """The mapping goes with its last view."""
