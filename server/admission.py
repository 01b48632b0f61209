"""How long a new request would wait behind those that were taken before it. No clock."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..bridge.membership import Member
from ..bridge.messages import Speed
from . import forecast
from .forecast import Job
from .request import Ask, Request
from .routing import Placement

_FIRST_GUESS = 128.0  # Tokens in an answer.
_ANSWERS_REMEMBERED = 16


class AnswerLengths:
    """Learns how long answers are, since few reach their limit."""

    def __init__(self) -> None:
        self._usual, self._seen = _FIRST_GUESS, 1

    def learn(self, request: Request) -> None:
        """From one that has ended. If its limit cut it short, it says only "at least this"."""
        written = len(request.output)
        if written > self._usual or (written and request.length < request.ask.limit):
            self._seen = min(self._seen + 1, _ANSWERS_REMEMBERED)
            self._usual += (written - self._usual) / self._seen

    def still_to_write(self, ask: Ask, written: int) -> int:
        most = ask.limit - len(ask.prompt) - written
        if ask.sampling.ignore_eos:
            return most
        likely = max(self._usual, ask.sampling.min_tokens) - written
        return min(most, round(max(likely, written / 2)))  # A long answer tends to go on.


@dataclass
class _Owed:
    """What a worker has yet to do for all the samples of one request."""

    tokens: int = 0
    length: int = 0  # Of its latest sample.


def queue_seconds(
    placement: Placement, job: Job, priority: int, others: Iterable[Request], lengths: AnswerLengths
) -> float:
    """The time that `others`, in their order of arrival, add to this job's first token."""
    reader, writer = placement.reader, placement.writer
    prompts: defaultdict[int, _Owed] = defaultdict(_Owed)
    answers: defaultdict[int, _Owed] = defaultdict(_Owed)
    for other in others:
        if not (attempt := other.current) or (other.ask.priority > priority and not other.output):
            continue
        if attempt.placement.reader is reader and not attempt.is_read:
            owed = prompts[other.serial]
            owed.tokens, owed.length = owed.tokens + attempt.unread, other.length
        if attempt.placement.writer is writer:
            owed, left = answers[other.serial], lengths.still_to_write(other.ask, len(other.output))
            owed.tokens, owed.length = owed.tokens + left, other.length + left // 2

    prompt_length, answer_length = (_mean_length(each.values(), job) for each in (prompts, answers))
    slots = min(writer.max_running, _room_for(writer, answer_length))
    steps = _steps_until_a_slot([owed.tokens for owed in answers.values()], slots)
    unread = _read_before(
        [owed.tokens for owed in prompts.values()],
        job.new_to(placement.lender or reader),
        min(slots, _room_for(reader, prompt_length)),
    )

    def seconds(reading: Speed, writing: Speed) -> tuple[float, float]:
        return (
            forecast.prompt_seconds(reading, unread, prompt_length / 2),
            steps * forecast.step(writing, slots, answer_length),
        )

    # Two workers run side by side on their own cores, or one after the other on all of them.
    in_turn = sum(seconds(*(m.other_speeds.get("borrowing", m.speed) for m in (reader, writer))))
    return in_turn if reader is writer else min(in_turn, max(seconds(reader.speed, writer.speed)))


def _mean_length(owed: Iterable[_Owed], job: Job) -> int:
    lengths = [job.length, *(each.length for each in owed)]
    return sum(lengths) // len(lengths)


def _room_for(member: Member, length: int) -> int:
    return max(1, member.offer.kv_tokens // length)


def _steps_until_a_slot(answers: list[int], slots: int) -> int:
    """A crowded worker gives each request one slot, so its samples run one after another."""
    free_at = [0] * slots
    for tokens in answers:
        heapq.heapreplace(free_at, free_at[0] + tokens)
    return free_at[0]


def _read_before(prompts: list[int], own: int, slots: int) -> int:
    """Tokens. The last few prompts are admitted beside ours, and the shortest goes first."""
    whole = max(0, len(prompts) - slots + 1)
    return sum(prompts[:whole]) + sum(min(tokens, own) for tokens in prompts[whole:])
