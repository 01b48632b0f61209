"""Runs the draft model for verifiers, in this worker or in others."""

from dataclasses import dataclass, field
from math import prod

from ..bridge.draft import DrafterSide, Order
from ..bridge.messages import Draft, DraftClose, DraftOpen, Verdict
from ..engine.backends.base import Logits
from ..engine.loop import Engine, Step
from ..engine.scheduler import Limits
from ..engine.sequence import Sequence
from .proposer import Send

# Chunks are small because someone's next token may be waiting behind one.
DRAFTER_LIMITS = Limits(sequences=64, decode_rows=64, chunk=16, shared_chunk=16)

# With more tokens than this to read, a sequence is catching up, and its verifier does not wait.
_BEHIND = 8
# Catching up yields to drafting, but gets at least one step in this many.
_CATCH_UP_EVERY = 8


@dataclass
class _Line:
    """A sequence of the draft model: what the target committed, then our guesses."""

    sequence: Sequence
    committed: int
    chances: list[float] = field(default_factory=list)  # One for each guess.
    answered: bool = True

    @property
    def behind(self) -> bool:
        return self.sequence.pending > _BEHIND or not self.sequence.blocks

    def follow(self, committed: list[int]) -> None:
        """Keep the guesses if they still follow on; else rewind to the last token that held."""
        sequence, held = self.sequence, self.committed
        shorter = min(len(committed), len(sequence.tokens))
        while held < shorter and sequence.tokens[held] == committed[held]:
            held += 1
        if held == len(committed):
            del self.chances[: held - self.committed]
        else:
            sequence.tokens[held:] = committed[held:]
            sequence.computed = min(sequence.computed, held)
            self.chances.clear()
        self.committed, self.answered = len(committed), False


class Drafter:
    """Messages change only the orders; lines follow between steps, when none is being computed."""

    def __init__(self, engine: Engine, send: Send) -> None:
        self.engine = engine
        self._send = send
        self._side = DrafterSide()
        self._lines: dict[str, _Line] = {}
        self._since_catch_up = 0

    @property
    def awaited(self) -> bool:
        """Whether a verifier is waiting for us, as of the last `settle`."""
        return any(not line.answered for line in self._lines.values())

    def hear(self, verifier: str, message: DraftOpen | Verdict | DraftClose) -> None:
        self._side.hear(verifier, message)

    def lose(self, verifier: str) -> None:
        for id, order in list(self._side.orders.items()):
            if order.verifier == verifier:
                self._side.close(id)

    def close(self, id: str) -> None:
        self._side.close(id)

    def clear(self) -> None:
        while self._lines:
            self.engine.remove(self._lines.popitem()[1].sequence)

    def settle(self, now: float) -> None:
        """Bring the lines up to date with the orders, and send the drafts that are ready."""
        for id in self._lines.keys() - self._side.orders.keys():
            self.engine.remove(self._lines.pop(id).sequence)
        for id, order in self._side.orders.items():
            line = self._lines.get(id) or self._open(order)
            if len(order.committed) > line.committed:
                line.follow(order.committed)
            tokens = line.sequence.tokens
            if len(tokens) > self.engine.context or not self.engine.knows(
                tokens[-line.sequence.pending :]
            ):
                self._give_up(line)
            if not line.answered and (line.behind or self._is_enough(line, order)):
                line.answered = True
                draft = Draft(id, line.committed, tokens[line.committed :], list(line.chances))
                self._send(order.verifier, draft, now)
        self.engine.scheduler.admit()

    def plan(self, now: float) -> Step | None:
        catch_up = not self.awaited or self._since_catch_up >= _CATCH_UP_EVERY
        self._since_catch_up = 0 if catch_up else self._since_catch_up + 1
        for line in self._lines.values():
            line.sequence.paused = line.answered and not (catch_up and line.sequence.pending > 1)
        step, preempted = self.engine.plan(now)
        for sequence in preempted:
            self._give_up(self._lines[sequence.id])
        return step

    def commit(self, step: Step, logits: Logits) -> None:
        for advance in self.engine.commit(step, logits):
            line = self._lines[advance.sequence.id]
            if advance.broken:
                self._give_up(line)
            else:
                line.chances.append(advance.choices[0][1])

    def _open(self, order: Order) -> _Line:
        attempt = order.attempt
        sequence = Sequence(attempt.id, list(attempt.tokens), attempt.limit, attempt.sampling)
        self.engine.add(sequence)
        line = self._lines[attempt.id] = _Line(sequence, len(attempt.tokens))
        return line

    def _give_up(self, line: _Line) -> None:
        """From now on, its drafts are empty."""
        self.engine.remove(line.sequence)
        line.sequence.computed = len(line.sequence.tokens) - 1

    def _is_enough(self, line: _Line, order: Order) -> bool:
        ended = line.chances and line.sequence.tokens[-1] in self.engine.config.end_tokens
        return bool(ended) or len(line.chances) >= order.most or prod(line.chances) < order.floor
