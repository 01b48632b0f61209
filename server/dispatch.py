"""The router as a state machine: requests and workers' messages in, tokens and orders out.

A request is its prompt, its parameters and its committed output. Each try at it is an attempt with
an id of its own, and whatever arrives for an attempt that is over is dropped.
"""

import logging
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from ..bridge.links import Post
from ..bridge.membership import Roster
from ..bridge.messages import (
    Abort,
    Attempt,
    Deployment,
    Failed,
    Heartbeat,
    Hello,
    Join,
    Joined,
    Left,
    Message,
    Preempted,
    Refused,
    Sampling,
    Tokens,
    Welcome,
)
from .errors import ApiError
from .metrics import Metrics
from .routing import NEEDS, Path, Placement, place

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024  # Open at once. Each holds its prompt, here and in a worker's queue.
STALL_SECONDS = 600.0  # Without a token. A long prompt behind others on a CPU can take minutes.


class Listener(Protocol):
    """Hears a request's tokens in order, and at most one end."""

    def on_tokens(self, tokens: Tokens, now: float) -> None: ...
    def on_error(self, error: ApiError) -> None: ...


@dataclass(eq=False)
class Request:
    tokens: list[int]
    limit: int
    sampling: Sampling
    listener: Listener
    placement: Placement
    moved_at: float
    attempt: str = ""
    prompt_length: int = 0  # Of this attempt.
    early: dict[int, Tokens] = field(default_factory=dict)  # Two pools' tokens can cross.

    def depends_on(self, worker: str) -> bool:
        """A lost drafter costs only speed, and a prefill worker that has handed over, nothing."""
        placement = self.placement
        if placement.path != "split":
            return worker == placement.prefill.id
        handed_over = len(self.tokens) > self.prompt_length + 1
        return worker in placement.workers and not (handed_over and worker == placement.prefill.id)


class Dispatcher:
    def __init__(
        self, deployment: Deployment, roster: Roster, post: Post, metrics: Metrics
    ) -> None:
        self.roster = roster
        self._deployment = deployment
        self._post = post
        self._metrics = metrics
        self._requests: dict[str, Request] = {}  # By attempt.
        self.load: Counter[str] = Counter()  # Requests, by worker.

    def submit(
        self,
        prompt: list[int],
        limit: int,
        sampling: Sampling,
        path: Path | None,
        listener: Listener,
        now: float,
    ) -> Request:
        if len(self._requests) >= MAX_REQUESTS:
            message = f"The server has {MAX_REQUESTS} requests open. Try again shortly."
            raise ApiError(429, message, code="overloaded")
        request = Request(list(prompt), limit, sampling, listener, self._place(path), now)
        self._begin(request, now)
        return request

    def abort(self, request: Request, now: float) -> None:
        """End its attempt, in both pools. Idempotent."""
        if self._requests.pop(request.attempt, None):
            self.load -= Counter(request.placement.workers)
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
                self._metrics.count_work(self.roster.members[peer].offer.pool, message.counts)
            case Left():
                self.lose(peer, "it stopped", now)
            case Tokens(id) if request := self._requests.get(id):
                self._deliver(request, message, now)
            case Preempted(id) if request := self._requests.get(id):
                self._retry(request, now)
            case Failed(id, reason) if request := self._requests.get(id):
                error = ApiError(500, f"The request failed: {reason}.", code="worker_error")
                self._fail(request, error, now)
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

    def _begin(self, request: Request, now: float) -> None:
        request.attempt = secrets.token_hex(8)
        request.prompt_length = len(request.tokens)
        request.early.clear()
        self._requests[request.attempt] = request
        self.load.update(request.placement.workers)
        attempt = Attempt(request.attempt, list(request.tokens), request.limit, request.sampling)
        self._post.send(request.placement.prefill.id, request.placement.generate(attempt), now)

    def _retry(self, request: Request, now: float) -> None:
        self.abort(request, now)
        try:
            request.placement = self._place(request.placement.path)
        except ApiError as error:
            request.listener.on_error(error)
        else:
            self._begin(request, now)

    def _deliver(self, request: Request, arrived: Tokens, now: float) -> None:
        if arrived.position >= len(request.tokens):
            request.early[arrived.position] = arrived
        while request.attempt in self._requests and (
            tokens := request.early.pop(len(request.tokens), None)
        ):
            request.tokens += tokens.tokens
            request.moved_at = now
            if tokens.finish:
                self.abort(request, now)
            request.listener.on_tokens(tokens, now)

    def _fail(self, request: Request, error: ApiError, now: float) -> None:
        self.abort(request, now)
        request.listener.on_error(error)
