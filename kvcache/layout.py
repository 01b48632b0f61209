"""The layout in which KV travels, whatever a cache's device, precision or block size.

A region of KV is the little-endian array [keys, values][layer][head][token][dim].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .prefix import SPAN

# Caches hold bit patterns, because numpy has no bfloat16.
STORAGE: dict[str, type[np.unsignedinteger]] = {
    "float16": np.uint16,
    "bfloat16": np.uint16,
    "float32": np.uint32,
}

# Small enough that copying one delays no step for long.
MAX_REGION_BYTES = 1 << 20


@dataclass(frozen=True)
class Region:
    layers: range
    heads: range
    tokens: range

    @classmethod
    def of(cls, spans: Sequence[tuple[int, int]]) -> Self:
        return cls(*(range(*span) for span in spans))

    @property
    def spans(self) -> list[tuple[int, int]]:
        """As messages carry it."""
        return [(span.start, span.stop) for span in (self.layers, self.heads, self.tokens)]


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
        """Bounded regions that together hold these tokens. None crosses the end of a span."""
        all_layers, all_heads = range(self.layers), range(self.heads)
        for first in range(tokens.start // SPAN * SPAN, tokens.stop, SPAN):
            span = range(max(first, tokens.start), min(first + SPAN, tokens.stop))
            head_bytes = 2 * len(span) * self.head_size * self.storage.itemsize
            heads = max(1, min(self.heads, MAX_REGION_BYTES // head_bytes))
            layers = max(1, MAX_REGION_BYTES // (head_bytes * self.heads))
            for i, j in product(all_layers[::layers], all_heads[::heads]):
                yield Region(all_layers[i : i + layers], all_heads[j : j + heads], span)


class Cache(Protocol):
    """A worker's KV. Any thread may call these, on blocks that no running step writes to."""

    format: KvFormat
    block_tokens: int

    def copy(self, source: int, destination: int) -> None: ...

    def read(self, blocks: Sequence[int], region: Region) -> NDArray[Any]:
        """A copy of a sequence's KV, in the portable layout."""
        ...

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None: ...

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        """Copy a block in this cache's own layout, which only a cache like it can restore."""
        ...

    def restore(self, block: int, data: NDArray[np.uint8]) -> None: ...


def block_bytes(cache: Cache) -> int:
    return cache.format.token_bytes * cache.block_tokens


def converted(bits: NDArray[Any], source: str, destination: str) -> NDArray[Any]:
    """Convert between dtypes, rounding to the nearest value and never to infinity."""
    if source == destination:
        return bits
    wide = bits.astype(np.uint32) << 16 if source == "bfloat16" else bits
    floats = wide.view(np.float16 if source == "float16" else np.float32).astype(np.float32)
    if destination == "float16":
        return np.clip(floats, -65504, 65504).astype(np.float16).view(np.uint16)
    if destination == "float32":
        return floats.view(np.uint32)
    words = np.clip(floats, -3.38e38, 3.38e38).view(np.uint32)
    return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)
