"""Embedding and reranking, between the router and a prefill worker of a pooled model."""

from typing import Annotated

from msgspec import Meta, Struct

from .base import Count, Id, Message, TokenIds

MOST_INPUTS = 32  # In a batch.


class Input(Struct, frozen=True, array_like=True):
    tokens: TokenIds
    second: Count = 0  # Where the second text of a pair begins.


class PoolBatch(Message, frozen=True):
    """Inputs that fit in one of the worker's steps, or one that is longer."""

    id: Id
    inputs: Annotated[list[Input], Meta(min_length=1, max_length=MOST_INPUTS)]


class Pooled(Message, frozen=True):
    id: Id
    vectors: bytes  # [input][number], in little-endian float32.
