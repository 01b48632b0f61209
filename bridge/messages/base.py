"""What all messages have in common. Positions count from a sequence's first prompt token."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# Raise when a message is added or changed. Peers of different versions refuse each other.
PROTOCOL_VERSION = 14
MAX_LOGPROBS = 20
HEARTBEAT_SECONDS = 0.25
LOOPBACK = "127.0.0.1"

PoolName = Literal["prefill", "decode"]
Precision = Literal["int4", "int6", "int8", "bfloat16", "float32"]
KvPrecision = Literal["int8"]
KvTransportName = Literal["auto", "zmq", "shm", "nixl"]
Finish = Literal["stop", "length"]

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Nudge = Annotated[float, Meta(ge=-100, le=100)]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Measure = Annotated[float, Meta(ge=1e-15, le=1e15)]
BlockHash = Annotated[bytes, Meta(min_length=16, max_length=16)]  # Of a prefix.
Positive = Annotated[int, Meta(ge=1, le=2**20)]
Id = Annotated[str, Meta(max_length=128)]
TokenIds = Annotated[list[Count], Meta(min_length=1)]


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass
