"""One model's loop: plan, run, commit.

A prompt chunk, a decode step and a draft's verification are all the same thing here. Only `run`
computes, and it touches nothing that the other methods do, so it can have a thread of its own.
"""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

from ..bridge.messages import Attempt, Finish, Logprob
from ..checkpoint.config import ModelConfig
from ..kvcache.blocks import Blocks
from ..kvcache.prefix import SPAN
from ..kvcache.tiers import Tiers
from .backends.base import Backend, Capacity, Logits, Native, Outputs, Slice
from .costs import Load
from .fairness import turns_of
from .pace import Pace, plain_load
from .proposers import Proposal
from .sampling import BadLogits, Sampler, draw_for, with_shares
from .scheduler import Limits, Scheduler, Work
from .sequence import Sequence
from .shaping import is_shaped, shaped, stop_tokens


@dataclass(frozen=True)
class Step:
    work: list[Work]
    slices: list[Slice]
    cores: int
    micro_batches: int = 0  # That take turns, if other workers run its feed-forward layers.

    @property
    def kind(self) -> str:
        if any(work.count > 1 for work in self.work):
            return "prompt"
        return "verify" if any(work.draft for work in self.work) else "decode"

    @cached_property
    def load(self) -> Load:
        load = Load()
        for part in self.slices:
            load = load.with_sequence(len(part.tokens), part.end)
        return load


# A step, if there is work, and the sequences that were preempted for it.
Planned = tuple[Step | None, list[Sequence]]


@dataclass
class Advance:
    """What a step added to a sequence."""

    sequence: Sequence
    drafted: int
    accepted: int = 0
    scored_from: int = 0
    scores: list[Logprob] = field(default_factory=list)  # Of prompt tokens.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    choices: list[tuple[int, float]] = field(default_factory=list)  # For the last token.
    finish: Finish | None = None
    broken: bool = False  # The logits were not numbers.
    grammar_error: str = ""


def capacity_for(limits: Limits, context: int) -> Capacity:
    rows = limits.decode_rows + limits.chunk
    return Capacity(rows, min(rows, limits.decode_rows + limits.sequences), context)


