"""What a grammar allows next. Its state is rebuilt from a sequence's output alone.

A hard grammar can take seconds over one token, so the work is done on other threads, and a sequence
whose mask is not there yet sits steps out.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from .proposers import Proposal

_PATIENCE_SECONDS = 0.005  # A usual mask takes a twentieth of this.
_LONGEST_FORCED_BYTES = 4096  # Tokenizing more would hold the GIL for long.
_LIMITS = LLParserLimits(verbose_errors=False)  # Verbose errors quote the output.


@dataclass(frozen=True)
class Allowed:
    forbidden: NDArray[np.bool_]  # By token.
    forced: list[int] = field(default_factory=list)
    error: str = ""


class _Lane:
    """One grammar, compiled once, and a thread of its own, so that it delays no other."""

    def __init__(self, source: str, tokenizer: LLTokenizer) -> None:
        self.thread = ThreadPoolExecutor(1, "grammar")
        self.compiled = self.thread.submit(
            LLMatcher, tokenizer, source, log_level=0, limits=_LIMITS
        )


class Grammars:
    """A worker's means of following grammars."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.patience: float | None = _PATIENCE_SECONDS
        self._lanes: WeakValueDictionary[str, _Lane] = WeakValueDictionary()

    def lane(self, source: str) -> _Lane:
        return self._lanes.get(source) or self._lanes.setdefault(
            source, _Lane(source, self.tokenizer)
        )


class Grammar:
    """Serves one sequence, whose output begins at `start`."""

    def __init__(self, source: str, start: int, grammars: Grammars) -> None:
        self.end_tokens = grammars.tokenizer.eos_tokens
        self._source = source
        self._grammars = grammars
        self._lane: _Lane | None = None  # Not before it is admitted.
        self._matcher: LLMatcher | None = None
        self._position = start  # That the job is for.
        self._job: Future[Allowed] | None = None
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        if self._job:
            self._job.cancel()

    @property
    def allowed(self) -> Allowed:
        """Once it is ready."""
        assert self._job
        return self._job.result()

    def is_ready(self, tokens: list[int]) -> bool:
        """Whether it knows what may follow `tokens`. If not, it sets about finding out."""
        if self._is_closed:
            return False
        if self._job is None or (self._position < len(tokens) and self._job.done()):
            lane = self._lane = self._lane or self._grammars.lane(self._source)
            self._job = lane.thread.submit(self._follow, lane, tokens[self._position :])
            self._position = len(tokens)
            wait([self._job], self._grammars.patience)
        return self._position == len(tokens) and self._job.done()

    def propose(self, other: Proposal) -> Proposal:
        """The text that it forces, and `other` as far as that agrees with what is known."""
        allowed = self.allowed
        forced, sure = allowed.forced, [1.0] * len(allowed.forced)
        if not other.tokens or allowed.forbidden[other.tokens[0]]:
            return Proposal(forced, sure)
        if other.tokens[: len(forced)] != forced:
            return Proposal(forced, sure)
        return Proposal(other.tokens, sure + other.chances[len(forced) :])

    def _follow(self, lane: _Lane, tokens: list[int]) -> Allowed:
        matcher = self._matcher = self._matcher or lane.compiled.result().deep_copy()
        matcher.consume_tokens(tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        forbidden = np.unpackbits(
            ~bits, count=self._grammars.tokenizer.vocab_size, bitorder="little"
        )
        forced = []
        if 0 < len(matcher.compute_ff_bytes()) <= _LONGEST_FORCED_BYTES:
            forced = matcher.compute_ff_tokens()
        # A broken matcher allows only the end token, which would look like a normal stop.
        error = matcher.get_error().partition("\n")[0].replace("NoExtensionBias", "no text fits it")
        return Allowed(forbidden.view(np.bool_), forced, error)
