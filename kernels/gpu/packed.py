"""Quantised weights on a GPU: filling a matrix, and how a kernel turns it back into floats."""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false

from dataclasses import dataclass
from math import prod
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from . import layout
from .layout import Layout

STEP = tl.constexpr(layout.STEP)
_BOTH = tl.constexpr(0x10001)  # Times a 16-bit number, it gives that in both halves of a word.


@dataclass(frozen=True)
class Packed:
    """A matrix in one format, or with a leading dimension, a stack of them."""

    layout: Layout
    words: Tensor

    @classmethod
    def zeros(cls, layout: Layout, count: int, device: torch.device) -> Self:
        return cls(layout, torch.zeros(count, layout.words, dtype=torch.int32, device=device))

    def __getitem__(self, index: int) -> Self:
        return type(self)(self.layout, self.words[index])

    def section(self, name: str) -> Tensor:
        shapes = self.layout.sections
        first = sum(map(prod, list(shapes.values())[: list(shapes).index(name)]))
        return self.words[..., first : first + prod(shapes[name])].unflatten(-1, shapes[name])

    def fill(self, first: int, codes: Tensor, scales: Tensor, multipliers: Tensor | None) -> None:
        """Rows from `first` on, in the shapes that `Quantized` has. Scales are of any 16 bits."""
        format, rows = self.layout.format, slice(first, first + len(codes))

        def put(name: str, items: Tensor, bits: int, fields: int) -> None:
            section = self.section(name)
            steps, _, words = section.shape
            items = functional.pad(items, (0, steps * fields * words - items.shape[1]))
            shifts = bits * torch.arange(fields, dtype=torch.int32, device=items.device)[:, None]
            shifted = items.unflatten(1, (steps, fields, words)) << shifts
            section[:, rows] = shifted.sum(2, dtype=torch.int32).transpose(0, 1)

        def paired(halves: Tensor) -> Tensor:
            halves = functional.pad(halves, (0, halves.shape[1] % 2))
            return halves[:, ::2] | halves[:, 1::2] << 16

        codes, low = codes.int(), layout.low_bits(format)
        put("low", paired(codes & (1 << low) - 1), low, 16 // low)
        if high := format.bits - low:
            put("high", paired(codes >> low), high, 16 // high)
        if multipliers is not None:
            names = "scale multipliers", "offset multipliers"
            for name, term in zip(names, multipliers.unbind(2), strict=False):
                put(name, term.int() & 0xFF, 8, 4)
        halves = scales.view(torch.int16).flatten(1).int() & 0xFFFF
        if format.has_offsets:
            put("scales", paired(halves), 32, 1)
        else:
            put("scales", halves, 16, 2 if format.block < layout.STEP else 1)
        if self.layout.allows_fp8:
            peaks = scales.float().abs().amax((1, 2)) * (1 << format.bits - 1)
            self.section("peaks")[rows] = peaks.clamp(min=1e-12).view(torch.int32)


_low_bits = triton.constexpr_function(layout.low_bits)
_scale_words = triton.constexpr_function(layout.scale_words)


@triton.constexpr_function
def _table_word(format, index):
    """Four levels, each plus 128."""
    levels = format.table[4 * index : 4 * index + 4]
    return int.from_bytes(bytes(level + 128 for level in levels), "little", signed=True)


@triton.jit
def _read(section, step, column, columns, WORDS: tl.constexpr):
    return tl.load(section + (step * columns + column[:, None]) * WORDS + tl.arange(0, WORDS))


@triton.jit
def _spread(words, BITS: tl.constexpr, SPAN: tl.constexpr):
    """Each field in the low SPAN bits, shifted down and not masked: [output][item].

    Joins only rename registers. Shifts by a tensor would be shorter to write, but Triton would
    then pass the unpacked weights through shared memory.
    """
    for doubling in tl.static_range(4):  # pyright: ignore[reportGeneralTypeIssues]
        if BITS << doubling < SPAN:
            halves = tl.join(words, words >> (BITS << doubling)).permute(0, 2, 1)
            words = halves.reshape(words.shape[0], 2 * words.shape[1])
    return words


@triton.jit
def _repeated(items, COUNT: tl.constexpr):
    """From [output][item] to [output][COUNT], in runs."""
    OUTPUTS: tl.constexpr = items.shape[0]
    runs = items[:, :, None].broadcast_to(OUTPUTS, items.shape[1], COUNT // items.shape[1])
    return runs.reshape(OUTPUTS, COUNT)


@triton.jit
def _float(words, IS_BFLOAT: tl.constexpr):
    """Of their low halves."""
    if IS_BFLOAT:
        return (words << 16).to(tl.float32, bitcast=True)
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _masked(words, MASK: tl.constexpr, others, HAS_PTX: tl.constexpr):
    """`words & MASK ^ others` for both halves. The compiler would make two instructions of it."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [words, MASK * _BOTH, others], tl.int32,
            True, 1,
        )  # fmt: skip
    return words & MASK * _BOTH ^ others


@triton.jit
def _bytes_at(places, FORMAT: tl.constexpr, FIRST: tl.constexpr, HAS_PTX: tl.constexpr):
    """Bytes 0 and 2, chosen by nibbles 0 and 2, from the eight of the table from word FIRST on."""
    low = tl.full(places.shape, _table_word(FORMAT, FIRST), tl.int32)
    high = tl.full(places.shape, _table_word(FORMAT, FIRST + 1), tl.int32)
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.int32, True, 1
        )
    first = tl.where(places & 4 > 0, high, low) >> (places & 3) * 8 & 0xFF
    return first | (tl.where(places & 0x400 > 0, high, low) >> (places >> 8 & 3) * 8) << 16


@triton.jit
def _looked_up(pairs, FORMAT: tl.constexpr, HAS_PTX: tl.constexpr):
    """The 8-bit codes that have the levels of these 4-bit ones. Neither is masked."""
    places, is_upper = pairs & 7 | pairs >> 8 & 0x700, (pairs >> 3 & _BOTH) * 0xFF
    lower, upper = _bytes_at(places, FORMAT, 0, HAS_PTX), _bytes_at(places, FORMAT, 2, HAS_PTX)
    return upper & is_upper | lower & ~is_upper


@triton.jit
def _twice(values):
    """As bfloat16, in both halves of a word."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [values], tl.int32, True, 1
    )


_SCALE_PAIR = tl.constexpr("""{
    .reg .b32 one, pair;
    mov.b32 one, 0x3F803F80;
    fma.rn.bf16x2 pair, $2, one, $3;
    fma.rn.bf16x2 pair, pair, $4, $5;
    mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def unpack(words, step, steps, column, columns, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """One step's weights, as [output][input]. They stay rotated, or in their own order."""
    HAS_PTX: tl.constexpr = tl.bfloat16 == DTYPE  # Triton's interpreter has neither.
    LOW: tl.constexpr = _low_bits(FORMAT)
    HIGH: tl.constexpr = FORMAT.bits - LOW
    GROUPS: tl.constexpr = STEP // FORMAT.group
    cells = steps * columns

    pairs = _spread(_read(words, step, column, columns, LOW * STEP // 32), LOW, 16)
    words += cells * (LOW * STEP // 32)
    if len(FORMAT.table):
        pairs = _looked_up(pairs, FORMAT, HAS_PTX)
    # No conversion: the bfloat16 0x4300 is 128, and its low 7 bits count in ones. An eighth bit
    # selects what is subtracted: 128 (0xC300), or 256 (0xC380).
    MIDDLE: tl.constexpr = 1 << FORMAT.bits - 1
    if len(FORMAT.table) or FORMAT.bits == 8:
        bias = _masked(pairs, 0x80, 0xC380 * _BOTH - (1 << 32), HAS_PTX)
        pairs = _masked(pairs, 0x7F, 0x4300 * _BOTH, HAS_PTX)
    else:
        bias = tl.full(pairs.shape, (0xC300 + MIDDLE) * _BOTH - (1 << 32), tl.int32)
        pairs = _masked(pairs, (1 << LOW) - 1, 0x4300 * _BOTH, HAS_PTX)
    if HIGH:
        high = _spread(_read(words, step, column, columns, HIGH * STEP // 32), HIGH, 16)
        pairs |= (high & ((1 << HIGH) - 1) * _BOTH) << LOW
        words += cells * (HIGH * STEP // 32)

    multipliers = words
    words += cells * (FORMAT.has_multipliers * (1 + FORMAT.has_offsets) * GROUPS // 4)
    block = step // ((FORMAT.block + STEP - 1) // STEP)
    halves = _read(words, block, column, columns, _scale_words(FORMAT))
    if FORMAT.block < STEP and not FORMAT.has_offsets:
        halves = _spread(halves, 16, 32)
    scales, offsets = _float(halves, FORMAT.is_rotated), _float(halves >> 16, False)
    if FORMAT.has_multipliers:
        own = _spread(_read(multipliers, step, column, columns, GROUPS // 4), 8, 32)
        scales = _repeated(scales, GROUPS) * own.to(tl.int8).to(tl.float32)
        if FORMAT.has_offsets:
            own = _spread(_read(multipliers, steps + step, column, columns, GROUPS // 4), 8, 32)
            offsets = _repeated(offsets, GROUPS) * own.to(tl.int8).to(tl.float32)
    if FORMAT.has_offsets:
        offsets += MIDDLE * scales  # Levels about zero lose less to a scale in bfloat16.

    if HAS_PTX:
        scales = _repeated(_twice(scales), STEP // 2)
        offsets = _repeated(_twice(offsets), STEP // 2) if FORMAT.has_offsets else 0
        even, odd = tl.inline_asm_elementwise(
            _SCALE_PAIR,
            "=h,=h,r,r,r,r",
            [pairs, bias, scales, offsets],
            (tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    else:
        scales = _repeated(scales, STEP // 2)
        offsets = _repeated(offsets, STEP // 2) if FORMAT.has_offsets else 0
        even = (_float(pairs, True) + _float(bias, True)) * scales + offsets
        odd = (_float(pairs >> 16, True) + _float(bias >> 16, True)) * scales + offsets
    return tl.join(even, odd).reshape(column.shape[0], STEP).to(DTYPE)
