"""KV on its way, in the portable layout: taking it from a cache, checking it and storing it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from .layout import STORAGE, Cache, KvFormat, Region, converted


class BadKv(Exception):
    """KV that is damaged, or is not what the receiver made room for."""


class OnDevice(Protocol):
    """A chunk's bytes in a GPU's memory."""

    @property
    def nbytes(self) -> int: ...
    def sums(self) -> bytes: ...
    def converted(self, source: KvFormat, dtype: str) -> "OnDevice": ...
    def store(self, cache: Cache, blocks: Sequence[int], region: Region) -> None: ...


class DeviceBuffer(Protocol):
    def __len__(self) -> int: ...
    def fill(self, cache: Cache, blocks: Sequence[int], region: Region) -> OnDevice: ...


def staged(
    cache: Cache, blocks: Sequence[int], region: Region, buffer: NDArray[np.uint8] | DeviceBuffer
) -> memoryview | OnDevice:
    """Put a region at the start of the buffer."""
    if not isinstance(buffer, np.ndarray):
        return buffer.fill(cache, blocks, region)
    cache.read(blocks, region, portable := cache.format.view(region, buffer))
    return portable.data.cast("B")


def store(
    cache: Cache, blocks: Sequence[int], region: Region, checked: NDArray[Any] | OnDevice
) -> None:
    if isinstance(checked, np.ndarray):
        cache.write(blocks, region, checked)
    else:
        checked.store(cache, blocks, region)


def checksum(region: Region, data: memoryview | OnDevice) -> int:
    """Covers the region too, so that sound bytes cannot land in the wrong place."""
    hashed = data if isinstance(data, memoryview) else data.sums()
    return xxhash.xxh3_64_intdigest(hashed, xxhash.xxh3_64_intdigest(repr(region).encode()))


class Arrivals:
    """Checks the regions that arrive for one sequence, in any order, and knows when all have."""

    def __init__(self, kv_format: KvFormat, tokens: range) -> None:
        self._format = kv_format
        self._arrived = np.zeros((kv_format.layers, kv_format.heads, len(tokens)), bool)
        self.tokens = tokens
        self._missing = self._arrived.size

    @property
    def is_complete(self) -> bool:
        return self._missing == 0

    def check(
        self, region: Region, dtype: str, data: memoryview | OnDevice, expected: int
    ) -> NDArray[Any] | OnDevice:
        """The region's array in our precision, which now counts as arrived."""
        first = self.tokens.start
        tokens = range(region.tokens.start - first, region.tokens.stop - first)
        spans = region.layers, region.heads, tokens
        if dtype not in STORAGE or (self._format.is_recurrent and dtype != self._format.dtype):
            raise BadKv(f"KV came as {dtype[:20]!r}")
        for span, size in zip(spans, self._arrived.shape, strict=True):
            if not 0 <= span.start < span.stop <= size:
                raise BadKv("KV came for a place outside what was reserved")
        theirs = replace(self._format, dtype=dtype)
        if data.nbytes != theirs.size(region):
            raise BadKv("KV came with the wrong length")
        if checksum(region, data) != expected:
            raise BadKv("KV came with the wrong checksum")
        arrived = self._arrived[tuple(slice(span.start, span.stop) for span in spans)]
        self._missing -= arrived.size - np.count_nonzero(arrived)
        arrived[...] = True
        if not isinstance(data, memoryview):
            return data.converted(theirs, self._format.dtype)
        bits = np.frombuffer(data, theirs.storage).reshape(theirs.shape(region))
        return converted(bits, dtype, self._format.dtype)
