"""Runs the draft model for verifiers, in this worker or in others."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from ..bridge.draft import DrafterSide, Order, ToDrafter
from ..bridge.messages import Draft
from ..engine.backends.base import Outputs
from ..engine.costs import Load
from ..engine.loop import Engine, Step
from ..engine.proposers import Average, outcomes
from ..engine.scheduler import Limits
from ..engine.sequence import Sequence
from .guesses import Confidence, Line
from .proposer import Send

# Chunks are small because someone's next draft may be waiting behind one.
DRAFTER_LIMITS = Limits(sequences=64, decode_rows=64, chunk=24)
GPU_DRAFTER_LIMITS = Limits(sequences=128, decode_rows=128, chunk=512)

# With more tokens than this to read, a sequence is catching up, and its verifier does not wait.
_BEHIND = 6
# Catching up yields to drafting, but gets at least one step in this many.
_CATCH_UP_EVERY = 4
_STEPS_AHEAD = 5.5  # What drafting ahead usually takes.
_UNLIKELY = 0.015  # A correction with less chance than this gets no branch.


@dataclass
class _Tree:
    order: Order
    trunk: Line
    branches: list[Line] = field(default_factory=list)
    unbranched: bool = False  # The trunk is ahead of a verdict, and has yet to branch.
    lapsed: bool = False  # Its last draft was empty, so its verifier has stopped waiting.
    verifying_since: float | None = None

    @property
    def lines(self) -> list[Line]:
        return [self.trunk, *self.branches]

    @property
    def behind(self) -> bool:
        sequence = self.trunk.sequence
        return sequence.pending > _BEHIND or not sequence.blocks

    @property
    def awaited(self) -> bool:
        return not self.trunk.sent and self.trunk.root == self.trunk.committed


class Drafter:
    """Messages change only the orders; lines follow between steps, when none is being computed."""

    def __init__(self, engine: Engine, send: Send, counts: Counter[str]) -> None:
        self.engine = engine
        self._send = send
        self._counts = counts
        self._side = DrafterSide()
        self._trees: dict[str, _Tree] = {}
        self._serials = count()
        self._confidence = Confidence()
        self._since_catch_up = 0
        self._verdict_seconds = Average(0.0, 16)  # From hearing of a step to its verdict.

    @property
    def awaited(self) -> bool:
        """Whether a verifier is waiting for us, as of the last `settle`."""
        return any(tree.awaited for tree in self._trees.values())

    def hear(self, verifier: str, message: ToDrafter) -> None:
        self._side.hear(verifier, message)

    def lose(self, verifier: str) -> None:
        for id, order in list(self._side.orders.items()):
            if order.verifier == verifier:
                self._side.close(id)

    def close(self, id: str) -> None:
        self._side.close(id)

    def clear(self) -> None:
        while self._trees:
            self._give_up(self._trees.popitem()[1])

    def settle(self, now: float) -> None:
        """Bring the lines up to date with the orders, and send the drafts that are ready."""
        for id in [id for id in self._trees if id not in self._side.orders]:
            self._give_up(self._trees.pop(id))
        for id, order in self._side.orders.items():
            tree = self._trees.get(id) or self._open(order)
            if len(order.committed) > tree.trunk.committed:
                if tree.verifying_since is not None:
                    self._verdict_seconds.add(now - tree.verifying_since)
                tree.verifying_since = None
                self._follow(tree)
            if order.verifying is not None:
                self._look_ahead(tree, order.verifying)
                order.verifying, tree.verifying_since = None, now
            if tree.unbranched and tree.trunk.drafted >= 0:
                self._branch(tree)
            self._send_ready(tree, now)
        self.engine.admit()

    def plan(self, now: float, spare_seconds: float | None) -> Step | None:
        """`spare_seconds` is how long catching up may keep this worker's own sequences waiting."""
        trees = self._trees.values()
        drafting = [line for tree in trees for line in tree.lines if not line.sent]
        catch_up = not drafting or self._since_catch_up >= _CATCH_UP_EVERY
        self._since_catch_up = 0 if catch_up else self._since_catch_up + 1
        for tree in trees:
            for line in tree.lines:
                line.sequence.paused = line.sent
            if catch_up and tree.order.prices.rows and tree.trunk.sequence.pending > 1:
                tree.trunk.sequence.paused = False

        chunk = self.engine.scheduler.limits.chunk
        if catch_up and spare_seconds is not None:
            fitting = self.engine.pace.rows_within(Load(), 0, spare_seconds, chunk)
            chunk = min(chunk, max(fitting, self.engine.pace.roofline.free_rows))
        step, preempted = self.engine.plan(now, chunk)
        for tree in [self._trees[sequence.id] for sequence in preempted]:
            tree.branches = [line for line in tree.branches if line.sequence not in preempted]
            if tree.trunk.sequence in preempted:
                self._give_up(tree)
        return step

    def commit(self, step: Step, logits: Outputs, seconds: float, now: float) -> None:
        for advance in self.engine.commit(step, logits, seconds, now):
            tree = self._trees[advance.sequence.id]
            if not advance.tokens:
                self._give_up(tree)
            for line in tree.lines:
                if line.sequence is advance.sequence and advance.tokens:
                    line.guesses.append(advance.choices)

    def _open(self, order: Order) -> _Tree:
        attempt, length = order.attempt, len(order.attempt.tokens)
        sequence = Sequence.of(attempt)
        sequence.certain = length
        # Its verifier has already admitted it, and given it its turn.
        sequence.decodes_here, sequence.request, sequence.priority = False, next(self._serials), 0
        self.engine.add(sequence)
        tree = self._trees[attempt.id] = _Tree(order, Line(sequence, length, length, sent=True))
        if not self.engine.can_take(attempt):
            self._give_up(tree)
        return tree

    def _follow(self, tree: _Tree) -> None:
        """A verdict has come. The line that foresaw the most of it becomes the trunk."""
        committed, trunk = tree.order.committed, tree.trunk
        news = committed[trunk.committed :]
        for choices, held in zip(trunk.guesses, outcomes(trunk.guessed, news), strict=False):
            self._confidence.learn(choices, held)
        best = max(tree.lines, key=lambda line: line.agreement(news))
        for line in tree.lines:
            was_ahead = line.root > line.committed and line.drafted > 0
            self._counts["drafts_discarded"] += was_ahead and line.agreement(news) < len(news)
            if line is not best:
                self.engine.remove(line.sequence)
        best.follow(committed)
        tree.trunk, tree.branches, tree.unbranched = best, [], False
        if len(committed) > self.engine.context or not self.engine.knows(news):
            self._give_up(tree)

    def _look_ahead(self, tree: _Tree, draft: list[int]) -> None:
        """The verifier is checking `draft`: go on as if it holds, and the next guess too."""
        trunk = tree.trunk
        if tree.order.prices.rows and not tree.behind and trunk.agreement(draft) == len(draft):
            trunk.root, trunk.sent = trunk.committed + len(draft) + 1, False
            tree.unbranched = True

    def _branch(self, tree: _Tree) -> None:
        tree.unbranched = False
        trunk, pinned = tree.trunk, self.engine.pace.tuning.draft_branches
        # A branch is another row in each step, and all must be done before the verdict lands.
        seconds = self._verdict_seconds.value / _STEPS_AHEAD
        rows = self.engine.pace.rows_within(
            Load(), 0, seconds, self.engine.scheduler.limits.decode_rows
        )
        spare = max(0, rows // len(self._trees) - 1)
        likeliest = trunk.corrections(self._confidence)[: spare if pinned is None else pinned]
        for chance, kept, token in likeliest:
            if pinned is None and chance < _UNLIKELY:
                break
            if sequence := self.engine.fork(trunk.sequence, trunk.committed + kept, token):
                guesses = [*trunk.guesses[:kept], [(token, chance)]]
                tree.branches.append(Line(sequence, trunk.committed, len(sequence.tokens), guesses))

    def _send_ready(self, tree: _Tree, now: float) -> None:
        order, engine = tree.order, self.engine
        for line in tree.lines:
            tokens = line.sequence.tokens
            ended = line.guesses and tokens[-1] in engine.config.end_tokens
            stuck = tree.behind or ended or len(tokens) > engine.context
            # Unawaited, a longer draft could be overtaken by every verdict, and never leave.
            urgent = tree.lapsed and line.guesses
            if line.sent or not (stuck or urgent or line.is_enough(order.prices, self._confidence)):
                continue
            line.sent = True
            if order.prices.rows:
                seconds = engine.pace.roofline.seconds(Load(len(self._trees)))
                chain = line.chain(order.prices, self._confidence)
                tree.lapsed = not chain
                self._send(
                    order.verifier, Draft(order.attempt.id, line.committed, chain, seconds), now
                )

    def _give_up(self, tree: _Tree) -> None:
        """Without blocks it is behind for good, and its drafts are empty."""
        for line in tree.lines:
            self.engine.remove(line.sequence)
        tree.branches, tree.unbranched = [], False
