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
from ...quantization.sharding import shard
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
        own, whole = build_model(config.per_rank(group.size)), build_model(config)
        self._whole = dict(zip(own.weights(), whole.weights(), strict=True))
        self._shapes = {name: (rows, w.columns) for w in whole.weights() for name, rows in w.parts}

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
        return torch.cat(parts)  # Also a copy, so that the whole can leave memory.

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

    def __init__(self, own: Ops[Tensor], group: Group) -> None:
        self._own, self._group = own, group
        # These need nothing from other ranks.
        self.norm, self.swiglu, self.scale = own.norm, own.swiglu, own.scale
        self.attend, self.keep_outputs = own.attend, own.keep_outputs

    def embed(self, table: Weight) -> Tensor:
        return self._group.side_by_side(self._own.embed(table))

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        if matrix.is_vocabulary:
            x = x.chunk(self._group.size, dim=1)[self._group.rank].contiguous()
            return self._group.summed(self._own.linear(x, matrix).float())
        product = self._own.linear(x, matrix)
        return product if add_to is None else add_to + self._group.summed(product)

    def feed_forward(self, x: Tensor, ffn: FeedForward) -> Tensor:
        assert isinstance(self._own, EagerOps)
        return x + self._group.summed(self._own.ffn_output(x, ffn))
