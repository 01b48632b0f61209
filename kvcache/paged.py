"""A worker's KV, in blocks, in host memory, as the C++ kernels read it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .host import LocalSlots
from .layout import KvFormat, Region
from .prefix import SPAN, blocks_for

BLOCK_TOKENS = SPAN

Allocate = Callable[[tuple[int, ...], Any], NDArray[Any]]


class PagedCache:
    block_tokens = BLOCK_TOKENS

    def __init__(self, kv_format: KvFormat, blocks: int, zeros: Allocate = np.zeros) -> None:
        self.format = kv_format
        outer = kv_format.layers, kv_format.heads, blocks
        # Keys are transposed within a block, as the attention kernel reads them.
        self.keys = zeros((*outer, kv_format.head_items, BLOCK_TOKENS), kv_format.storage.type)
        self.values = zeros((*outer, BLOCK_TOKENS, kv_format.head_items), kv_format.storage.type)

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        for cached, part in self._keys_and_values(block, data):
            part[...] = cached

    def restore(self, block: int, data: NDArray[np.uint8]) -> None:
        for cached, part in self._keys_and_values(block, data):
            cached[...] = part

    def host_slots(self, count: int) -> LocalSlots:
        return LocalSlots(self, count)

    def copy(self, source: int, destination: int) -> None:
        for half in self.keys, self.values:
            half[:, :, destination] = half[:, :, source]

    def read(self, blocks: Sequence[int], region: Region) -> NDArray[Any]:
        portable = np.empty(self.format.shape(region), self.format.storage)
        for cached, part in self._pair(blocks, region, portable):
            part[...] = cached
        return portable

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        for cached, part in self._pair(blocks, region, portable):
            cached[...] = part

    def _keys_and_values(
        self, block: int, data: NDArray[np.uint8]
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        parts = data.view(self.format.storage).reshape(2, -1)
        for half, part in zip((self.keys, self.values), parts, strict=True):
            yield half[:, :, block], part.reshape(half[:, :, block].shape)

    def _pair(
        self, blocks: Sequence[int], region: Region, portable: NDArray[Any]
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the same KV in the cache and in `portable`, a block at a time."""
        layers = slice(region.layers.start, region.layers.stop)
        heads = slice(region.heads.start, region.heads.stop)
        first, end = region.tokens.start, region.tokens.stop
        for index in range(first // BLOCK_TOKENS, blocks_for(end)):
            base = index * BLOCK_TOKENS
            low, high = max(first, base), min(end, base + BLOCK_TOKENS)
            slots = slice(low - base, high - base)
            keys, values = portable[..., low - first : high - first, :]
            yield self.keys[layers, heads, blocks[index], :, slots].swapaxes(-1, -2), keys
            yield self.values[layers, heads, blocks[index], slots], values
