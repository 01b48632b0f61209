"""Tensor parallelism, applied to the model from outside.

A rank runs the one definition as a narrower model (`ModelConfig.share`), on its part of each
weight. Around its operations, the ranks' results are summed.
"""

import torch
from torch import Tensor

from ...checkpoint.config import ModelConfig
from ..backends.eager import EagerOps
from ..backends.tensors import Tensors
from ..model import Attention, FeedForward, Ops, Weight, is_vocabulary, weights_of
from .group import Group


def share_of(size: int, own: int, group: Group) -> slice:
    """A rank's `own` of `size`. If the ranks' sum to more, neighbours have the same."""
    first = group.rank * size // group.size // own * own
    return slice(first, first + own)


class SharedSource:
    """Reads only this rank's part of each tensor."""

    def __init__(self, tensors: Tensors, config: ModelConfig, group: Group) -> None:
        self._tensors, self._group = tensors, group
        self._whole = dict(
            zip(weights_of(config.share(group.size)), weights_of(config), strict=True)
        )

    def read(self, weight: Weight, dtype: torch.dtype | None) -> Tensor:
        whole, group = self._whole[weight], self._group
        width = weight.width // group.size if is_vocabulary(weight) else weight.width
        parts = [
            self._tensors.part(name, all_rows, whole.width)[
                share_of(all_rows, rows, group), share_of(whole.width, width, group)
            ].to(dtype=dtype)
            for (name, rows), (_, all_rows) in zip(weight.parts, whole.parts, strict=True)
        ]
        return torch.cat(parts)  # Also a copy, so that the whole can leave memory.


class SharedOps:
    """Every rank has the same residual stream. The vocabulary's matrices are divided by columns."""

    def __init__(self, own: Ops[Tensor], group: Group) -> None:
        self._own, self._group = own, group

    def embed(self, table: Weight) -> Tensor:
        return self._group.side_by_side(self._own.embed(table))

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        if is_vocabulary(matrix):
            x = x.chunk(self._group.size, dim=1)[self._group.rank].contiguous()
            return self._group.summed(self._own.linear(x, matrix).float())
        product = self._own.linear(x, matrix)
        return product if add_to is None else add_to + self._group.summed(product)

    def feed_forward(self, x: Tensor, block: FeedForward) -> Tensor:
        assert isinstance(self._own, EagerOps)
        return x + self._group.summed(self._own.fed(x, block))

    def norm(self, x: Tensor, gain: Weight) -> Tensor:
        return self._own.norm(x, gain)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self._own.swiglu(gate_up)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._own.attend(qkv, attention)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return self._own.keep_outputs(x)
