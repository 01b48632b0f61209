"""A worker's KV, in blocks, in host memory, as the C++ kernels read it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.native import best_isa, cpu, zeros
from ...kvcache.host import LocalSlots
from ...kvcache.layout import KvFormat, Region
from ...kvcache.prefix import blocks_for


class PagedCache:
    block_tokens = cpu.BLOCK

    def __init__(self, kv_format: KvFormat, blocks: int) -> None:
        self.format, self._isa = kv_format, best_isa()
        outer = kv_format.layers, kv_format.heads, blocks
        # Keys are transposed within a block, as the attention kernel reads them.
        self.keys = zeros((*outer, kv_format.head_items, cpu.BLOCK), kv_format.storage.type)
        self.values = zeros((*outer, cpu.BLOCK, kv_format.head_items), kv_format.storage.type)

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

    def read(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self._copy(blocks, region, portable, inward=False)

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self._copy(blocks, region, np.ascontiguousarray(portable), inward=True)

    def _keys_and_values(
        self, block: int, data: NDArray[np.uint8]
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        parts = data.view(self.format.storage).reshape(2, -1)
        for half, part in zip((self.keys, self.values), parts, strict=True):
            yield half[:, :, block], part.reshape(half[:, :, block].shape)

    def _copy(
        self, blocks: Sequence[int], region: Region, portable: NDArray[Any], inward: bool
    ) -> None:
        first, token = divmod(region.tokens.start, cpu.BLOCK)
        own = blocks[first : blocks_for(region.tokens.stop, cpu.BLOCK)]
        corner = region.layers.start, region.heads.start, token
        cpu.copy_kv(self._isa, self.keys, self.values, own, *corner, portable, inward)
