"""One cache over a group's ranks.

KV that comes or goes passes through the leader, a region at a time and in the portable layout.
Evicted KV does not: each rank swaps its own shard out to its own host memory.
"""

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

_SWAPS_AT_ONCE = 32  # Other commands wait for these.


class Copy(Struct, tag=True):
    cache: int  # Which of the model's.
    source: int
    destination: int


class Move(Struct, tag=True):
    cache: int
    blocks: list[int]
    spans: list[tuple[int, int]]  # A region's layers, heads and tokens.
    inward: bool
    slot: int | None = None  # To read in place of a block.


class Allocate(Struct, tag=True):
    cache: int
    slots: int


class Swap(Struct, tag=True):
    cache: int
    pairs: list[tuple[int, int]]  # Of a block and a slot.
    inward: bool


KvCommand = Copy | Move | Allocate | Swap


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


def _whole_block(cache: Cache) -> Region:
    return cache.format.whole(range(cache.block_tokens))


class GroupCache:
    """Only the leader's is called. `shards` has one for each rank."""

    def __init__(
        self, number: int, own: Cache, kv_format: KvFormat, shards: list[KvShard], group: Group
    ) -> None:
        self.format, self.block_tokens = kv_format, own.block_tokens * shards[0].stride
        self.number, self._own, self._shards, self._group = number, own, shards, group
        self._slots: NDArray[Any] = np.empty(0)  # This rank's shard of each, as portable.

    def copy(self, source: int, destination: int) -> None:
        self.command(Copy(self.number, source, destination))

    def read(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self.command(Move(self.number, list(blocks), region.spans, inward=False), portable)

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self.command(Move(self.number, list(blocks), region.spans, inward=True), portable)

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        self.move_block([block], data, inward=False)

    def restore(self, block: int, data: NDArray[np.uint8]) -> None:
        self.move_block([block], data, inward=True)

    def host_slots(self, count: int) -> "GroupSlots":
        self.command(Allocate(self.number, count))
        return GroupSlots(self)

    def move_block(
        self, blocks: list[int], data: NDArray[np.uint8], inward: bool, slot: int | None = None
    ) -> None:
        region = _whole_block(self)
        portable = self.format.view(region, data)
        self.command(Move(self.number, blocks, region.spans, inward, slot), portable)

    def command(self, command: KvCommand, portable: NDArray[Any] | None = None) -> None:
        with self._group.kv.turn():
            if self not in self._group.caches:  # A lower tier's thread can outlive its model.
                raise LookupError("the group has loaded another model")
            with self._group.together():
                self._group.kv.tell(command)
                self.obey(command, portable)

    def obey(self, command: KvCommand, portable: NDArray[Any] | None = None) -> None:
        """It returns on the leader only once every rank has done its part."""
        own = self._own
        match command:
            case Copy():
                own.copy(command.source, command.destination)
            case Allocate():
                shape = command.slots, *own.format.shape(_whole_block(own))
                self._slots = np.empty(shape, own.format.storage)
            case Swap():
                self._swap(command)
            case Move() if portable is not None:
                for rank in range(self._group.size):
                    self._lead(command, rank, portable)
            case Move():
                self._follow(command)
        if not isinstance(command, Move) or command.inward:
            dist.barrier(self._group.kv.group)

    def _swap(self, swap: Swap) -> None:
        if not self._slots.size:  # This stage has no layer of this KV group.
            return
        region = _whole_block(self._own)
        for block, slot in swap.pairs:
            if swap.inward:
                self._own.write([block], region, self._slots[slot])
            else:
                self._own.read([block], region, self._slots[slot])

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
        data = self.format.empty(region)
        is_first = self._shards.index(self._shards[rank]) == rank
        return (region, index, data) if data.size and (move.inward or is_first) else None

    def _apply(self, move: Move, region: Region, data: NDArray[Any]) -> None:
        common, own = self.format.dtype, self._own.format.dtype
        if move.inward:
            self._own.write(move.blocks, region, converted(data, common, own))
        elif move.slot is None:
            self._own.read(move.blocks, region, held := self._own.format.empty(region))
            data[...] = converted(held, own, common)
        else:
            data[...] = converted(self._slots[move.slot], own, common)


class GroupSlots:
    def __init__(self, cache: GroupCache) -> None:
        self._cache = cache

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        for first in range(0, len(pairs), _SWAPS_AT_ONCE):
            some = list(pairs[first : first + _SWAPS_AT_ONCE])
            self._cache.command(Swap(self._cache.number, some, inward=False))

    def swap_in(self, block: int, slot: int) -> None:
        self._cache.command(Swap(self._cache.number, [(block, slot)], inward=True))

    def read(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._cache.move_block([], data, inward=False, slot=slot)
