"""How long a new request would wait behind those that were taken before it. No clock."""

import heapq
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from ...costs.model import Roofline, StepLoad
from ...kvcache.prefix import common_length
from ..errors import ApiError
from .forecast import Job
from .placement import Placement
from .registry import WorkerState
from .sample import AttemptState, Sample, SampleSpec

_FIRST_GUESS = 128.0  # Tokens in an answer.
_ANSWERS_REMEMBERED = 16
# A backlog is used again while it is this young, and the open requests have changed by this share.
_REUSED_SECONDS, _REUSED_CHANGE = 0.1, 0.02

_PromptEntry = tuple[tuple[str, str], list[int], str]  # A worker and a salt; tokens; an attempt.


class AnswerLengths:
    """Learns how long answers are, since few reach their limit."""

    def __init__(self) -> None:
        self._usual, self._seen = _FIRST_GUESS, 1
        self._last_serial: int | None = None

    def learn(self, sample: Sample) -> None:
        """From one that has ended. If its limit cut it short, it says only "at least this"."""
        written, sampling = len(sample.output), sample.spec.sampling
        if sampling.ignore_eos or sampling.min_tokens:
            return  # A forced length says nothing of others.
        if sampling.sample or sample.serial == self._last_serial:
            return  # A request counts once, however many samples and prompts it has.
        self._last_serial = sample.serial
        if written > self._usual or (written and sample.length < sample.spec.limit):
            self._seen = min(self._seen + 1, _ANSWERS_REMEMBERED)
            self._usual += (written - self._usual) / self._seen

    def expected_output(self, spec: SampleSpec, written: int) -> int:
        most = spec.limit - len(spec.prompt) - written
        if spec.sampling.ignore_eos:
            return most
        likely = max(self._usual, spec.sampling.min_tokens) - written
        return min(most, round(max(likely, written / 2)))  # A long answer tends to go on.


class OpenPrompts:
    """Finds the prefixes that prompts share, before any worker has them in its cache."""

    def __init__(self) -> None:
        # Sorted, so that the prompt which agrees longest with another is its neighbour.
        self._sorted: list[_PromptEntry] = []
        self._entries: dict[AttemptState, _PromptEntry] = {}

    def add(self, spec: SampleSpec, attempt: AttemptState) -> int:
        """Returns how many of its tokens another prompt will leave in its worker's cache."""
        cache = attempt.placement.prefill_worker.id, spec.salt
        entry = self._entries[attempt] = cache, spec.prompt, attempt.id
        at = bisect_left(self._sorted, entry)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        self._sorted.insert(at, entry)
        lengths = [common_length(spec.prompt, other) for c, other, _ in neighbours if c == cache]
        return 0 if spec.scored else min(max(lengths, default=0), len(spec.prompt) - 1)

    def discard(self, attempt: AttemptState) -> None:
        if entry := self._entries.pop(attempt, None):
            del self._sorted[bisect_left(self._sorted, entry)]


