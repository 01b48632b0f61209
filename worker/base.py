"""A worker as a state machine: messages and finished steps in, messages and new steps out.

It has no socket, thread or clock; shell.py gives it those. Each pool adds its side of the paths.
"""

from collections import Counter, deque
from math import inf
from typing import Any

from ..bridge.ended import Ended
from ..bridge.links import Post
from ..bridge.messages import (
    Abort,
    Attempt,
    Draft,
    DraftClose,
    DraftOpen,
    Failed,
    Fed,
    Generate,
    Heartbeat,
    Left,
    Message,
    Peers,
    Ping,
    Pong,
    Preempted,
    PromptRead,
    Scores,
    Stepped,
    Tokens,
    Verdict,
    Verifying,
)
from ..engine.backends.base import Outputs
from ..engine.grammar import Grammar
from ..engine.loop import Advance, Engine, Planned, Step
from ..engine.proposers import NgramProposer, NgramRecord, Proposer
from ..engine.sequence import Sequence
from .drafter import Drafter
from .models import Models
from .neighbours import Neighbours
from .proposer import DrafterRecord, ModelProposer
from .stages import Stages
from .turns import Piece, Turn

ROUTER = "router"

# Steps that the drafter may take in a row while the target has work too.
_LONGEST_DRAFT_TURN = 16
_PIECES_IN_A_TURN = 32  # They count as a step of the target's.
# Between the pieces of a step, looking for new work more often would cost more than the wait.
_REPLAN_SECONDS = 0.01


