"""Logits processors and sampling, with the noise that cpu/isa/rank.h gives each token.

One pass over the vocabulary finds the peak of each bucket of tokens. The peaks rule out nearly
every bucket. The candidates in the others are listed, and the searches for top-k and top-p, and the
ranking, read only that list.
A token's depth is how far its logit is below the best. Depths are compared by their bits, which
are ordered as positive floats are.
"""

# pyright: reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false

from struct import Struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch

# An output's record. BIASES, HISTORY and MASK are places in the step's inputs; zero is none.
RECORD = Struct("<6f2I8i")
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = map(tl.constexpr, range(6))
KEY_LOW, KEY_HIGH, TOP_K, BIASES, BIAS_COUNT = map(tl.constexpr, range(6, 11))
HISTORY, PROMPT_LENGTH, POSITION, MASK, KNOWN_TOKEN = map(tl.constexpr, range(11, 16))
FIELDS = tl.constexpr(RECORD.size // 4)
UNSAMPLED = RECORD.pack(*(-(field == POSITION.value) for field in range(FIELDS.value)))

_BUCKET, _BUCKETS = tl.constexpr(64), tl.constexpr(64)  # Tokens in one, and those read at a time.
_SPAN = tl.constexpr(_BUCKET * _BUCKETS)
_CANDIDATES = tl.constexpr(2048)  # That are read at a time.
_DEEPEST = tl.constexpr(0x7F7FFFFF)  # The largest finite float.


@triton.jit
def _float(field):
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _widen(made, rows, logits, scores, vocabulary, PDL: tl.constexpr):
    await_inputs(PDL)
    token = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    at = tl.program_id(0).to(tl.int64) * vocabulary + token
    if tl.load(rows + tl.program_id(0)) >= 0:
        values = tl.load(made + at, token < vocabulary).to(tl.float32)
        tl.store(logits + at, values, token < vocabulary)
        tl.store(scores + at, values, token < vocabulary)


@triton.jit
def _history(history, at, end, ranked, CHOICES: tl.constexpr):
    """A negative token stands for a pick of the step before."""
    token = tl.load(history + at, at < end, 0)
    pick = tl.load(ranked + (-1 - token) * 2 * CHOICES, token < 0, 0.0).to(tl.int32)
    return tl.where(token < 0, pick, token)


@triton.jit
def _penalize(
    scores, counts, records, inputs, ranked, vocabulary, CHOICES: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 1024)
    record, scores, counts = (
        records + row * FIELDS,
        scores + row * vocabulary,
        counts + row * vocabulary,
    )
    biases, end = inputs + tl.load(record + BIASES), tl.load(record + BIAS_COUNT)
    for first in range(0, end, 1024):
        live = first + lane < end
        score = scores + tl.load(biases + first + lane, live, 0)
        bias = tl.load(biases + end + first + lane, live, 0).to(tl.float32, bitcast=True)
        tl.store(score, tl.load(score, live) + bias, live)

    if tl.load(record + HISTORY) > 0:
        history, end = inputs + tl.load(record + HISTORY), tl.load(record + POSITION)
        for first in range(0, end, 1024):  # Bit 0 marks a token of the prompt; the rest count.
            at = first + lane
            count = counts + _history(history, at, end, ranked, CHOICES)
            in_prompt = at < tl.load(record + PROMPT_LENGTH)
            tl.atomic_or(count, 1, (at < end) & in_prompt, "relaxed")
            tl.atomic_add(count, 2, (at < end) & ~in_prompt, "relaxed")
        tl.debug_barrier()
        repetition = _float(record + REPETITION)
        for first in range(0, end, 1024):  # One occurrence of each token takes its count.
            token = _history(history, first + lane, end, ranked, CHOICES)
            seen = tl.atomic_xchg(counts + token, 0, first + lane < end, "relaxed")
            takes, written = (first + lane < end) & (seen > 0), seen >> 1
            logit = tl.load(scores + token, takes, 0.0)
            logit = tl.where(logit > 0, logit / repetition, logit * repetition)
            penalty = _float(record + PRESENCE) + _float(record + FREQUENCY) * written
            tl.store(scores + token, tl.where(written > 0, logit - penalty, logit), takes)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel(token, record):
    low = tl.load(record + KEY_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(record + KEY_HIGH).to(tl.uint32, bitcast=True)
    noise = _scramble(_scramble(token.to(tl.uint32) ^ low) + high)
    u = tl.minimum((noise.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # The winners have a small u, where 1 - u would lose its digits.
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
    return -tl.log(tl.where(u < 0.02, series, -tl.log(1 - u)))


@triton.jit
def _truncates(record):
    cuts = (tl.load(record + TOP_K) > 0) | (_float(record + TOP_P) < 1)
    return (_float(record + TEMPERATURE) > 0) & (cuts | (_float(record + MIN_P) > 0))


@triton.jit
def _peaks(scores, records, inputs, peaks, masses, vocabulary, buckets, PDL: tl.constexpr):
    """With nothing to truncate, a peak includes the noise. A mass is relative to its peak."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    record, scores = records + row * FIELDS, scores + row * vocabulary
    if tl.load(record + POSITION) >= 0:
        bucket = tl.program_id(1) * _BUCKETS + tl.arange(0, _BUCKETS)
        token = bucket[:, None] * _BUCKET + tl.arange(0, _BUCKET)[None, :]
        live, mask = token < vocabulary, tl.load(record + MASK)
        logits = tl.load(scores + token, live, -float("inf"))
        allowed = tl.load(inputs + mask + token // 32, live & (mask > 0), -1) >> token % 32 & 1
        is_out = (allowed == 0) | (logits != logits)
        logits = tl.where(is_out, -float("inf"), logits)
        tl.store(scores + token, logits, live & is_out)

        temperature, at = _float(record + TEMPERATURE), row * buckets + bucket
        if _truncates(record):
            depths = tl.maximum(tl.max(logits, 1), -3e38)[:, None] - logits
            tl.store(masses + at, tl.sum(tl.exp(-depths / temperature), 1), bucket < buckets)
        elif temperature > 0:
            logits += temperature * _gumbel(token, record)
        tl.store(peaks + at, tl.max(logits, 1), bucket < buckets)


@triton.jit
def _bits(depths):
    return depths.to(tl.int32, bitcast=True)


@triton.jit
def _list_candidates(scores, tokens, kept, buckets, vocabulary, top, depth):
    """Those of the kept buckets that are no deeper, in order. Their depths overwrite `scores`."""
    count, lane = 0, tl.arange(0, _SPAN)
    for first in range(0, buckets, _BUCKETS):
        at = first + lane // _BUCKET
        token = tl.load(kept + at, at < buckets, 0) * _BUCKET + lane % _BUCKET
        depths = top - tl.load(scores + token, (at < buckets) & (token < vocabulary), -float("inf"))
        is_in = _bits(depths) <= depth
        place = count + tl.cumsum(is_in.to(tl.int32)) - 1
        count += tl.sum(is_in.to(tl.int32))
        tl.debug_barrier()
        tl.store(tokens + place, token, is_in)
        tl.store(scores + place, depths, is_in)
    tl.debug_barrier()
    return count


@triton.jit
def _worth_above(listed, count, sharpness, depth):
    """The weight of the tokens that are less deep than `depth`; with no sharpness, their number."""
    total = tl.zeros((_CANDIDATES,), tl.float32)
    for first in range(0, count, _CANDIDATES):
        at = first + tl.arange(0, _CANDIDATES)
        depths = tl.load(listed + at, at < count, float("inf"))
        is_above = _bits(depths) < tl.minimum(depth, _DEEPEST)
        total += tl.where(is_above, tl.exp(-depths * sharpness), 0.0)
    return tl.sum(total)


@triton.jit
def _depth_keeping(listed, count, sharpness, wanted):
    """The least that keeps `wanted` worth, found bit by bit."""
    depth = 0
    for bit in range(31):
        tried = depth | (0x40000000 >> bit)
        depth = tl.where(_worth_above(listed, count, sharpness, tried) < wanted, tried, depth)
    return tl.minimum(depth, _DEEPEST)


@triton.jit
def _bound_by_count(depths, wanted):
    """The `wanted` best tokens are no deeper than the `wanted` best peaks."""
    depth = 0
    for bit in range(19):
        tried = depth | (0x40000000 >> bit)
        depth = tl.where(tl.sum((_bits(depths) < tried).to(tl.int32)) < wanted, tried, depth)
    return tl.minimum(depth | 0xFFF, _DEEPEST)


@triton.jit
def _bound_by_mass(masses, sharpness, spare):
    """Past a depth, a bucket has at most its own mass, and at most that of tokens of that depth."""
    depth = 0
    for bit in range(19):
        tried = depth | (0x40000000 >> bit)
        weight = tl.exp(-tl.minimum(tried, _DEEPEST).to(tl.float32, bitcast=True) * sharpness)
        depth = tl.where(tl.sum(tl.minimum(masses, weight * _BUCKET)) >= spare, tried, depth)
    return tl.minimum(depth | 0xFFF, _DEEPEST)


@triton.jit
def _rank(
    scores, records, peaks, masses, kept, tokens, ranked, vocabulary, buckets,
    CHOICES: tl.constexpr, BUCKETS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, bucket = tl.program_id(0).to(tl.int64), tl.arange(0, BUCKETS)
    record, scores, kept = records + row * FIELDS, scores + row * vocabulary, kept + row * buckets
    if tl.load(record + POSITION) < 0:
        return
    temperature, truncates = _float(record + TEMPERATURE), _truncates(record)
    sharpness = tl.where(temperature > 0, 1 / temperature, 1.0)
    top_k, top_p = tl.where(truncates, tl.load(record + TOP_K), CHOICES), _float(record + TOP_P)
    depths = tl.load(peaks + row * buckets + bucket, bucket < buckets, -float("inf"))
    top = tl.max(depths)
    depths = top - depths

    by_min_p = tl.abs(tl.log(tl.maximum(_float(record + MIN_P), 1e-37)) * temperature)
    least = tl.where(truncates, _bits(by_min_p), _DEEPEST)
    depth, mass = least, 0.0
    if top_k > 0:
        depth = _bound_by_count(depths, top_k)
    elif top_p < 1:
        own = tl.load(masses + row * buckets + bucket, bucket < buckets, 0.0)
        own *= tl.exp(-depths * sharpness)
        mass = tl.sum(own)
        depth = _bound_by_mass(own, sharpness, (1 - top_p) * mass)
    is_kept = _bits(depths) <= depth
    tl.store(kept + tl.cumsum(is_kept.to(tl.int32)) - 1, bucket, is_kept)
    count = tl.where(tl.abs(top) < float("inf"), tl.sum(is_kept.to(tl.int32)), 0)
    tl.debug_barrier()
    tokens += row * vocabulary
    bound = tl.where(truncates, depth, _DEEPEST)  # Else the peaks had noise, which scores lack.
    count = _list_candidates(scores, tokens, kept, count, vocabulary, top, bound)

    if truncates:
        if top_k > 0:
            depth = _depth_keeping(scores, count, 0.0, top_k.to(tl.float32))
            mass = _worth_above(scores, count, sharpness, depth + 1)
        if top_p < 1:
            depth = tl.minimum(depth, _depth_keeping(scores, count, sharpness, top_p * mass))
        least = tl.minimum(least, depth)

    # Each choice is the best that comes after the last. Of equals, the lower token goes first.
    last_score, last_token = float("inf"), -1
    for choice in range(CHOICES):
        best, best_token = -float("inf"), 0
        for first in range(0, count, _CANDIDATES):
            at = first + tl.arange(0, _CANDIDATES)
            token = tl.load(tokens + at, at < count, 0)
            deep = tl.load(scores + at, at < count, float("inf"))
            score = -deep * sharpness
            if temperature > 0:
                score += _gumbel(token, record)
            is_next = (score < last_score) | ((score == last_score) & (token > last_token))
            score = tl.where(is_next & (_bits(deep) <= least), score, -float("inf"))
            peak = tl.max(score)
            if peak > best:
                best, best_token = peak, tl.min(tl.where(score == peak, token, vocabulary))
        last_score, last_token = best, best_token
        tl.store(ranked + row * 2 * CHOICES + choice, best_token)
        tl.store(ranked + (row * 2 + 1) * CHOICES + choice, best)


class Sampler:
    """Its buffers last from one step to the next, which may take its tokens from `ranked`."""

    def __init__(self, outputs: int, vocabulary: int, choices: int, device: torch.device) -> None:
        self.logits = torch.zeros(outputs, vocabulary, device=device)  # As the model gave them.
        # [output][tokens, scores][choice]. float32 holds any token id exactly.
        self.ranked = torch.zeros(outputs, 2, choices, device=device)
        self._counts = torch.zeros_like(self.logits, dtype=torch.int32)  # Zero between launches.

    def run(self, made: Tensor, rows: Tensor, records: Tensor, inputs: Tensor) -> None:
        """An output is padding if its row is negative, and unsampled if its position is."""
        (outputs, vocabulary), choices = made.shape, self.ranked.shape[-1]
        buckets, spans = (triton.cdiv(vocabulary, size.value) for size in (_BUCKET, _SPAN))
        scores = self.logits.new_empty(outputs, vocabulary)
        peaks, masses = (scores.new_empty(outputs, buckets) for _ in range(2))
        kept, tokens = (records.new_empty(outputs, size) for size in (buckets, vocabulary))
        launch(_widen, (outputs, spans), made, rows, self.logits, scores, vocabulary)
        launch(
            _penalize, (outputs,), scores, self._counts, records, inputs, self.ranked, vocabulary,
            choices, num_warps=16,
        )  # fmt: skip
        launch(
            _peaks, (outputs, spans), scores, records, inputs, peaks, masses, vocabulary, buckets,
            num_warps=8,
        )  # fmt: skip
        launch(
            _rank, (outputs,), scores, records, peaks, masses, kept, tokens, self.ranked,
            vocabulary, buckets, choices, triton.next_power_of_2(buckets), num_warps=16,
        )  # fmt: skip
