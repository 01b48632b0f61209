"""Where the ranks of one worker find each other, by their group's name. No I/O and no clock."""

from dataclasses import dataclass

from ...bridge.messages.base import LOOPBACK
from ...bridge.messages.membership import GroupFormed, GroupIncomplete, JoinGroup, Refused

_FORGOTTEN_SECONDS = 2.0  # A member asks several times in so long, unless it has stopped.
_MOST_MEMBERS = 4096


@dataclass
class _Member:
    request: JoinGroup
    came_at: float
    heard_at: float
    formed: GroupFormed | None = None


class Rendezvous:
    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}

    def answer(self, request: JoinGroup, now: float) -> GroupFormed | GroupIncomplete | Refused:
        members = self._members = {
            id: each
            for id, each in self._members.items()
            if now - each.heard_at < _FORGOTTEN_SECONDS
        }
        if (known := members.pop(request.member, None)) and known.formed:
            members[request.member] = known
            return known.formed
        group = [m for m in members.values() if m.request.name == request.name and not m.formed]
        if reason := _objection(request, group[0].request if group else request):
            return Refused(reason)
        if len(members) >= _MOST_MEMBERS:
            return Refused("too many ranks are waiting for their groups")
        own = members[request.member] = _Member(request, known.came_at if known else now, now)
        group.append(own)
        missing = request.size - sum(each.request.ranks for each in group)
        latest = max(each.came_at for each in group)
        if all(each.heard_at >= latest for each in group):  # Or one may since have been restarted.
            if not missing:
                _form(group)
            elif missing < 0 and own.came_at == latest:
                del members[request.member]
                excess = f"the group {request.name} would have {-missing} ranks too many"
                return Refused(f"{excess}; list fewer devices")
        return own.formed or GroupIncomplete(max(0, missing))


def _objection(own: JoinGroup, other: JoinGroup) -> str | None:
    for option, value in own.options.items():
        if (theirs := other.options.get(option)) != value:
            return f"the group {own.name} has {option} {theirs}, and this rank {value}; use one"
    if LOOPBACK in (own.host, other.host) and (own.host, own.machine) != (
        other.host,
        other.machine,
    ):
        return (
            f"the group {own.name} spans machines; give each of its commands --group-address, "
            "with that machine's address on a private network"
        )
    return None


def _form(group: list[_Member]) -> None:
    """The most memory leads, since rank 0 also has the drafter.

    The order is the same at each start, so that a rank finds its layers packed.
    """
    group.sort(key=lambda m: (-m.request.memory, m.request.host, m.request.machine))
    leader, first = group[0].request, 0
    for member in group:
        member.formed = GroupFormed(first, leader.host, leader.port)
        first += member.request.ranks
