"""What a grammar allows next. Its state is rebuilt from a sequence's output alone.

A hard grammar can take seconds over one token, so the work is done on other threads, and a sequence
whose mask is not there yet sits steps out.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from .proposers import Proposal

_THREADS = 8  # So that a few hard grammars leave some for the easy ones.
_PATIENCE_SECONDS = 0.005  # A usual mask takes a twentieth of this.
_LONGEST_FORCED_BYTES = 4096  # Tokenizing more would hold the GIL for long.
_LIMITS = LLParserLimits(verbose_errors=False)  # Verbose errors quote the output.


@dataclass(frozen=True)
class Allowed:
    forbidden: NDArray[np.bool_]  # By token.
    forced: list[int] = field(default_factory=list)
    error: str = ""


class Grammars:
    """A worker's means of following grammars."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.patience: float | None = _PATIENCE_SECONDS


class Grammar:
    """Serves one sequence, whose output begins at `start`."""

    def __init__(self, source: str, start: int, grammars: Grammars) -> None:
        self.end_tokens = grammars.tokenizer.eos_tokens
        self._tokenizer = grammars.tokenizer
        self._source = source
        self._grammars = grammars
        self._matcher: LLMatcher | None = None
        self._position = start  # That the job is for.
        self._job: Future[Allowed] | None = None

    @property
    def allowed(self) -> Allowed:
        """Once it is ready."""
        assert self._job
        return self._job.result()

    def is_ready(self, tokens: list[int]) -> bool:
        """Whether it knows what may follow `tokens`. If not, it sets about finding out."""
        if self._job is None or (self._position < len(tokens) and self._job.done()):
            self._job = self._grammars.threads.submit(self._follow, tokens[self._position :])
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

    def _follow(self, tokens: list[int]) -> Allowed:
        if self._matcher is None:
            self._matcher = LLMatcher(self._tokenizer, self._source, log_level=0, limits=_LIMITS)
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        forbidden = np.unpackbits(~bits, count=self._tokenizer.vocab_size, bitorder="little")
        forced = []
        if 0 < len(matcher.compute_ff_bytes()) <= _LONGEST_FORCED_BYTES:
            forced = matcher.compute_ff_tokens()
        # A broken matcher allows only the end token, which would look like a normal stop.
        error = matcher.get_error().partition("\n")[0]
        return Allowed(forbidden.view(np.bool_), forced, error)
