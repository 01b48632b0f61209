"""One weight as the CPU's kernels read it.

A vector is float32, and a table that is not quantised bfloat16. Any other is bytes: each segment
as kernels/cpu/format.h lays it out, followed by the order of its inputs if it has one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoint.quantization.format import Quantized, WeightFormat
from ...kernels.native import cpu, zeros
from ..models.ops import Weight
from .recipe import Recipe, Segment
from .source import Source

LINE_BYTES = 64


@dataclass(frozen=True)
class PackedMatrix:
    layout: cpu.Layout
    bytes: NDArray[np.uint8]
    order: NDArray[np.int32] | None
    first_row: int  # Of the fused matrix.

    def floats(self, isa: str) -> NDArray[np.float32]:
        weights = np.empty((self.layout.outputs, self.layout.inputs), np.float32)
        cpu.dequantize(isa, self.layout, self.bytes, 0, weights)
        return weights if self.order is None else weights[:, np.argsort(self.order)]


def layout_of(format: WeightFormat, rows: int, columns: int) -> cpu.Layout:
    sizes = format.bits, format.group, format.block
    return cpu.Layout(
        rows, columns, *sizes, format.has_offsets, format.has_multipliers, format.table
    )


def array_type(recipe: Recipe, weight: Weight) -> tuple[tuple[int, ...], type[np.generic]]:
    if segments := recipe.segments(weight):
        return (sum(_segment_bytes(segment) for segment in segments),), np.uint8
    return (weight.rows, weight.columns), np.float32 if weight.use == "vector" else np.uint16


def matrices(recipe: Recipe, weight: Weight, packed: NDArray[np.uint8]) -> list[PackedMatrix]:
    """Views of a weight's bytes, one for each segment."""
    views, first_row = [], 0
    for segment in recipe.segments(weight):
        layout = layout_of(segment.format, segment.weight.rows, weight.columns)
        own, packed = np.split(packed, [_segment_bytes(segment)])
        order = own[layout.bytes :].view(np.int32)[: weight.columns]
        views.append(
            PackedMatrix(layout, own[: layout.bytes], order if len(order) else None, first_row)
        )
        first_row += layout.outputs
    return views


def pack(source: Source, recipe: Recipe, weight: Weight, isa: str) -> NDArray[Any]:
    import torch  # Slow to import, and a start that finds the packed file does without it.

    if weight.use == "vector":
        return source.read(weight, torch.float32).numpy()
    if not (segments := recipe.segments(weight)):
        return source.read(weight, torch.bfloat16).view(torch.uint16).numpy()
    packed = zeros(array_type(recipe, weight)[0], np.uint8)
    for segment, matrix in zip(segments, matrices(recipe, weight, packed), strict=True):
        row = 0
        for slab in source.slabs(segment.weight):
            if isinstance(slab, Quantized):
                row += repack(slab, matrix, row, isa)
            else:
                cpu.quantize(
                    isa, matrix.layout, matrix.bytes, row, slab.float().contiguous().numpy()
                )
                row += len(slab)
    return packed


def repack(rows: Quantized, matrix: PackedMatrix, first_row: int, isa: str) -> int:
    """Returns how many rows it filled."""
    scales = rows.scales.view(np.uint16)
    cpu.repack(isa, matrix.layout, matrix.bytes, first_row, rows.codes, scales, rows.multipliers)
    if matrix.order is not None and rows.order is not None:
        matrix.order[:] = rows.order
    return len(rows.codes)


def whole_lines(size: int) -> int:
    return -(-size // LINE_BYTES) * LINE_BYTES


def _segment_bytes(segment: Segment) -> int:
    weight, format = segment.weight, segment.format
    order = 4 * weight.columns * format.is_reordered
    return whole_lines(layout_of(format, weight.rows, weight.columns).bytes + order)
