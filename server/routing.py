"""Which workers a request goes to. No I/O and no clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ..bridge.membership import Member, Roster
from ..bridge.messages import Attempt, Generate

Path = Literal["split", "draft", "local"]
PATHS: tuple[Path, ...] = "split", "draft", "local"  # As `auto` prefers them.

NEEDS: dict[Path, str] = {
    "split": "a decode worker that holds the model",
    "draft": "a decode worker that holds a draft model",
    "local": "a prefill worker",
}


@dataclass(frozen=True)
class Placement:
    path: Path
    prefill: Member
    decode: Member | None

    @property
    def workers(self) -> list[str]:
        return [member.id for member in (self.prefill, self.decode) if member]

    def generate(self, attempt: Attempt) -> Generate:
        """The prefill worker's orders. Workers know their parts, and never a path's name."""
        peer = self.decode and self.decode.peer
        return (
            Generate(attempt, decoder=peer)
            if self.path == "split"
            else Generate(attempt, drafter=peer)
        )


def serves(member: Member, path: Path) -> bool:
    offer = member.offer
    if offer.pool == "prefill":
        return True
    return {"split": offer.target, "draft": offer.drafter, "local": None}[path] is not None


def place(roster: Roster, wanted: Path | None, load: Mapping[str, int]) -> Placement | None:
    """The least loaded workers on the wanted path, or on the best path that has workers."""

    def idlest(members: list[Member]) -> Member | None:
        return min(members, key=lambda member: load.get(member.id, 0), default=None)

    if not (prefill := idlest(roster.pool("prefill"))):
        return None
    for path in (wanted,) if wanted else PATHS:
        decode = idlest([member for member in roster.pool("decode") if serves(member, path)])
        if decode or path == "local":
            return Placement(path, prefill, decode)
    return None


def context_of(roster: Roster) -> int | None:
    """The longest sequence that every worker with the target can hold."""
    offers = [member.offer for member in roster.members.values()]
    return min((offer.context for offer in offers if offer.target), default=None)
