"""The router as a state machine: requests and workers' messages in, tokens and orders out.

A request is its prompt, its parameters and its committed output. Each try at it is an attempt with
an id of its own, and whatever arrives for an attempt that is over is dropped.
"""

import logging
import secrets
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from ..bridge.links import Post
from ..bridge.membership import Roster
from ..bridge.messages import (
    Abort,
    Attempt,
    Deployment,
    Failed,
    HandedOver,
    Heartbeat,
    Hello,
    Join,
    Joined,
    Left,
    Message,
    Preempted,
    PromptRead,
    Refused,
    Sampling,
    Scores,
    Stepped,
    Tokens,
    Welcome,
)
from .errors import ApiError
from .metrics import Metrics
from .routing import NEEDS, Path, Placement, place

log = logging.getLogger(__name__)

MAX_REQUESTS = 4096  # Samples that are open at once.
MAX_OPEN_TOKENS = 8_000_000  # In their prompts, which are held here and in a worker's queue.
STALL_SECONDS = 600.0  # Without a token. A long prompt behind others on a CPU can take minutes.

_SENDS_AT_ONCE = 32  # Encoding a long prompt takes a while, and tokens are waiting.


class Listener(Protocol):
    """Hears a request's scores, then its tokens, in order, and at most one end."""

    def on_scores(self, scores: Scores, now: float) -> None: ...
    def on_tokens(self, tokens: Tokens, now: float) -> None: ...
    def on_error(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class Ask:
    """One sample of one prompt."""

    prompt: list[int]
    limit: int
    sampling: Sampling
    listener: Listener
    scored: bool = False
    salt: str = ""

    @property
    def weight(self) -> int:
        """About what it takes to hold, in tokens."""
        sampling = self.sampling
        return len(self.prompt) + len(sampling.logit_bias) + len(sampling.grammar or "") // 32


@dataclass(eq=False)
class Request:
    ask: Ask
    placement: Placement
    moved_at: float
    output: list[int] = field(default_factory=list)
    score_from: int | None = None
    cached: int = 0
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0

    attempt: str = ""
    handed_over: bool = False
    early: dict[int, Tokens] = field(default_factory=dict)  # Two pools' tokens can cross.

    @property
    def length(self) -> int:
        return len(self.ask.prompt) + len(self.output)

    def depends_on(self, worker: str) -> bool:
        """A lost drafter costs only speed, and a prefill worker that has handed over, nothing."""
        placement = self.placement
        if worker == placement.prefill.id:
            return not self.handed_over
        return placement.path == "split" and worker in placement.workers

    def as_attempt(self) -> Attempt:
        ask = self.ask
        return Attempt(
            self.attempt,
            ask.prompt + self.output,
            ask.limit,
            ask.sampling,
            len(ask.prompt),
            None if self.output else self.score_from,
            ask.salt,
        )


class Dispatcher:
    def __init__(
        self, deployment: Deployment, roster: Roster, post: Post, metrics: Metrics
    ) -> None:
        self.roster = roster
        self.metrics = metrics
        self.load: Counter[str] = Counter()  # Requests, by worker.
        self._deployment = deployment
        self._post = post
        self._requests: dict[str, Request] = {}  # By attempt.
        self._unsent: dict[str, Request] = {}  # They wait for room on their worker's link.
        self._open_tokens = 0

    def check_room(self, requests: int, tokens: int) -> None:
        if tokens > MAX_OPEN_TOKENS:
            message = f"The prompts, times n, have more than {MAX_OPEN_TOKENS} tokens."
            raise ApiError(413, message, code="request_too_large")
        if (
            len(self._requests) + requests > MAX_REQUESTS
            or self._open_tokens + tokens > MAX_OPEN_TOKENS
        ):
            message = f"The server has {len(self._requests)} requests open. Try again shortly."
            raise ApiError(429, message, code="overloaded")

    def submit(self, asks: list[Ask], path: Path | None, now: float) -> list[Request]:
        """All or none, on one path. The samples of a prompt go together, to share its reading."""
        self.check_room(len(asks), sum(ask.weight for ask in asks))
        requests: list[Request] = []
        for ask in asks:
            last = requests[-1] if requests else None
            if last and last.ask.prompt is ask.prompt:
                placement = last.placement
            else:
                placement = self._place(last.placement.path if last else path)
            requests.append(Request(ask, placement, now, score_from=1 if ask.scored else None))
            self._begin(requests[-1])
        self.pump(now)
        return requests

    def pump(self, now: float) -> None:
        """Send the attempts that there is room for."""
        ready = (r for r in self._unsent.values() if self._post.has_room(r.placement.prefill.id))
        for request in list(islice(ready, _SENDS_AT_ONCE)):
            del self._unsent[request.attempt]
            placement = request.placement
            self._post.send(placement.prefill.id, placement.generate(request.as_attempt()), now)

    def abort(self, request: Request, now: float) -> None:
        """End its attempt, in both pools. Idempotent."""
        if not self._requests.pop(request.attempt, None):
            return
        self._open_tokens -= request.ask.weight
        self.load -= Counter(request.placement.workers)
        if not self._unsent.pop(request.attempt, None):
            for worker in request.placement.workers:
                self._post.send(worker, Abort(request.attempt), now)

    def fail_all(self, error: ApiError, now: float) -> None:
        for request in list(self._requests.values()):
            self._fail(request, error, now)

    def hear(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Hello():
                self._answer_stranger(peer, Welcome(self._deployment), now)
            case Join(_, deployment) if deployment != self._deployment:
                self.hear(peer, Hello(), now)
            case Join(offer) if reason := self.roster.objection(offer):
                log.warning("Turned %r away: %s.", peer, reason)
                self._answer_stranger(peer, Refused(reason), now)
            case Join(offer):
                self.roster.join(peer, offer, now)
                self._post.send(peer, Joined(), now)
            case _ if peer not in self.roster.members:
                self._post.drop(peer)
            case Heartbeat():
                self.roster.beat(peer, message, now)
                self.metrics.count_work(self.roster.members[peer].offer.pool, message.counts)
            case Left():
                self.lose(peer, "it stopped", now)
            case Stepped(added):
                for tokens in added:
                    if request := self._requests.get(tokens.id):
                        self._deliver(request, tokens, now)
            case Preempted(id) if request := self._requests.get(id):
                self._retry(request, now)
            case Failed(id) if request := self._requests.get(id):
                self._fail(request, _error_of(message), now)
            case Scores(id, position, logprobs) if request := self._requests.get(id):
                if position == request.score_from:
                    request.score_from, request.moved_at = position + len(logprobs), now
                    request.ask.listener.on_scores(message, now)
            case PromptRead(id, cached, seconds) if request := self._requests.get(id):
                request.cached, request.prefill_seconds = cached, seconds
            case HandedOver(id, seconds) if request := self._requests.get(id):
                request.handed_over = True
                request.transfer_seconds += seconds
            case _:
                pass  # For an attempt that is over.

    def lose(self, worker: str, reason: str, now: float) -> None:
        self._post.drop(worker)
        if not (member := self.roster.members.pop(worker, None)):
            return
        log.warning("Lost %r: %s.", worker, reason)
        for other in self.roster.members:
            self._post.send(other, Left(worker), now)
        error = ApiError(
            503, f"The {member.offer.pool} worker was lost: {reason}.", code="worker_lost"
        )
        for request in [r for r in self._requests.values() if r.depends_on(worker)]:
            self._fail(request, error, now)

    def tick(self, now: float) -> None:
        """Enforce the deadlines."""
        for worker, reason in self.roster.overdue(now).items():
            self.lose(worker, reason, now)
        for request in [r for r in self._requests.values() if now - r.moved_at > STALL_SECONDS]:
            message = f"The request made no progress for {STALL_SECONDS:.0f} seconds."
            self._fail(request, ApiError(503, message, code="timeout"), now)

    def _answer_stranger(self, peer: str, answer: Message, now: float) -> None:
        self._post.send(peer, answer, now)
        self.lose(peer, "it started again", now)

    def _place(self, path: Path | None) -> Placement:
        if placement := place(self.roster, path, self.load):
            return placement
        if path is None or not self.roster.pool("prefill"):
            raise ApiError(503, "No prefill worker has joined.", code="no_worker")
        message = f"The {path} path needs {NEEDS[path]}, and none has joined."
        raise ApiError(503, message, code="no_worker")

    def _begin(self, request: Request) -> None:
        request.attempt, request.handed_over = secrets.token_hex(8), False
        request.early.clear()
        self._requests[request.attempt] = self._unsent[request.attempt] = request
        self._open_tokens += request.ask.weight
        self.load.update(request.placement.workers)

    def _retry(self, request: Request, now: float) -> None:
        self.abort(request, now)
        try:
            request.placement = self._place(request.placement.path)
        except ApiError as error:
            request.ask.listener.on_error(error)
        else:
            self._begin(request)
            self.pump(now)

    def _deliver(self, request: Request, arrived: Tokens, now: float) -> None:
        if arrived.position >= request.length:
            request.early[arrived.position] = arrived
        while request.attempt in self._requests and (
            tokens := request.early.pop(request.length, None)
        ):
            request.output += tokens.tokens
            request.moved_at = now
            if tokens.finish:
                self.abort(request, now)
            request.ask.listener.on_tokens(tokens, now)

    def _fail(self, request: Request, error: ApiError, now: float) -> None:
        if request.attempt in self._requests:  # Another sample's failure may have ended it.
            self.abort(request, now)
            request.ask.listener.on_error(error)


def _error_of(failed: Failed) -> ApiError:
    if failed.by_grammar:
        message = f"The schema cannot be enforced: {failed.reason}."
        return ApiError(400, message, code="invalid_json_schema")
    return ApiError(500, f"The request failed: {failed.reason}.", code="worker_error")
