"""Putting a recipe's matrices on a card, a slab at a time, and trying the kernels on a format."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ....checkpoint.quantization.format import Quantized, WeightFormat
from ....kernels.gpu import matmul
from ....kernels.gpu.layout import Layout
from ....kernels.gpu.packed import Packed
from ...models.ops import Weight
from ...quantization.recipe import Recipe
from ...quantization.rounding import quantized, values_of
from ...quantization.source import Source

FORMAT_TOLERANCE = 0.06  # Of a row's length. bfloat16 gives about 0.005, and FP8 0.04.

Slabs = Iterable[Tensor | Quantized]


def pack_stack(
    source: Source, recipe: Recipe, weights: Sequence[Weight], device: torch.device
) -> list[list[Packed]]:
    """For each run of weights with the same formats, a stack for each of their segments."""
    stacks: list[list[Packed]] = []
    segments = map(recipe.segments, weights)
    for kinds, run in groupby(segments, lambda own: [(s.format, s.weight.rows) for s in own]):
        stacks.append([])
        for (format, rows), alike in zip(kinds, zip(*run, strict=True), strict=True):
            slabs = [source.slabs(segment.weight) for segment in alike]
            stacks[-1].append(pack(slabs, format, rows, device))
    return stacks


def pack(
    matrices: Sequence[Slabs], format: WeightFormat, rows: int, device: torch.device
) -> Packed:
    """A stack. Slabs give its width and its blocks, which tensor parallelism can shorten."""
    stack: Packed | None = None
    for index, slabs in enumerate(matrices):
        first = 0
        for slab in slabs:
            is_stored = isinstance(slab, Quantized)
            count, width = slab.codes.shape if is_stored else slab.shape
            layout = Layout(slab.format if is_stored else format, rows, width)
            stack = stack or Packed.zeros(layout, len(matrices), device)
            _fill(stack[index], first, slab)
            first += count
    assert stack
    return stack


def _fill(matrix: Packed, first: int, slab: Tensor | Quantized) -> None:
    device = matrix.words.device
    if isinstance(slab, Tensor):
        for codes, scales in quantized(slab.to(device), matrix.layout.format):
            matrix.fill(first, codes, scales, None)
            first += len(codes)
        return

    def moved(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(device)  # It may be a view of a read-only file.

    multipliers = None if slab.multipliers is None else moved(slab.multipliers)
    matrix.fill(first, moved(slab.codes), moved(slab.scales), multipliers)
    if slab.order is not None:
        matrix.section("order").copy_(moved(slab.order))


def random_rows(format: WeightFormat, rows: int, width: int, seed: int = 0) -> Tensor | Quantized:
    """As a source would give them for this format."""
    random, terms = np.random.default_rng(seed), 1 + format.has_offsets
    if format.is_rotated:
        return torch.from_numpy(random.standard_normal((rows, width), np.float32) * width**-0.5)
    levels = (128 if format.table else 1 << format.bits - 1) * (64 if format.has_multipliers else 1)
    scales = random.normal(size=(rows, width // format.block, terms)) * width**-0.5 / levels
    groups = rows, width // format.group, terms
    return Quantized(
        format,
        random.integers(1 << format.bits, size=(rows, width), dtype=np.uint8),
        (scales * [1, 1 << format.bits][:terms]).astype(np.float16),
        random.integers(-128, 128, groups, np.int8) if format.has_multipliers else None,
        random.permutation(width).astype(np.int32) if format.is_reordered else None,
    )


def format_disagreement(format: WeightFormat, like: Tensor) -> float:
    """The worst row's relative error, in each kernel that reads a matrix of this format."""
    outputs, width, device = 80, max(512, format.block), like.device
    slabs = [random_rows(format, outputs, width, seed) for seed in range(2)]
    stack = pack([[slab] for slab in slabs], format, outputs, device)
    first, second = (values_of(slab, format) for slab in slabs)
    x = torch.randn(matmul.FUSED_ROWS + 1, width, generator=torch.Generator().manual_seed(0))
    inputs, arrivals = x.to(like), matmul.arrival_counters(device)
    ids, edges = (torch.tensor(each, device=device).int() for each in ([79, 3], [0, 5, 40]))
    pairs = [
        (matmul.embed(ids, stack[0], like.dtype), first[[79, 3]]),
        (
            matmul.multiply_groups(inputs[:40], [[stack]], edges),
            torch.cat([x[:5] @ first.T, x[5:40] @ second.T]),
        ),
    ]
    for rows in 1, 40, len(x):
        product = matmul.multiply(inputs[:rows], [stack[1]], None, arrivals)
        pairs.append((product, x[:rows] @ second.T))
    errors = torch.cat([(a.float().cpu() - b).norm(dim=1) / b.norm(dim=1) for a, b in pairs])
    return float(errors.nan_to_num(torch.inf).max())


def try_formats(recipe: Recipe, like: Tensor) -> None:
    """Try a rank's share of the checkpoint's own formats, which the trial's small model lacks."""
    formats = {segment.format for weight in recipe.weights for segment in recipe.segments(weight)}
    for format in (format for format in formats if not format.is_rotated):
        with torch.cuda.device_of(like):
            error = format_disagreement(format, like)
        if not error < FORMAT_TOLERANCE:
            raise ArithmeticError(f"their {format.bits}-bit products are wrong by {error:.0%}")
