"""How long a request would take on a worker, from what the worker has measured. No clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..bridge.membership import Member
from ..bridge.messages import Speed
from ..kvcache.prefix import SPAN, extend_names, root_name
from .units import held_share

_UNMEASURED_BANDWIDTH = 125e6  # Bytes a second, for the moment before a new link has been tried.
_CHUNK_SHARE = 1 / 3  # Of a step's time, for a prompt beside chats.
_MOST_MICRO_BATCHES = 8


@dataclass
class Load:
    """What the router has placed on a worker."""

    requests: int = 0
    decoding: int = 0  # Sequences that decode there, or will.
    prompts: int = 0  # That it has yet to read.
    unread: int = 0  # Their tokens.
    awaited: int = 0  # Tokens whose KV has yet to reach it.
    fed: int = 0  # Sequences whose feed-forward layers it runs.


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
    seconds = prompt_seconds(speed, tokens, length - new / 2)
    return max(speed.step, seconds / (_CHUNK_SHARE if load.decoding > load.prompts else 1))


def prompt_seconds(speed: Speed, tokens: int, context: float) -> float:
    """`context` is the mean number of tokens before each."""
    return tokens * speed.token * (1 + speed.attention * context)


def step(speed: Speed, sequences: int, length: int) -> float:
    return sum(_halves(speed, sequences, length))


def cut_step(
    member: Member, feeders: list[tuple[Member, Load]], sequences: int, length: int
) -> float:
    """With the feed-forward layers on `feeders`, in the best number of micro-batches."""
    slowest, _ = max(feeders, key=lambda feeder: feeder[0].speed.step)
    farthest, _ = max(feeders, key=lambda feeder: round_trip(member, feeder[0]))
    feeds, held = farthest.offer.feeds, held_share([feeder for feeder, _ in feeders])
    assert feeds, "only those with feed-forward weights are feeders"
    others = max(load.decoding + max(0, load.fed + 1 - sequences) for _, load in feeders)

    def round_seconds(count: int) -> float:
        rows = -(-sequences // count)
        attending, unheld = _halves(member.speed, rows, length)
        attending += (1 - held) * unheld
        feeding = held * _halves(slowest.speed, rows, 0)[1]
        wire = feeds.layers * held * rows * feeds.row_bytes / bandwidth(member, farthest)
        crossing = feeds.layers * held * round_trip(member, farthest) + 2 * wire
        theirs = step(slowest.speed, others, length) if others else 0
        queued = count * feeding / len(feeders) + theirs
        return max(attending + feeding + crossing, count * attending, count * wire, queued)

    return min(map(round_seconds, range(1, min(sequences, _MOST_MICRO_BATCHES) + 1)))


def _halves(speed: Speed, rows: int, length: int) -> tuple[float, float]:
    """Seconds of a step outside its feed-forward layers, and within them."""
    experts = (1 - (1 - speed.density) ** rows) / speed.density
    weights, kv = max(speed.step, rows * speed.token), speed.step * speed.kv * rows * length
    return (1 - speed.feed) * weights + kv, speed.feed * max(weights, speed.step * experts)


def writing(member: Member, load: Load, job: Job) -> float:
    return job.output * step(member.speed, load.decoding + 1, job.length)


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
