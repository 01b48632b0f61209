"""Clients, a clock and a network, around the real `Dispatcher` and `Worker`s."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import count
from math import ceil, inf

from ...bench.load import Workload
from ...bench.trace import Request
from ...bridge.messages.attempts import Peer, Sampling, Scores, Tokens
from ...bridge.messages.base import HEARTBEAT_SECONDS, Message
from ...bridge.messages.kv import KvChunk
from ...bridge.messages.membership import (
    Deployment,
    FfnShards,
    Join,
    ModelName,
    Speed,
    StageInfo,
    Tuning,
    WorkerInfo,
)
from ...decode.role import DECODE
from ...engine.executors.base import Task
from ...prefill.role import PREFILL
from ...server.errors import ApiError
from ...server.routing.dispatcher import Dispatcher, Observer
from ...server.routing.registry import WorkerRegistry
from ...server.routing.sample import SampleSpec
from ...worker.free_role import either_pool
from ...worker.models import Models
from ...worker.pool import Pool
from ...worker.worker import ROUTER, Worker
from ..errors import PlanError
from ..hardware.machines import Machine
from ..layout import Layout
from ..question import Question
from ..transports import kv_bandwidth
from .engine import BLOCK_TOKENS, Rounds, SimulatedEngine

_HOLD_TARGET = "target", "attention", "prompts"
_IDENTITY = {"weights": "planned"}
_DEPLOYMENT = Deployment(ModelName("planned", None), "none", None, None, prefix_cache=False)


@dataclass(eq=False)
class SimulatedRequest:
    """A request, and what its user saw."""

    request: Request
    _rounds: dict[str, Rounds]
    _on_end: Callable[[], None]
    sent: float = 0.0
    first_at: float | None = None
    last_at: float = 0.0
    tokens: int = 0
    gaps: list[tuple[float, int]] = field(default_factory=list)  # Each, and how many in a row.

    def on_tokens(self, tokens: Tokens, now: float) -> None:
        rounds = self._rounds.pop(tokens.id)
        if self.first_at is None:
            self.first_at = rounds.first_at
        else:
            self.gaps += (rounds.first_at - self.last_at, 1), (rounds.spacing, rounds.number - 1)
        self.tokens, self.last_at = self.tokens + len(tokens.tokens), now
        if tokens.finish:
            self._on_end()

    def on_scores(self, scores: Scores, now: float) -> None:
        """No request asks for any."""

    def on_error(self, error: ApiError) -> None:
        raise error


@dataclass
class _Port:
    """One process's transport."""

    send: Callable[[str, Message, float], None]
    bandwidth: Callable[[str], float | None]
    has_room: Callable[[str], bool] = lambda _: True
    dial: Callable[[Peer], None] = lambda _: None
    drop: Callable[[str], None] = lambda _: None


@dataclass(eq=False)
class _Node:
    worker: Worker
    engine: SimulatedEngine
    is_stepping: bool = False
    first_step_ends: float = 0.0  # Of its last stride. KV has been leaving since.


