"""The router as a state machine: samples and workers' messages in, tokens and messages out.

A sample is its prompt, its parameters and its committed output. Each try at it is an attempt with
an id of its own, and whatever arrives for an attempt that is over is dropped. Preemption, failover
and migration are all a new attempt.
"""

from itertools import count, islice
from math import inf

from msgspec.structs import replace

from ...bridge.messages.attempts import (
    Failed,
    HandedOver,
    Preempted,
    Prefetched,
    PrefillDone,
    Scores,
    Stepped,
    Tokens,
)
from ...bridge.messages.base import Message, PoolName
from ...bridge.messages.membership import Deployment, Draining, Heartbeat
from ...bridge.transport import Transport
from ..errors import ApiError
from .admission import AnswerLengths, QueueLimit
from .attempts import Attempts
from .forecast import Job, cached_lengths
from .membership import Membership
from .migration import Cause, Migration, Migrations
from .placement import (
    NEEDS,
    Path,
    Placement,
    awaiting_ffn_workers,
    fetching_from,
    last_resort,
    place,
)
from .registry import WorkerRegistry, WorkerState
from .roles import RoleChange, RolePolicy
from .sample import Sample, SampleSpec

MAX_OPEN_SAMPLES = 4096
MAX_OPEN_TOKENS = 10_000_000  # In their prompts, which are held here and in a worker's queue.
MAX_REQUEST_TOKENS = 8_000_000  # Of those, so that one request leaves room for others.
STALL_SECONDS = 600.0  # Without a token, or a move of the queue that it waits in.
RECOVERY_SECONDS = 60.0  # For a lost worker to be replaced.
# A request may be what kills its workers. Two strikes make it a suspect, and suspects go one at a
# time, so that those which were only beside it are cleared.
SUSPECT_STRIKES, MAX_STRIKES, MAX_FAILOVERS = 2, 4, 16

_AT_ONCE = 32  # Placing and encoding a long prompt take a while, and tokens are waiting.


class Observer:
    """Hears what happens, for the metrics. This one ignores it."""

    def on_heartbeat(self, pool: PoolName, heartbeat: Heartbeat) -> None: ...
    def on_worker_lost(self, orderly: bool) -> None: ...
    def on_failover(self) -> None: ...
    def on_migration(self, cause: Cause) -> None: ...
    def on_role_change(self, change: RoleChange) -> None: ...


