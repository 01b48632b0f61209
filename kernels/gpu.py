"""Triton kernels, and their launches. None reads back to the host, so all can be captured.

A layer's cache is [slot][head][dim], where a slot is `block * block_tokens + position in it`.
"""

# Triton's kernels are its own language, in which most arguments are pointers.
# pyright: reportArgumentType=false, reportCallIssue=false, reportAttributeAccessIssue=false
# pyright: reportOperatorIssue=false
# ruff: noqa: ANN001, ANN202

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 64  # Inputs whose int8 weights share a scale.
TILE_FIELDS = 4  # A tile of queries: its first row, their count, its first position, its table.
SAMPLING_FIELDS = 6  # Temperature, top_p and min_p as float32 bits; top_k; the key, low half first.


def _up(size: int) -> int:
    """A size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _norm(x, weight, out, width, epsilon, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    live, row = at < width, tl.program_id(0).to(tl.int64) * width
    values = tl.load(x + row + at, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + row + at, values * scale * tl.load(weight + at, live, 0.0).to(tl.float32), live)


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    _norm[rows,](x, weight, out, width, epsilon, _up(width), num_warps=8)
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weights, scales, added, out, rows, columns, width, groups,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    has_row, has_column = row[:, None] < rows, column[None, :] < columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for group in range(groups):
        at = group * GROUP + tl.arange(0, GROUP)
        inputs = tl.load(
            x + row[:, None] * width + at[None, :], has_row & (at[None, :] < width), 0.0
        )
        whole = tl.load(weights + column[None, :] * groups * GROUP + at[:, None], has_column, 0)
        scale = tl.load(scales + group * columns + column[None, :], has_column, 0.0)
        total += tl.dot(inputs, whole.to(inputs.dtype)) * scale.to(tl.float32)
    at = row[:, None] * columns + column[None, :]
    if ADD:
        total += tl.load(added + at, has_row & has_column, 0.0).to(tl.float32)
    tl.store(out + at, total, has_row & has_column)


@dataclass(frozen=True)
class Int8:
    weights: Tensor  # [output][input], padded to whole groups.
    scales: Tensor  # [group][output]

    @classmethod
    def of(cls, matrix: Tensor, device: torch.device) -> "Int8":
        rows, groups = len(matrix), triton.cdiv(matrix.shape[1], GROUP)
        whole = torch.empty(rows, groups, GROUP, dtype=torch.int8, device=device)
        scales = torch.empty(rows, groups, 1, dtype=matrix.dtype, device=device)
        for first in range(0, rows, 1024):  # A whole head in floats would be gigabytes.
            part, padding = slice(first, first + 1024), (0, -matrix.shape[1] % GROUP)
            plain = torch.nn.functional.pad(matrix[part].to(device).float(), padding).unflatten(
                1, (-1, GROUP)
            )
            scales[part] = (plain.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-7)
            whole[part] = (plain / scales[part]).round().clamp(-127, 127)
        return cls(whole.flatten(1), scales[..., 0].T.contiguous())


def multiply(x: Tensor, matrix: Int8, added: Tensor | None) -> Tensor:
    (rows, width), (groups, columns) = x.shape, matrix.scales.shape
    out = x.new_empty(rows, columns)
    tile = (16, 32) if rows <= 32 else (64, 128)  # Few rows need many programs to fill a GPU.
    _multiply[triton.cdiv(rows, tile[0]), triton.cdiv(columns, tile[1])](
        x, matrix.weights, matrix.scales, out if added is None else added, out,
        rows, columns, width, groups, added is not None, *tile, GROUP, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit
def _multiply_groups(
    x, weights, scales, edges, out, columns, width, stride, groups,
    INT8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    end, has_column = tl.load(edges + expert + 1), column < columns
    for first in range(tl.load(edges + expert), end, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for group in range(groups):
            at = group * GROUP + tl.arange(0, GROUP)
            inputs = tl.load(
                x + row * width + at[None, :], (row < end) & (at < width)[None, :], 0.0
            )
            place = (expert * columns + column) * stride + at[:, None]
            held = tl.load(weights + place, has_column & (at < width)[:, None], 0)
            product = tl.dot(inputs, held.to(inputs.dtype), input_precision="ieee")
            if INT8:
                place_of_scale = (expert * groups + group) * columns + column
                product *= tl.load(scales + place_of_scale, has_column, 0.0).to(tl.float32)
            total += product
        tl.store(out + row * columns + column, total, (row < end) & has_column)


def multiply_groups(x: Tensor, stack: Tensor | Int8, edges: Tensor) -> Tensor:
    """Rows from `edges[e]` to `edges[e + 1]` by matrix `e`. One with no rows is not read."""
    weights, scales = (stack.weights, stack.scales) if isinstance(stack, Int8) else (stack, stack)
    (rows, width), (experts, columns, stride) = x.shape, weights.shape
    out = x.new_zeros(rows, columns)
    tile = (16, 32) if rows <= 16 * experts else (64, 64)
    _multiply_groups[experts, triton.cdiv(columns, tile[1])](
        x, weights, scales, edges, out, columns, width, stride, triton.cdiv(width, GROUP),
        isinstance(stack, Int8), *tile, GROUP, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit
def _store_kv(
    qkv, bias, qk_norm, rope_cache, positions, slots, keys, values, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BIAS: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    row, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HALF)
    slot = tl.load(slots + row).to(tl.int64)
    live = at < tl.where(slot >= 0, DIM // 2, 0)  # A row that only pads the step has no slot.
    own = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + at
    a = tl.load(own, live, 0.0).to(tl.float32)
    b = tl.load(own + DIM // 2, live, 0.0).to(tl.float32)
    if BIAS:
        a += tl.load(bias + head * DIM + at, live, 0.0).to(tl.float32)
        b += tl.load(bias + head * DIM + DIM // 2 + at, live, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        if NORM:
            scale = tl.rsqrt(tl.sum(a * a + b * b) / DIM + epsilon)
            weight = qk_norm + tl.where(head < HEADS, 0, DIM) + at
            a *= scale * tl.load(weight, live, 0.0).to(tl.float32)
            b *= scale * tl.load(weight + DIM // 2, live, 0.0).to(tl.float32)
        rope = rope_cache + tl.load(positions + row).to(tl.int64) * DIM + at
        cosine, sine = tl.load(rope, live, 0.0), tl.load(rope + DIM // 2, live, 0.0)
        a, b = a * cosine - b * sine, b * cosine + a * sine
    place = (slot * KV_HEADS + head % KV_HEADS) * DIM + at  # KV_HEADS divides HEADS.
    if head < HEADS:
        tl.store(own, a, live)
        tl.store(own + DIM // 2, b, live)
    elif head < HEADS + KV_HEADS:
        tl.store(keys + place, a, live)
        tl.store(keys + place + DIM // 2, b, live)
    else:
        tl.store(values + place, a, live)
        tl.store(values + place + DIM // 2, b, live)


def store_kv(
    qkv: Tensor,
    bias: Tensor | None,
    qk_norm: Tensor | None,
    epsilon: float,
    rope_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    """Bias, norm and rotate each head. Queries stay in place; keys and values go to the cache."""
    _, kv_heads, dim = keys.shape
    every = qkv.shape[1] // dim
    _store_kv[len(qkv), every](
        qkv, qkv if bias is None else bias, qkv if qk_norm is None else qk_norm, rope_cache,
        positions, slots, keys, values, epsilon, every - 2 * kv_heads, kv_heads, dim, _up(dim // 2),
        bias is not None, qk_norm is not None, num_warps=1,
    )  # fmt: skip


@triton.jit
def _attend(
    qkv, keys, values, tiles, tables, out, weights, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tiles + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2)
    count, start, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    # A lane is one query of one head. Heads that share KV are in one program, which reads it once.
    lane, dim = tl.arange(0, LANES), tl.arange(0, WIDTH)
    query = lane // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + lane % (HEADS // KV_HEADS)
    row, position = (tl.load(tile) + query).to(tl.int64), (start + query)[:, None]
    live = (query < count)[:, None] & (dim < DIM)[None, :]
    at = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + dim[None, :]
    queries = tl.load(qkv + at, live, 0.0)

    first, end = tl.maximum(0, start - window + 1), tl.where(count > 0, start + count, 0)
    share = tl.cdiv(tl.maximum(0, end - first), SPLITS * KEYS) * KEYS
    first += split * share
    end = tl.minimum(end, first + share)
    top = tl.full((LANES,), -1e30, tl.float32)
    total, mixed = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, WIDTH), tl.float32)
    for base in range(first, end, KEYS):
        seen = base + tl.arange(0, KEYS)
        slot = tl.load(table + seen // BLOCK, seen < end, 0).to(tl.int64) * BLOCK + seen % BLOCK
        place = (slot * KV_HEADS + kv_head)[:, None] * DIM + dim[None, :]
        cached = (seen < end)[:, None] & (dim < DIM)[None, :]
        key = tl.trans(tl.load(keys + place, cached, 0.0))
        scores = tl.dot(queries, key, input_precision="ieee") * scale
        age = position - seen[None, :]
        visible = (age >= 0) & (age < window) & (seen < end)[None, :]
        new_top = tl.maximum(top, tl.max(tl.where(visible, scores, -1e30), 1))
        chances = tl.exp(tl.where(visible, scores - new_top[:, None], -1e30))
        fading = tl.exp(top - new_top)
        value = tl.load(values + place, cached, 0.0)
        mixed *= fading[:, None]
        mixed += tl.dot(chances.to(value.dtype), value, input_precision="ieee")
        total, top = total * fading + tl.sum(chances, 1), new_top

    total = tl.maximum(total, 1e-30)
    part = (row * HEADS + head) * SPLITS + split
    tl.store(out + part[:, None] * DIM + dim[None, :], mixed / total[:, None], live)
    if SPLITS > 1:
        tl.store(weights + part, top + tl.log(total), query < count)


@triton.jit
def _merge(parts, weights, out, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    head, dim = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    part = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(weights + part)
    shares = tl.exp(logs - tl.max(logs))
    mixed = tl.load(parts + part[:, None] * DIM + dim[None, :], dim[None, :] < DIM, 0.0)
    tl.store(out + head * DIM + dim, tl.sum(mixed * shares[:, None], 0) / tl.sum(shares), dim < DIM)


@dataclass(frozen=True)
class Tiling:
    """How attention is divided: lanes for each program, and programs for each tile's context."""

    lanes: int
    splits: int

    @classmethod
    def of(cls, rows: int, heads: int, kv_heads: int) -> "Tiling":
        # Few rows leave most of a GPU idle unless their contexts are divided too.
        lanes, splits = (16, 8) if rows <= 32 else (16, 1) if rows <= 128 else (64, 1)
        return cls(max(lanes, _up(heads // kv_heads)), splits)


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    tables: Tensor,
    block_tokens: int,
    window: int,
    tiling: Tiling,
) -> Tensor:
    """Flash attention over the paged cache, in place, for sequences packed without padding."""
    (_, kv_heads, dim), splits = keys.shape, tiling.splits
    rows, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    out = parts = weights = qkv.new_empty(rows, heads * dim)
    if splits > 1:
        parts = qkv.new_empty(rows * heads * splits * dim, dtype=torch.float32)
        weights = qkv.new_empty(rows * heads * splits, dtype=torch.float32)
    row_bytes = _up(dim) * keys.element_size()  # What fits in an sm_89's shared memory.
    _attend[len(tiles) // TILE_FIELDS, kv_heads, splits](
        qkv, keys, values, tiles, tables, parts, weights, window or 2**30, dim**-0.5, heads,
        kv_heads, dim, _up(dim), block_tokens, tiling.lanes, 64 if row_bytes <= 256 else 16, splits,
        num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[rows * heads,](parts, weights, out, dim, _up(dim), splits, num_warps=1)
    return out


@triton.jit
def _weights_at(logits, token, vocabulary, top, sharpness):
    logit = tl.load(logits + token, token < vocabulary, -float("inf"))
    return tl.exp((logit - top) * sharpness)


@triton.jit
def _worth_from(logits, vocabulary, top, sharpness, floor, MASS: tl.constexpr, SPAN: tl.constexpr):
    total = tl.zeros((SPAN,), tl.float32)
    for first in range(0, vocabulary, SPAN):
        weights = _weights_at(logits, first + tl.arange(0, SPAN), vocabulary, top, sharpness)
        if MASS:
            total += tl.where(weights >= floor, weights, 0.0)
        else:
            total += tl.where(weights >= floor, 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _floor_keeping(
    logits, vocabulary, top, sharpness, wanted, MASS: tl.constexpr, SPAN: tl.constexpr
):
    """Positive floats are ordered as their bits are, so the floor is found bit by bit."""
    keeps = tl.full((), 0, tl.int32)
    for bit in range(30):
        tried = keeps | (0x20000000 >> bit)
        floor = tried.to(tl.float32, bitcast=True)
        worth = _worth_from(logits, vocabulary, top, sharpness, floor, MASS, SPAN)
        keeps = tl.where((worth >= wanted) & (floor <= 1.0), tried, keeps)
    return keeps.to(tl.float32, bitcast=True)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _score(logits, sampling_params, scores, vocabulary, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits, scores = logits + row * vocabulary, scores + row * vocabulary
    params = sampling_params + row * 6
    temperature = tl.load(params).to(tl.float32, bitcast=True)
    if temperature > 0:
        tops = tl.full((SPAN,), -float("inf"), tl.float32)
        for first in range(0, vocabulary, SPAN):
            token = first + tl.arange(0, SPAN)
            tops = tl.maximum(tops, tl.load(logits + token, token < vocabulary, -float("inf")))
        top, sharpness, top_k = tl.max(tops), 1 / temperature, tl.load(params + 3).to(tl.float32)
        floor = tl.full((), 0.0, tl.float32)
        if top_k > 0:
            floor = _floor_keeping(logits, vocabulary, top, sharpness, top_k, False, SPAN)
        top_p = tl.load(params + 1).to(tl.float32, bitcast=True)
        if top_p < 1:
            mass = top_p * _worth_from(logits, vocabulary, top, sharpness, floor, True, SPAN)
            by_mass = _floor_keeping(logits, vocabulary, top, sharpness, mass, True, SPAN)
            floor = tl.maximum(floor, by_mass)
        floor = tl.maximum(floor, tl.load(params + 2).to(tl.float32, bitcast=True))
        floor = tl.maximum(floor, 1e-37)

        low = tl.load(params + 4).to(tl.uint32, bitcast=True)
        high = tl.load(params + 5).to(tl.uint32, bitcast=True)
        for first in range(0, vocabulary, SPAN):
            token = first + tl.arange(0, SPAN)
            weights = _weights_at(logits, token, vocabulary, top, sharpness)
            noise = _scramble(_scramble(token.to(tl.uint32) ^ low) + high)
            u = tl.minimum((noise.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
            # The winners have a small u, where 1 - u would lose its digits.
            series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
            wait = tl.where(u < 0.02, series, -tl.log(1 - u))
            score = tl.log(tl.maximum(weights, 1e-37)) - tl.log(wait)
            score = tl.where(weights >= floor, score, -float("inf"))
            tl.store(scores + token, score, token < vocabulary)
    else:
        for first in range(0, vocabulary, SPAN):
            token = first + tl.arange(0, SPAN)
            logit = tl.load(logits + token, token < vocabulary)
            tl.store(scores + token, logit, token < vocabulary)


def score(logits: Tensor, sampling_params: Tensor) -> Tensor:
    """Each token's logit over the temperature, plus the noise that cpu/rank.h gives it."""
    scores, (rows, vocabulary) = torch.empty_like(logits), logits.shape
    _score[rows,](
        logits, sampling_params, scores, vocabulary, min(4096, _up(vocabulary)), num_warps=16
    )
    return scores