class Engine:
    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        blocks: int,
        limits: Limits,
        context: int,
        pace: Pace,
    ) -> None:
        self.config = config
        self.context = context
        self.backend = backend
        self.native = cast(Native, backend) if config.is_native else None
        self.scheduler = Scheduler(
            Blocks(blocks, backend.cache.block_tokens), limits, backend.cache.copy
        )
        self.pace = pace
        self._committed_at = 0.0
        self._sampler = Sampler(config.vocabulary)
        self._doomed: set[Sequence] = set()
        self.tiers: Tiers | None = None
        self._loads: dict[Sequence, Future[int]] = {}
        self._awaits_tiers = False

    @property
    def has_work_ahead(self) -> bool:
        """When no step runs: whether one could be due with no message to announce it."""
        running = self.scheduler.running
        return self._awaits_tiers or any(s.loading or not s.paused for s in running)

    @property
    def max_running(self) -> int:
        """How many it would admit to decode, if they were as long as those that it has."""
        plain, most = plain_load(self.scheduler.running), self.scheduler.limits.sequences
        return self.pace.most_admitted(plain.cached // max(1, plain.rows), most)

    def knows(self, tokens: Iterable[int]) -> bool:
        return max(tokens, default=0) < self.config.vocabulary

    def can_take(self, attempt: Attempt) -> bool:
        length = len(attempt.tokens)
        return (
            length <= self.context
            and (attempt.score_from or 0) <= length
            and self.knows(attempt.tokens)
            and self.knows(attempt.sampling.logit_bias)
        )

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def admit(self, *, cutting: bool = False) -> list[Sequence]:
        """Those that now have their blocks, and all that any tier holds of their prefix."""
        has_time_for = partial(self.pace.admits, cutting=cutting)
        if not self.tiers:
            return self.scheduler.admit(has_time_for)
        self._awaits_tiers = False
        admitted: list[Sequence] = []
        size = self.scheduler.blocks.size
        for sequence in self.scheduler.admit(has_time_for, self._may_evict):
            first, end = (n // size for n in (sequence.computed, sequence.logits_from))
            names = sequence.names[:: size // SPAN][first + 1 : end + 1]
            if job := self.tiers.load(names, sequence.blocks[first:]):
                sequence.loading, self._loads[sequence] = True, job
            else:
                admitted.append(sequence)
        self.tiers.make_way(len(self.scheduler.running))  # For the blocks that they grow into.
        return admitted + self._loaded()

    def give(self, sequence: Sequence, length: int) -> None:
        """Its blocks have been filled for it, this far."""
        sequence.computed = sequence.cached = length
        self.scheduler.publish(sequence)

    def fork(self, parent: Sequence, length: int, token: int) -> Sequence | None:
        """A sequence of `parent`'s first `length` tokens, which have KV, and then `token`.

        Until it is removed, `parent` must not be rewound to before `length`.
        """
        child = replace(
            parent,
            tokens=[*parent.tokens[:length], token],
            names=list(parent.names),
            computed=length,
            paused=False,
        )
        return child if self.scheduler.fork(parent, child) else None

    def remove(self, sequence: Sequence) -> None:
        """Idempotent. Blocks that another thread writes to are freed when that is done."""
        if sequence.stepping or sequence.loading:
            self._doomed.add(sequence)
            return
        self._doomed.discard(sequence)
        blocks = sequence.blocks
        self.scheduler.remove(sequence)
        if self.tiers:
            self.tiers.released(blocks)

    def plan(self, now: float, chunk: int | None = None, *, cutting: bool = False) -> Planned:
        """One such step may be in flight. With `cutting`, it leaves out those for `plan_cut`."""
        self.pace.cores = self.backend.cores
        decoding = self.scheduler.decoding()
        apart = {s: [] for s in decoding if s.stepping or (cutting and s.feeds_out)}
        ours = self._fair_share([sequence for sequence in decoding if sequence not in apart])
        drafts = self._next_group(ours, now) if ours or not apart else {}
        return self._step_of(drafts, chunk or self._chunk_beside(drafts | apart), 0, now)

    def plan_cut(self, in_flight: int, now: float) -> Planned:
        """Another micro-batch of the sequences whose feed-forward layers run elsewhere."""
        decoding = self._fair_share([s for s in self.scheduler.decoding() if s.feeds_out])
        free = [sequence for sequence in decoding if not sequence.stepping]
        if not free or (count := self.pace.cut_batches(decoding)) <= in_flight:
            return None, []
        self.pace.cores = self.backend.cores
        group = _first_ready(free, min(len(free), -(-len(decoding) // count)), now)
        return self._step_of(self._drafts_for(group, now), 0, count, now)

    def run(self, step: Step) -> Outputs:
        return self.backend.run(step.slices)

    def commit(self, step: Step, logits: Outputs, seconds: float, now: float) -> list[Advance]:
        """Sequences that finish keep their blocks until they are removed."""
        if not step.micro_batches:
            self.pace.costs.learn(step.cores, step.load, seconds)
        self._committed_at = now
        advances: list[Advance] = []
        row = 0
        for work, part in zip(step.work, step.slices, strict=True):
            work.sequence.computed += work.count
            work.sequence.stepping, work.sequence.stepped_at = False, now
            removed = work.sequence in self._doomed
            if part.outputs and not removed:
                advances.append(self._decide(work, logits[row : row + part.outputs]))
            self.scheduler.publish(work.sequence)
            if removed:
                self.remove(work.sequence)
            row += part.outputs
        return advances

    def abandon(self, step: Step) -> None:
        """In place of `commit`, for a step that will not go on."""
        for work in step.work:
            work.sequence.stepping = False
            if work.sequence in self._doomed:
                self.remove(work.sequence)

    def _step_of(
        self, drafts: dict[Sequence, list[int]], chunk: int, micro_batches: int, now: float
    ) -> Planned:
        plan = self.scheduler.plan(drafts, chunk)
        for work in plan.work:
            work.sequence.stepping = True
            if work.sequence.first_step_at is None:
                work.sequence.first_step_at = now
            if work.sequence in drafts:
                work.sequence.proposer.verifying(work.sequence.tokens, work.draft, now)
        slices = [_slice_of(work, self.backend.picks) for work in plan.work]
        step = Step(plan.work, slices, self.pace.cores, micro_batches)
        return step if slices else None, plan.preempted

    def _may_evict(self, count: int) -> bool:
        self._awaits_tiers = bool(self.tiers and not self.tiers.make_way(count))
        return not self._awaits_tiers

    def _loaded(self) -> list[Sequence]:
        size = self.scheduler.blocks.size
        done = [sequence for sequence, job in self._loads.items() if job.done()]
        for sequence in done:
            sequence.loading = False
            if count := self._loads.pop(sequence).result():
                self.give(sequence, (sequence.computed // size + count) * size)
            if sequence in self._doomed:
                self.remove(sequence)
        return [sequence for sequence in done if sequence.blocks]

    def _fair_share(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that may step: a request with many samples must not slow one with few."""
        sizes = Counter(s.request for s in self.scheduler.running if s.decodes_here)
        if (fewest := min(sizes.values(), default=0)) == max(sizes.values(), default=0):
            return decoding
        turns = turns_of(sorted(decoding, key=lambda sequence: sequence.stepped_at))
        in_order = sorted(turns, key=turns.__getitem__)
        equal_shares = sum(turn < fewest for turn in turns.values())
        return in_order[: self.pace.fair_count(in_order, equal_shares)]

    def _next_group(self, decoding: list[Sequence], now: float) -> dict[Sequence, list[int]]:
        """The micro-batch that goes now, with its drafts; none while too many await theirs."""
        if not (size := self.pace.group_size(decoding)):
            return {}
        # A chunk runs anyway, and nobody should sit that out.
        group = decoding if self.scheduler.prompts() else _first_ready(decoding, size, now)
        return self._drafts_for(group, now)

    def _drafts_for(self, group: list[Sequence], now: float) -> dict[Sequence, list[int]]:
        if not group:
            return {}
        proposals = {sequence: _proposal(sequence, now) for sequence in group}
        share = 0.5 if self.scheduler.prompts() else 1.0  # Of the time that the step has to spare.
        return self.pace.drafts(proposals, now - self._committed_at, share)

    def _chunk_beside(self, drafts: dict[Sequence, list[int]]) -> int:
        most, prompts = self.scheduler.limits.chunk, self.scheduler.prompts()
        if not (drafts and prompts):
            return self.pace.chunk_rows(most)
        load = plain = plain_load(drafts)
        for sequence, draft in drafts.items():
            load = load.with_rows(len(draft), len(sequence.tokens))
        context = sum(prompt.computed for prompt in prompts)
        return self.pace.rows_within(load, context, self.pace.bound(plain), most)

    def _decide(self, work: Work, logits: Outputs) -> Advance:
        advance = Advance(work.sequence, drafted=len(work.draft))
        try:
            logits = self._score(advance, logits)
            if len(logits):
                self._pick(advance, logits, work.draft)
        except BadLogits:
            advance.broken = True
        return advance

    def _score(self, advance: Advance, logits: Outputs) -> Outputs:
        """Use the rows that foretell known tokens, and return the others."""
        sequence = advance.sequence
        if (first := sequence.score_from) is None:
            return logits
        known = sequence.tokens[first : first + len(logits)]
        count = sequence.sampling.logprobs or 0
        advance.scored_from = first
        advance.scores = [
            self._sampler.logprob(cast(Logits, logits[i]), t, count) for i, t in enumerate(known)
        ]
        sequence.score_from = first + len(known) if len(known) == len(logits) else None
        return logits[len(known) :]

    def _pick(self, advance: Advance, logits: Outputs, draft: list[int]) -> None:
        """Commit the target's own picks, one by one, for as long as the draft foresaw them."""
        sequence = advance.sequence
        sampling, grammar = sequence.sampling, sequence.grammar
        stops = stop_tokens(sequence, self.config.end_tokens)
        for row, guess in zip(logits, [*draft, None], strict=True):
            position = len(sequence.tokens)
            if position >= sequence.limit or (grammar and not grammar.is_ready(sequence.tokens)):
                break
            if grammar and grammar.allowed.error:
                advance.grammar_error = grammar.allowed.error
                return
            if isinstance(row, list):
                advance.choices = with_shares(row)
            else:
                scores, draw = shaped(row, sequence, stops), draw_for(sampling, position)
                advance.choices = with_shares(self._sampler.rank(scores, draw))
            token = advance.choices[0][0]
            sequence.computed = position
            sequence.tokens.append(token)
            advance.tokens.append(token)
            advance.accepted += token == guess
            if sampling.logprobs is not None and not isinstance(row, list):
                advance.logprobs.append(self._sampler.logprob(row, token, sampling.logprobs))
            if token in stops:
                advance.finish = "stop"
                return
            if token != guess:
                break
        if len(sequence.tokens) >= sequence.limit:
            advance.finish = "length"


def _first_ready(decoding: list[Sequence], size: int, now: float) -> list[Sequence]:
    """The `size` that have waited longest, or none while too many await their drafts."""
    ready = [s for s in decoding if not s.proposer.awaited(s.tokens, now)]
    return sorted(ready, key=lambda s: s.stepped_at)[:size] if len(ready) >= size else []


def _proposal(sequence: Sequence, now: float) -> Proposal:
    proposal = sequence.proposer.propose(sequence.tokens, now)
    if sequence.grammar and sequence.decodes_here:
        return sequence.grammar.propose(proposal)
    return proposal


def _slice_of(work: Work, picks: bool) -> Slice:
    sequence, start = work.sequence, work.sequence.computed
    tokens = sequence.tokens[start : start + work.count] + work.draft
    outputs = max(0, start + len(tokens) - max(start, sequence.logits_from))
    sampling, draws = sequence.sampling, ()
    if picks and not (is_shaped(sequence) or sequence.score_from or sampling.logprobs is not None):
        draws = tuple(draw_for(sampling, len(sequence.tokens) + i) for i in range(outputs))
    return Slice(start, tokens, outputs, sequence.blocks, draws, sequence.id)
