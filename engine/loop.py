"""One model's loop: schedule steps, submit them to executors, and commit what comes back.

A prompt chunk, a decode step and a draft's verification are all the same thing here. Nothing here
computes: executors queue tasks, which touch none of this state, and so can have a thread.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import cast

from ..bridge.messages.attempts import Attempt
from ..checkpoint.config import ModelConfig
from ..costs.model import StepLoad
from ..kvcache.blocks import Blocks
from ..kvcache.manager import Counts
from .backends.base import Backend, Capacity, LayerwiseBackend, Outputs
from .executors.base import Executor
from .fairness import turns_of
from .offload import Offload
from .outputs import Advance, OutputProcessor
from .scheduler import Limits, Plan, Scheduler, Work
from .sequence import Kind, Sequence, Status
from .slo import SloPolicy, plain_load
from .speculation.proposer import Proposal
from .step import Step, slice_of


def capacity_for(limits: Limits, context: int) -> Capacity:
    rows = limits.step_tokens
    return Capacity(rows, min(rows, limits.decode_rows + limits.sequences), context)


class Engine:
    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        blocks: Counts,
        limits: Limits,
        context: int,
        slo: SloPolicy,
        runs_layerwise: bool = True,
    ) -> None:
        self.config = config
        self.context = context
        self.backend = backend
        self.version = 0  # Of its weights. A draft model may be given others as it learns.
        self.layerwise = cast(LayerwiseBackend, backend) if runs_layerwise else None
        pools = [
            Blocks(count, cache.block_tokens, cache.format.window, cache.format.is_recurrent)
            for count, cache in zip(blocks, backend.caches, strict=True)
        ]
        self.scheduler = Scheduler(pools, limits, [cache.copy for cache in backend.caches])
        self.slo = slo
        self.executors: list[Executor] = []  # The first that takes a sequence runs its steps.
        self.committed_at = 0.0  # By a step, or for a draft model by its verifier.
        # The back end has begun their next step, for this length and last token: drafts get undone.
        self._ahead: dict[Sequence, tuple[int, int]] = {}
        self._outputs = OutputProcessor(config)
        self._deferred_free: set[Sequence] = set()  # Removed while a thread fills their blocks.
        self.offload: Offload | None = None
        self._awaits_tiers = False

    @property
    def has_work_ahead(self) -> bool:
        """When no step runs: whether one could be due with no message to announce it."""
        running = self.scheduler.running
        return self._awaits_tiers or any(s.status is not Status.PAUSED for s in running)

    @property
    def max_running(self) -> int:
        """How many it would admit to decode, if they were as long as those that it has."""
        plain, most = plain_load(self.scheduler.running), self.scheduler.limits.sequences
        most = min(most, self.scheduler.kv.most_sequences)
        return self.slo.most_admitted(plain.cached // max(1, plain.rows), most)

    def in_vocabulary(self, tokens: Iterable[int]) -> bool:
        return max(tokens, default=0) < self.config.vocab_size

    def can_take(self, attempt: Attempt) -> bool:
        length = len(attempt.tokens)
        return (
            length <= self.context
            and (attempt.score_from or 0) <= length
            and self.in_vocabulary(attempt.tokens)
            and self.in_vocabulary(attempt.sampling.logit_bias)
        )

    def replace_backend(self, backend: Backend) -> None:
        """Between steps, with one that has other weights and the same caches."""
        self.backend, self.layerwise = backend, self.layerwise and cast(LayerwiseBackend, backend)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def admit(self) -> list[Sequence]:
        """Admit waiting sequences. Returns those whose cached prefix has finished loading."""
        self._awaits_tiers = False
        admitted = self.scheduler.admit(self._has_time_for, self._may_evict)
        if not (offload := self.offload):
            return admitted
        for sequence in filter(offload.begin, admitted):
            self.scheduler.begin_loading(sequence)
        offload.work_ahead()
        return [sequence for sequence in admitted if sequence.is_placed] + self._loaded(offload)

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Its first `length` tokens have KV, from a cache tier or from another worker."""
        sequence.computed = sequence.cached = length
        self.scheduler.publish(sequence)

    def take_over(self, sequence: Sequence, first_token: int) -> None:
        """Go on from another worker's prefill, whose KV has arrived."""
        self.mark_computed(sequence, len(sequence.tokens))
        sequence.tokens.append(first_token)
        self.scheduler.resume(sequence)

    def fork(self, parent: Sequence, length: int, token: int) -> Sequence | None:
        """A sequence of `parent`'s first `length` tokens, which have KV, and then `token`.

        Until it is removed, `parent` must not be rewound to before `length`.
        """
        child = replace(
            parent,
            tokens=[*parent.tokens[:length], token],
            hashes=list(parent.hashes),
            _packed=array("i"),
            computed=length,
        )
        return child if self.scheduler.fork(parent, child) else None

    def remove(self, sequence: Sequence) -> None:
        """Idempotent. Blocks that another thread writes to are freed when that is done."""
        if sequence.status in (Status.STEPPING, Status.LOADING):
            self._deferred_free.add(sequence)
            return
        self._deferred_free.discard(sequence)
        tables = sequence.tables
        self.scheduler.remove(sequence)
        if self.offload:
            self.offload.released(tables, sequence.hashes)

    def schedule(self, now: float, chunk: int | None = None) -> list[Sequence]:
        """Submit every step that an executor has room for. Returns the preempted sequences."""
        self.slo.cores = self.backend.cores
        preempted: list[Sequence] = []
        for executor in self.executors:
            while executor.has_room:
                plan = self._plan(executor, chunk, now)
                preempted += plan.preempted
                if not plan.work:
                    break
                on_device = self.backend.samples_on_device
                slices = [slice_of(work, self.config, on_device) for work in plan.work]
                is_ahead = self._has_begun(plan.work[0].sequence)
                self._ahead.clear()
                executor.submit(Step(plan.work, slices, self.slo.cores, is_ahead), now)
        return preempted

    def poll(self, now: float) -> list[Advance]:
        """Commit the steps that have finished. A sequence keeps its blocks until it is removed."""
        finished = (each for executor in self.executors for each in executor.poll())
        return [advance for step, logits in finished for advance in self.commit(step, logits, now)]

    def commit(self, step: Step, logits: Outputs, now: float) -> list[Advance]:
        self.committed_at = now
        advances: list[Advance] = []
        row = 0
        for work, part in zip(step.work, step.slices, strict=True):
            sequence = work.sequence
            sequence.computed, sequence.stepped_at = sequence.computed + work.count, now
            if part.outputs and sequence not in self._deferred_free:
                advances.append(self._outputs.process(work, logits[row : row + part.outputs]))
                if work.runs_ahead:
                    self._ahead[sequence] = len(sequence.tokens), sequence.tokens[-1]
            self.scheduler.publish(sequence)
            self._end_step(work)
            row += part.outputs
        return advances

    def abandon(self) -> None:
        """Forget the steps in flight. None of their tasks may be running."""
        for step in [step for executor in self.executors for step in executor.clear()]:
            for work in step.work:
                self._end_step(work)

    def drop_if_ended(self, executor: Executor, step: Step) -> bool:
        """Forget a step that has no task, if all its sequences have been removed."""
        if has_ended := all(work.sequence in self._deferred_free for work in step.work):
            executor.in_flight.remove(step)
            for work in step.work:
                self._end_step(work)
        return has_ended

    def _plan(self, executor: Executor, chunk: int | None, now: float) -> Plan:
        """The executor's next step: a micro-batch with its drafts, and perhaps a prompt chunk."""
        decoding = self.scheduler.decoding()
        if not decoding:
            self.slo.micro_batch = StepLoad(1)
        if not any(sequence.is_active for sequence in self.scheduler.running):
            return Plan()
        own = [sequence for sequence in decoding if self._executor_of(sequence) is executor]
        here = {sequence for sequence in own if sequence.status is Status.READY}
        elsewhere = {sequence: [] for sequence in decoding if sequence not in here}
        own = self._fair_share(own)
        batch = [sequence for sequence in own if sequence.status is Status.READY]
        size = min(len(batch), executor.batch_size(own))
        if executor.takes_prompts and (prompts := self.scheduler.next_chunks()):
            # Nobody should sit one out. A draft model drafts in the step that ends its catching up.
            ending = [s for s in prompts if s.kind is Kind.DRAFT and s.pending <= (chunk or 0)]
            drafts = self._drafts_for(batch + ending, now)
            chunk = chunk or self._chunk_beside(drafts | elsewhere)
        else:
            drafts, chunk = self._drafts_for(_first_ready(batch, size, now), now), 0
        is_plain = not chunk and not any(drafts.values())
        # A step that has begun is not wasted: drafts, prompts and newcomers go in the one after.
        if begun := {sequence: [] for sequence in batch if self._has_begun(sequence)}:
            drafts, chunk = begun, 0
        plan = self.scheduler.plan(drafts, chunk, self._deferred_free)
        if is_plain and executor.may_run_ahead and len(plan.work) == len(decoding):
            plan.work = self._running_ahead(plan.work)
        for work in plan.work:
            self.scheduler.begin_step(sequence := work.sequence, work.count)
            if sequence.first_step_at is None:
                sequence.first_step_at = now
            if sequence in drafts:
                sequence.proposer.verifying(sequence.tokens, work.draft, now)
        return plan

    def _running_ahead(self, work: list[Work]) -> list[Work]:
        """Let the back end begin the next step, if it can for every sequence that goes on."""
        going_on = [each.sequence for each in work if each.sequence.goes_on]
        is_sure = self.backend.samples_on_device and not any(
            s.grammar or s.score_from or s.proposer.is_drafting or s.kind is Kind.PREFILL
            for s in going_on
        )
        if not (is_sure and self.scheduler.reserve_next(going_on)):
            return work
        return [replace(each, runs_ahead=each.sequence.goes_on) for each in work]

    def _has_begun(self, sequence: Sequence) -> bool:
        return self._ahead.get(sequence) == (len(sequence.tokens), sequence.tokens[-1])

    def _end_step(self, work: Work) -> None:
        self.scheduler.end_step(work.sequence, work.count)
        if work.sequence in self._deferred_free:
            self.remove(work.sequence)

    def _executor_of(self, sequence: Sequence) -> Executor:
        return next(executor for executor in self.executors if executor.takes(sequence))

    def _has_time_for(self, decoding: list[Sequence]) -> bool:
        by_executor: dict[Executor, list[Sequence]] = {}
        for sequence in decoding:
            by_executor.setdefault(self._executor_of(sequence), []).append(sequence)
        seconds = sum(executor.round_seconds(own) for executor, own in by_executor.items())
        return self.slo.admits(decoding, seconds)

    def _may_evict(self, counts: Counts) -> bool:
        self._awaits_tiers = bool(self.offload and not self.offload.make_way(counts))
        return not self._awaits_tiers

    def _loaded(self, offload: Offload) -> list[Sequence]:
        for sequence, length in (done := offload.poll()).items():
            self.scheduler.end_loading(sequence)
            if length > sequence.computed:
                self.mark_computed(sequence, length)
            if sequence in self._deferred_free:
                self.remove(sequence)
        return [sequence for sequence in done if sequence.tables]

    def _fair_share(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that may step: a request with many samples must not slow one with few."""
        sizes = Counter(s.request for s in self.scheduler.running if s.decodes_here)
        if (fewest := min(sizes.values(), default=0)) == max(sizes.values(), default=0):
            return decoding
        turns = turns_of(sorted(decoding, key=lambda sequence: sequence.stepped_at))
        in_order = sorted(turns, key=turns.__getitem__)
        equal_shares = sum(turn < fewest for turn in turns.values())
        return in_order[: self.slo.fair_count(in_order, equal_shares)]

    def _drafts_for(self, group: list[Sequence], now: float) -> dict[Sequence, list[int]]:
        if not group:
            return {}
        proposals = {sequence: _proposal(sequence, now) for sequence in group}
        is_alone = sum(sequence.is_active for sequence in self.scheduler.running) == 1
        share = 0.5 if self.scheduler.prompts() else inf if is_alone else 1.0
        return self.slo.drafts(proposals, now - self.committed_at, share)

    def _chunk_beside(self, drafts: dict[Sequence, list[int]]) -> int:
        most, prompts = self.scheduler.limits.chunk, self.scheduler.prompts()
        # A row attends only to its own prompt, and any of them may get the whole chunk.
        context = max(prompt.computed for prompt in prompts)
        if not drafts:
            return self.slo.chunk_rows(context, most)
        load = plain = plain_load(drafts)
        for sequence, draft in drafts.items():
            load = load.with_rows(len(draft), len(sequence.tokens))
        return self.slo.rows_within(load, context, self.slo.bound(plain), most)


def _first_ready(decoding: list[Sequence], size: int, now: float) -> list[Sequence]:
    """The `size` that have waited longest, or none while too many await their drafts."""
    ready = [s for s in decoding if not s.proposer.awaited(s.tokens, now)]
    return sorted(ready, key=lambda s: s.stepped_at)[:size] if len(ready) >= size else []


def _proposal(sequence: Sequence, now: float) -> Proposal:
    proposal = sequence.proposer.propose(sequence.tokens, now)
    if sequence.grammar and sequence.decodes_here:
        return sequence.grammar.propose(proposal)
    return proposal
