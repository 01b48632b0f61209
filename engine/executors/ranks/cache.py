"""One cache over a group's ranks. KV passes through the leader a region at a time, as portable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from numpy.typing import NDArray

from ....kvcache.device import DeviceCache
from ....kvcache.layout import KvFormat, Region
from .group import Group
from .tensor import shard_of


class Copy(Struct, tag=True):
    cache: int  # Which of the model's.
    source: int
    destination: int


class Move(Struct, tag=True):
    cache: int
    blocks: list[int]
    spans: list[tuple[int, int]]  # A region's layers, heads and tokens.
    inward: bool


class GroupCache:
    """A rank has some heads of every token, or all heads of some. Only the leader's is called."""

    def __init__(
        self, number: int, own: DeviceCache, kv_format: KvFormat, block_tokens: int, group: Group
    ) -> None:
        self.format, self.block_tokens = kv_format, block_tokens
        self._number, self._own, self._group = number, own, group
        self._stride = block_tokens // own.block_tokens

    def copy(self, source: int, destination: int) -> None:
        self._command(Copy(self._number, source, destination))

    def read(self, blocks: Sequence[int], region: Region) -> NDArray[Any]:
        portable = np.zeros(self.format.shape(region), self.format.storage)
        self._command(Move(self._number, list(blocks), region.spans, inward=False), portable)
        return portable

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self._command(
            Move(self._number, list(blocks), region.spans, inward=True), np.array(portable)
        )

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        data[:] = self.read([block], self._block).view(np.uint8).ravel()

    def restore(self, block: int, data: NDArray[np.uint8]) -> None:
        portable = data.view(self.format.storage).reshape(self.format.shape(self._block))
        self.write([block], self._block, portable)

    def obey(self, command: Copy | Move, portable: NDArray[Any] | None = None) -> None:
        """It returns on the leader only once every rank has done its part."""
        process_group = self._group.kv.group
        if isinstance(command, Copy):
            self._own.copy(command.source, command.destination)
            dist.barrier(process_group)
            return
        region = Region.of(command.spans)
        if portable is None:
            portable = np.zeros(self.format.shape(region), self.format.storage)
        own, part = self._part(region, portable)
        shared = torch.from_numpy(portable.view(np.uint8))
        if command.inward:
            dist.broadcast(shared, 0, process_group)
            if part.size:
                self._own.write(command.blocks, own, np.ascontiguousarray(part))
            dist.barrier(process_group)
            return
        copies = self._group.size * self._own.format.heads // self.format.heads // self._stride
        if part.size and self._group.rank % copies == 0:
            part[...] = self._own.read(command.blocks, own)
        dist.reduce(shared, 0, group=process_group)  # Each byte is zero on all ranks but one.

    @property
    def _block(self) -> Region:
        return Region(range(self.format.layers), range(self.format.heads), range(self.block_tokens))

    def _command(self, command: Copy | Move, portable: NDArray[Any] | None = None) -> None:
        with self._group.kv.lock:
            if self not in self._group.caches:  # A lower tier's thread can outlive its model.
                raise LookupError("the group has loaded another model")
            with self._group.together():
                self._group.kv.tell(command)
                self.obey(command, portable)

    def _part(self, region: Region, portable: NDArray[Any]) -> tuple[Region, NDArray[Any]]:
        """This rank's part of a region: as its own cache counts, and as a view of `portable`."""
        held = shard_of(self.format.heads, self._own.format.heads, self._group)
        stride = self._stride
        first = max(held.start, region.heads.start)
        count = max(0, min(held.stop, region.heads.stop) - first)
        skipped = (self._group.rank - region.tokens.start) % stride
        tokens = region.tokens[skipped::stride]
        own = Region(
            region.layers,
            range(first - held.start, first - held.start + count),
            range(tokens.start // stride, tokens.start // stride + len(tokens)),
        )
        return own, portable[:, :, first - region.heads.start :, skipped::stride][:, :, :count]
