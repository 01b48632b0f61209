"""Every message, and what traces and metrics call them."""

from . import attempts, drafts, ffn, kv, learned, membership, pooling
from .attempts import PrefillDone
from .base import Message
from .drafts import Draft, DraftClose, DraftOpen, Verdict, Verifying
from .ffn import FfnReply, FfnRequest
from .kv import Fetch, FetchReply, Handover, KvChunk, Received, Reserve, Reserved

EVERY_MESSAGE = [
    each
    for conversation in (membership, attempts, kv, drafts, ffn, learned, pooling)
    for each in Message.__subclasses__()
    if each.__module__ == conversation.__name__
]

# Traces name a message by its class, except for these, whose names in traces are released.
TRACE_NAMES: dict[type[Message], str] = {
    PrefillDone: "PromptRead",
    FetchReply: "Lent",
    FfnRequest: "Feed",
    FfnReply: "Fed",
}

# What passes between workers, as the metrics count it.
KINDS: dict[type[Message], str] = {
    **dict.fromkeys((Fetch, FetchReply, Reserve, Reserved, KvChunk, Handover, Received), "kv"),
    **dict.fromkeys((DraftOpen, Verdict, Verifying, Draft, DraftClose), "draft"),
    **dict.fromkeys((FfnRequest, FfnReply), "activations"),
}