class Simulation:
    """With a `stride` above 1, up to so many like steps are taken as one.

    `layout` may stand for a larger `whole`, whose KV transport and proportions it then has.
    """

    def __init__(
        self, question: Question, layout: Layout, stride: int = 1, whole: Layout | None = None
    ) -> None:
        whole = whole or layout
        self._question, self._layout, self._stride = question, layout, stride
        self._kv_bandwidth = kv_bandwidth(question, whole)
        self._sharers = whole.prefill_workers / max(1, whole.decode_workers)
        self._now, self._beat_at, self._serials = 0.0, -inf, count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._arrivals: list[float] = []  # Those to come, the next last.
        self._rounds: dict[str, Rounds] = {}
        self._link_free_at = defaultdict[str, float](float)  # By the worker that it leads to.
        self._nodes: dict[str, _Node] = {}  # Drafters and FFN workers are only in the cost model.
        self.role_changes: list[float] = []  # When each came.
        observer = Observer()
        observer.on_role_change = lambda change: self.role_changes.append(self._now)
        registry = WorkerRegistry(_IDENTITY, _IDENTITY, Tuning(layout.tbt_target))
        self._router = Dispatcher(_DEPLOYMENT, registry, self._port(ROUTER), observer)
        for pool, (machine, workers) in zip((PREFILL, DECODE), layout.pools, strict=False):
            own = either_pool(PREFILL, DECODE) if layout.free_roles else pool
            for index in range(workers):
                self._join(f"{pool.name}-{index}", own, machine)

    def run(self, load: Workload) -> list[SimulatedRequest]:
        def send_next() -> None:
            if load.concurrency and (call := next(unsent, None)):
                self._at(self._now, self._arrive, call)

        calls = [SimulatedRequest(each, self._rounds, send_next) for each in load.requests]
        unsent = iter(calls)
        for _ in range(load.concurrency or 0):
            send_next()
        if not load.concurrency:
            self._arrivals = sorted((each.arrival for each in load.requests), reverse=True)
            for call in calls:
                self._at(call.request.arrival, self._arrive, call)
        while self._events:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
        return calls

    def _at(self, time: float, happen: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._serials), partial(happen, *arguments)))

    def _join(self, name: str, pool: Pool, machine: Machine) -> None:
        if machine.holds in _HOLD_TARGET:
            engine = SimulatedEngine(self._question, self._layout, machine)
            worker = Worker(name, self._port(name), Models(engine, None), pool.role)
            engine.executors[:0] = [engine.remote] * (self._layout.path == "attention")
            engine.rounds = self._rounds
            self._nodes[name] = _Node(worker, engine)
        info = _info_of(self._question, pool, machine)
        self._router.hear(name, Join(info, _DEPLOYMENT), 0.0)

    # Clients.

    def _arrive(self, call: SimulatedRequest) -> None:
        call.sent = self._now
        del self._arrivals[-1:]
        if self._now >= self._beat_at:  # Only placement reads heartbeats, so none come between.
            self._beat_at = self._now + HEARTBEAT_SECONDS
            for name, node in self._nodes.items():
                self._router.hear(name, node.worker.heartbeat(False, self._now), self._now)
            if self._layout.free_roles:
                self._router.tick(self._now)
        self._submit(call)

    def _submit(self, call: SimulatedRequest) -> None:
        prompt, path = [0] * int(call.request.prompt), self._layout.path
        limit, salt = len(prompt) + call.request.output_tokens, str(next(self._serials))
        spec = SampleSpec(prompt, limit, Sampling(ignore_eos=True), call, salt=salt)
        try:
            self._router.submit([spec], None if path == "auto" else path, self._now)
        except ApiError as error:
            if error.status != 429:
                raise PlanError(f"the router would refuse a request: {error}") from None
            self._at(self._now + error.retry_after, self._submit, call)

    # The network. Only the link between the pools takes time.

    def _port(self, name: str) -> _Port:
        return _Port(partial(self._send, name), lambda _: self._kv_bandwidth)

    def _send(self, sender: str, peer: str, message: Message, now: float) -> None:
        link = self._question.link
        if isinstance(message, KvChunk):
            size = len(range(*message.tokens)) * _token_bytes(self._question)
            began = max(self._link_free_at[peer], self._nodes[sender].first_step_ends)
            now = self._link_free_at[peer] = max(now, began + size / self._kv_bandwidth)
        latency = 0.0 if ROUTER in (sender, peer) else link.round_trip / 2
        self._at(now + latency, self._deliver, sender, peer, message)

    def _deliver(self, sender: str, peer: str, message: Message) -> None:
        if peer == ROUTER:
            self._router.hear(sender, message, self._now)
            while self._router.pump(self._now):
                pass
        elif node := self._nodes.get(peer):
            node.worker.hear(sender, message, self._now)
            self._at(self._now, self._begin_steps, node)

    # What a worker's shell and compute thread do.

    def _begin_steps(self, node: _Node) -> None:
        if node.is_stepping:
            return
        engine, machine, local_seconds = node.engine, node.engine.machine, 0.0
        borrowing = machine.borrowing and self._is_other_pool_idle(node) and machine.borrowing
        timing = borrowing or machine.timing
        engine.backend.cores = 2 if borrowing else 1  # pyright: ignore[reportAttributeAccessIssue]
        task = node.worker.next_task(self._now)
        if machine.stages:
            self._begin_last_stage(node, task)
            return
        if task and (step := task.step):
            local_seconds = timing.seconds(step.load, sum(part.outputs for part in step.slices))
        steps = [step for executor in engine.executors for step in executor.in_flight]
        works = [work for step in steps for work in step.work]
        seconds = engine.remote_round(timing, self._sharers, local_seconds)
        seconds += engine.drafting_seconds(works)

        # A stride goes neither past a prompt's last chunk, nor far past the arrival of another.
        chunks = [(w.sequence.pending - 1) // w.count for w in works if w.sequence.pending > 1]
        stride = min([self._stride, *chunks]) if works else 1
        takes_prompts = self._router.registry.workers[node.worker.id].info.pool == "prefill"
        if works and self._arrivals and (chunks or takes_prompts):
            stride = min(stride, ceil((self._arrivals[-1] - self._now) / seconds))
        engine.stride = stride = max(1, stride)
        engine.step_seconds = seconds = seconds + engine.catch_up(stride) / stride
        if seconds:
            node.is_stepping, node.first_step_ends = True, self._now + seconds
            self._at(self._now + stride * seconds, self._end_steps, node, task, local_seconds)

    def _begin_last_stage(self, node: _Node, task: Task | None) -> None:
        """A pipeline's steps overlap, so it takes no strides."""
        engine, seconds, computing = node.engine, 0.0, 0.0
        if task and task.step:
            seconds, computing = engine.last_stage(task.step, self._now)
            seconds += engine.drafting_seconds(task.step.work)
        engine.step_seconds = seconds = seconds + engine.catch_up(1)
        if seconds:
            node.is_stepping, node.first_step_ends = True, self._now + seconds
            self._at(self._now + seconds, self._end_steps, node, task, computing)

    def _end_steps(self, node: _Node, local: Task | None, local_seconds: float) -> None:
        def done(outputs: list[None], seconds: float, now: float) -> None:
            if local:
                local.done(
                    (outputs, seconds) if node.engine.machine.stages else outputs, seconds, now
                )
            for step in list(node.engine.remote.in_flight):
                node.engine.remote.finish(step, [])

        node.worker.finish(Task("stride", 0, list, done), [], local_seconds, self._now)
        node.worker.pump(self._now)
        node.is_stepping = False
        while node.engine.drafts_due:
            self._at(node.engine.drafts_due.pop(), self._begin_steps, node)
        self._begin_steps(node)

    def _is_other_pool_idle(self, node: _Node) -> bool:
        if self._layout.path in ("draft", "attention"):
            return not node.engine.scheduler.decoding()
        return not any(other.is_stepping for other in self._nodes.values() if other is not node)


def _info_of(question: Question, pool: Pool, machine: Machine) -> WorkerInfo:
    config, tokens = question.model.config, max(1, machine.kv_tokens)
    shards = FfnShards(_IDENTITY, (0, 1), 1, config.layers, config.ffn_row_bytes)
    return WorkerInfo(
        *(pool.name, 0, "", machine.device.name, "", 1, 0, tokens // BLOCK_TOKENS, tokens, "int8"),
        target=_IDENTITY if machine.holds in _HOLD_TARGET else None,
        drafter=_IDENTITY if machine.holds == "drafter" else None,
        kv_tokens=tokens,
        token_bytes=_token_bytes(question),
        speed=Speed(*astuple(machine.timing.as_learned)),
        ffn_shards=shards if machine.holds == "ffn" else None,
        prefill_only=machine.holds == "prompts",
        stages=[StageInfo((0, 0), "", "", "", "int8", 1, 0)] * len(machine.stages),
        holds_experts=machine.holds != "attention",
        has_free_role=pool.has_free_role,
    )


def _token_bytes(question: Question) -> int:
    """That cross for each token of a prompt."""
    return round(question.model.token_bytes(question.traffic.prompt))
