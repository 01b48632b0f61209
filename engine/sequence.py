"""The unit that an engine works on."""

import sys
from dataclasses import dataclass, field
from typing import Self

from ..bridge.messages import Attempt, Sampling
from ..kvcache.prefix import root_name
from .grammar import Grammar
from .proposers import Proposer


@dataclass(eq=False)
class Sequence:
    """Known tokens, and how many of them have KV. A step lets the second catch up."""

    id: str
    tokens: list[int]
    limit: int  # The length at which it ends.
    sampling: Sampling
    prompt_length: int = 0
    score_from: int | None = None  # The first prompt token whose logprob is wanted.
    proposer: Proposer = field(default_factory=Proposer)
    grammar: Grammar | None = None
    request: int = 0  # Older requests have lower numbers. Their samples share one.
    priority: int = 0  # The lowest goes first.

    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=lambda: [root_name("")])  # Of its prefixes.
    cached: int = 0  # Tokens whose KV it was given.
    published: int = 0  # Tokens whose KV others can find.
    certain: int = sys.maxsize  # Tokens from here on are a drafter's guesses, and may be undone.

    paused: bool = False  # It keeps its blocks, and takes no part in steps.
    loading: bool = False  # Another thread is filling its blocks from a lower tier.
    stepping: bool = False  # It is in a step that has not been committed.
    feeds_out: bool = False  # After its prompt, other workers run its feed-forward layers.
    decodes_here: bool = True  # If not, admitting it takes no time from others' steps.
    serial: int = 0  # Its place in the order of arrival.
    first_step_at: float | None = None
    stepped_at: float = 0.0

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        return cls(
            attempt.id,
            list(attempt.tokens),
            attempt.limit,
            attempt.sampling,
            attempt.prompt_length,
            attempt.score_from,
            request=attempt.request,
            priority=attempt.priority,
            names=[root_name(attempt.salt)],
        )

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def room(self) -> int:
        """The longest draft that could be accepted whole: the target adds a token of its own."""
        return max(0, self.limit - len(self.tokens) - 1)

    @property
    def logits_from(self) -> int:
        """The first position whose logits it needs, and so the most that a cache can spare it."""
        return (self.score_from or len(self.tokens)) - 1

    @property
    def can_step(self) -> bool:
        if self.paused or self.loading:
            return False
        return self.grammar is None or self.grammar.is_ready(self.tokens)

    @property
    def is_placed(self) -> bool:
        """Whether it has its blocks, and `computed` says what they hold."""
        return bool(self.blocks) and not self.loading
