"""A tensor-parallel rank's part of a checkpoint's quantised rows, with the same values."""

from typing import TYPE_CHECKING

from ...checkpoint.config import ModelConfig
from ...checkpoint.quantization.format import Quantized
from ..models import build_model
from ..models.ops import Weight
from .recipe import Recipe

if TYPE_CHECKING:
    import torch


def whole_weights(config: ModelConfig, ranks: int) -> dict[Weight, Weight]:
    """For each weight of a rank's narrower model, the one that it is a part of."""
    own, whole = build_model(config.per_rank(ranks)), build_model(config)
    return dict(zip(own.weights(), whole.weights(), strict=True))


def shard_of(size: int, own: int, config: ModelConfig) -> slice:
    """A rank's `own` of `size`. If the ranks' sum to more, neighbours have the same."""
    first = config.tensor_rank * size // config.tensor_ranks // own * own
    return slice(first, first + own)


def shard(slab: "torch.Tensor | Quantized", columns: slice) -> "torch.Tensor | Quantized":
    if not isinstance(slab, Quantized):
        return slab[:, columns]
    format = slab.format.narrowed(columns.stop - columns.start)
    blocks, groups = (
        slice(columns.start // size, columns.stop // size) for size in (format.block, format.group)
    )
    scales = slab.scales.repeat(slab.format.block // format.block, 1)[:, blocks]
    multipliers = None if slab.multipliers is None else slab.multipliers[:, groups]
    return Quantized(format, slab.codes[:, columns], scales, multipliers, slab.order)


def sharding_obstacle(recipe: Recipe, ranks: int) -> str | None:
    """Why some rank's inputs are not whole groups of the checkpoint's."""
    for share, weight in whole_weights(recipe.config, ranks).items():
        width = share.columns
        for segment in recipe.segments(weight) if width < weight.columns else ():
            format, tensor = segment.format, segment.weight.parts[0][0]
            if format.is_reordered:
                return f"{tensor} has its inputs in an order of its own (act-order)"
            if width % format.group and not format.is_rotated:
                return f"a rank would have {width} inputs of {tensor}, in groups of {format.group}"
    return None
