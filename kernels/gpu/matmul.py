"""Products with quantised weights, and with a stack of experts.

A fused matrix is a list of segments, each with its own format and its own launch.
"""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import rowwise
from .launch import Card, await_inputs, card_of, launch, padded
from .packed import STEP, Packed, unpack

# With more rows than this, arithmetic is the limit, and it pays to unpack each weight only once.
FUSED_ROWS = 256
_FP8_LARGEST = tl.constexpr(448.0)
_FLOAT_STEP = tl.constexpr(64)
# A thread's limit. With none, the assembler may spill a few to fit in one more program.
_REGISTERS = 255


@triton.jit
def _product(
    x, words, row, rows, column, columns, width, first, end,
    FORMAT: tl.constexpr, STAGES: tl.constexpr = None,
):  # fmt: skip
    """[column][row], over the steps from `first` to `end`. With no format, weights are floats.

    The weights are the left operand, since tensor cores take that one from registers, and want
    more of its rows than a decode step has.
    """
    SIZE: tl.constexpr = _FLOAT_STEP if FORMAT is None else STEP
    total = tl.zeros((column.shape[0], row.shape[0]), tl.float32)
    column, steps = tl.minimum(column, columns - 1), tl.cdiv(width, SIZE)
    for step in tl.range(first, end, num_stages=STAGES):
        at = step * SIZE + tl.arange(0, SIZE)
        live = (at < width)[:, None] & (row < rows)[None, :]
        inputs = tl.load(x + row[None, :] * width + at[:, None], live, 0.0)
        if FORMAT is None:
            weights = tl.load(words + column[:, None] * width + at, (at < width)[None, :], 0.0)
        else:
            weights = unpack(words, step, steps, column, columns, FORMAT, inputs.dtype)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, words, added, out, parts, arrivals, rows, columns, width, stride,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    split, steps = tl.program_id(1), tl.cdiv(width, STEP)
    first, end = split * steps // SPLITS, (split + 1) * steps // SPLITS
    await_inputs(PDL)
    total = _product(x, words, row, rows, column, columns, width, first, end, FORMAT, STAGES)

    live = (row < rows)[None, :] & (column < columns)[:, None]
    if SPLITS > 1:  # The last to arrive adds up the parts, always in the same order.
        at = row[None, :] * columns + column[:, None]
        tl.store(parts + split * rows * columns + at, total, live)
        tl.debug_barrier()
        arrived = arrivals + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrived, 1) < SPLITS - 1:
            return
        tl.store(arrived, 0)
        total = tl.zeros_like(total)
        # All the parts of a tall tile, loaded at once, would take every register.
        for each in tl.range(SPLITS, loop_unroll_factor=SPLITS if ROWS <= 32 else 2):
            total += tl.load(parts + each * rows * columns + at, live, 0.0, cache_modifier=".cg")
    at = row[None, :] * stride + column[:, None]
    if added is not None:
        total += tl.load(added + at, live, 0.0).to(tl.float32)
    tl.store(out + at, total, live)


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    splits: int  # Of the inputs (split-K), when the outputs alone would not fill the card.
    warps: int
    stages: int

    @classmethod
    def of(cls, rows: int, columns: int, steps: int, card: Card) -> Self:
        height, width = min(padded(rows), 64), 128 if rows > 32 and card.capability >= 90 else 64
        tiles = triton.cdiv(rows, height) * triton.cdiv(columns, width)
        wanted = (4 if rows <= 32 else 2) * card.processors // tiles
        splits = max(n for n in (1, 2, 4, 8) if n <= max(1, min(wanted, steps // 2)))
        if height > 32:
            return cls(
                height, width, splits, width // 16, 3 if card.shared_bytes > 150 << 10 else 2
            )
        return cls(height, width, splits, 4, 4)


def arrival_counters(device: torch.device) -> Tensor:
    """For `multiply`, which leaves them at zero. It splits only while it has few tiles."""
    return torch.zeros(4 * card_of(device).processors, dtype=torch.int32, device=device)


def _inputs_and_columns(
    x: Tensor, matrix: Sequence[Packed], is_rotated: bool, edges: Tensor | None = None
) -> Iterator[tuple[Packed, Tensor, slice]]:
    """Each segment, `x` as its format wants it, and its columns of the product."""
    rotated, first = x if is_rotated else None, 0
    for segment in matrix:
        format, inputs = segment.layout.format, x
        if format.is_rotated:
            inputs = rotated = rowwise.rotate(x) if rotated is None else rotated
        elif format.is_reordered:
            inputs = rowwise.reorder(x, segment.section("order"), edges)
        yield segment, inputs, slice(first, first := first + segment.layout.outputs)


def multiply(
    x: Tensor,
    matrix: Sequence[Packed],
    added: Tensor | None,
    arrivals: Tensor,
    is_rotated: bool = False,
    may_unpack: bool = True,
) -> Tensor:
    """It uses up `added`. `is_rotated` says that `x` already is, as every segment must be."""
    unpacks = len(x) > FUSED_ROWS and may_unpack
    if unpacks and len(matrix) == 1 and _runs_in_fp8(matrix[0]):
        product = _multiply_in_fp8(x if is_rotated else rowwise.rotate(x), matrix[0])
        return product if added is None else added.add_(product)
    columns = sum(segment.layout.outputs for segment in matrix)
    out = x.new_empty(len(x), columns) if added is None else added
    for segment, inputs, own in _inputs_and_columns(x, matrix, is_rotated):
        if unpacks:
            out[:, own].addmm_(inputs, _unpacked(segment, x.dtype).T, beta=int(added is not None))
        else:
            _multiply_fused(inputs, segment, out[:, own], added is not None, arrivals)
    return out


def _multiply_fused(x: Tensor, matrix: Packed, out: Tensor, adds: bool, arrivals: Tensor) -> None:
    (rows, width), columns = x.shape, matrix.layout.outputs
    tile = Tile.of(rows, columns, matrix.layout.steps, card_of(x.device))
    parts = (
        x.new_empty(tile.splits, rows, columns, dtype=torch.float32) if tile.splits > 1 else None
    )
    grid = triton.cdiv(rows, tile.rows), tile.splits, triton.cdiv(columns, tile.columns)
    launch(
        _multiply, grid, x, matrix.words, out if adds else None, out, parts, arrivals, rows,
        columns, width, out.stride(0), matrix.layout.format, tile.rows, tile.columns,
        tile.splits, tile.stages, num_warps=tile.warps, num_stages=tile.stages, maxnreg=_REGISTERS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _unpack(
    words, ids, peaks, out, rows, columns, width,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    step, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.minimum(row, rows - 1)
    if ids is not None:
        column = tl.load(ids + column)
    weights = unpack(words, step, tl.num_programs(0), column, columns, FORMAT, DTYPE)
    if peaks is not None:
        weights *= _FP8_LARGEST / tl.load(peaks + column)[:, None]
    row, at = row.to(tl.int64)[:, None], step * STEP + tl.arange(0, STEP)
    tl.store(out + row * width + at, weights, (row < rows) & (at < width))


def _unpacked(
    matrix: Packed, dtype: torch.dtype, ids: Tensor | None = None, peaks: Tensor | None = None
) -> Tensor:
    """Its rows, or those with these ids. With `peaks`, each is scaled to fill FP8."""
    layout = matrix.layout
    rows, held = layout.outputs if ids is None else len(ids), torch.float8_e4m3fn
    out = matrix.words.new_empty(rows, layout.width, dtype=dtype if peaks is None else held)
    launch(
        _unpack, (layout.steps, triton.cdiv(rows, 64)), matrix.words, ids, peaks, out, rows,
        layout.outputs, layout.width, layout.format, 64,
        tl.bfloat16 if dtype == torch.bfloat16 else tl.float32,
    )  # fmt: skip
    return out


def embed(ids: Tensor, table: Packed, dtype: torch.dtype) -> Tensor:
    rows, format = _unpacked(table, dtype, ids), table.layout.format
    if format.is_reordered:
        return torch.empty_like(rows).index_copy_(1, table.section("order").long(), rows)
    if format.is_rotated:  # The rotation is its own inverse, but for a factor that the scales have.
        return rowwise.rotate(rows)[:, : table.layout.inputs].contiguous()
    return rows


@triton.jit
def _to_fp8(x, out, scales, width, WIDTH: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * width + at, at < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / _FP8_LARGEST
    tl.store(out + row * width + at, values * (1 / scale), at < width)
    tl.store(scales + row, scale / _FP8_LARGEST)  # The weights' scales are their peaks.


def _runs_in_fp8(matrix: Packed) -> bool:
    has_fp8 = card_of(matrix.words.device).capability in (89, 90)
    return has_fp8 and matrix.layout.allows_fp8 and not matrix.layout.outputs % 16


def _multiply_in_fp8(x: Tensor, matrix: Packed) -> Tensor:
    (rows, width), peaks = x.shape, matrix.section("peaks").view(torch.float32)
    weights = _unpacked(matrix, x.dtype, peaks=peaks)
    narrow, scales = weights.new_empty(rows, width), peaks.new_empty(rows, 1)
    warps = 8 if width <= 8192 else 16
    launch(_to_fp8, (rows,), x, narrow, scales, width, padded(width), num_warps=warps)
    return torch.ops.aten._scaled_mm(
        narrow, weights.T, scales, peaks[None], out_dtype=x.dtype, use_fast_accum=True
    )


@triton.jit
def _multiply_groups(
    x, words, edges, out, columns, width, stride, expert_stride,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    expert = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    words += expert * expert_stride
    steps, end = (
        tl.cdiv(width, _FLOAT_STEP if FORMAT is None else STEP),
        tl.load(edges + expert + 1),
    )
    for first in range(tl.load(edges + expert), end, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        total = _product(x, words, row, end, column, columns, width, 0, steps, FORMAT)
        live = (row < end)[None, :] & (column < columns)[:, None]
        tl.store(out + row[None, :] * stride + column[:, None], total, live)


# A layer's experts: in floats, or for each run of experts with the same formats, their segments.
Stack = Tensor | Sequence[Sequence[Packed]]


def multiply_groups(x: Tensor, stack: Stack, edges: Tensor, is_rotated: bool = False) -> Tensor:
    """Rows from `edges[e]` to `edges[e + 1]` by matrix `e`. One with no rows is not read.

    Later rows of the result are left as garbage.
    """
    is_short = len(x) <= 16 * (len(edges) - 1) or x.element_size() > 2
    height, tile = (16, 64) if is_short else (64, 128)

    def run(x: Tensor, words: Tensor, format: object, edges: Tensor, out: Tensor) -> None:
        launch(
            _multiply_groups, (triton.cdiv(out.shape[1], tile), len(words)), x, words, edges, out,
            out.shape[1], x.shape[1], out.stride(0), words.stride(0), format, height, tile,
            num_warps=tile // 16, num_stages=3, maxnreg=_REGISTERS,
        )  # fmt: skip

    if isinstance(stack, Tensor):
        run(x, stack, None, edges, out := x.new_empty(len(x), stack.shape[1]))
        return out
    out = x.new_empty(len(x), sum(segment.layout.outputs for segment in stack[0]))
    for matrices in stack:
        for segment, inputs, own in _inputs_and_columns(x, matrices, is_rotated, edges):
            run(inputs, segment.words, segment.layout.format, edges, out[:, own])
        edges = edges[len(matrices[0].words) :]
    return out
