"""The router as a state machine: requests and workers' messages in, tokens and orders out.

A request is its prompt, its parameters and its committed output. Each try at it is an attempt with
an id of its own, and whatever arrives for an attempt that is over is dropped. Preemption, failover
and draining are all a new attempt.
"""

import logging
import secrets
from collections import defaultdict
from itertools import count, islice
from math import inf

from msgspec.structs import replace

from ..bridge.links import Post
from ..bridge.membership import Member, Roster
from ..bridge.messages import (
    Abort,
    Deployment,
    Draining,
    Failed,
    HandedOver,
    Heartbeat,
    Hello,
    Join,
    Joined,
    Left,
    Message,
    Offer,
    Peers,
    Preempted,
    PromptRead,
    Refused,
    Scores,
    Stepped,
    Tokens,
    Welcome,
)
from .admission import AnswerLengths, OpenPrompts, QueueLimit
from .errors import ApiError
from .forecast import Job, Load, cached_lengths
from .metrics import Metrics
from .request import Ask, Request, Try
from .routing import NEEDS, Path, Placement, last_resort, place
from .units import Promises, held_share

log = logging.getLogger(__name__)

MAX_REQUESTS = 4096  # Samples that are open at once.
MAX_OPEN_TOKENS = 10_000_000  # In their prompts, which are held here and in a worker's queue.
MAX_REQUEST_TOKENS = 8_000_000  # Of those, so that one request leaves room for others.
STALL_SECONDS = 600.0  # Without a token, or a move of the queue that it waits in.
RECOVERY_SECONDS = 60.0  # For a lost worker to be replaced.
# A request may be what kills its workers. Two strikes make it a suspect, and suspects go one at a
# time, so that those which were only beside it are cleared.
SUSPECT_STRIKES, MAX_STRIKES, MAX_FAILOVERS = 2, 4, 16

_AT_ONCE = 32  # Placing and encoding a long prompt take a while, and tokens are waiting.


