"""Tensor parallelism, applied to the model from outside.

A rank runs the one definition as a narrower model (`ModelConfig.per_rank`), on its part of each
weight. Around its operations, the ranks' results are summed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....checkpoint.config import ModelConfig
from ....checkpoint.quantization.format import Quantized
from ...backends.eager import EagerOps
from ...models import build_model
from ...models.layers import FeedForward
from ...models.ops import Ops, Weight
from ...quantization.sharding import shard, whole_weights
from ...quantization.tensors import Tensors
from .group import Group


def shard_of(size: int, own: int, group: Group) -> slice:
    """A rank's `own` of `size`. If the ranks' sum to more, neighbours have the same."""
    first = group.rank * size // group.size // own * own
    return slice(first, first + own)


class ShardedSource:
    """Reads only this rank's part of each tensor."""

    def __init__(self, tensors: Tensors, config: ModelConfig, group: Group) -> None:
        self._tensors, self._group = tensors, group
        self._whole, model = whole_weights(config, group.size), build_model(config)
        self._shapes = {name: (rows, w.columns) for w in model.weights() for name, rows in w.parts}
        # These are added before the ranks' results are summed, so each rank adds a share.
        self._summed = {mlp.down_bias for ffn in model.ffns for mlp in ffn.experts}

    def read(self, weight: Weight, dtype: torch.dtype | None) -> Tensor:
        whole, group = self._whole[weight], self._group
        width = weight.columns_per_rank(group.size)
        columns = shard_of(whole.columns, width, group)
        parts = [
            self._tensors.part(
                name, all_rows, whole.columns, dtype, (shard_of(all_rows, rows, group), columns)
            ).to(dtype=dtype)
            for (name, rows), (_, all_rows) in zip(weight.parts, whole.parts, strict=True)
        ]
        own = torch.cat(parts)  # Also a copy, so that the whole can leave memory.
        return own / group.size if whole in self._summed else own

    def slabs(self, weight: Weight) -> Iterator[Tensor | Quantized]:
        group = self._group
        width = weight.columns_per_rank(group.size)
        for name, rows in weight.parts:
            all_rows, all_columns = self._shapes[name]
            own, columns = shard_of(all_rows, rows, group), shard_of(all_columns, width, group)
            for slab in self._tensors.part_slabs(name, all_rows, all_columns, own):
                yield shard(slab, columns)


class TensorParallelOps:
    """Every rank has the same residual stream. The vocabulary's matrices are divided by columns."""

    def __init__(self, own: Ops[Tensor], config: ModelConfig, group: Group) -> None:
        self._own, self._group, self._whole = own, group, whole_weights(config, group.size)
        # These need nothing from other ranks.
        self.norm, self.post_norm, self.glu, self.gated = (
            own.norm,
            own.post_norm,
            own.glu,
            own.gated,
        )
        self.add, self.add_bias, self.scale = own.add, own.add_bias, own.scale
        self.attend, self.keep_outputs, self.softcap = own.attend, own.keep_outputs, own.softcap

    def embed(self, table: Weight, part: int = 0) -> Tensor:
        own = self._own.embed(table, part)
        return self._group.side_by_side(own) if table.is_vocabulary else own

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        if matrix.is_vocabulary:
            x = x.chunk(self._group.size, dim=1)[self._group.rank].contiguous()
            return self._group.summed(self._own.linear(x, matrix).float())
        product = self._own.linear(x, matrix)
        if matrix.columns < self._whole[matrix].columns:
            product = self._group.summed(product)
        return product if add_to is None else add_to + product

    def feed_forward(self, x: Tensor, ffn: FeedForward) -> Tensor:
        assert isinstance(self._own, EagerOps)
        if not ffn.experts:
            return x
        mixed = self._group.summed(self._own.ffn_output(x, ffn))
        return x + mixed if ffn.adds_in_place else mixed
