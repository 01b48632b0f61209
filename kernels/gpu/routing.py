"""Around the products of an MoE: picking experts, sorting rows by expert, and mixing the outputs.

A choice is one of a row's top-k experts. torch would take some thirty launches for all this.
"""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, padded

_SPAN = tl.constexpr(1024)
_LOWEST = tl.constexpr(-3e38)  # Above minus infinity, which marks what cannot be picked.


@dataclass(frozen=True)
class Rule:
    top_k: int
    is_sigmoid: bool  # Else a softmax.
    normalizes: bool
    groups: int
    top_groups: int
    input_scale: float
    output_scale: float


@triton.jit
def _top(values, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """Marks COUNT of the first SIZE, even in a row of padding, which may hold NaNs."""
    at = tl.arange(0, values.shape[0])
    values = tl.where(at < SIZE, tl.where(values > _LOWEST, values, _LOWEST), -float("inf"))
    for _ in range(COUNT):
        values = tl.where(at == tl.argmax(values, 0), -float("inf"), values)
    return (at < SIZE) & (values == -float("inf"))


@triton.jit
def _route(
    logits, bias, correction, expert_scales, ids, weights, EXPERTS: tl.constexpr,
    RULE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    live = expert < EXPERTS
    scores = tl.load(logits + row * EXPERTS + expert, live, 0.0).to(tl.float32) * RULE.input_scale
    if bias is not None:
        scores += tl.load(bias + expert, live, 0.0).to(tl.float32)
    scores = tl.where(live, scores, -float("inf"))
    scores = tl.sigmoid(scores) if RULE.is_sigmoid else tl.softmax(scores, 0)
    ranks = scores if correction is None else scores + tl.load(correction + expert, live, 0.0)
    if RULE.groups > 1:  # A group is worth its best rank, or with a sigmoid, its best two.
        is_own = tl.arange(0, GROUPS)[:, None] == (expert // (EXPERTS // RULE.groups))[None, :]
        own = tl.where(is_own, ranks[None, :], _LOWEST)
        worth = tl.max(own, 1)
        if RULE.is_sigmoid:
            worth += tl.max(
                tl.where(expert[None, :] == tl.argmax(own, 1)[:, None], _LOWEST, own), 1
            )
        ranks = tl.max(
            tl.where(_top(worth, RULE.groups, RULE.top_groups)[:, None], own, _LOWEST), 0
        )
    is_picked = _top(ranks, EXPERTS, RULE.top_k)
    if RULE.normalizes:
        scores /= tl.maximum(tl.sum(tl.where(is_picked, scores, 0.0)), 1e-20)
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, live, 0.0).to(tl.float32)
    choice = row * RULE.top_k + tl.cumsum(is_picked.to(tl.int32)) - 1
    tl.store(ids + choice, expert, is_picked)
    tl.store(weights + choice, scores * RULE.output_scale, is_picked)


def route(
    logits: Tensor,
    rule: Rule,
    bias: Tensor | None,
    correction: Tensor | None,
    expert_scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each row's experts, in rising order, and their routing weights."""
    rows, experts = logits.shape
    ids, weights = (logits.new_empty(rows, rule.top_k, dtype=x) for x in (torch.int32, torch.float))
    launch(
        _route, (rows,), logits, bias, correction, expert_scales, ids, weights, experts, rule,
        padded(experts), triton.next_power_of_2(rule.groups), num_warps=1,
    )  # fmt: skip
    return ids, weights


class Sorted(NamedTuple):
    """A step's choices, by expert. Those of padding come last, and have no expert."""

    edges: Tensor  # Where each expert's begin, and then where the padding does.
    rows: Tensor
    experts: Tensor  # Padding has the last one's number.
    places: Tensor  # [row][choice]: where each one went.


@triton.jit
def _chosen(ids, live, choice, choices, experts, TOP_K: tl.constexpr):
    """Padding has the number after the last expert's, and what is past the end, the next."""
    is_live = tl.load(live + choice // TOP_K, choice < choices, 0) >= 0
    return tl.where(is_live, tl.load(ids + choice, choice < choices, experts + 1), experts)


@triton.jit(do_not_specialize=["choices"])
def _sort(
    ids, live, counts, edges, rows, owners, places, choices, TOP_K: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    await_inputs(PDL)
    expert, experts, edge = tl.program_id(0), tl.num_programs(0) - 1, 0
    for first in range(0, choices, _SPAN):
        chosen = _chosen(ids, live, first + tl.arange(0, _SPAN), choices, experts, TOP_K)
        edge += tl.sum((chosen < expert).to(tl.int32))
    end = edge
    for first in range(0, choices, _SPAN):
        choice = first + tl.arange(0, _SPAN)
        is_own = _chosen(ids, live, choice, choices, experts, TOP_K) == expert
        place = end + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(rows + place, choice // TOP_K, is_own)
        tl.store(owners + place, tl.minimum(expert, experts - 1), is_own)
        tl.store(places + choice, place, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(edges + expert, edge)
    tl.atomic_add(counts + expert, (end - edge).to(tl.int64), expert < experts, "relaxed")


def sort(ids: Tensor, live: Tensor, counts: Tensor) -> Sorted:
    """A row is padding if `live` is negative there. Each expert's rows are added to `counts`."""
    sizes = (len(counts) + 1,), (ids.numel(),), (ids.numel(),), ids.shape
    result = Sorted(*map(ids.new_empty, sizes))
    launch(_sort, (len(counts) + 1,), ids, live, counts, *result, ids.numel(), ids.shape[1])
    return result


@triton.jit
def _mix(outputs, weights, places, end, out, width, TOP_K: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    total = tl.zeros((_SPAN,), tl.float32)
    for each in tl.static_range(TOP_K):  # pyright: ignore[reportGeneralTypeIssues]
        place = tl.load(places + row * TOP_K + each).to(tl.int64)
        weighted = tl.load(outputs + place * width + at, at < width, 0.0).to(tl.float32)
        weighted *= tl.load(weights + row * TOP_K + each)
        total += tl.where(place < tl.load(end), weighted, 0.0)
    tl.store(out + row * width + at, total, at < width)


def mix(outputs: Tensor, weights: Tensor, choices: Sorted) -> Tensor:
    """Each row's weighted sum of its experts' outputs, which are in the order of `choices`."""
    (rows, top_k), width = weights.shape, outputs.shape[1]
    out, grid = outputs.new_empty(rows, width), (rows, triton.cdiv(width, _SPAN.value))
    launch(_mix, grid, outputs, weights, choices.places, choices.edges[-1:], out, width, top_k)
    return out
