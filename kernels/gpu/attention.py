"""Flash attention over the paged cache, in place, for sequences packed without padding.

A layer's cache is [slot][head][dim], where a slot is `block * block_tokens + position in it`.
In int8, each head's values are followed by their float32 scale.
A latent is the one head's key, and all of it but its RoPE, which is the TAIL, is also its value.
"""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false

from dataclasses import dataclass
from math import e, log2, sqrt

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .launch import await_inputs, launch, padded
from .tiling import DECODE, MOST_SPLITS, PREFILL, Tiling

_FIELDS, _MERGE = tl.constexpr(tiling.FIELDS), tl.constexpr(tiling.MERGE)
_FEW_SPLITS = tl.constexpr(8)
_LOG2_E = tl.constexpr(log2(e))
_HIDDEN = tl.constexpr(-1e30)  # Not minus infinity: a part may hold nothing that a query sees.


@triton.jit
def _scales(heads, cached, DIM: tl.constexpr):
    return tl.load((heads + DIM).to(tl.pointer_type(tl.float32)), cached, 0.0)[None, :]


@triton.jit
def _accumulate(
    mixed, total, top, queries, tails, position, keys, values, table, first, end, window, scale,
    cap, STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    TAIL: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """The online softmax, in base 2, over the keys from `first`, which KEYS divides, to `end`."""
    dim, key = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, KEYS)
    for base in range(first, end, KEYS):
        seen = base + key
        if BLOCK % KEYS == 0:
            place = (tl.load(table + base // BLOCK).to(tl.int64) * BLOCK + base % BLOCK) * STRIDE
            heads = key * STRIDE
        else:
            block = tl.load(table + seen // BLOCK, seen < end, 0).to(tl.int64)
            place, heads = 0, (block * BLOCK + seen % BLOCK) * STRIDE
        at = heads[:, None] + dim
        cached = (dim < DIM) & (seen < end)[:, None] if MASKED else dim < DIM
        held = tl.load(keys + place + at, cached, 0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(held), input_precision="ieee")
        if TAIL:
            tail = tl.arange(0, tails.shape[1])[None, :]
            rope = tl.load(
                keys + place + heads[:, None] + DIM + tail, (tail < TAIL) & (seen < end)[:, None], 0
            )
            scores = tl.dot(tails, tl.trans(rope.to(tails.dtype)), scores, "ieee")
        if keys.dtype.element_ty == tl.int8:
            scores *= _scales(keys + place + heads, seen < end, DIM + TAIL)
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        if MASKED:
            age = position[:, None] - seen[None, :]
            visible = (age >= 0) & (seen < end)[None, :]
            if window is not None:
                visible &= age < window
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        chances, fading = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fading + tl.sum(chances, 1), new_top
        if values.dtype.element_ty == tl.int8:
            chances *= _scales(values + place + heads, seen < end, DIM + TAIL)
        if not TAIL:
            held = tl.load(values + place + at, cached, 0).to(queries.dtype)
        mixed = tl.dot(chances.to(held.dtype), held, mixed * fading[:, None], "ieee")
    return mixed, total, top


@triton.jit
def _attend(
    query, keys, values, plan, tables, out, parts, weights, stride, window, scale, cap, sinks,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    HELD: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, LANES: tl.constexpr,
    KEYS: tl.constexpr, TAIL: tl.constexpr, TAIL_WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = HELD if TAIL else KV_HEADS * HELD
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, lane, dim = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, WIDTH)[None, :]
    if not TAIL:
        keys, values = keys + kv_head * HELD, values + kv_head * HELD
    own, last = tl.load(plan + KIND) + tl.program_id(1), tl.load(plan + KIND + 1)
    await_inputs(PDL)
    for index in range(own, last, tl.num_programs(1)):
        tile = plan + index * _FIELDS
        count, start, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
        split, splits, part = tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
        place, head = lane // GROUP, kv_head * GROUP + lane % GROUP
        row, live = tl.load(tile) + place, (place < count)[:, None] & (dim < DIM)
        own_query = query + (row * stride + head * (DIM + TAIL))[:, None]
        queries, tails = tl.load(own_query + dim, live, 0.0), 0.0
        if TAIL:
            tail = tl.arange(0, TAIL_WIDTH)[None, :]
            tails = tl.load(own_query + DIM + tail, (place < count)[:, None] & (tail < TAIL), 0.0)

        oldest = 0 if window is None else tl.maximum(0, start - window + 1) // KEYS
        steps = tl.cdiv(start + count, KEYS) - oldest
        first = (oldest + split * steps // splits) * KEYS
        end = tl.minimum((oldest + (split + 1) * steps // splits) * KEYS, start + count)
        mixed, total = tl.zeros((LANES, WIDTH), tl.float32), tl.zeros((LANES,), tl.float32)
        top = tl.full((LANES,), _HIDDEN, tl.float32)
        if sinks is not None:  # The first part has them.
            sink = tl.load(sinks + head).to(tl.float32) * _LOG2_E
            top, total = tl.where(split == 0, sink, top), tl.where(split == 0, 1.0, total)
        if window is None and LANES > 16:  # Keys that every query sees need no mask.
            common = tl.maximum(first, tl.minimum(end, start // KEYS * KEYS))
            mixed, total, top = _accumulate(
                mixed, total, top, queries, tails, start + place, keys, values, table, first,
                common, window, scale, cap, STRIDE, DIM, BLOCK, KEYS, TAIL, False,
            )  # fmt: skip
            first = common
        mixed, total, top = _accumulate(
            mixed, total, top, queries, tails, start + place, keys, values, table, first, end,
            window, scale, cap, STRIDE, DIM, BLOCK, KEYS, TAIL, True,
        )  # fmt: skip

        total = tl.maximum(total, 1e-30)
        mixed *= 1 / total[:, None]
        if splits == 1:
            tl.store(out + (row * HEADS + head)[:, None] * DIM + dim, mixed, live)
        else:
            at = (part + place * splits + split) * HEADS + head
            tl.store(parts + at[:, None] * DIM + dim, mixed, live)
            tl.store(weights + at, top + tl.log2(total), place < count)


@triton.jit
def _merged(parts, weights, first, count, head, dim, HEADS, DIM, SPLITS: tl.constexpr):
    split = tl.arange(0, SPLITS)
    at, live = (first + split) * HEADS + head, split < count
    logs = tl.load(weights + at, live, -float("inf"))
    mixed = tl.load(parts + at[:, None] * DIM + dim, live[:, None] & (dim < DIM), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    return tl.sum(mixed.to(tl.float32) * shares[:, None], 0) / tl.sum(shares)


@triton.jit
def _merge(
    parts, weights, plan, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    head, dim = tl.program_id(0), tl.arange(0, WIDTH)
    own, last = tl.load(plan + _MERGE) + tl.program_id(1), tl.load(plan + _MERGE + 1)
    await_inputs(PDL)
    for index in range(own, last, tl.num_programs(1)):
        merge = plan + index * _FIELDS
        first, count = tl.load(merge + 1), tl.load(merge + 2)
        if count <= _FEW_SPLITS:  # As when there are many rows to merge.
            mixed = _merged(parts, weights, first, count, head, dim, HEADS, DIM, _FEW_SPLITS)
        else:
            mixed = _merged(parts, weights, first, count, head, dim, HEADS, DIM, SPLITS)
        tl.store(out + (tl.load(merge) * HEADS + head) * DIM + dim, mixed, dim < DIM)


@dataclass(frozen=True)
class Paged:
    """A step's attention, for every layer. Kernels read these tensors before they await theirs."""

    tiling: Tiling
    plan: Tensor
    tables: Tensor
    block_tokens: int
    prefills: bool  # Whether the plan may have tiles of that kind.


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: Paged,
    window: int,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    tail: int = 0,
) -> Tensor:
    """`query` and the result are [row][head][dim]. Rows that no tile has are left as garbage.

    With a `tail`, the cache has latents, and so many of their numbers are left out of the result.
    """
    (rows, heads, dim), kv_heads, held = query.shape, step.tiling.kv_heads, keys.shape[-1]
    sharpness, dim = scale or 1 / sqrt(dim), dim - tail
    out, parts = (
        query.new_empty(rows, heads, dim),
        query.new_empty(step.tiling.most_parts, heads, dim),
    )
    weights = query.new_empty(len(parts), heads, dtype=torch.float32)
    for kind in (PREFILL, DECODE) if step.prefills else (DECODE,):
        shape = step.tiling.shapes[kind]
        # About one program for each tile. Any more tiles take their turn.
        usual = triton.cdiv(rows, shape.queries) if kind == PREFILL else min(rows, 128) - 1
        # int8 is read four bytes at a time, and the addresses of more keys would spill registers.
        at_once = 16 if keys.dtype == torch.int8 and kind == DECODE else shape.keys
        launch(
            _attend, (kv_heads, usual + shape.filling), query, keys, values, step.plan, step.tables,
            out, parts, weights, query.stride(0), window or None, sharpness * log2(e),
            cap / sharpness if cap else None, sinks, heads, kv_heads, dim, padded(dim), held,
            step.block_tokens, kind, shape.lanes, at_once, tail, padded(tail),
            num_warps=shape.warps, num_stages=shape.stages,
        )  # fmt: skip
    launch(
        _merge, (heads, min(rows, 32)), parts, weights, step.plan, out,
        heads, dim, padded(dim), MOST_SPLITS, num_warps=max(4, padded(dim) // 32),
    )  # fmt: skip
    return out