@dataclass(frozen=True)
class _Backlog:
    """The work ahead of a new request. Requests take turns, so it is one sample of each."""

    prefill_tokens: int  # Of the prompts that end before the new one is admitted.
    last_prompts: list[int]  # The tokens left of each that will be admitted beside it.
    prefill_context: float
    decode_steps: int  # Until a slot is free.
    decode_slots: int
    decode_context: int

    def seconds(self, placement: Placement, job: Job) -> float:
        prefill, decode = placement.prefill_worker, placement.decode_worker
        own = job.new_to(placement.kv_source or prefill)  # The shortest prompt goes first.
        tokens = self.prefill_tokens + sum(min(left, own) for left in self.last_prompts)
        tokens //= prefill.stages
        step = StepLoad.decoding(-(-self.decode_slots // decode.stages), self.decode_context)

        def phases(prefill: Roofline, decode: Roofline) -> tuple[float, float]:
            prefilling = prefill.prefill_seconds(tokens, self.prefill_context)
            return prefilling, self.decode_steps * decode.seconds(step)

        # Two workers run side by side on their own cores, or one after the other on all of them.
        side_by_side = max(phases(prefill.roofline, decode.roofline))
        in_turn = sum(phases(prefill.borrowing_roofline, decode.borrowing_roofline))
        return in_turn if prefill is decode else min(in_turn, side_by_side)


class QueueLimit:
    """Refuses a request whose first token would come too late, behind those that are open."""

    def __init__(
        self, most_seconds: float, open_samples: Collection[Sample], lengths: AnswerLengths
    ) -> None:
        self._most_seconds = most_seconds
        self._open = open_samples  # In their order of arrival.
        self._lengths = lengths
        # Going through thousands of requests takes milliseconds, so a burst shares the result.
        self._backlogs: dict[tuple[WorkerState, WorkerState, int], _Backlog] = {}
        self._backlogs_at = -inf
        self._backlogs_of = 0, 0  # Open requests, and their tokens.

    def check(
        self, placement: Placement, job: Job, priority: int, open_tokens: int, now: float
    ) -> None:
        size = len(self._open), open_tokens
        if now - self._backlogs_at > _REUSED_SECONDS or any(
            abs(new - old) > _REUSED_CHANGE * old
            for new, old in zip(size, self._backlogs_of, strict=True)
        ):
            self._backlogs, self._backlogs_at, self._backlogs_of = {}, now, size
        key = placement.prefill_worker, placement.decode_worker, priority
        if key not in self._backlogs:
            self._backlogs[key] = self._backlog(*key)
        wait, most = self._backlogs[key].seconds(placement, job), self._most_seconds
        if wait > most:
            message = f"The request would wait about {wait:.1f} seconds; the limit is {most:g}."
            raise ApiError(429, message, code="overloaded", retry_after=ceil(wait - most))

    def _backlog(self, prefill: WorkerState, decode: WorkerState, priority: int) -> _Backlog:
        prompts: dict[int, _Remaining] = {}
        answers: dict[int, _Remaining] = {}
        for other in self._open:
            attempt, serial = other.current, other.serial
            if not attempt or (other.spec.priority > priority and not other.output):
                continue
            if attempt.placement.prefill_worker is prefill and not (
                attempt.is_prefilled or serial in prompts
            ):
                prompts[serial] = _Remaining(attempt.pending_tokens, other.length, attempt.shared)
            if attempt.placement.decode_worker is decode and serial not in answers:
                left = self._lengths.expected_output(other.spec, len(other.output))
                answers[serial] = _Remaining(left, other.length + left // 2, attempt.shared)

        slots = min(decode.max_running, _room_for(decode, answers.values()))
        pending_tokens = [prompt.tokens for prompt in prompts.values()]
        ended = max(0, len(pending_tokens) - min(slots, _room_for(prefill, prompts.values())) + 1)
        weighted = sum(p.tokens * (p.context - p.tokens / 2) for p in prompts.values())
        return _Backlog(
            prefill_tokens=sum(pending_tokens[:ended]),
            last_prompts=pending_tokens[ended:],
            prefill_context=weighted / max(1, sum(pending_tokens)),
            decode_steps=_steps_until_a_slot([each.tokens for each in answers.values()], slots),
            decode_slots=slots,
            decode_context=sum(each.context for each in answers.values()) // max(1, len(answers)),
        )


class _Remaining(NamedTuple):
    """Of one sample's prompt, or of its answer."""

    tokens: int
    context: int
    shared: int  # Tokens of the context whose KV another sample holds too.


def _room_for(worker: WorkerState, samples: Collection[_Remaining]) -> int:
    """How many like these its KV cache holds at once."""
    own_tokens = sum(sample.context - sample.shared for sample in samples)
    return max(1, worker.info.kv_tokens * len(samples) // max(1, own_tokens))


def _steps_until_a_slot(answers: list[int], slots: int) -> int:
    free_at = [0] * slots
    for tokens in answers:
        heapq.heapreplace(free_at, free_at[0] + tokens)
    return free_at[0]
