"""One model's loop: plan, run, commit.

A prompt chunk, a decode step and a draft's verification are all the same thing here. Only `run`
computes, and it touches nothing that the other methods do, so it can have a thread of its own.
"""

from dataclasses import dataclass, field

from ..bridge.messages import Finish
from ..checkpoint.config import ModelConfig
from ..kvcache.blocks import Blocks
from .backends.base import Backend, Capacity, Logits, Slice
from .sampling import BadLogits, Sampler
from .scheduler import Limits, Scheduler, Work
from .sequence import Sequence

# Runners-up kept beside a pick: enough to say how sure the model was.
_CHOICES = 8


@dataclass(frozen=True)
class Step:
    work: list[Work]
    slices: list[Slice]


@dataclass
class Advance:
    """What a step added to a sequence."""

    sequence: Sequence
    drafted: int
    accepted: int = 0
    tokens: list[int] = field(default_factory=list)
    choices: list[tuple[int, float]] = field(default_factory=list)  # For the last of them.
    finish: Finish | None = None
    broken: bool = False  # The logits were not numbers.


def capacity_for(limits: Limits, context: int) -> Capacity:
    rows = max(limits.chunk, limits.decode_rows + limits.shared_chunk)
    return Capacity(rows, min(rows, limits.decode_rows + limits.sequences), context)


class Engine:
    def __init__(
        self, config: ModelConfig, backend: Backend, blocks: int, limits: Limits, context: int
    ) -> None:
        self.config = config
        self.context = context
        self.backend = backend
        self.scheduler = Scheduler(Blocks(blocks), limits)
        self._sampler = Sampler(config.vocabulary)
        self._in_flight: set[Sequence] = set()
        self._removed_in_flight: set[Sequence] = set()

    def knows(self, tokens: list[int]) -> bool:
        return max(tokens, default=0) < self.config.vocabulary

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Idempotent. Blocks that a running step writes to are freed when it commits."""
        if sequence in self._in_flight:
            self._removed_in_flight.add(sequence)
        else:
            self.scheduler.remove(sequence)

    def plan(self, now: float) -> tuple[Step | None, list[Sequence]]:
        """The next step, if there is work, and the sequences that were preempted for it."""
        drafts: dict[Sequence, list[int]] = {}
        for sequence in self.scheduler.decoding():
            if proposal := sequence.proposer.propose(sequence.tokens, now):
                drafts[sequence] = proposal.tokens
        plan = self.scheduler.plan(drafts)
        self._in_flight = {work.sequence for work in plan.work}
        step = Step(plan.work, [_slice_of(work) for work in plan.work]) if plan.work else None
        return step, plan.preempted

    def run(self, step: Step) -> Logits:
        return self.backend.run(step.slices)

    def commit(self, step: Step, logits: Logits) -> list[Advance]:
        """Sequences that finish keep their blocks until they are removed."""
        advances: list[Advance] = []
        row = 0
        for work, part in zip(step.work, step.slices, strict=True):
            work.sequence.computed += work.count
            if work.sequence in self._removed_in_flight:
                self.scheduler.remove(work.sequence)
            elif part.outputs:
                advances.append(self._decide(work, logits[row : row + part.outputs]))
            row += part.outputs
        self._in_flight, self._removed_in_flight = set(), set()
        return advances

    def _decide(self, work: Work, logits: Logits) -> Advance:
        """Commit the target's own picks, one by one, for as long as the draft foresaw them."""
        sequence = work.sequence
        advance = Advance(sequence, drafted=len(work.draft))
        for row, guess in zip(logits, [*work.draft, None], strict=True):
            position = len(sequence.tokens)
            try:
                advance.choices = self._sampler.choices(row, sequence.sampling, position, _CHOICES)
            except BadLogits:
                advance.broken = True
                break
            token = advance.choices[0][0]
            sequence.computed = position
            sequence.tokens.append(token)
            advance.tokens.append(token)
            advance.accepted += token == guess
            if token in self.config.end_tokens:
                advance.finish = "stop"
            elif len(sequence.tokens) >= sequence.limit:
                advance.finish = "length"
            if advance.finish or token != guess:
                break
        return advance


def _slice_of(work: Work) -> Slice:
    sequence, start = work.sequence, work.sequence.computed
    outputs = 1 + len(work.draft) if work.count == sequence.pending else 0
    tokens = sequence.tokens[start : start + work.count] + work.draft
    return Slice(start, tokens, outputs, sequence.blocks)
