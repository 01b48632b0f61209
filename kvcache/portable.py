"""Checking KV that arrives in the portable layout."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .layout import STORAGE, KvFormat, Region, converted


class BadKv(Exception):
    """KV that is damaged, or is not what the receiver made room for."""


def checksum(region: Region, data: memoryview) -> int:
    """Covers the region too, so that sound bytes cannot land in the wrong place."""
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(repr(region).encode()))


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

    def check(self, region: Region, dtype: str, data: memoryview, expected: int) -> NDArray[Any]:
        """The region's array in our precision, which now counts as arrived."""
        first = self.tokens.start
        tokens = range(region.tokens.start - first, region.tokens.stop - first)
        spans = region.layers, region.heads, tokens
        if dtype not in STORAGE:
            raise BadKv(f"KV came as {dtype[:20]!r}")
        for span, size in zip(spans, self._arrived.shape, strict=True):
            if not 0 <= span.start < span.stop <= size:
                raise BadKv("KV came for a place outside what was reserved")
        theirs = replace(self._format, dtype=dtype)
        shape = theirs.shape(region)
        if data.nbytes != prod(shape) * theirs.storage.itemsize:
            raise BadKv("KV came with the wrong length")
        if checksum(region, data) != expected:
            raise BadKv("KV came with the wrong checksum")
        arrived = self._arrived[tuple(slice(span.start, span.stop) for span in spans)]
        self._missing -= arrived.size - np.count_nonzero(arrived)
        arrived[...] = True
        bits = np.frombuffer(data, theirs.storage).reshape(shape)
        return converted(bits, dtype, self._format.dtype)