class Worker:
    def __init__(self, id: str, post: Post, models: Models) -> None:
        self.id = id
        self.post = post
        self.models = models
        self.sequences: dict[str, Sequence] = {}  # The target's.
        self._ended = Ended()
        self.counts: Counter[str] = Counter()  # Since the last heartbeat.
        self._drafter = models.drafter and Drafter(models.drafter, self.send, self.counts)
        self._drafter_records: dict[str, DrafterRecord] = {}
        self._ngram_record = NgramRecord()
        self._own_mail: deque[Message] = deque()  # Between our target and our own drafter.
        self._draft_turn = self._pieces_run = 0
        self._neighbours = Neighbours(post)
        self.pieces: deque[Piece] = deque()  # Ready to run.
        self._stages, self._replan_at = None, -inf
        if models.target and models.target.native:
            self._stages = Stages(
                models.target, post, self._neighbours, self.pieces, self.counts, self._commit_step
            )
        self._expert_rows = self._count_expert_rows()
        for engine in models.engines:
            engine.scheduler.blocks.index.census.start_over()

    @property
    def kv_blocks_in_use(self) -> int:
        return sum(engine.scheduler.blocks.in_use for engine in self.models.engines)

    @property
    def has_admitted(self) -> bool:
        return any(engine.scheduler.running for engine in self.models.engines)

    @property
    def has_work_ahead(self) -> bool:
        return self._replan_at > -inf or bool(self.models.target and self.target.has_work_ahead)

    # What the shell calls. `plan` and `commit` alternate; the others may come at any time.

    def hear(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Fed() if self._stages:
                self._stages.hear(peer, message, now)
            case Abort(id):
                self.end(id, now)
            case Generate() if peer == ROUTER:
                self.generate(message, now)
            case Peers(peers) if peer == ROUTER:
                self._neighbours.meet(peers)
            case Ping(sent_at) if sent_at is not None:
                self.send(peer, Pong(sent_at), now)
            case Pong():
                self._neighbours.hear(peer, message, now)
            case Left(worker) if peer == ROUTER:
                self.post.drop(worker)
                self.lose(worker, "it left", now)
            case DraftOpen() | Verdict() | Verifying() | DraftClose() if self._drafter:
                self._drafter.hear(peer, message)
            case Draft(id) if proposer := self._model_proposer(id):
                if self.target.knows(message.tokens):
                    proposer.hear(message, now)
            case _:
                pass  # For an attempt that has ended.

    def lose(self, peer: str, reason: str, now: float) -> None:
        self._neighbours.lose(peer)
        if self._stages:
            self._stages.lose(peer)
        if self._drafter:
            self._drafter.lose(peer)
        for id, sequence in self.sequences.items():
            if (proposer := self._model_proposer(id)) and proposer.record.id == peer:
                sequence.proposer = NgramProposer(self._ngram_record)
        self._drafter_records.pop(peer, None)

    def plan(self, now: float) -> Turn | Piece | None:
        if now < self._replan_at:
            return self._next_piece()
        self._replan_at = -inf
        self.admit(now)
        self._settle_drafts(now)
        drafter_first = self._draft_turn == 0 or (
            self._drafter and self._drafter.awaited and self._draft_turn < _LONGEST_DRAFT_TURN
        )
        if turn := (drafter_first and self._plan_drafter(now)) or self._plan_target(now):
            return turn
        if self.pieces or (self._stages and self._stages.steps):  # Each would wait for a drafter.
            self._replan_at = now + _REPLAN_SECONDS
            return self._next_piece()
        if not drafter_first and (turn := self._plan_drafter(now)):
            return turn
        self._settle_drafts(now)  # Planning can preempt, and so end a wait or free a line.
        return None

    def commit(self, turn: Turn | Piece, result: Any, seconds: float, now: float) -> None:
        if isinstance(turn, Piece):
            turn.done(result, seconds, now)
        elif self._drafter and turn.engine is self._drafter.engine:
            self._drafter.commit(turn.step, result, seconds, now)
        else:
            self._commit_step(turn.step, result, seconds, now)

    def heartbeat(self, stepping: bool, now: float) -> Heartbeat:
        """Call it a few times a second, and send the result to the router."""
        self._neighbours.tick(now)
        if self._stages:
            self._stages.tick(now)
        engines, target = self.models.engines, self.models.target
        before, self._expert_rows = self._expert_rows, self._count_expert_rows()
        news = [engine.scheduler.blocks.index.census.news() for engine in engines]
        gained, lost = news[0] if target else ([], [])
        counts = dict(self.counts)
        self.counts.clear()
        return Heartbeat(
            progress=sum(backend.progress for backend in self.models.backends),
            stepping=stepping,
            kv_blocks_in_use=self.kv_blocks_in_use,
            counts=counts,
            speed=self.models.speed,
            other_speeds=self.models.other_speeds,
            links=self._neighbours.report(),
            waiting=len(engines[0].scheduler.waiting) if engines else 0,
            running=len(engines[0].scheduler.running) if engines else 0,
            prefixes_gained=gained,
            prefixes_lost=lost,
            tiers=target.tiers.sizes if target and target.tiers else {},
            expert_rows=[b - a for a, b in zip(before, self._expert_rows, strict=True)],
            max_running=target.max_running if target else None,
            queued=[s.id for s in target.scheduler.waiting] if target else [],
            unread={s.id: s.pending for s in target.scheduler.prompts()} if target else {},
        )

    def pump(self, now: float) -> bool:
        """Do a little of the work that overlaps a step. True if there is more to do at once."""
        if self._stages:
            self._stages.pump(now)
        return False

    def clear(self, now: float) -> None:
        """Forget every sequence. No step may be running."""
        self.pieces.clear()
        if self._stages:
            self._stages.clear()
        for id in list(self.sequences):
            self.end(id, now)
        if self._drafter:
            self._drafter.clear()

    # What the pools build on.

    @property
    def target(self) -> Engine:
        assert self.models.target, "only a worker that holds the target has sequences"
        return self.models.target

    def is_feeding(self, now: float) -> bool:
        """Whether others' steps wait for us at each layer, so that ours must not run whole."""
        return False

    def send(self, peer: str, message: Message, now: float) -> None:
        if peer == self.id:
            self._own_mail.append(message)
        else:
            self.post.send(peer, message, now)

    def generate(self, order: Generate, now: float) -> None:
        self.begin(order.attempt, self.proposer_for(order.attempt), now)

    def begin(self, attempt: Attempt, proposer: Proposer, now: float) -> Sequence | None:
        if attempt.id in self._ended or attempt.id in self.sequences:
            return None
        engine = self.models.target
        grammar, grammars = attempt.sampling.grammar, self.models.grammars
        if not (
            engine
            and engine.can_take(attempt)
            and len(attempt.tokens) <= attempt.limit <= engine.context
            and (grammars or not grammar)
        ):
            self.fail(attempt.id, "it does not fit this worker's model", now)
            return None
        sequence = Sequence.of(attempt)
        sequence.proposer = proposer
        if grammar and grammars:
            sequence.grammar = Grammar(grammar, attempt.prompt_length, grammars)
        self.sequences[attempt.id] = sequence
        engine.add(sequence)
        return sequence

    def proposer_for(self, attempt: Attempt, drafter: str | None = None) -> Proposer:
        """One that asks the named worker, or else the best that this worker has."""
        if attempt.limit - len(attempt.tokens) < 3:  # The first and last tokens are never drafts.
            return Proposer()
        ngram = NgramProposer(self._ngram_record)
        if not self.models.target or not (drafter or self._drafter):
            return ngram if self.models.ngram else Proposer()
        id, pace = drafter or self.id, self.target.pace
        record = self._drafter_records.setdefault(id, DrafterRecord(id, remote=id != self.id))
        beside = ngram if pace.tuning.draft_tokens is None else Proposer()
        return ModelProposer(attempt, record, beside, pace, self.send, self.counts)

    def admit(self, now: float) -> None:
        if not self.models.target:
            return
        self._admit_waiting(now)
        if in_the_way := self.target.scheduler.to_preempt:
            self._preempt(in_the_way, now)
            self._admit_waiting(now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        """It has its blocks."""
        if sequence.grammar:
            sequence.grammar.is_ready(sequence.tokens)  # It compiles while KV is on its way.
        if proposer := self._model_proposer(sequence.id):
            proposer.open(sum(s.decodes_here for s in self.target.scheduler.running), now)

    def advanced(self, sequence: Sequence, now: float) -> None:
        """It has new tokens, and goes on."""
        sequence.proposer.committed(sequence.tokens, now)

    def end(self, id: str, now: float) -> None:
        """Let go of all that an attempt holds here. Idempotent."""
        self._ended.add(id)
        if proposer := self._model_proposer(id):
            proposer.close(now)
        if sequence := self.sequences.pop(id, None):
            self.target.remove(sequence)
            if sequence.grammar:
                sequence.grammar.close()
        if self._drafter:
            self._drafter.close(id)

    def fail(
        self,
        id: str,
        reason: str,
        now: float,
        *,
        by_grammar: bool = False,
        unreachable: str | None = None,
    ) -> None:
        self.send(ROUTER, Failed(id, reason, by_grammar, unreachable), now)
        self.end(id, now)

    def _admit_waiting(self, now: float) -> None:
        for sequence in self.target.admit(cutting=bool(self._neighbours.feeders)):
            self.admitted(sequence, now)

    def _preempt(self, sequences: list[Sequence], now: float) -> None:
        for sequence in sequences:
            self.send(ROUTER, Preempted(sequence.id), now)
            self.end(sequence.id, now)

    def _model_proposer(self, id: str) -> ModelProposer | None:
        proposer = self.sequences[id].proposer if id in self.sequences else None
        return proposer if isinstance(proposer, ModelProposer) else None

    def _settle_drafts(self, now: float) -> None:
        if self._drafter:
            self._read_own_mail(now)
            self._drafter.settle(now)
            self._read_own_mail(now)

    def _read_own_mail(self, now: float) -> None:
        while self._own_mail:
            self.hear(self.id, self._own_mail.popleft(), now)

    def _plan_drafter(self, now: float) -> Turn | None:
        if not self._drafter or not (step := self._drafter.plan(now, self._spare_seconds())):
            return None
        self._draft_turn += 1
        return Turn(self._drafter.engine, step)

    def _spare_seconds(self) -> float | None:
        """What the latency target leaves between two of the target's steps, if it is decoding."""
        if not self.models.target or not (decoding := self.target.scheduler.decoding()):
            return None
        return self.target.pace.spare_seconds(decoding)

    def _plan_target(self, now: float) -> Turn | None:
        """A step that can run whole. Any that must take turns with others are begun as pieces."""
        if not self.models.target:
            return None
        if not (stages := self._stages):
            step = self._planned(self.target.plan(now), now)
            return step and Turn(self.target, step)
        cutting = bool(self._neighbours.feeders)
        cut = sum(bool(step.micro_batches) for step in stages.steps)
        while cutting and (step := self._planned(self.target.plan_cut(cut, now), now)):
            stages.begin(step)
            cut += 1
        if len(stages.steps) > cut:
            return None
        step = self._planned(self.target.plan(now, cutting=cutting), now)
        if step and (cut or self.pieces or self.is_feeding(now)):
            stages.begin(step)
            return None
        return step and Turn(self.target, step)

    def _planned(self, planned: Planned, now: float) -> Step | None:
        step, preempted = planned
        self._preempt(preempted, now)
        if step:
            self._draft_turn = 0
        return step

    def _next_piece(self) -> Piece | None:
        if not self.pieces:
            return None
        self._pieces_run += 1
        if self._pieces_run % _PIECES_IN_A_TURN == 0:
            self._draft_turn = 0
        return self.pieces.popleft()

    def _commit_step(self, step: Step, logits: Outputs, seconds: float, now: float) -> None:
        self._replan_at = -inf
        advances = self.target.commit(step, logits, seconds, now)
        if added := [tokens for advance in advances if (tokens := self._report(advance, now))]:
            self.send(ROUTER, Stepped(added), now)

    def _count_expert_rows(self) -> list[int]:
        target = self.models.target
        native = target and target.config.experts > 1 and target.native
        return native.expert_rows.tolist() if native else []

    def _report(self, advance: Advance, now: float) -> Tokens | None:
        sequence, tokens = advance.sequence, advance.tokens
        id, position = sequence.id, len(sequence.tokens) - len(tokens)
        if advance.broken:
            self.fail(id, "the model's logits are not numbers", now)
            return None
        if advance.grammar_error:
            self.fail(id, advance.grammar_error, now, by_grammar=True)
            return None
        if advance.scores:
            self.send(ROUTER, Scores(id, advance.scored_from, advance.scores), now)
        if not (tokens or advance.finish):
            return None
        if position == sequence.prompt_length and sequence.first_step_at is not None:
            self.send(ROUTER, PromptRead(id, sequence.cached, now - sequence.first_step_at), now)
        if advance.finish:
            self.end(id, now)
        else:
            self.advanced(sequence, now)
        counts = advance.drafted, advance.accepted
        return Tokens(id, position, tokens, advance.finish, *counts, advance.logprobs)
