"""The router's list of workers: who may join, and who is no longer there. No I/O and no clock."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

from .messages import Heartbeat, LinkState, Offer, Peer, PoolName, Span, Speed

HEARTBEAT_SECONDS = 0.25
SILENT_SECONDS = 3.0
STUCK_SECONDS = 3.5  # One piece of a step takes far less, however long the step.

_OWN_PAUSE_SECONDS = 1.0
_MOST_PREFIXES = 1 << 20  # That we remember of a worker.
_MOST_STEPS = 1000
_UNTOLD_MAX_RUNNING = 32  # Until its first heartbeat.
_UNTRIED = LinkState()


@dataclass(eq=False)
class Member:
    id: str
    offer: Offer
    speed: Speed
    heard_at: float
    moved_at: float
    draining: bool = False
    progress: int = 0
    kv_blocks_in_use: int = 0
    waiting: int = 0
    running: int = 0
    max_running: int = _UNTOLD_MAX_RUNNING
    worked_at: float = -inf  # When its progress count last grew.
    links: dict[str, LinkState] = field(default_factory=dict)
    prefixes: set[bytes] = field(default_factory=set)
    tiers: dict[str, int] = field(default_factory=dict)
    other_speeds: Mapping[Any, Speed] = field(default_factory=dict)
    steps: deque[Span] = field(default_factory=lambda: deque(maxlen=_MOST_STEPS))  # Whole ones.
    # Since it joined.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    rejected: int = 0  # Draft tokens that failed after all before them had held.

    @property
    def peer(self) -> Peer:
        feeds = None if self.draining else self.offer.feeds
        return Peer(self.id, self.offer.address, feeds.units if feeds else (0, 0))

    @property
    def free_tokens(self) -> float:
        return self.offer.kv_tokens * (1 - self.kv_blocks_in_use / max(1, self.offer.kv_blocks))

    def link_to(self, other: "Member") -> LinkState:
        return self.links.get(other.id, _UNTRIED)

    def beat(self, heartbeat: Heartbeat, now: float) -> None:
        self.heard_at = now
        if heartbeat.progress != self.progress or not heartbeat.stepping:
            self.moved_at = now
        if heartbeat.progress != self.progress:
            self.worked_at = now
        self.progress = heartbeat.progress
        self.max_running = heartbeat.max_running or self.max_running
        self.kv_blocks_in_use = heartbeat.kv_blocks_in_use
        self.waiting, self.running = heartbeat.waiting, heartbeat.running
        self.speed = heartbeat.speed or self.speed
        self.steps += (span for span in heartbeat.spans if "attended" in span.details)
        self.other_speeds = heartbeat.other_speeds
        self.links, self.tiers = dict(heartbeat.links), heartbeat.tiers
        self.prefixes.difference_update(heartbeat.prefixes_lost)
        if len(self.prefixes) < _MOST_PREFIXES:
            self.prefixes.update(heartbeat.prefixes_gained)


class Roster:
    def __init__(self, target: dict[str, str], drafter: dict[str, str] | None) -> None:
        self.members: dict[str, Member] = {}
        self._target, self._drafter = target, drafter
        self._asked_at: float | None = None

    def pool(self, name: PoolName) -> list[Member]:
        return [member for member in self.members.values() if member.offer.pool == name]

    def objection(self, offer: Offer) -> str | None:
        """Why this worker may not join, if it may not."""
        for role, theirs, ours in (
            ("model", offer.target, self._target),
            ("model", offer.feeds and offer.feeds.model, self._target),
            ("draft model", offer.drafter, self._drafter),
        ):
            if theirs is None:
                continue
            if ours is None:
                return f"it holds a {role}, and the router has none"
            if fields := [field for field in ours if theirs.get(field) != ours[field]]:
                return f"its {role} differs from the router's in {' and '.join(fields)}"
        if offer.pool == "prefill" and offer.target is None:
            return "it does not hold the model"
        return None

    def join(self, id: str, offer: Offer, now: float) -> None:
        self.members[id] = Member(id, offer, offer.speed, heard_at=now, moved_at=now)

    def overdue(self, now: float) -> dict[str, str]:
        """The workers to give up on, and why. Ask often: a gap is taken for a pause of our own."""
        asked_at, self._asked_at = self._asked_at, now
        if asked_at is not None and now - asked_at > _OWN_PAUSE_SECONDS:
            for member in self.members.values():
                member.heard_at = member.moved_at = now
        reasons: dict[str, str] = {}
        for member in self.members.values():
            if now - member.heard_at > SILENT_SECONDS:
                reasons[member.id] = "it stopped sending heartbeats"
            elif now - member.moved_at > STUCK_SECONDS:
                reasons[member.id] = "its step stopped moving"
        return reasons
