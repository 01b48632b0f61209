"""The small kernels between a layer's products: norms, the activation, rotations, and RoPE."""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false

from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checkpoint.config import Glu
from . import layout
from .launch import await_inputs, launch, padded

_ROTATED = tl.constexpr(layout.ROTATED)
_SPAN = 2048  # Of a row, for one program.


@triton.jit
def _rotated(values, DTYPE: tl.constexpr):
    """Each group times the Hadamard matrix, whose sign at (i, j) is the parity of `i & j`."""
    at = tl.arange(0, _ROTATED)
    common = at[:, None] & at[None, :]
    parity = 0x96 >> ((common ^ common >> 3) & 7) & 1  # Bit `n` of 0x96 is the parity of `n`.
    signs = tl.where(parity == 1, -1.0, 1.0).to(DTYPE)
    groups = values.to(DTYPE).reshape(values.shape[0] // _ROTATED, _ROTATED)
    return tl.dot(groups, signs, input_precision="ieee").reshape(values.shape[0])


@triton.jit
def _rotate(x, out, width, out_width, SPAN: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(x + row * width + at, at < width, 0.0)
    tl.store(out + row * out_width + at, _rotated(values, values.dtype), at < out_width)


def rotate(x: Tensor) -> Tensor:
    """The inputs of a rotated matrix. Rows are padded to whole groups."""
    rows, width = x.shape
    out = x.new_empty(rows, width + -width % layout.ROTATED)
    launch(_rotate, (rows, triton.cdiv(width, _SPAN)), x, out, width, out.shape[1], _SPAN)
    return out


@triton.jit
def _reorder(
    x, order, edges, out, width, experts, stride,
    EXPERTS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    if edges is not None:
        later = 1 + tl.arange(0, EXPERTS)
        has_begun = (later < experts) & (tl.load(edges + later, later < experts, 0) <= row)
        order += tl.sum(has_begun.to(tl.int64)) * stride
    values = tl.load(x + row * width + tl.load(order + at, at < width, 0))
    tl.store(out + row * width + at, values, at < width)


def reorder(x: Tensor, order: Tensor, edges: Tensor | None = None) -> Tensor:
    """`x[:, order]`. With `edges`, rows from `edges[e]` to `edges[e + 1]` take `order[e]`."""
    out, (rows, width), orders = torch.empty_like(x), x.shape, torch.atleast_2d(order)
    launch(
        _reorder, (rows, triton.cdiv(width, 512)), x, orders, edges, out, width, len(orders),
        orders.stride(0), padded(len(orders)), 512,
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    x, weight, out, width, epsilon, WIDTH: tl.constexpr, ROTATES: tl.constexpr, PDL: tl.constexpr
):
    at = tl.arange(0, WIDTH)
    live, row = at < width, tl.program_id(0).to(tl.int64) * width
    weights = tl.load(weight + at, live, 0.0).to(tl.float32)
    await_inputs(PDL)
    values = tl.load(x + row + at, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon) * weights
    tl.store(out + row + at, _rotated(values, x.dtype.element_ty) if ROTATES else values, live)


def norm(x: Tensor, weight: Tensor, epsilon: float, rotates: bool = False) -> Tensor:
    """It can also `rotate` rows of whole groups, which saves a launch. So can `glu`."""
    out, (rows, width) = torch.empty_like(x), x.shape
    span = padded(triton.cdiv(width, layout.ROTATED)) * layout.ROTATED if rotates else padded(width)
    launch(_norm, (rows,), x, weight, out, width, epsilon, span, rotates, num_warps=8)
    return out


@triton.jit
def _glu(
    gate_up, out, width, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
    SHIFT: tl.constexpr, SPAN: tl.constexpr, ROTATES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, at = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(gate_up + 2 * row + at, at < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + width + at, at < width, 0.0).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    values = gate * (up + SHIFT) / (1 + tl.exp(-gate * (SLOPE + CUBIC * gate * gate)))
    if ROTATES:
        values = _rotated(values, out.dtype.element_ty)
    tl.store(out + row + at, values, at < width)


def glu(gate_up: Tensor, how: Glu, rotates: bool = False) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, limit = gate_up.new_empty(rows, width), how.limit if how.limit < inf else None
    launch(
        _glu, (rows, triton.cdiv(width, _SPAN)), gate_up, out, width, how.slope, how.cubic, limit,
        how.shift, _SPAN, rotates,
    )  # fmt: skip
    return out


@triton.jit
def _cache_heads(cache, place, a, b, first, second, in_head, wanted, DIM: tl.constexpr):
    """`a` and `b` are each lane's head, at `first` and `second`. In int8, its scale follows it."""
    head = cache + place + tl.zeros(wanted.shape, tl.int64)
    if cache.dtype.element_ty == tl.int8:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1), 1e-30)[:, None] / 127
        a, b = tl.floor(a / scale + 0.5), tl.floor(b / scale + 0.5)
        tl.store((head + DIM).to(tl.pointer_type(tl.float32)), scale, wanted)
    tl.store(head + first, a, wanted & in_head)
    tl.store(head + second, b, wanted & in_head)


@triton.jit
def _store_kv(
    qkv, bias, qk_norm, rope_cache, rope_rows, slots, keys, values, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    HELD: tl.constexpr, STORES: tl.constexpr, NORMS_VALUES: tl.constexpr, LANES: tl.constexpr,
    HALF: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # A program has one KV head: a lane for each of its query heads, then its key, then its value.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane, at = tl.arange(0, LANES)[:, None], tl.arange(0, HALF)[None, :]
    is_query, is_key, is_value = lane < GROUP, lane == GROUP, lane == GROUP + 1
    head = tl.where(is_query, kv_head * GROUP + lane, HEADS + (lane - GROUP) * KV_HEADS + kv_head)
    # RoPE's pairs come first. The rest of a head is paired too, and turns by no angle.
    turns, in_head = at < PAIRS, at < DIM // 2
    first, second = tl.where(turns, at, at + PAIRS), at + tl.where(turns, PAIRS, DIM // 2)
    slot = tl.load(slots + row).to(tl.int64)
    if rope_cache is not None:
        rope = rope_cache + tl.load(rope_rows + row).to(tl.int64) * 2 * PAIRS + at
        cosine, sine = tl.load(rope, turns, 1.0), tl.load(rope + PAIRS, turns, 0.0)
    live = (lane < GROUP + 2 * STORES) & in_head & (slot >= 0)  # Padding has no slot.

    await_inputs(PDL)
    own = qkv + (row * (HEADS + 2 * STORES * KV_HEADS) + head) * DIM
    a = tl.load(own + first, live, 0.0).to(tl.float32)
    b = tl.load(own + second, live, 0.0).to(tl.float32)
    if bias is not None:
        a += tl.load(bias + head * DIM + first, live, 0.0).to(tl.float32)
        b += tl.load(bias + head * DIM + second, live, 0.0).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + epsilon)[:, None]
        if not NORMS_VALUES:
            scale = tl.where(is_value, 1.0, scale)
        weight, is_weighted = qk_norm + tl.where(is_query, 0, DIM), live & ~is_value
        a *= scale * tl.load(weight + first, is_weighted, 1.0).to(tl.float32)
        b *= scale * tl.load(weight + second, is_weighted, 1.0).to(tl.float32)
    place = (slot * KV_HEADS + kv_head) * HELD
    if STORES:
        _cache_heads(values, place, a, b, first, second, in_head, is_value & (slot >= 0), DIM)
    if rope_cache is not None:
        a, b = a * cosine - b * sine, b * cosine + a * sine
    tl.store(own + first, a, live & is_query)
    tl.store(own + second, b, live & is_query)
    if STORES:
        _cache_heads(keys, place, a, b, first, second, in_head, is_key & (slot >= 0), DIM)


def store_kv(
    qkv: Tensor,
    heads: int,
    bias: Tensor | None,
    qk_norm: Tensor | None,
    norms_values: bool,
    epsilon: float,
    rope_cache: Tensor | None,
    rope_rows: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    """Bias, norm and rotate each head of [row][head][dim].

    The first `heads` are queries, and stay in place. Any keys and values go to the cache.
    """
    (_, kv_heads, held), (rows, all_heads, dim) = keys.shape, qkv.shape
    lanes = triton.next_power_of_2(heads // kv_heads + 2)
    pairs = (dim if rope_cache is None else rope_cache.shape[1]) // 2
    launch(
        _store_kv, (rows, kv_heads), qkv, bias, qk_norm, rope_cache, rope_rows, slots, keys, values,
        epsilon, heads, kv_heads, dim, pairs, held, int(all_heads > heads), norms_values, lanes,
        padded(dim // 2), num_warps=lanes // 4,
    )  # fmt: skip
