"""A deployment in simulated time. The engine, its scheduler and the router's policy are the real
ones; only the steps' durations and the links come from a cost model."""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count as count_up
from math import ceil
from typing import cast

from ..bench.load import Load as Requests
from ..bench.trace import Request
from ..bridge.membership import Roster
from ..bridge.messages import Feeds, LinkState, Offer, PoolName, Sampling, Speed
from ..engine.loop import Planned, Step
from ..engine.pace import plain_load
from ..engine.sequence import Sequence
from ..kvcache.prefix import blocks_for, root_name
from ..server.forecast import Job
from ..server.forecast import Load as Placed
from ..server.routing import Placement, place
from .layout import Layout, draft_wait
from .machines import Machine
from .nodes import BLOCK_TOKENS, Drafts, Node
from .question import Question, tokens_per_round

_IDENTITY = {"weights": "planned"}


@dataclass(eq=False)
class Call:
    """A request, and what its user saw."""

    request: Request
    serial: int
    sent: float = 0.0
    first_at: float | None = None
    last_at: float = 0.0
    tokens: int = 0
    gaps: list[tuple[float, int]] = field(default_factory=list)  # Each, and how many in a row.


@dataclass(eq=False)
class _Try:
    call: Call
    placement: Placement
    reading: Sequence
    writing: Sequence  # The same, unless its KV moves.
    drafts: Drafts
    is_read: bool = False
    arrived_at: float | None = None  # When its KV did, until its first step there.


