"""Attempts, between the router and a worker."""

from typing import Annotated

from msgspec import Meta, Struct

from .base import MAX_LOGPROBS, Chance, Count, Finish, Id, Message, Nudge, Seconds, TokenIds


class Sampling(Struct, frozen=True, omit_defaults=True):
    """All that decides a sequence's tokens, and what is told of each."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_k: Count = 0  # Zero keeps all.
    top_p: Chance = 1.0
    seed: Annotated[int, Meta(ge=0)] = 0
    sample: Count = 0
    min_p: Chance = 0.0
    logit_bias: dict[Count, Nudge] = {}
    presence_penalty: Nudge = 0.0
    frequency_penalty: Nudge = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] = 1.0
    min_tokens: Count = 0
    stop_tokens: list[Count] = []
    ignore_eos: bool = False
    grammar: str | None = None  # In llguidance's dialect of Lark.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None  # Runners-up for each.
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0  # If the prompt is scored.


class Attempt(Struct, frozen=True):
    """All that is needed to go on with a sequence, anywhere."""

    id: Id
    tokens: TokenIds  # The prompt, and any output that earlier attempts committed.
    limit: Count  # The length at which the sequence ends.
    sampling: Sampling
    prompt_length: Count = 0
    score_from: Annotated[int, Meta(ge=1)] | None = None  # Prompt logprobs are wanted from here.
    salt: str = ""  # Only attempts with the same one share KV.
    request: int = 0  # Counts arrivals at the router. A request's samples have the same.
    priority: int = 0  # The lowest goes first.


class Peer(Struct, frozen=True):
    id: Id
    address: str
    shards: tuple[Count, Count] = (0, 0)  # The feed-forward weights that it will run.


class Generate(Message, frozen=True):
    attempt: Attempt
    kv_target: Peer | None = None  # Takes the sequence over after its first token.
    drafter: Peer | None = None
    kv_source: Peer | None = None  # Is asked for KV of the prompt.
    remote_ffn: bool = False  # After the prompt, the `Peers` run its feed-forward layers.


class Peers(Message, frozen=True):
    """The decode workers, for a prefill worker to measure its links to."""

    peers: list[Peer]


class Ping(Message, frozen=True):
    sent_at: Annotated[float, Meta(ge=0, le=1e15)] | None  # None wants no answer.
    padding: bytes = b""


class Pong(Message, frozen=True):
    sent_at: Annotated[float, Meta(ge=0, le=1e15)]


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    token: Count
    logprob: float
    top: list[tuple[Count, float]]
    rank: Count = 1  # The likeliest token has 1.


class Scores(Message, frozen=True):
    """Of prompt tokens. They all come before the first `Tokens`."""

    id: Id
    position: Count
    logprobs: list[Logprob]


class PrefillDone(Message, frozen=True):
    id: Id
    cached: Count  # Tokens that were not computed.
    seconds: Seconds


class Tokens(Struct, frozen=True, array_like=True):
    id: Id
    position: Count
    tokens: list[Count]  # Empty only where the limit allows none.
    finish: Finish | None = None
    drafted: Count = 0
    accepted: Count = 0
    logprobs: list[Logprob] = []


class Stepped(Message, frozen=True):
    """What one step added to each sequence."""

    added: list[Tokens]


class HandedOver(Message, frozen=True):
    """The decode worker has all the KV, this long after the first token."""

    id: Id
    seconds: Seconds


class Preempted(Message, frozen=True):
    """The worker needed the sequence's room, and let it go."""

    id: Id


class Failed(Message, frozen=True):
    id: Id
    reason: str
    by_grammar: bool = False  # So the request is at fault, and not the worker.
    unreachable: Id | None = None


class Prefetch(Message, frozen=True):
    """Fetch the KV of a sequence that runs elsewhere into the prefix cache, and compute nothing."""

    attempt: Attempt
    source: Peer


class Prefetched(Message, frozen=True):
    id: Id
    cached: Count
    lost_source: bool


class Abort(Message, frozen=True):
    id: Id
