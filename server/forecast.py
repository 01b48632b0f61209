"""How long a request would take on a worker, from what the worker has measured. No clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..bridge.membership import Member
from ..kvcache.prefix import SPAN, extend_names, root_name

_UNMEASURED_BANDWIDTH = 125e6  # Bytes a second, for the moment before a new link has been tried.
_CHUNK_SHARE = 1 / 3  # Of a step's time, for a prompt beside chats.


@dataclass
class Load:
    """What the router has placed on a worker."""

    requests: int = 0
    decoding: int = 0  # Sequences that decode there, or will.
    prompts: int = 0  # That it has yet to read.
    unread: int = 0  # Their tokens.
    awaited: int = 0  # Tokens whose KV has yet to reach it.


@dataclass(frozen=True)
class Job:
    length: int
    limit: int
    output: int  # The tokens that it can be expected to write.
    cached: Mapping[str, int] = field(default_factory=dict)  # By worker.

    def new_to(self, member: Member) -> int:
        return self.length - self.cached.get(member.id, 0)


def cached_lengths(tokens: list[int], salt: str, members: list[Member]) -> dict[str, int]:
    """In whole spans. A worker with large blocks may know only the name at the end of each."""
    names, lengths = [root_name(salt)], {}
    for end in range(SPAN, len(tokens), SPAN):
        members = [m for m in members if end <= lengths.get(m.id, 0) + m.offer.block_tokens]
        if not members:
            break
        name = extend_names(names, tokens, end)[-1]
        lengths |= {member.id: end for member in members if name in member.prefixes}
    return lengths


def reading(member: Member, load: Load, new: int, length: int) -> float:
    """Seconds to the first token. Shorter prompts go first, so a long one ahead counts in part."""
    speed = member.speed
    tokens = new + min(load.unread, load.prompts * new)
    seconds = tokens * speed.token * (1 + speed.attention * (length - new / 2))
    return max(speed.step, seconds / (_CHUNK_SHARE if load.decoding > load.prompts else 1))


def step(member: Member, sequences: int, length: int) -> float:
    speed = member.speed
    return max(speed.step, sequences * speed.token) + speed.step * speed.kv * sequences * length


def writing(member: Member, load: Load, job: Job) -> float:
    return job.output * step(member, load.decoding + 1, job.length)


def waiting(member: Member, load: Load, job: Job) -> float:
    """Seconds until it has blocks: about half an answer, for each time over that it is full."""
    if (lacking := job.new_to(member) - member.free_tokens) <= 0:
        return 0.0
    return writing(member, load, job) * (0.5 + (lacking + load.awaited) / member.offer.kv_tokens)


def bandwidth(prefill: Member, decode: Member) -> float:
    return prefill.link_to(decode).bandwidth or _UNMEASURED_BANDWIDTH


def round_trip(prefill: Member, decode: Member) -> float:
    return prefill.link_to(decode).round_trip or 0.0


def moving(prefill: Member, decode: Member, tokens: int) -> float:
    return tokens * decode.offer.token_bytes / bandwidth(prefill, decode)
