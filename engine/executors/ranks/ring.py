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
from torch.nn.functional import pad

from ....checkpoint.config import ModelConfig
from ....kvcache.device import DeviceCache
from ...backends.attention import PagedAttention, slots_of
from ...backends.base import MOST_SCORES, Capacity, Logits, Slice
from ...backends.eager import to_host
from ...backends.reference import TorchBackend
from ...quantization.source import Source
from .group import Group

# A step whose sequences have no more tokens than this is quicker without the ring.
SHORT_TOKENS = 128
_HIDDEN = -1e30  # Not minus infinity: a rank may hold nothing that a query sees.
_ALIGNMENT = 8  # Numbers. The GPU's kernel wants every stride to be a multiple of 16 bytes.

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
        self._whole = DeviceCache(
            cache.format, SHORT_TOKENS, 1, cache.kv.device, cache.compute_dtype
        )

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
        # Or the leader might ask for KV that is not yet there.
        group.summed(self.cache.like.new_zeros(1)).cpu()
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
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int,
        scale: float | None,
    ) -> Tensor:
        if scale:  # `attend` divides the scores by the square root of the head size.
            query = query * (scale * query.shape[-1] ** 0.5)
        kv = self._cache.kv[:, layer]
        kv[0, self._written], kv[1, self._written] = map(self._cache.encoded, (key, value))
        mixed = torch.zeros(query.shape, device=query.device)
        weight = torch.full(query.shape[:2], _HIDDEN, device=query.device)  # Its logarithm.
        for owner, visiting in self._round(kv.index_select(1, self._held)):
            if (owner, window) not in self._masks:
                self._masks[owner, window] = list(self._tiles(owner, window))
            for rows, seen, visible in self._masks[owner, window]:
                keys, values = self._cache.decoded(visiting[:, seen])
                part, its_weight = attend(query[rows], keys, values, visible)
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

    def _tiles(self, owner: int, window: int) -> Iterator[_Tile]:
        row = first = 0
        for part, own in zip(self._slices, self._own, strict=True):
            theirs = range(owner, part.end, self._group.size)
            if theirs:
                seen = torch.arange(owner, part.end, theirs.step, device=self.tokens.device)
                most = max(1, MOST_SCORES // len(theirs))  # All heads share a tile's bias.
                for start in range(row, row + len(own), most):
                    rows = slice(start, min(start + most, row + len(own)))
                    positions = self.positions[rows, None]
                    visible = (seen <= positions) & (seen > positions - (window or part.end))
                    yield rows, slice(first, first + len(theirs)), visible
            row, first = row + len(own), first + len(theirs)


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """For [row][head][dim]: the result, and the logarithm of each row's and head's total weight.

    `visible` is [row][key]. A row that sees no key gets zeros, and a weight of `_HIDDEN`.
    torch's public function keeps the weight to itself, so this calls the fused kernels behind it.
    """
    rows, keys = visible.shape
    bias = query.new_full((rows, keys + -keys % _ALIGNMENT), -torch.inf)[:, :keys]
    bias.masked_fill_(visible, 0.0)
    mixed, weight = (_attend_on_cpu if query.is_cpu else _attend_on_gpu)(query, key, value, bias)
    # The kernels give such a row a logarithm of 0, as if it had seen something.
    return mixed, weight.where(visible.any(1, keepdim=True), _HIDDEN)


def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mixed, weight = flash(query, key, value, attn_mask=bias)
    return mixed[0].transpose(0, 1), weight[0].T


def _attend_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    rows, _, dim = query.shape
    if padding := -dim % _ALIGNMENT:
        query, key, value = (pad(x, (0, padding)) for x in (query, key, value))
    # The kernel wants a KV head for each query head. So each KV head is an entry of the batch,
    # which its query heads share through a stride of 0: [KV head][query head][row or key][dim].
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value, bias = (
        x.expand(*query.shape[:2], -1, -1)
        for x in (key.transpose(0, 1)[:, None], value.transpose(0, 1)[:, None], bias)
    )
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    mixed, weight, *_ = efficient(query, key, value, bias, compute_log_sumexp=True, scale=dim**-0.5)
    # It pads the weights to a multiple of 32 rows.
    return mixed[..., :dim].permute(2, 0, 1, 3).flatten(1, 2), weight[..., :rows].flatten(0, 1).T