class Dispatcher:
    def __init__(
        self,
        deployment: Deployment,
        roster: Roster,
        post: Post,
        metrics: Metrics,
        max_queue_seconds: float = inf,
    ) -> None:
        self.roster = roster
        self.metrics = metrics
        self.loads: defaultdict[str, Load] = defaultdict(Load)
        self._deployment = deployment
        self._post = post
        self._open: dict[Request, None] = {}
        self._open_tokens = 0
        self._unplaced: dict[Request, float] = {}  # Since when there has been no worker for it.
        self._tries: dict[str, Request] = {}
        self._unsent: dict[str, Try] = {}  # They wait for room on their reader's link.
        self._suspect: Request | None = None
        self._ids = (f"{boot}{n:x}" for boot in [secrets.token_hex(4)] for n in count())
        self._serials = count()
        self._lengths = AnswerLengths()
        self._prompts = OpenPrompts()
        self._queue_limit = QueueLimit(max_queue_seconds, self._open, self._lengths)
        self._lost_at = -RECOVERY_SECONDS
        self._should_place = False
        self._promises = Promises()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    @property
    def answering(self) -> int:
        return sum(bool(request.output) for request in self._open)

    # What the HTTP side calls.

    def check_room(self, requests: int, tokens: int) -> None:
        if tokens > MAX_REQUEST_TOKENS:
            message = f"The prompts, times n, have more than {MAX_REQUEST_TOKENS} tokens."
            raise ApiError(413, message, code="request_too_large")
        if (
            len(self._open) + requests > MAX_REQUESTS
            or self._open_tokens + tokens > MAX_OPEN_TOKENS
        ):
            message = f"The server has {len(self._open)} requests open. Try again shortly."
            raise ApiError(429, message, code="overloaded")

    def submit(self, asks: list[Ask], wanted: Path | None, now: float) -> list[Request]:
        """All or none. The samples of a prompt go together, to share its reading."""
        self.check_room(len(asks), sum(ask.weight for ask in asks))
        recovering = now - self._lost_at < RECOVERY_SECONDS
        requests: list[Request] = []
        placement = job = None
        serial = next(self._serials)
        for ask in asks:
            shares = bool(requests) and requests[-1].ask.prompt is ask.prompt
            if not (shares and placement and job):
                job = self._job(ask, [])
                if not (placement := self._place(job, wanted, any_path=recovering)):
                    for request in requests:
                        self.abort(request, now)
                    raise _no_worker(wanted)
            if not requests:
                self._queue_limit.check(placement, job, ask.priority, self._open_tokens, now)
            score_from = 1 if ask.scored else None
            request = Request(ask, wanted, placement, serial, now, score_from=score_from)
            requests.append(request)
            self._open[request] = None
            self._open_tokens += ask.weight
            self._begin(request, placement, None if shares else job)
        self.pump(now)
        return requests

    def abort(self, request: Request, now: float) -> None:
        """End it, in both pools. Idempotent."""
        if request in self._open:
            self._end_try(request, now)
            self._unplaced.pop(request, None)
            self._clear(request)
            del self._open[request]
            self._open_tokens -= request.ask.weight
            self._lengths.learn(request)

    def fail_all(self, error: ApiError, now: float) -> None:
        for request in list(self._open):
            self._fail(request, error, now)

    # What the bridge side calls.

    def pump(self, now: float) -> bool:
        """Place and send some of what waits. True if there is more to do at once."""
        if self._should_place:
            self._place_waiting(now)
        ready = (t for t in self._unsent.values() if self._post.has_room(t.placement.reader.id))
        sendable = list(islice(ready, _AT_ONCE))
        for attempt in sendable:
            del self._unsent[attempt.id]
            order = attempt.placement.generate(self._tries[attempt.id].as_attempt(attempt.id))
            self._post.send(attempt.placement.reader.id, order, now)
        return self._should_place or len(sendable) == _AT_ONCE

    def hear(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Hello():
                self._answer_stranger(peer, Welcome(self._deployment), now)
            case Join(_, deployment) if deployment != self._deployment:
                self.hear(peer, Hello(), now)
            case Join(offer) if reason := self.roster.objection(offer):
                log.warning("Turned %r away: %s.", peer, reason)
                self._answer_stranger(peer, Refused(reason), now)
            case Join(offer) if peer not in self.roster.members:
                self._join(peer, offer, now)
            case _ if member := self.roster.members.get(peer):
                self._hear_member(member, message, now)
            case _:
                self._post.drop(peer)

    def lose(self, worker: str, reason: str, now: float, *, orderly: bool = False) -> None:
        self._post.drop(worker)
        if not self.roster.members.pop(worker, None):
            return
        log.log(logging.INFO if orderly else logging.WARNING, "Lost %r: %s.", worker, reason)
        self._lost_at = now
        self.metrics.workers_lost.inc(not orderly)
        for other in self.roster.members:
            self._post.send(other, Left(worker), now)
        error = ApiError(
            503, f"Its workers were lost too often; the last: {reason}.", code="worker_lost"
        )
        for request in self._depending_on(worker):
            blameless = orderly or (request.current and request.current.id in self._unsent)
            self._retry(request, now, None if blameless else error)
        self.loads.pop(worker, None)
        self._roster_changed(now)
        decoders = self.roster.pool("decode")
        if 0 < held_share(decoders) < 1 and (move := self._promises.next_move(decoders, now)):
            self._post.send(move[0].id, Welcome(self._deployment, move[1]), now)
            self.lose(move[0].id, "it is to hold other feed-forward weights", now, orderly=True)

    def tick(self, now: float) -> None:
        """Enforce the deadlines."""
        for worker, reason in self.roster.overdue(now).items():
            self.lose(worker, reason, now)
        self._should_place = bool(self._unplaced)  # A link may have healed.
        for request in [r for r in self._open if now - r.moved_at > STALL_SECONDS]:
            message = f"The request made no progress for {STALL_SECONDS:.0f} seconds."
            self._fail(request, ApiError(503, message, code="timeout"), now)

    def _hear_member(self, member: Member, message: Message, now: float) -> None:
        match message:
            case Stepped(added):
                for tokens in added:
                    member.drafted += tokens.drafted
                    member.accepted += tokens.accepted
                    member.rejected += tokens.accepted < tokens.drafted
                    if request := self._tries.get(tokens.id):
                        self._deliver(request, tokens, now)
            case Heartbeat():
                member.beat(message, now)
                self._count_unread(message.unread)
                self._extend_deadlines([*message.queued, *message.unread])
                self.metrics.count_work(member.offer.pool, message.counts)
                self.metrics.count_experts(message.expert_rows)
            case Draining():
                self._drain(member, now)
            case Left():
                self.lose(member.id, "it stopped", now, orderly=True)
            case Scores(id) | PromptRead(id) | HandedOver(id) | Preempted(id) | Failed(id):
                if request := self._tries.get(id):
                    self._hear_of(request, member, message, now)
            case _:
                pass

    def _hear_of(self, request: Request, member: Member, message: Message, now: float) -> None:
        assert request.current
        match message:
            case Scores(_, position, logprobs) if position == request.score_from:
                request.score_from, request.moved_at = position + len(logprobs), now
                request.ask.listener.on_scores(message, now)
            case PromptRead(_, cached, seconds) if not request.output:
                request.cached, request.prefill_seconds = cached, seconds
                member.prompt_tokens += len(request.ask.prompt)
                member.cached_tokens += cached
            case HandedOver(_, seconds):
                request.transfer_seconds += seconds
                self._count(request.current, -1)
                request.current.is_handed_over = True
                self._count(request.current, 1)
            case Preempted():
                self._retry(request, now)
            case Failed(_, reason, by_grammar=True):
                text = f"The schema cannot be enforced: {reason}."
                self._fail(request, ApiError(400, text, code="invalid_json_schema"), now)
            case Failed(_, reason, unreachable=peer):
                if peer in member.links:
                    member.links[peer] = replace(member.links[peer], reachable=False)
                error = ApiError(500, f"The request failed: {reason}.", code="worker_error")
                self._retry(request, now, error)
            case _:
                pass

    def _join(self, peer: str, offer: Offer, now: float) -> None:
        others = self.roster.pool("decode")
        if (
            offer.feeds
            and (first := self._promises.better_start(offer.feeds, others, now)) is not None
        ):
            self._answer_stranger(peer, Welcome(self._deployment, first), now)
            return
        self.roster.join(peer, offer, now)
        self._post.send(peer, Joined(), now)
        self._roster_changed(now)

    def _answer_stranger(self, peer: str, answer: Message, now: float) -> None:
        self._post.send(peer, answer, now)
        self.lose(peer, "it started again", now)

    def _roster_changed(self, now: float) -> None:
        peers = Peers([member.peer for member in self.roster.pool("decode")])
        for member in self.roster.pool("prefill"):
            self._post.send(member.id, peers, now)
        self._should_place = bool(self._unplaced)

    def _drain(self, member: Member, now: float) -> None:
        """What has nowhere else to go stays, for as long as the worker does."""
        member.draining, self._lost_at = True, now
        for request in self._depending_on(member.id):
            if self._place(Job(request.length, request.ask.limit, 1), None, any_path=True):
                self._retry(request, now)
        self._roster_changed(now)
        self._post.send(member.id, Draining(), now)

    def _depending_on(self, worker: str) -> list[Request]:
        return [r for r in self._open if r.current and r.current.depends_on(worker)]

    # Attempts.

    def _job(self, ask: Ask, output: list[int]) -> Job:
        tokens, members = ask.prompt + output, list(self.roster.members.values())
        cached = {} if ask.scored and not output else cached_lengths(tokens, ask.salt, members)
        return Job(len(tokens), ask.limit, self._lengths.still_to_write(ask, len(output)), cached)

    def _place(self, job: Job, wanted: Path | None, any_path: bool) -> Placement | None:
        placement = place(self.roster, wanted, job, self.loads)
        if not placement and wanted and any_path:
            return place(self.roster, None, job, self.loads)
        return placement

    def _place_waiting(self, now: float) -> None:
        on_trial = self._suspect is not None
        free = (r for r in self._unplaced if not (on_trial and r.strikes >= SUSPECT_STRIKES))
        turn, self._should_place = list(islice(free, _AT_ONCE)), False
        for request in turn:
            is_suspect = request.strikes >= SUSPECT_STRIKES
            if request not in self._unplaced or (is_suspect and self._suspect):
                continue
            job = self._job(request.ask, request.output)
            placement = self._place(job, request.wanted, any_path=True)
            if placement := placement or last_resort(self.roster, job, self.loads):
                del self._unplaced[request]
                self._suspect = request if is_suspect else self._suspect
                self._begin(request, placement, job)
            elif now - max(self._unplaced[request], self._lost_at) > RECOVERY_SECONDS:
                text = "Its worker was lost, and no other has come."
                self._fail(request, ApiError(503, text, code="worker_lost"), now)
            else:
                self._unplaced[request] = self._unplaced.pop(request)  # Others may fit.
                continue
            self._should_place = bool(self._unplaced)

    def _begin(self, request: Request, placement: Placement, job: Job | None) -> None:
        """With no job, another sample reads its prompt."""
        attempt = request.current = Try(next(self._ids), placement)
        if job:
            attempt.shared = self._prompts.add(request.ask, attempt)
            uncached = job.new_to(placement.lender or placement.reader)
            attempt.unread = min(uncached, job.length - attempt.shared)
            attempt.awaited = job.new_to(placement.decoder) if placement.decoder else 0
        self._tries[attempt.id], self._unsent[attempt.id] = request, attempt
        self._count(attempt, 1)

    def _count(self, attempt: Try, sign: int) -> None:
        """Add it to its workers' loads as it stands, or take it off."""
        placement = attempt.placement

        def load(member: Member) -> Load:
            return self.loads[member.id] if self.roster.members.get(member.id) is member else Load()

        reader, writer = load(placement.reader), load(placement.writer)
        writer.requests += sign
        writer.decoding += sign
        if placement.drafter:
            load(placement.drafter).requests += sign
        for feeder in placement.feeders:
            load(feeder).requests += sign
            load(feeder).fed += sign
        if placement.decoder and not attempt.is_handed_over:
            reader.requests += sign
            writer.awaited += sign * attempt.awaited
        if not attempt.is_read:
            reader.prompts += sign
            reader.unread += sign * attempt.unread

    def _count_unread(self, unread: dict[str, int]) -> None:
        for id, tokens in unread.items():
            if (request := self._tries.get(id)) and (attempt := request.current):
                self._count(attempt, -1)
                attempt.unread = tokens
                self._count(attempt, 1)

    def _extend_deadlines(self, queued: list[str]) -> None:
        """Waiting in a queue that moves counts as progress."""
        for id in queued:
            if (request := self._tries.get(id)) and (attempt := request.current):
                reader, writer = attempt.placement.reader, attempt.placement.writer
                request.moved_at = max(request.moved_at, reader.worked_at, writer.worked_at)

    def _end_try(self, request: Request, now: float) -> None:
        attempt, request.current = request.current, None
        if attempt:
            del self._tries[attempt.id]
            self._prompts.discard(attempt)
            self._count(attempt, -1)
            if not self._unsent.pop(attempt.id, None):
                for worker in attempt.placement.workers:
                    self._post.send(worker, Abort(attempt.id), now)

    def _retry(self, request: Request, now: float, error: ApiError | None = None) -> None:
        """`error` is what the request ends with, if this has happened to it too often."""
        if request not in self._open:  # Another sample's failure has ended it.
            return
        self._end_try(request, now)
        if self._suspect is request:
            self._suspect = None
        if error:
            request.strikes += 1
            request.failovers += 1
            self.metrics.failovers.inc()
            if request.strikes >= MAX_STRIKES or request.failovers >= MAX_FAILOVERS:
                self._fail(request, error, now)
                return
        self._unplaced[request], self._should_place = now, True

    def _clear(self, request: Request) -> None:
        request.strikes = 0
        if self._suspect is request:
            self._suspect, self._should_place = None, bool(self._unplaced)

    def _deliver(self, request: Request, arrived: Tokens, now: float) -> None:
        attempt = request.current
        assert attempt
        if arrived.position >= request.length:
            attempt.early[arrived.position] = arrived
        while request.current is attempt and (tokens := attempt.early.pop(request.length, None)):
            # A first token that a prefill worker picks says nothing of what happens in decode.
            if request.strikes and (attempt.is_read or not attempt.placement.decoder):
                self._clear(request)
            if not attempt.is_read:
                self._count(attempt, -1)
                attempt.is_read = True
                self._count(attempt, 1)
            request.output += tokens.tokens
            request.moved_at = now
            if tokens.finish:
                self.abort(request, now)
            request.ask.listener.on_tokens(tokens, now)

    def _fail(self, request: Request, error: ApiError, now: float) -> None:
        if request in self._open:
            self.abort(request, now)
            request.ask.listener.on_error(error)


def _no_worker(wanted: Path | None) -> ApiError:
    needs = f"The {wanted} path needs {NEEDS[wanted]}" if wanted else "A worker must hold the model"
    return ApiError(503, f"{needs}, and there is none.", code="no_worker")
