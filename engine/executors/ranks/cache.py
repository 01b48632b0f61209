"""One cache over a group's ranks. KV passes through the leader a region at a time, as portable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from numpy.typing import NDArray

from ....kvcache.layout import Cache, KvFormat, Region, converted
from .group import Group


class Copy(Struct, tag=True):
    cache: int  # Which of the model's.
    source: int
    destination: int


class Move(Struct, tag=True):
    cache: int
    blocks: list[int]
    spans: list[tuple[int, int]]  # A region's layers, heads and tokens.
    inward: bool


@dataclass(frozen=True)
class KvShard:
    """The KV that one rank holds: some layers, some heads, and every `stride`th token."""

    layers: range
    heads: range
    first_token: int = 0
    stride: int = 1

    def part_of(self, region: Region) -> tuple[Region, tuple[slice, ...]]:
        """As the rank's own cache counts, and as an index into the region's portable array."""
        layers, in_layers = _overlap(self.layers, region.layers)
        heads, in_heads = _overlap(self.heads, region.heads)
        skipped = (self.first_token - region.tokens.start) % self.stride
        tokens = region.tokens[skipped :: self.stride]
        own = range(first := tokens.start // self.stride, first + len(tokens))
        index = slice(None), in_layers, in_heads, slice(skipped, None, self.stride)
        return Region(layers, heads, own), index


def _overlap(held: range, wanted: range) -> tuple[range, slice]:
    """What the two have in common, counted from the start of each."""
    first = max(held.start, wanted.start)
    end = max(first, min(held.stop, wanted.stop))
    in_held = range(first - held.start, end - held.start)
    return in_held, slice(first - wanted.start, end - wanted.start)


class GroupCache:
    """Only the leader's is called. `shards` has one for each rank."""

    def __init__(
        self, number: int, own: Cache, kv_format: KvFormat, shards: list[KvShard], group: Group
    ) -> None:
        self.format, self.block_tokens = kv_format, own.block_tokens * shards[0].stride
        self._number, self._own, self._shards, self._group = number, own, shards, group

    def copy(self, source: int, destination: int) -> None:
        self._command(Copy(self._number, source, destination))

    def read(self, blocks: Sequence[int], region: Region) -> NDArray[Any]:
        portable = np.empty(self.format.shape(region), self.format.storage)
        self._command(Move(self._number, list(blocks), region.spans, inward=False), portable)
        return portable

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self._command(Move(self._number, list(blocks), region.spans, inward=True), portable)

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        data[:] = self.read([block], self._block).view(np.uint8).ravel()

    def restore(self, block: int, data: NDArray[np.uint8]) -> None:
        portable = data.view(self.format.storage).reshape(self.format.shape(self._block))
        self.write([block], self._block, portable)

    def obey(self, command: Copy | Move, portable: NDArray[Any] | None = None) -> None:
        """It returns on the leader only once every rank has done its part."""
        if isinstance(command, Copy):
            self._own.copy(command.source, command.destination)
        elif portable is None:
            self._follow(command)
        else:
            for rank in range(self._group.size):
                self._lead(command, rank, portable)
        if isinstance(command, Copy) or command.inward:
            dist.barrier(self._group.kv.group)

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

    def _lead(self, move: Move, rank: int, portable: NDArray[Any]) -> None:
        if not (part := self._part(move, rank)):
            return
        region, index, data = part
        if move.inward:
            data[...] = portable[index]
        if rank:
            cross = dist.send if move.inward else dist.recv
            cross(torch.from_numpy(data.view(np.uint8)), rank, self._group.kv.group)
        else:
            self._apply(move, region, data)
        if not move.inward:
            portable[index] = data

    def _follow(self, move: Move) -> None:
        if not (part := self._part(move, self._group.rank)):
            return
        region, _, data = part
        shared = torch.from_numpy(data.view(np.uint8))
        if move.inward:
            dist.recv(shared, 0, self._group.kv.group)
        self._apply(move, region, data)
        if not move.inward:
            dist.send(shared, 0, self._group.kv.group)

    def _part(self, move: Move, rank: int) -> tuple[Region, tuple[slice, ...], NDArray[Any]] | None:
        """With an array for it. Of ranks that hold the same KV, only the first is read."""
        region, index = self._shards[rank].part_of(Region.of(move.spans))
        data = np.empty(self.format.shape(region), self.format.storage)
        is_first = self._shards.index(self._shards[rank]) == rank
        return (region, index, data) if data.size and (move.inward or is_first) else None

    def _apply(self, move: Move, region: Region, data: NDArray[Any]) -> None:
        common, own = self.format.dtype, self._own.format.dtype
        if move.inward:
            self._own.write(move.blocks, region, converted(data, common, own))
        else:
            data[...] = converted(self._own.read(move.blocks, region), own, common)
