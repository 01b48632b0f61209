"""The layout in which KV travels, whatever a cache's device, precision or block size.

A region of KV is the little-endian array [keys, values][layer][head][token][dim].
In int8, a token's head is its values and then their float32 scale, and it moves in 32-bit words.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .prefix import SPAN, first_seen

# Caches hold bit patterns, because numpy has no bfloat16.
STORAGE: dict[str, type[np.unsignedinteger]] = {
    "float16": np.uint16,
    "bfloat16": np.uint16,
    "float32": np.uint32,
    "int8": np.uint32,
}

LEAST_PEAK = 1e-30  # So that a head of zeros has a scale to divide by.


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
    """Of one group of layers that cache alike. A region counts layers within its group."""

    dtype: str
    layers: int
    heads: int
    head_size: int
    window: int = 0

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(STORAGE[self.dtype])

    @property
    def head_bytes(self) -> int:
        """Of one token's key, or value, in one head."""
        if self.dtype == "int8":
            return self.head_size + 4  # With its scale.
        return self.head_size * self.storage.itemsize

    @property
    def head_items(self) -> int:
        """The same, in items of `storage`."""
        return self.head_bytes // self.storage.itemsize

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_bytes

    def shape(self, region: Region) -> tuple[int, ...]:
        return 2, len(region.layers), len(region.heads), len(region.tokens), self.head_items

    def still_seen(self, tokens: range) -> range:
        """Those of the tokens whose KV is needed to go on from their end."""
        return range(max(tokens.start, first_seen(tokens.stop, self.window)), tokens.stop)

    def empty(self, region: Region) -> NDArray[Any]:
        return np.empty(self.shape(region), self.storage)

    def view(self, region: Region, data: NDArray[np.uint8]) -> NDArray[Any]:
        """The beginning of `data`, as a region's array."""
        shape = self.shape(region)
        return data[: prod(shape) * self.storage.itemsize].view(self.storage).reshape(shape)

    def whole(self, tokens: range) -> Region:
        return Region(range(self.layers), range(self.heads), tokens)

    def split(self, region: Region, most_bytes: int) -> list[Region]:
        """A first part of at most so many bytes, and then the rest, if there is any.

        Tokens are cut last, and where a span ends, since a head's blocks lie together.
        """
        fitting = most_bytes // (2 * self.head_bytes)  # Keys with their values.
        size, rest = len(region.layers) * len(region.heads) * len(region.tokens), []
        for axis in "layers", "heads", "tokens":
            if size <= fitting:
                break
            whole: range = getattr(region, axis)
            each = size // len(whole)
            count = max(1, fitting // each)
            if axis == "tokens":
                count -= (whole.start + count) % SPAN
            if whole[count:]:
                rest.insert(0, replace(region, **{axis: whole[count:]}))
            region, size = replace(region, **{axis: whole[:count]}), each * count
        return [region, *rest]


class Slots(Protocol):
    """Host memory for whole blocks of one cache."""

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each block to its slot."""
        ...

    def swap_in(self, block: int, slot: int) -> None: ...

    def read(self, slot: int, data: NDArray[np.uint8]) -> None:
        """As the cache would have saved the block."""
        ...


class Cache(Protocol):
    """A worker's KV. Any thread may call these, on blocks that no running step writes to."""

    format: KvFormat
    block_tokens: int

    def copy(self, source: int, destination: int) -> None: ...

    def read(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        """Fill a contiguous array with a sequence's KV, in the portable layout."""
        ...

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None: ...

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        """Copy a block in this cache's own layout, which only a cache like it can restore."""
        ...

    def restore(self, block: int, data: NDArray[np.uint8]) -> None: ...

    def host_slots(self, count: int) -> Slots: ...


def block_bytes(cache: Cache) -> int:
    return cache.format.token_bytes * cache.block_tokens


def converted(bits: NDArray[Any], source: str, destination: str) -> NDArray[Any]:
    """Convert between dtypes, rounding to the nearest value and never to infinity."""
    return bits if source == destination else _narrowed(_widened(bits, source), destination)


def _widened(bits: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "int8":
        return bits.view(np.int8)[..., :-4] * bits.view(np.float32)[..., -1:]
    wide = bits.astype(np.uint32) << 16 if dtype == "bfloat16" else bits
    return wide.view(np.float16 if dtype == "float16" else np.float32).astype(np.float32)


def _narrowed(floats: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    if dtype == "float16":
        return np.clip(floats, -65504, 65504).astype(np.float16).view(np.uint16)
    if dtype == "float32":
        return floats.view(np.uint32)
    floats = np.clip(floats, -3.38e38, 3.38e38)
    if dtype == "int8":
        scales = np.abs(floats).max(-1, keepdims=True, initial=LEAST_PEAK) / np.float32(127)
        values = np.rint(floats / scales).astype(np.int8)
        return np.concatenate([values.view(np.uint32), scales.view(np.uint32)], -1)
    words = floats.view(np.uint32)
    return ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)