class Dispatcher:
    def __init__(
        self,
        deployment: Deployment,
        registry: WorkerRegistry,
        transport: Transport,
        observer: Observer,
        max_queue_seconds: float = inf,
        usual_path: Path | None = None,
    ) -> None:
        self.registry = registry
        self._roles = RolePolicy(registry, uses_decode_pool=usual_path != "local")
        self.membership = Membership(deployment, registry, transport, self._roles, self._fail_over)
        self._observer = observer
        self._has_prefix_cache = deployment.prefix_cache
        self._open: dict[Sample, None] = {}
        self._open_tokens = 0
        self._unplaced: dict[Sample, float] = {}  # Since when there has been no worker for it.
        self._attempts = Attempts(transport)
        self._suspect: Sample | None = None
        self._serials = count()
        self._lengths = AnswerLengths()
        self._queue_limit = QueueLimit(max_queue_seconds, self._open, self._lengths)
        self._migrations = Migrations(registry, transport, self._lengths, self._attempts.ids)
        self._lost_at = -RECOVERY_SECONDS
        self._should_place = False

    @property
    def open_samples(self) -> int:
        return len(self._open)

    @property
    def answering(self) -> int:
        return sum(bool(sample.output) for sample in self._open)

    # What the HTTP side calls.

    def check_room(self, count: int, tokens: int) -> None:
        if tokens > MAX_REQUEST_TOKENS:
            message = f"The prompts, times n, have more than {MAX_REQUEST_TOKENS} tokens."
            raise ApiError(413, message, code="request_too_large")
        if (
            len(self._open) + count > MAX_OPEN_SAMPLES
            or self._open_tokens + tokens > MAX_OPEN_TOKENS
        ):
            message = f"The server has {len(self._open)} requests open. Try again shortly."
            raise ApiError(429, message, code="overloaded")

    def submit(self, specs: list[SampleSpec], wanted: Path | None, now: float) -> list[Sample]:
        """All or none. The samples of a prompt go together, to share its prefill."""
        self.check_room(len(specs), sum(spec.weight for spec in specs))
        recovering = now - self._lost_at < RECOVERY_SECONDS
        samples: list[Sample] = []
        prompts: list[Job] = []
        placement = job = None
        serial = next(self._serials)
        for spec in specs:
            shares = bool(samples) and samples[-1].spec.prompt is spec.prompt
            if not (shares and placement and job):
                may_migrate = (
                    self._has_prefix_cache and len(specs) == 1 and not spec.sampling.grammar
                )
                job = self._job(spec, [], may_migrate)
                if not (placement := self._place(job, wanted, any_path=recovering)):
                    for sample in samples:
                        self.abort(sample, now)
                    raise _no_worker(wanted)
            prompts += [] if shares else [job]
            if not samples:
                self._queue_limit.check(placement, job, spec.priority, self._open_tokens, now)
            score_from = 1 if spec.scored else None
            sample = Sample(spec, wanted, placement, serial, now, score_from=score_from)
            samples.append(sample)
            self._open[sample] = None
            self._open_tokens += spec.weight
            self._attempts.begin(sample, None if shares else job)
        if prompts and wanted in (None, "split"):
            self._roles.count(prompts, len(samples), now)
        self.pump(now)
        return samples

    def abort(self, sample: Sample, now: float) -> None:
        """End it, in both pools. Idempotent."""
        if sample in self._open:
            self._end_attempt(sample, now)
            self._unplaced.pop(sample, None)
            self._reset_strikes(sample)
            del self._open[sample]
            self._open_tokens -= sample.spec.weight
            self._lengths.learn(sample)

    def fail_all(self, error: ApiError, now: float) -> None:
        for sample in list(self._open):
            self._fail(sample, error, now)

    # What the bridge side calls.

    def pump(self, now: float) -> bool:
        """Place and send some of what waits. True if there is more to do at once."""
        if self._should_place:
            self._place_waiting(now)
        return self._attempts.send(_AT_ONCE, now) == _AT_ONCE or self._should_place

    def hear(self, peer: str, message: Message, now: float) -> None:
        worker = self.registry.workers.get(peer)
        match message:
            case Stepped(added) if worker:
                for tokens in added:
                    worker.decode_steps += 1
                    worker.drafted += tokens.drafted
                    worker.accepted += tokens.accepted
                    worker.rejected += tokens.accepted < tokens.drafted
                    if sample := self._attempts.sample_of(tokens.id):
                        self._deliver(sample, tokens, now)
            case Heartbeat() if worker:
                worker.beat(message, now)
                self._attempts.beat(message)
                self._observer.on_heartbeat(worker.info.pool, message)
            case Draining() if worker:
                self._drain(worker, now)
            case Prefetched(id) | Preempted(id) | Failed(id) if move := self._migrations.get(id):
                self._finish_copy(move, message, now)
            case Scores() | PrefillDone() | HandedOver() | Preempted() | Failed() if worker:
                if sample := self._attempts.sample_of(message.id):
                    self._hear_of(sample, worker, message, now)
            case Prefetched() if worker:
                pass  # Its migration has been called off.
            case _:
                self.membership.hear(peer, message, now)
                self._should_place = bool(self._unplaced)  # A worker may have joined.

    def tick(self, now: float) -> None:
        """Enforce the deadlines, move roles and samples, and release the workers that drained."""
        for worker_id, reason in self.registry.overdue(now).items():
            self.membership.lose(worker_id, reason, now)
        if change := self.membership.review_roles(now):
            self._follow(change, now)
        self._evacuate(now)
        self._migrations.rebalance(reversed(self._open), now)
        self.membership.release_drained(self._open, now, is_awaited=bool(self._unplaced))
        self._should_place = bool(self._unplaced)  # A link may have healed.
        for sample in [s for s in self._open if now - s.moved_at > STALL_SECONDS]:
            message = f"The request made no progress for {STALL_SECONDS:.0f} seconds."
            self._fail(sample, ApiError(503, message, code="timeout"), now)

    def _hear_of(self, sample: Sample, worker: WorkerState, message: Message, now: float) -> None:
        assert sample.current
        match message:
            case Scores(_, position, logprobs) if position == sample.score_from:
                sample.score_from, sample.moved_at = position + len(logprobs), now
                sample.spec.listener.on_scores(message, now)
            case PrefillDone(_, cached, seconds) if not sample.output:
                sample.cached, sample.prefill_seconds = cached, seconds
                worker.prompt_tokens += len(sample.spec.prompt)
                worker.cached_tokens += cached
            case HandedOver(_, seconds):
                sample.transfer_seconds += seconds
                with sample.current.recounting():
                    sample.current.is_handed_over = True
            case Preempted():
                self._retry(sample, now)
            case Failed(_, reason, by_grammar=True):
                text = f"The schema cannot be enforced: {reason}."
                self._fail(sample, ApiError(400, text, code="invalid_json_schema"), now)
            case Failed(_, reason, unreachable=peer):
                if peer in worker.links:
                    worker.links[peer] = replace(worker.links[peer], reachable=False)
                error = ApiError(500, f"The request failed: {reason}.", code="worker_error")
                self._retry(sample, now, "a fault", error)

    def _fail_over(self, worker_id: str, reason: str, now: float, orderly: bool) -> None:
        self._lost_at = now
        self._observer.on_worker_lost(orderly)
        self._migrations.end_those_to(worker_id, now)
        text = f"Its workers were lost too often; the last: {reason}."
        for sample in self._depending_on(worker_id):
            blameless = orderly or self._attempts.is_unsent(sample)
            error = None if blameless else ApiError(503, text, code="worker_lost")
            self._retry(sample, now, "a drain" if orderly else "a lost worker", error)

    def _drain(self, worker: WorkerState, now: float) -> None:
        """What has nowhere else to go stays, for as long as the worker does."""
        self._lost_at = now
        self.membership.begin_draining(worker, self._open, now)
        self._migrations.end_those_to(worker.id, now)
        for sample in self._depending_on(worker.id):
            job = Job(sample.length, sample.spec.limit, 1)
            if not sample.is_decoding and place(self.registry, None, job):
                self._retry(sample, now, "a drain")
        self._evacuate(now)

    def _follow(self, change: RoleChange, now: float) -> None:
        """Prompts that wait for room on that worker go elsewhere.

        They hold blocks meanwhile, so two workers that had swapped pools could wait for each other.
        """
        self._observer.on_role_change(change)
        self._migrations.end_those_to(change.worker.id, now)
        for sample in self._depending_on(change.worker.id):
            has_begun = sample.current and sample.current.has_begun
            if sample.placement.kv_target is change.worker and not has_begun:
                self._retry(sample, now, "a change of role")

    def _evacuate(self, now: float) -> None:
        if any(worker.draining for worker in self.registry.workers.values()):
            for sample in self._migrations.evacuate(self._open, now):
                self._retry(sample, now, "a drain")

    def _finish_copy(self, migration: Migration, outcome: Message, now: float) -> None:
        sample, placement, migrations = migration.sample, migration.placement, self._migrations
        migrations.end(sample, now)
        if isinstance(outcome, Prefetched) and outcome.lost_source:
            migrations.cut_off(migration, now)
        if not (isinstance(outcome, Prefetched) and outcome.cached >= migration.tokens.stop):
            sample.stays = True
            if migration.source.draining:
                self._retry(sample, now, "a drain")
        elif migrations.is_still_welcome(migration) and not migrations.copies_again(migration, now):
            sample.stays |= migration.cause == "crowding"
            self._end_attempt(sample, now)
            self._observer.on_migration(migration.cause)
            sample.placement = placement
            self._attempts.begin(sample, None)

    def _depending_on(self, worker_id: str) -> list[Sample]:
        return [s for s in self._open if s.current and s.current.depends_on(worker_id)]

    # Attempts.

    def _job(self, spec: SampleSpec, output: list[int], may_migrate: bool = False) -> Job:
        tokens, workers = spec.prompt + output, list(self.registry.workers.values())
        cached = {} if spec.scored and not output else cached_lengths(tokens, spec.salt, workers)
        expected = self._lengths.expected_output(spec, len(output))
        return Job(len(tokens), spec.limit, expected, cached, may_migrate)

    def _place(self, job: Job, wanted: Path | None, any_path: bool) -> Placement | None:
        placement = place(self.registry, wanted, job)
        if not placement and wanted and any_path and (other := place(self.registry, None, job)):
            return other.because(f"{wanted} lacks a worker; {other.reason}")
        return placement or (awaiting_ffn_workers(self.registry, job) if any_path else None)

    def _place_waiting(self, now: float) -> None:
        on_trial = self._suspect is not None
        free = (s for s in self._unplaced if not (on_trial and s.strikes >= SUSPECT_STRIKES))
        turn, self._should_place = list(islice(free, _AT_ONCE)), False
        for sample in turn:
            is_suspect = sample.strikes >= SUSPECT_STRIKES
            if sample not in self._unplaced or (is_suspect and self._suspect):
                continue
            job = self._job(sample.spec, sample.output)
            placement = self._place(job, sample.wanted, any_path=True)
            if placement := placement or last_resort(self.registry, job):
                del self._unplaced[sample]
                self._suspect = sample if is_suspect else self._suspect
                if len(sample.output) <= 1:  # Later, it is here because a copy cannot be made.
                    placement = fetching_from(sample.placement.prefill_worker, placement, job)
                history = f"resumed after {sample.interruption} on {sample.placement.path}"
                sample.placement = placement.because(f"{history}; {placement.reason}")
                self._attempts.begin(sample, job)
            elif now - max(self._unplaced[sample], self._lost_at) > RECOVERY_SECONDS:
                text = "Its worker was lost, and no other has come."
                self._fail(sample, ApiError(503, text, code="worker_lost"), now)
            else:
                self._unplaced[sample] = self._unplaced.pop(sample)  # Others may fit.
                continue
            self._should_place = bool(self._unplaced)

    def _end_attempt(self, sample: Sample, now: float) -> None:
        self._migrations.end(sample, now)
        self._attempts.end(sample, now)

    def _retry(
        self, sample: Sample, now: float, cause: str = "preemption", error: ApiError | None = None
    ) -> None:
        """`error` is what the request ends with, if this has happened to it too often."""
        if sample not in self._open:  # Another sample's failure has ended it.
            return
        self._end_attempt(sample, now)
        sample.interruption = cause
        if self._suspect is sample:
            self._suspect = None
        if error:
            sample.strikes += 1
            sample.failovers += 1
            self._observer.on_failover()
            if sample.strikes >= MAX_STRIKES or sample.failovers >= MAX_FAILOVERS:
                self._fail(sample, error, now)
                return
        self._unplaced[sample], self._should_place = now, True

    def _reset_strikes(self, sample: Sample) -> None:
        sample.strikes = 0
        if self._suspect is sample:
            self._suspect, self._should_place = None, bool(self._unplaced)

    def _deliver(self, sample: Sample, arrived: Tokens, now: float) -> None:
        attempt = sample.current
        assert attempt
        if arrived.position >= sample.length:
            attempt.early[arrived.position] = arrived
        while sample.current is attempt and (tokens := attempt.early.pop(sample.length, None)):
            # A first token that a prefill worker picks says nothing of what happens in decode.
            if sample.strikes and (attempt.is_prefilled or not attempt.placement.kv_target):
                self._reset_strikes(sample)
            if not attempt.is_prefilled:
                with attempt.recounting():
                    attempt.has_begun = attempt.is_prefilled = True
            sample.output += tokens.tokens
            sample.moved_at = now
            if tokens.finish:
                self.abort(sample, now)
            sample.spec.listener.on_tokens(tokens, now)

    def _fail(self, sample: Sample, error: ApiError, now: float) -> None:
        if sample in self._open:
            self.abort(sample, now)
            sample.spec.listener.on_error(error)


def _no_worker(wanted: Path | None) -> ApiError:
    needs = f"The {wanted} path needs {NEEDS[wanted]}" if wanted else "A worker must hold the model"
    return ApiError(503, f"{needs}, and there is none.", code="no_worker")
