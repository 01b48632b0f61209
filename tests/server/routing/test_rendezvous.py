import pytest
from msgspec.structs import replace

from twinpool.bridge.messages.membership import GroupFormed, GroupIncomplete, JoinGroup, Refused
from twinpool.server.routing.rendezvous import Rendezvous


def member(id, memory=1, ranks=1, name="big"):
    return JoinGroup(name, id, 4, ranks, {"--pipeline-parallel": "4"}, id, memory, f"host-{id}", 9)


def test_the_most_memory_leads_and_each_command_has_consecutive_ranks():
    rendezvous, members = Rendezvous(), [member("a", ranks=2), member("b", 8), member("c", 4)]
    assert rendezvous.answer(member("other", name="small"), 0) == GroupIncomplete(3)
    assert [rendezvous.answer(each, 0).missing for each in members[:2] * 2] == [2, 1, 1, 1]
    rendezvous.answer(members[2], 0)
    for _ in range(2):  # An answer may be lost.
        formed = [rendezvous.answer(each, 1) for each in members]
        assert formed == [GroupFormed(first, "host-b", 9) for first in (2, 0, 1)]
    assert rendezvous.answer(member("next"), 1) == GroupIncomplete(3)


def test_a_command_that_has_stopped_asking_loses_its_place():
    rendezvous = Rendezvous()
    rendezvous.answer(member("a", ranks=3), 0)
    assert rendezvous.answer(member("b"), 5) == GroupIncomplete(3)


def test_a_restarted_command_does_not_meet_its_former_self():
    rendezvous, old, new, other = Rendezvous(), *(member(id, ranks=2) for id in ("a", "b", "c"))
    rendezvous.answer(old, 0)
    asked = (new, 0.5), (other, 1), (new, 1.5), (other, 1.6)
    assert [rendezvous.answer(*each) for each in asked] == [GroupIncomplete(0)] * 4
    assert rendezvous.answer(new, 2.1) == GroupFormed(0, "host-b", 9)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"options": {"--pipeline-parallel": "2"}}, "has --pipeline-parallel 4, and this rank 2"),
        ({"ranks": 4}, "too many"),
        ({"host": "127.0.0.1"}, "--group-address"),
    ],
)
def test_a_command_that_does_not_suit_its_group_is_told_why_and_harms_no_other(change, said):
    rendezvous = Rendezvous()
    rendezvous.answer(member("a"), 0)
    refusal = rendezvous.answer(replace(member("b"), **change), 0)
    assert isinstance(refusal, Refused) and said in refusal.reason
    assert rendezvous.answer(member("a"), 0) == GroupIncomplete(3)


def test_loopback_does_only_for_one_machine():
    rendezvous, first = Rendezvous(), replace(member("a"), host="127.0.0.1")
    rendezvous.answer(first, 0)
    assert rendezvous.answer(replace(first, member="b"), 0) == GroupIncomplete(2)
    assert isinstance(rendezvous.answer(replace(first, member="c", machine="c"), 0), Refused)
