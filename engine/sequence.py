"""The unit that an engine works on."""

import sys
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from ..bridge.messages.attempts import Attempt, Sampling
from ..kvcache.manager import BlockTable
from ..kvcache.prefix import is_long, root_hash
from .grammar import Grammar
from .speculation.proposer import Proposer


class Kind(Enum):
    """The part of a request's work that a sequence does on this worker."""

    WHOLE = auto()
    PREFILL = auto()  # Another worker goes on after its first token.
    DECODE = auto()  # Its prompt's KV comes from another worker.
    PREFETCH = auto()  # It only brings KV from another worker into the prefix cache.
    DRAFT = auto()  # Of the draft model.


class Status(Enum):
    """Only the scheduler changes it.

    WAITING -> READY <-> STEPPING, and READY <-> PAUSED. A sequence with a peer goes from WAITING to
    PAUSED instead. Just after WAITING, it may go to LOADING and back.
    """

    WAITING = auto()  # For blocks. One that has been removed is so too.
    LOADING = auto()  # Another thread is filling its blocks from a lower tier.
    READY = auto()
    STEPPING = auto()  # It is in a step that has not been committed. A prompt may be in several.
    PAUSED = auto()  # It keeps its blocks, and takes no part in steps.


# Looking a member up in its enum is slow, and these are asked of every sequence in every step.
_DECODING, _ACTIVE = (Kind.WHOLE, Kind.DECODE), (Status.READY, Status.STEPPING)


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
    kind: Kind = Kind.WHOLE
    # With LongRoPE, a sequence that grows past `kv_limit` needs all its KV anew, from other angles.
    kv_limit: int = sys.maxsize
    rope_row: int = 0  # As a slice has it.

    computed: int = 0
    in_flight: int = 0  # Tokens after those, in steps that have not been committed.
    tables: list[BlockTable] = field(default_factory=list)  # For each KV group, once admitted.
    hashes: list[bytes] = field(default_factory=lambda: [root_hash("")])  # Of its prefixes.
    cached: int = 0  # Tokens whose KV it was given.
    published: int = 0  # Tokens whose KV others can find.
    committed: int = sys.maxsize  # Tokens from here on are drafts, and may be undone.
    pauses_next: bool = False  # Its next token is expected to end a draft.
    _packed: "array[int]" = field(default_factory=lambda: array("i"))  # Committed tokens.

    status: Status = Status.WAITING
    serial: int = 0  # Its place in the order of arrival.
    first_step_at: float | None = None
    stepped_at: float = 0.0

    @classmethod
    def of(cls, attempt: Attempt, kind: Kind, short_context: int = 0) -> Self:
        long = is_long(len(attempt.tokens), short_context)
        return cls(
            attempt.id,
            list(attempt.tokens),
            attempt.limit,
            attempt.sampling,
            attempt.prompt_length,
            attempt.score_from,
            request=attempt.request,
            priority=attempt.priority,
            kind=kind,
            kv_limit=short_context if short_context and not long else sys.maxsize,
            rope_row=short_context * long,
            hashes=[root_hash(attempt.salt, long)],
        )

    def packed(self, draft: list[int]) -> bytes:
        """Its tokens and then `draft`, as int32. Each committed token is converted only once."""
        self._packed.extend(self.tokens[len(self._packed) : self.committed])
        return bytes(self._packed + array("i", self.tokens[len(self._packed) :] + draft))

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def blocks(self) -> list[list[int]]:
        """As a back end takes them."""
        return [table.blocks for table in self.tables]

    @property
    def settled(self) -> int:
        """Tokens that have KV, and that it will never be rewound past."""
        return min(self.computed, self.committed)

    @property
    def max_draft(self) -> int:
        """The longest draft that could be accepted whole: the target adds a token of its own."""
        return max(0, min(self.limit - 1, self.kv_limit) - len(self.tokens))

    @property
    def goes_on(self) -> bool:
        """Whether another step is expected to follow its next at once."""
        return self.max_draft > 0 and not self.pauses_next

    @property
    def logits_from(self) -> int:
        """The first position whose logits it needs, and so the most that a cache can spare it."""
        return (self.score_from or len(self.tokens)) - 1

    @property
    def arrives_at(self) -> int | None:
        """As it is admitted: where it will go on from, if another worker sends the KV it lacks."""
        return len(self.tokens) if self.kind is Kind.DECODE else None

    @property
    def decodes_here(self) -> bool:
        """If not, admitting it takes no time from others' decode steps."""
        return self.kind in _DECODING

    @property
    def has_peer(self) -> bool:
        """If so, it begins paused, until the worker that it shares its request with is ready."""
        return self.kind in (Kind.PREFILL, Kind.DECODE, Kind.PREFETCH)

    @property
    def is_active(self) -> bool:
        return self.status in _ACTIVE

    @property
    def can_step(self) -> bool:
        return self.status in _ACTIVE and (not self.grammar or self.grammar.is_ready(self.tokens))

    @property
    def is_placed(self) -> bool:
        """Whether it has its blocks, and `computed` says what they hold."""
        return self.status not in (Status.WAITING, Status.LOADING)
