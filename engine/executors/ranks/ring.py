"""Context parallelism: each rank has the whole model, and every `size`th token of each sequence.

So causal attention is balanced wherever a chunk begins, and each block is divided evenly. A rank
computes its own tokens' rows. Each rank's KV goes round the ring, and the next arrives while
attention reads the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from ....checkpoint.config import ModelConfig
from ....kvcache.device import DeviceCache
from ...backends.attention import PagedAttention, slots_of
from ...backends.base import MOST_SCORES, Capacity, Logits, Slice, Source
from ...backends.eager import to_host
from ...backends.reference import TorchBackend
from .group import Group

# A step whose sequences have no more tokens than this is quicker without the ring.
SHORT_TOKENS = 128
_HIDDEN = -1e30  # Not minus infinity: a rank may hold nothing that a query sees.

# Some of our rows, one rank's KV of the same sequence, and which of that each row sees.
_Tile = tuple[slice, slice, Tensor]


class RingBackend(TorchBackend):
    """Its cache has blocks of this rank's tokens alone."""

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        threads: int,
        group: Group,
    ) -> None:
        super().__init__(config, source, cache, capacity, threads)
        self._group = group
        self._whole = DeviceCache(cache.format, SHORT_TOKENS, 1, cache.kv.device)

    def run(self, slices: Sequence[Slice]) -> Logits:
        torch.set_num_threads(self.cores)
        if sum(part.end for part in slices) <= SHORT_TOKENS:
            return self._run_whole(slices)
        self._step = RingAttention(self.cache, slices, self._group)
        return to_host(self.model.forward(self))

    def keep_outputs(self, x: Tensor) -> Tensor:
        if not isinstance(step := self._step, RingAttention):
            return super().keep_outputs(x)
        kept = x.new_zeros(step.all_outputs, x.shape[1])
        kept[step.output_places] = x[step.outputs]
        return self._group.summed(kept) if len(kept) else kept

    def _run_whole(self, slices: Sequence[Slice]) -> Logits:
        """Every rank computes every row, and keeps the KV of its own."""
        group, kv, whole = self._group, self.cache.kv, self._whole.kv
        moved: list[Slice] = []
        places: list[tuple[Tensor, Tensor]] = []  # Of this rank's tokens: in `kv`, and in `whole`.
        for part in slices:
            first = sum(each.end for each in moved)
            moved.append(replace(part, blocks=list(range(first, first + part.end))))
            there = torch.tensor(moved[-1].blocks[group.rank :: group.size], dtype=torch.int64)
            places.append((slots_of(self.cache, part.blocks, len(there)), there.to(kv.device)))
        cached = [len(range(group.rank, part.start, group.size)) for part in slices]
        if any(part.start for part in slices):
            whole.zero_()
            for (here, there), count in zip(places, cached, strict=True):
                whole[:, :, there[:count]] = kv[:, :, here[:count]]
            used = whole[:, :, : sum(part.end for part in slices)]
            used.copy_(group.summed(used))
        self._step = PagedAttention(self._whole, moved)
        logits = self.model.forward(self)
        for (here, there), count in zip(places, cached, strict=True):
            kv[:, :, here[count:]] = whole[:, :, there[count:]]
        group.summed(kv.new_zeros(1)).cpu()  # Or the leader might ask for KV that is not yet there.
        return to_host(logits)


class RingAttention:
    """Serves one step, as `PagedAttention` does."""

    def __init__(self, cache: DeviceCache, slices: Sequence[Slice], group: Group) -> None:
        self._cache, self._slices, self._group = cache, slices, group
        self._own: list[range] = []  # The positions that this rank computes, in each slice.
        tokens, outputs, places, held, written = [], [], [], [], []
        self._masks: dict[tuple[int, int], list[_Tile]] = {}  # For every layer.
        self.all_outputs = 0
        for part in slices:
            every = range(group.rank, part.end, group.size)
            self._own.append(own := every[len(range(group.rank, part.start, group.size)) :])
            held.append(slots_of(cache, part.blocks, len(every)))
            written.append(held[-1][len(every) - len(own) :])
            for position in own:
                if (place := position - (part.end - part.outputs)) >= 0:
                    outputs.append(len(tokens))
                    places.append(self.all_outputs + place)
                tokens.append(part.tokens[position - part.start])
            self.all_outputs += part.outputs
        self._held, self._written = torch.cat(held), torch.cat(written)
        self.tokens, self.positions, self.outputs, self.output_places = (
            torch.tensor(rows, dtype=torch.int64, device=cache.kv.device)
            for rows in (tokens, [at for own in self._own for at in own], outputs, places)
        )

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int
    ) -> Tensor:
        kv = self._cache.kv[:, layer]
        kv[0, self._written], kv[1, self._written] = key, value
        mixed = torch.zeros(query.shape, device=query.device)
        weight = torch.full(query.shape[:2], _HIDDEN, device=query.device)  # Its logarithm.
        for owner, visiting in self._round(kv.index_select(1, self._held)):
            if (owner, window) not in self._masks:
                self._masks[owner, window] = list(self._tiles(owner, query.shape[1], window))
            for rows, seen, visible in self._masks[owner, window]:
                keys, values = visiting[:, seen]
                part, its_weight = _attend(query[rows], keys, values, visible)
                share = torch.sigmoid(its_weight - weight[rows])
                mixed[rows] = mixed[rows].lerp(part.float(), share[..., None])
                weight[rows] = torch.logaddexp(weight[rows], its_weight)
        return mixed.to(query.dtype)

    def _round(self, visiting: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's KV in turn. The next is on its way while the caller works."""
        rank, size, ring = self._group.rank, self._group.size, self._group.tensors
        for hop in range(size - 1):
            count = sum(len(range((rank - hop - 1) % size, p.end, size)) for p in self._slices)
            following = visiting.new_empty(2, count, *visiting.shape[2:])
            moves = (dist.isend, visiting, rank + 1), (dist.irecv, following, rank - 1)
            operations = [
                dist.P2POp(move, x, peer % size, ring) for move, x, peer in moves if x.numel()
            ]
            under_way = dist.batch_isend_irecv(operations) if operations else []
            yield (rank - hop) % size, visiting
            for each in under_way:
                each.wait()
            visiting = following
        yield (rank + 1) % size, visiting

    def _tiles(self, owner: int, heads: int, window: int) -> Iterator[_Tile]:
        row = first = 0
        for part, own in zip(self._slices, self._own, strict=True):
            theirs = range(owner, part.end, self._group.size)
            if theirs:
                seen = torch.arange(owner, part.end, theirs.step, device=self.tokens.device)
                most = max(1, MOST_SCORES // (heads * len(theirs)))
                for start in range(row, row + len(own), most):
                    rows = slice(start, min(start + most, row + len(own)))
                    age = self.positions[rows, None] - seen
                    visible = (age >= 0) & (age < (window or part.end))
                    yield rows, slice(first, first + len(theirs)), visible
            row, first = row + len(own), first + len(theirs)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """For [row][head][dim]: the result, and the logarithm of each row's and head's total weight."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    mask = torch.where(visible, 0.0, _HIDDEN).to(query.dtype)
    if query.is_cpu:  # torch's public function keeps the second result to itself.
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        mixed, weight = flash(query, key, value, attn_mask=mask)
    else:
        mixed, weight = plain_attention(query, key, value, mask)
    return mixed[0].transpose(0, 1), weight[0].T


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).float() * query.shape[-1] ** -0.5 + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
