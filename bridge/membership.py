"""The router's list of workers: who may join, and who is no longer there. No I/O and no clock."""

from dataclasses import dataclass

from .messages import Heartbeat, Offer, Peer, PoolName, Precision

HEARTBEAT_SECONDS = 0.5
SILENT_SECONDS = 5.0
STUCK_SECONDS = 8.0  # One operation of a step takes far less, however long the step.


@dataclass
class Member:
    id: str
    offer: Offer
    heard_at: float
    moved_at: float
    progress: int = 0
    kv_blocks_in_use: int = 0

    @property
    def peer(self) -> Peer:
        return Peer(self.id, self.offer.address)


class Roster:
    def __init__(
        self, precision: Precision, target: dict[str, str], drafter: dict[str, str] | None
    ) -> None:
        self.members: dict[str, Member] = {}
        self._precision = precision
        self._target, self._drafter = target, drafter

    def pool(self, name: PoolName) -> list[Member]:
        return [member for member in self.members.values() if member.offer.pool == name]

    def objection(self, offer: Offer) -> str | None:
        """Why this worker may not join, if it may not."""
        if offer.precision != self._precision:
            return f"its precision is {offer.precision}, and the router's is {self._precision}"
        for role, theirs, ours in (
            ("model", offer.target, self._target),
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
        self.members[id] = Member(id, offer, heard_at=now, moved_at=now)

    def beat(self, id: str, heartbeat: Heartbeat, now: float) -> None:
        member = self.members[id]
        member.heard_at = now
        if heartbeat.progress != member.progress or not heartbeat.stepping:
            member.moved_at = now
        member.progress = heartbeat.progress
        member.kv_blocks_in_use = heartbeat.kv_blocks_in_use

    def overdue(self, now: float) -> dict[str, str]:
        """The workers to give up on, and why."""
        reasons: dict[str, str] = {}
        for member in self.members.values():
            if now - member.heard_at > SILENT_SECONDS:
                reasons[member.id] = "it stopped sending heartbeats"
            elif now - member.moved_at > STUCK_SECONDS:
                reasons[member.id] = "its step stopped moving"
        return reasons
