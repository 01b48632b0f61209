"""Drafting, between a verifier and a drafter. engine/speculation/protocol.py has the rules."""

from msgspec import Struct

from .attempts import Attempt
from .base import Chance, Count, Id, Message, Seconds, TokenIds


class Prices(Struct, frozen=True, array_like=True):
    """What a draft costs its verifier, in the tokens that the same time would give otherwise."""

    rows: list[float] = []  # Of verifying each token. No step is wanted after that many.
    step: float = 0.0  # Of waiting for one more.


class DraftOpen(Message, frozen=True):
    attempt: Attempt
    prices: Prices  # If no draft is wanted, its prefill can wait.


class Verdict(Message, frozen=True):
    """The target committed these tokens, and wants a draft of what follows them."""

    id: Id
    position: Count
    tokens: TokenIds
    prices: Prices


class Verifying(Message, frozen=True):
    """A step has begun with this draft, so the drafter can work ahead of its verdict."""

    id: Id
    position: Count
    tokens: list[Count]


class Draft(Message, frozen=True):
    """A chain of draft tokens from `position` on."""

    id: Id
    position: Count
    tokens: list[Count]
    chances: list[Chance]  # That each holds, if those before it do.
    step_seconds: Seconds  # What each further token would take.
    version: Count = 0  # Of the draft model. The one that was named is 0.
    # By position: the model's own picks, where the suffix index made it draft another token.
    overruled: dict[Count, Count] = {}

    def __post_init__(self) -> None:
        if len(self.chances) != len(self.tokens):
            raise ValueError("each token has a chance")


class DraftClose(Message, frozen=True):
    id: Id
