"""Runs the draft model for verifiers, in this worker or in others."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from ...bridge.messages.attempts import Attempt
from ...bridge.messages.drafts import Draft
from ...costs.model import StepLoad
from ..executors.base import Task
from ..executors.local import LocalExecutor
from ..loop import Engine
from ..scheduler import Limits
from ..sequence import Kind, Sequence
from .branches import Branch, Confidence
from .cascade import Cascade
from .model_proposer import Send
from .proposer import Average, Proposer, outcomes
from .protocol import DrafterSide, DraftRequest

# Chunks are small because someone's next draft may be waiting behind one.
DRAFTER_LIMITS = Limits(sequences=64, decode_rows=64, chunk=24)
GPU_DRAFTER_LIMITS = Limits(sequences=128, decode_rows=128, chunk=512)

# With more tokens to prefill than its share of these, a sequence is catching up, and its verifier
# does not wait. They pile up while the suffix index drafts, and take about a step of the target.
_BEHIND = 144
_LEAST_BEHIND = 12  # In a crowd, or under a TBT target.
# Catching up yields to drafting, but gets at least one step in this many.
_CATCH_UP_EVERY = 4
_STEPS_AHEAD = 5.5  # What drafting ahead usually takes.
_UNLIKELY = 0.015  # A correction with less chance than this gets no branch.


@dataclass
class _Tree:
    request: DraftRequest
    suffixes: Proposer
    trunk: Branch
    branches: list[Branch] = field(default_factory=list)
    unbranched: bool = False  # The trunk is ahead of a verdict, and has yet to branch.
    lapsed: bool = False  # Its last draft was empty, so its verifier has stopped waiting.
    verifying_since: float | None = None

    @property
    def all_branches(self) -> list[Branch]:
        return [self.trunk, *self.branches]

    @property
    def awaited(self) -> bool:
        return not self.trunk.sent and self.trunk.root == self.trunk.committed


class Drafter:
    """Messages change only the requests. Branches follow between steps, when none is running."""

    def __init__(
        self,
        engine: Engine,
        suffixes_of: Callable[[Attempt], Proposer],
        send: Send,
        counts: Counter[str],
    ) -> None:
        self.engine = engine
        self._tasks: deque[Task] = deque()
        engine.executors = [LocalExecutor(engine, self._tasks, name="draft")]
        self._suffixes_of, self._send = suffixes_of, send
        self._counts = counts
        self.side = DrafterSide()
        self._trees: dict[str, _Tree] = {}
        self._serials = count()
        self._confidence = Confidence()
        self._since_catch_up = 0
        self._verdict_seconds = Average(0.0, 16)  # From hearing of a step to its verdict.

    @property
    def awaited(self) -> bool:
        """Whether a verifier is waiting for us, as of the last `settle`."""
        return any(tree.awaited for tree in self._trees.values())

    def clear(self) -> None:
        while self._trees:
            self._give_up(self._trees.popitem()[1])

    def settle(self, now: float) -> None:
        """Bring the branches up to date with the requests, and send the drafts that are ready."""
        for id in [id for id in self._trees if id not in self.side.requests]:
            self._give_up(tree := self._trees.pop(id))
            tree.suffixes.ended(tree.request.committed, now)
        for id, request in self.side.requests.items():
            tree = self._trees.get(id) or self._open(request)
            if len(request.committed) > tree.trunk.committed:
                if tree.verifying_since is not None:
                    self._verdict_seconds.add(now - tree.verifying_since)
                tree.verifying_since, self.engine.committed_at = None, now
                self._follow(tree)
            if request.verifying is not None:
                self._look_ahead(tree, request.verifying)
                request.verifying, tree.verifying_since = None, now
            if tree.unbranched and tree.trunk.drafted >= 0:
                self._branch(tree)
            self._send_ready(tree, now)
        self.engine.admit()

    def schedule(self, now: float, spare_seconds: float | None) -> Task | None:
        """`spare_seconds` is how long catching up may keep this worker's own sequences waiting."""
        trees = self._trees.values()
        drafting = [branch for tree in trees for branch in tree.all_branches if not branch.sent]
        catch_up = not drafting or self._since_catch_up >= _CATCH_UP_EVERY
        self._since_catch_up = 0 if catch_up else self._since_catch_up + 1
        scheduler = self.engine.scheduler
        for tree in trees:
            for branch in tree.all_branches:
                (scheduler.pause if branch.sent else scheduler.resume)(branch.sequence)
                branch.sequence.pauses_next = (
                    branch.sent
                    or tree.lapsed
                    or branch.is_enough(tree.request.prices, self._confidence, more=1)
                )
            if catch_up and tree.request.prices.rows and tree.trunk.sequence.pending > 1:
                scheduler.resume(tree.trunk.sequence)

        chunk = scheduler.limits.chunk
        if catch_up and spare_seconds is not None:
            fitting = self.engine.slo.rows_within(StepLoad(), 0, spare_seconds, chunk)
            chunk = min(chunk, max(fitting, self.engine.slo.roofline.free_rows))
        preempted = self.engine.schedule(now, chunk)
        for tree in [self._trees[sequence.id] for sequence in preempted]:
            for branch in [branch for branch in tree.branches if branch.sequence in preempted]:
                tree.branches.remove(branch)
                self._remove(branch)
            if tree.trunk.sequence in preempted:
                self._give_up(tree)
        return self._tasks.popleft() if self._tasks else None

    def poll(self, now: float) -> None:
        for advance in self.engine.poll(now):
            tree = self._trees[advance.sequence.id]
            if not advance.tokens:
                self._give_up(tree)
            for branch in tree.all_branches:
                if branch.sequence is advance.sequence:
                    branch.drafts += advance.choices

    def _is_behind(self, tree: _Tree) -> bool:
        share = 0 if self.engine.slo.tuning.tbt_target else _BEHIND // len(self._trees)
        sequence = tree.trunk.sequence
        return sequence.pending > max(_LEAST_BEHIND, share) or not sequence.tables

    def _open(self, request: DraftRequest) -> _Tree:
        # Other weights made other KV, so each version has a prefix cache of its own.
        attempt = replace(request.attempt, salt=f"{self.engine.version} {request.attempt.salt}")
        length = len(attempt.tokens)
        # Its verifier has already admitted it, and given it its turn.
        sequence = Sequence.of(attempt, Kind.DRAFT, self.engine.config.short_context)
        sequence.committed, sequence.request, sequence.priority = length, next(self._serials), 0
        sequence.limit = min(sequence.limit, self.engine.context + 1)
        self.engine.add(sequence)
        trunk = Branch(sequence, length, length, sent=True)
        tree = self._trees[attempt.id] = _Tree(request, self._suffixes_of(request.attempt), trunk)
        sequence.proposer = Cascade(request, trunk, tree.suffixes)
        if not self.engine.can_take(attempt):
            self._give_up(tree)
        return tree

    def _follow(self, tree: _Tree) -> None:
        """A verdict has come. The branch that foresaw the most of it becomes the trunk."""
        committed, trunk = tree.request.committed, tree.trunk
        added = committed[trunk.committed :]
        verdicts = outcomes(trunk.draft_tokens, added)
        for choices, accepted in zip(trunk.drafts, verdicts, strict=False):
            self._confidence.learn(choices, accepted)
        best = max(tree.all_branches, key=lambda branch: branch.agreement(added))
        for branch in tree.all_branches:
            was_ahead = branch.root > branch.committed and branch.drafted > 0
            self._counts["drafts_discarded"] += was_ahead and branch.agreement(added) < len(added)
            if branch is not best:
                self._remove(branch)
        best.follow(committed)
        tree.trunk, tree.branches, tree.unbranched = best, [], False
        if len(committed) > self.engine.context or not self.engine.in_vocabulary(added):
            self._give_up(tree)

    def _look_ahead(self, tree: _Tree, draft: list[int]) -> None:
        """The verifier is checking `draft`: go on as if it holds, and the next token too."""
        trunk = tree.trunk
        if (
            tree.request.prices.rows
            and not self._is_behind(tree)
            and trunk.agreement(draft) == len(draft)
        ):
            trunk.root, trunk.sent = trunk.committed + len(draft) + 1, False
            tree.unbranched = True

    def _branch(self, tree: _Tree) -> None:
        tree.unbranched = False
        trunk, pinned = tree.trunk, self.engine.slo.tuning.draft_branches
        # A branch is another row in each step, and all must be done before the verdict lands.
        seconds = self._verdict_seconds.value / _STEPS_AHEAD
        most = self.engine.scheduler.limits.decode_rows
        rows = self.engine.slo.rows_within(StepLoad(), 0, seconds, most)
        spare = max(0, rows // len(self._trees) - 1)
        likeliest = trunk.corrections(self._confidence)[: spare if pinned is None else pinned]
        for chance, kept, token in likeliest:
            if pinned is None and chance < _UNLIKELY:
                break
            if sequence := self.engine.fork(trunk.sequence, trunk.committed + kept, token):
                drafts = [*trunk.drafts[:kept], [(token, chance)]]
                branch = Branch(sequence, trunk.committed, len(sequence.tokens), drafts)
                sequence.proposer = Cascade(tree.request, branch, tree.suffixes)
                tree.branches.append(branch)

    def _send_ready(self, tree: _Tree, now: float) -> None:
        request, engine = tree.request, self.engine
        for branch in tree.all_branches:
            tokens = branch.sequence.tokens
            ended = branch.drafts and tokens[-1] in engine.config.end_tokens
            is_full = len(tokens) >= branch.sequence.limit
            stuck = self._is_behind(tree) or ended or is_full
            # Unawaited, a longer draft could be overtaken by every verdict, and never leave.
            urgent = tree.lapsed and branch.drafts
            if branch.sent or not (
                stuck or urgent or branch.is_enough(request.prices, self._confidence)
            ):
                continue
            branch.sent = True
            if request.prices.rows:
                seconds = engine.slo.roofline.seconds(StepLoad(len(self._trees)))
                proposal = branch.proposal(request.prices, self._confidence)
                tree.lapsed = not proposal.tokens
                drafted = branch.committed, proposal.tokens, proposal.chances
                overruled = dict(branch.overruled)
                draft = Draft(request.attempt.id, *drafted, seconds, engine.version, overruled)
                self._send(request.verifier, draft, now)

    def _give_up(self, tree: _Tree) -> None:
        """Without blocks it is behind for good, and its drafts are empty."""
        for branch in tree.all_branches:
            self._remove(branch)
        tree.branches, tree.unbranched = [], False

    def _remove(self, branch: Branch) -> None:
        self.engine.remove(branch.sequence)
        branch.sequence.proposer = Proposer()  # A cycle would wait for the garbage collector.