class Simulation:
    """With a `stride` above 1, up to so many like steps of decoding are taken as one."""

    def __init__(
        self, question: Question, layout: Layout, stride: int = 1, sharers: float | None = None
    ) -> None:
        self._question, self._layout, self._stride = question, layout, stride
        self._sharers = sharers or layout.prefill_workers / max(1, layout.decode_workers)
        self._now, self._chance, self._serials = 0.0, random.Random(0), count_up()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._arrivals: list[float] = []  # Those to come, the next last.
        self._tries: dict[Sequence, _Try] = {}
        self._roster, self._loads = Roster(_IDENTITY, _IDENTITY), defaultdict[str, Placed](Placed)
        self._on_end: Callable[[], None] = lambda: None
        self._nodes: dict[str, Node] = {}
        for pool, (machine, workers) in zip(("prefill", "decode"), layout.pools, strict=False):
            for index in range(workers):
                self._add(f"{pool}-{index}", cast(PoolName, pool), machine)
        link = LinkState(True, question.link.round_trip, question.link.bandwidth)
        for member in self._roster.pool("prefill"):
            member.links = {other.id: link for other in self._roster.pool("decode")}

    def run(self, load: Requests) -> list[Call]:
        calls = [Call(request, serial) for serial, request in enumerate(load.requests)]
        if load.concurrency:
            waiting = iter(calls)
            self._on_end = lambda: self._arrive(call) if (call := next(waiting, None)) else None
            for _ in range(load.concurrency):
                self._on_end()
        else:
            self._arrivals = sorted((call.request.arrival for call in calls), reverse=True)
            for call in calls:
                self._at(call.request.arrival, partial(self._arrive, call))
        while self._events:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
        return calls

    def _at(self, time: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._serials), happen))

    def _add(self, name: str, pool: PoolName, machine: Machine) -> None:
        layout, model, timing = self._layout, self._question.model, machine.timing
        if has_kv := machine.holds in ("target", "prompts"):
            self._nodes[name] = Node(name, machine, self._question, layout)
        line, config, tokens = timing.line, model.config, max(1, machine.kv_tokens)
        shares = line.kv_share, line.attention_share, line.feed_share, line.density
        offer = Offer(
            *(
                pool,
                0,
                "",
                machine.device.name,
                "",
                1,
                0,
                blocks_for(tokens, BLOCK_TOKENS),
                tokens,
                "int8",
            ),
            target=_IDENTITY if has_kv else None,
            drafter=_IDENTITY if machine.holds == "drafter" else None,
            kv_tokens=tokens,
            token_bytes=model.token_bytes,
            speed=Speed(line.read + timing.fixed, line.row + timing.wire, *shares),
            feeds=Feeds(_IDENTITY, (0, 1), 1, config.layers, 4 * config.width)
            if machine.holds == "feeds"
            else None,
        )
        self._roster.join(name, offer, 0.0)

    # The router's part.

    def _arrive(self, call: Call) -> None:
        call.sent = self._now
        del self._arrivals[-1:]
        self._place(call)

    def _place(self, call: Call) -> None:
        layout, prompt = self._layout, int(call.request.prompt)
        length, limit = prompt + call.tokens, prompt + call.request.output_tokens
        for node in self._nodes.values():
            self._roster.members[node.name].kv_blocks_in_use = node.engine.scheduler.blocks.in_use
        job = Job(length, limit, limit - length)
        placement = place(
            self._roster, None if layout.path == "auto" else layout.path, job, self._loads
        )
        assert placement, "every worker has room for the longest request"

        def sequence() -> Sequence:
            id = str(next(self._serials))
            tokens, names = [0] * length, [root_name(id)]
            return Sequence(id, tokens, limit, Sampling(), prompt, request=call.serial, names=names)

        moves = bool(placement.decoder) and limit > length + 1
        reading = sequence()
        writing = sequence() if moves else reading
        reading.decodes_here, reading.paused, writing.paused = not moves, moves, moves
        is_own = self._nodes[placement.writer.id].machine.drafting and not placement.drafter
        drafts = Drafts(
            layout.draft * bool(is_own or placement.drafter),
            self._question.acceptance,
            length * bool(is_own and layout.draft),
        )
        writing.proposer, writing.feeds_out = drafts, bool(placement.feeders)
        attempt = self._tries[reading] = self._tries[writing] = _Try(
            call, placement, reading, writing, drafts
        )
        self._count(attempt, 1)
        node = self._nodes[placement.reader.id]
        node.engine.add(reading)
        self._turn(node)

    def _count(self, attempt: _Try, sign: int) -> None:
        reader, writer = (
            self._loads[m.id] for m in (attempt.placement.reader, attempt.placement.writer)
        )
        writer.decoding += sign
        if not attempt.is_read:
            reader.prompts += sign
            reader.unread += sign * int(attempt.call.request.prompt)

    def _end(self, attempt: _Try) -> None:
        self._count(attempt, -1)
        placement, attempt.drafts.unread = attempt.placement, 0
        for member, sequence in (
            (placement.reader, attempt.reading),
            (placement.writer, attempt.writing),
        ):
            if self._tries.pop(sequence, None):
                self._nodes[member.id].engine.remove(sequence)
                self._at(self._now, partial(self._turn, self._nodes[member.id]))
        call = attempt.call
        self._at(
            self._now,
            self._on_end
            if call.tokens >= call.request.output_tokens
            else partial(self._place, call),
        )

    # A worker's part.

    def _admit(self, node: Node) -> None:
        for sequence in node.engine.admit(cutting=self._layout.path == "attention"):
            attempt = self._tries[sequence]
            if sequence is attempt.writing and attempt.drafts.unread:
                node.behind.append(attempt.drafts)
            if attempt.reading is attempt.writing:
                continue
            if sequence is attempt.reading:
                other = self._nodes[attempt.placement.writer.id]
                other.engine.add(attempt.writing)
                self._admit(other)
                self._at(self._now, partial(self._turn, other))
            else:
                attempt.reading.paused = False
                self._at(self._now, partial(self._turn, self._nodes[attempt.placement.reader.id]))

    def _turn(self, node: Node) -> None:
        if node.is_stepping:
            return
        self._admit(node)
        engine, steps, cutting = node.engine, list[Step](), self._layout.path == "attention"
        borrows = node.machine.borrowing and self._is_other_pool_idle(node)
        node.backend.cores = 2 if borrows else 1
        while cutting and (step := self._planned(engine.plan_cut(len(steps), self._now))):
            steps.append(step)
        if step := self._planned(engine.plan(self._now, cutting=cutting)):
            steps.append(step)
        if not (steps or node.behind):
            return
        seconds = node.seconds(
            steps, (borrows and node.machine.borrowing) or node.machine.timing, self._sharers
        )
        repeats = self._repeats(node, steps, seconds)
        seconds += node.catch_up(repeats) / repeats
        node.is_stepping = True
        self._at(
            self._now + repeats * seconds, partial(self._commit, node, steps, seconds, repeats)
        )

    def _planned(self, planned: Planned) -> Step | None:
        step, preempted = planned
        for sequence in preempted:
            self._end(self._tries[sequence])
        return step

    def _is_other_pool_idle(self, node: Node) -> bool:
        if self._layout.path in ("draft", "attention"):
            return not node.engine.scheduler.decoding()
        return not any(other.is_stepping for other in self._nodes.values() if other is not node)

    def _repeats(self, node: Node, steps: list[Step], seconds: float) -> int:
        """Never past a prompt's last chunk, nor far past the arrival of another."""
        chunks = [w for step in steps for w in step.work if w.sequence.pending > 1]
        if not steps:
            return 1
        most = min([self._stride, *((w.sequence.pending - 1) // w.count for w in chunks)])
        if self._arrivals and (chunks or node.name.startswith("prefill")):
            most = min(most, ceil((self._arrivals[-1] - self._now) / seconds))
        return max(1, most)

    def _commit(self, node: Node, steps: list[Step], seconds: float, repeats: int) -> None:
        node.is_stepping = False
        for step in steps:
            node.engine.abandon(step)  # There are no logits: we add its tokens ourselves.
            wait, ahead = self._draft_wait(step, seconds)
            if repeats > 1:  # The mean wait of the whole group, in each of the rounds.
                wait, ahead = repeats * wait * (1 - ahead ** len(step.work)), 0.0
            for work in step.work:
                sequence = work.sequence
                count = work.count * (repeats if sequence.pending > 1 else 1)
                sequence.computed, sequence.stepped_at = sequence.computed + count, self._now
                if not sequence.pending and (attempt := self._tries.get(sequence)):
                    attempt.drafts.ready_at = self._now + wait * (self._chance.random() >= ahead)
                    self._advance(attempt, sequence, len(work.draft), seconds, repeats)
            if wait:
                self._at(self._now + wait, partial(self._turn, node))
        self._turn(node)

    def _draft_wait(self, step: Step, seconds: float) -> tuple[float, float]:
        layout, question = self._layout, self._question
        if layout.path != "draft" or not layout.decode or not layout.draft:
            return 0.0, 0.0
        drafting = layout.decode.drafting or layout.decode.timing
        load = plain_load(work.sequence for work in step.work)
        return draft_wait(drafting, load, layout.draft, question.acceptance, question.link, seconds)

    def _advance(
        self, attempt: _Try, sequence: Sequence, draft: int, seconds: float, repeats: int
    ) -> None:
        call, now, acceptance = attempt.call, self._now, self._question.acceptance
        left, began = sequence.limit - len(sequence.tokens), now - repeats * seconds
        if repeats == 1:
            tokens, rounds = 1, 1
            while tokens <= draft and self._chance.random() < acceptance:
                tokens += 1
        else:
            each = tokens_per_round(acceptance, draft)
            rounds = min(repeats, ceil(left / each))
            tokens = min(left, int(rounds * each + self._chance.random()))
        if call.first_at is None:
            call.first_at = began + seconds
        elif attempt.arrived_at is not None:  # It waited for a step to end, and not for a stride.
            gap = (
                attempt.arrived_at
                - call.last_at
                + min(began - attempt.arrived_at, seconds)
                + seconds
            )
            call.gaps += (gap, 1), (seconds, rounds - 1)
        elif self._layout.path == "draft":  # It waits before each round, for drafts or its turn.
            call.gaps.append((seconds + max(0.0, began - call.last_at) / repeats, rounds))
        else:
            call.gaps += (seconds + max(0.0, began - call.last_at), 1), (seconds, rounds - 1)
        call.tokens, call.last_at, attempt.arrived_at = call.tokens + tokens, now, None
        sequence.tokens += [0] * tokens
        sequence.computed = len(sequence.tokens) - 1
        if not attempt.is_read:
            self._count(attempt, -1)
            attempt.is_read = True
            self._count(attempt, 1)
        if tokens == left:
            self._end(attempt)
        elif sequence is not attempt.writing:
            self._hand_over(attempt)

    def _hand_over(self, attempt: _Try) -> None:
        """KV has been leaving since the first chunk was read; the last chunk's leaves only now."""
        question, reading = self._question, attempt.reading
        reader, writer = (
            self._nodes[m.id] for m in (attempt.placement.reader, attempt.placement.writer)
        )
        reading.paused = True
        length, each = reading.computed, question.model.token_bytes / question.link.bandwidth
        chunk = min(length, reader.engine.pace.chunk_rows(reader.machine.limits.chunk))
        began = self._now - (self._now - (reading.first_step_at or 0.0)) * (1 - chunk / length)
        last = (length - 1) % chunk + 1
        writer.link_free_at = max(
            max(writer.link_free_at, began) + length * each, self._now + last * each
        )

        def arrive() -> None:
            writing = attempt.writing
            writing.tokens.append(0)
            writing.computed, writing.paused, attempt.arrived_at = length, False, self._now
            reader.engine.remove(reading)
            del self._tries[reading]
            self._turn(reader)
            self._turn(writer)

        self._at(writer.link_free_at + question.link.round_trip / 2, arrive)
