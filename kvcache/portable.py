"""The layout in which KV travels, whatever a cache's device or block size.

A region of KV is the little-endian array [keys, values][layer][head][token][dim].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

# Caches hold bit patterns, because numpy has no bfloat16.
STORAGE: dict[str, type[np.unsignedinteger]] = {
    "float16": np.uint16,
    "bfloat16": np.uint16,
    "float32": np.uint32,
}

# Small enough that copying one delays no step for long.
MAX_REGION_BYTES = 1 << 20


class BadKv(Exception):
    """KV that is damaged, or is not what the receiver made room for."""


@dataclass(frozen=True)
class Region:
    layers: range
    heads: range
    tokens: range


@dataclass(frozen=True)
class KvFormat:
    dtype: str
    layers: int
    heads: int
    head_size: int

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(STORAGE[self.dtype])

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_size * self.storage.itemsize

    def shape(self, region: Region) -> tuple[int, ...]:
        return 2, len(region.layers), len(region.heads), len(region.tokens), self.head_size

    def regions(self, tokens: range) -> Iterator[Region]:
        """Bounded regions that together hold these tokens; give a block's worth or so."""
        head_bytes = 2 * len(tokens) * self.head_size * self.storage.itemsize
        heads = max(1, min(self.heads, MAX_REGION_BYTES // head_bytes))
        layers = max(1, MAX_REGION_BYTES // (head_bytes * self.heads))
        for layer in range(0, self.layers, layers):
            for head in range(0, self.heads, heads):
                yield Region(
                    range(layer, min(layer + layers, self.layers)),
                    range(head, min(head + heads, self.heads)),
                    tokens,
                )


def checksum(region: Region, data: memoryview) -> int:
    """Covers the region too, so that sound bytes cannot land in the wrong place."""
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(repr(region).encode()))


class Arrivals:
    """Checks the regions that arrive for one sequence, in any order, and knows when all have."""

    def __init__(self, kv_format: KvFormat, tokens: range) -> None:
        self._format = kv_format
        self._arrived = np.zeros((kv_format.layers, kv_format.heads, len(tokens)), bool)
        self._first = tokens.start
        self._missing = self._arrived.size

    @property
    def complete(self) -> bool:
        return self._missing == 0

    def check(self, region: Region, dtype: str, data: memoryview, expected: int) -> NDArray[Any]:
        """The region's array, which now counts as arrived."""
        tokens = range(region.tokens.start - self._first, region.tokens.stop - self._first)
        spans = region.layers, region.heads, tokens
        if dtype != self._format.dtype:
            raise BadKv(f"KV came as {dtype!r}, and this cache holds {self._format.dtype}")
        for span, size in zip(spans, self._arrived.shape, strict=True):
            if not 0 <= span.start < span.stop <= size:
                raise BadKv("KV came for a place outside what was reserved")
        shape = self._format.shape(region)
        if data.nbytes != prod(shape) * self._format.storage.itemsize:
            raise BadKv("KV came with the wrong length")
        if checksum(region, data) != expected:
            raise BadKv("KV came with the wrong checksum")
        arrived = self._arrived[tuple(slice(span.start, span.stop) for span in spans)]
        self._missing -= arrived.size - np.count_nonzero(arrived)
        arrived[...] = True
        return np.frombuffer(data, self._format.storage).reshape(shape)
