"""Moving KV between workers. worker/kv/connector.py and worker/kv/fetch.py have the order."""

from typing import Annotated

from msgspec import Meta

from .attempts import Attempt
from .base import Count, Id, Message, TokenIds


class Reserve(Message, frozen=True):
    attempt: Attempt


class Reserved(Message, frozen=True):
    id: Id
    cached: Count  # Tokens whose KV need not be sent.


class Fetch(Message, frozen=True):
    id: Id
    tokens: TokenIds
    root_hash: bytes
    cached: Count


class FetchReply(Message, frozen=True):
    id: Id
    until: Count  # KV follows from what the asker has cached, up to here.


class KvChunk(Message, frozen=True):
    """A region of KV in the portable layout. Ranges are [first, end)."""

    id: Id
    dtype: str
    layers: tuple[Count, Count]
    heads: tuple[Count, Count]
    tokens: tuple[Count, Count]
    checksum: int
    data: memoryview
    group: Count = 0  # Of the model's KV groups.
    staged: tuple[Count, Count] | None = None  # Where its data is, if in the sender's buffer.


class KvOffer(Message, frozen=True):
    """bridge/kv/links.py has the order of these four."""

    transport: Id
    handle: Annotated[bytes, Meta(max_length=1 << 16)]


class KvTrial(Message, frozen=True):
    checksum: int
    staged: tuple[Count, Count]


class KvPulled(Message, frozen=True):
    transport: Id


class KvDeclined(Message, frozen=True):
    transport: Id
    reason: Annotated[str, Meta(max_length=300)]
    is_fault: bool


class Handover(Message, frozen=True):
    id: Id
    first_token: Count


class Received(Message, frozen=True):
    id: Id
