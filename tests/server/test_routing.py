import pytest
from msgspec.structs import replace

from twinpool.bridge.membership import Roster
from twinpool.bridge.messages import Feeds, LinkState, Offer, Speed
from twinpool.server.forecast import Job, Load
from twinpool.server.routing import contexts_of, place
from twinpool.server.units import Promises

MODEL = {"weights": "w"}
SPEED = Speed(step=0.06, token=0.015)  # A 1.7B model on one core.
LONG = Job(2000, 2200, 100)


def deployment(*names, mbit=10_000, round_trip=0.001):
    roster = Roster(MODEL, MODEL)
    for name in names:
        pool = "prefill" if name[0] == "p" else "decode"
        offer = Offer(pool, 1, "", "cpu", "", 1, 1, 256, 8192, "int8", MODEL, MODEL, 8192, 196_608)
        roster.join(name, replace(offer, speed=SPEED), 0)
    for member in roster.pool("prefill"):
        link = LinkState(True, round_trip, mbit * 1e6 / 8)
        member.links = {other.id: link for other in roster.pool("decode")}
    return roster


def chosen(roster, job=LONG, wanted=None, **loads):
    placement = place(roster, wanted, job, loads)
    return placement.path, *placement.workers


@pytest.mark.parametrize(
    ("mbit", "round_trip", "expected"),
    [(1000, 0.001, "split"), (50, 0.001, "draft"), (50, 0.2, "local")],
)
def test_auto_moves_kv_only_where_the_link_keeps_up(mbit, round_trip, expected):
    roster = deployment("p", "d", mbit=mbit, round_trip=round_trip)
    assert chosen(roster)[0] == expected
    assert "moving KV" in place(roster, None, LONG, {}).reason
    assert chosen(roster, wanted="split")[0] == "split"


def test_a_slow_link_is_worth_it_when_the_prefill_worker_is_crowded():
    roster = deployment("p", "d", mbit=50)
    assert chosen(roster, Job(100, 900, 500), p=Load(requests=20, decoding=20))[0] == "split"


def test_the_worker_with_the_prefix_wins_until_its_queue_costs_more():
    roster, job = deployment("p1", "p2"), Job(2000, 2200, 100, {"p2": 1000})
    assert chosen(roster, job) == ("local", "p2")
    assert chosen(roster, job, p2=Load(3, 0, 3, 6000)) == ("local", "p1")


def test_speed_free_blocks_and_links_choose_among_workers():
    def decoder(spoil):
        roster = deployment("p", "d1", "d2")
        spoil(roster.members["d1"], roster.members["p"].links)
        return chosen(roster)[2]

    assert decoder(lambda d, links: None) == "d1"
    assert decoder(lambda d, links: setattr(d, "speed", Speed(0.09, 0.015))) == "d2"
    assert decoder(lambda d, links: setattr(d, "kv_blocks_in_use", 250)) == "d2"
    assert decoder(lambda d, links: setattr(d, "draining", True)) == "d2"
    assert decoder(lambda d, links: links.update(d1=LinkState(False))) == "d2"
    assert decoder(lambda d, links: links.update(d1=LinkState(True, 0.001, 1e6))) == "d2"
    assert decoder(lambda d, links: setattr(d, "offer", replace(d.offer, context=1024))) == "d2"


def test_a_short_suffix_is_read_on_the_decode_worker_and_a_long_one_is_not():
    roster = deployment("p", "d")
    assert chosen(roster, Job(2000, 2200, 100, {"p": 1800, "d": 1952})) == ("split", "d")
    placement = place(roster, None, Job(2000, 2200, 100, {"p": 800, "d": 992}), {})
    assert (placement.workers, placement.lender.id) == (["p", "d"], "d")


def test_kv_is_not_fetched_where_computing_it_is_quicker():
    job = Job(2000, 2200, 100, {"d": 992})
    assert place(deployment("p", "d", mbit=50), "local", job, {}).lender is None


def test_either_pool_serves_alone():
    roster = deployment("p", "d")
    roster.members["p"].links["d"] = LinkState(False)
    assert (chosen(roster), place(roster, "split", LONG, {})) == (("local", "p"), None)
    assert chosen(deployment("d")) == ("split", "d")


def test_noise_does_not_move_requests_off_split():
    roster = deployment("p", "d")
    for member in roster.members.values():
        member.offer, member.speed = replace(member.offer, address="ipc://x"), Speed(1e-4, 1e-5)
    roster.members["d"].speed = Speed(3e-4, 1e-5)
    assert chosen(roster, Job(10, 14, 4))[0] == "split"


def test_a_much_slower_decode_pool_is_passed_over():
    roster = deployment("p", "d")
    roster.members["p"].speed = Speed(0.005, 0.0001)
    assert chosen(roster) == ("local", "p")
    assert chosen(roster, p=Load(requests=900, decoding=900))[0] == "split"


def test_a_context_parallel_worker_only_reads_and_its_context_is_not_offered():
    roster = deployment("p", "d")
    ring = roster.members["p"]
    ring.offer = replace(ring.offer, reads_only=True, context=99_999)
    assert chosen(roster) == ("split", "p", "d") and contexts_of(roster) == [8192]
    assert not any(place(roster, path, LONG, {}) for path in ("local", "draft", "attention"))


def test_a_context_parallel_worker_with_the_shorter_context_limits_split():
    roster = deployment("p", "d")
    ring = roster.members["p"]
    ring.offer = replace(ring.offer, reads_only=True, context=4096)
    assert contexts_of(roster, "split") == [4096]


def feeds(first, end):
    return Feeds(MODEL, (first, end), 24, 24, 8192)


@pytest.mark.parametrize(
    ("chats", "mbit", "round_trip", "borrowed", "expected"),
    [
        (8, 10_000, 0.0002, 0, "attention"),
        (1, 10_000, 0.0002, 0, "local"),  # There is nothing to overlap.
        (8, 10_000, 0.02, 0, "local"),
        (8, 10, 0.0002, 0, "local"),
        (8, 10_000, 0.0002, 1, "local"),  # It has the other pool's core anyway.
    ],
)
def test_auto_cuts_the_model_only_for_a_gain(chats, mbit, round_trip, borrowed, expected):
    roster = deployment("p", "d", mbit=mbit, round_trip=round_trip)
    prefill, decode = roster.members.values()
    prefill.speed = decode.speed = replace(SPEED, kv=1e-4, feed=0.7)
    prefill.offer = replace(prefill.offer, borrowed_cores=borrowed)
    decode.offer = replace(decode.offer, target=None, drafter=None, feeds=feeds(0, 24))
    job, loads = Job(1000, 1200, 100), {"p": Load(decoding=chats - 1), "d": Load(fed=chats - 1)}
    assert chosen(roster, job, **loads)[0] == expected
    assert chosen(roster, job, "attention", **loads)[0] == "attention"


def test_workers_that_start_together_are_sent_to_different_layers():
    roster, promises = deployment("d"), Promises()
    first = roster.members["d"]
    assert promises.better_start(feeds(0, 9), [], 0) is None
    first.offer = replace(first.offer, feeds=feeds(0, 9))
    assert [promises.better_start(feeds(0, 9), [first], 0) for _ in range(2)] == [9, 15]
    assert promises.better_start(feeds(9, 18), [first], 1) is None
    # The one that was sent to the last layers never came.
    assert promises.better_start(feeds(0, 15), [first], 1000) == 9
