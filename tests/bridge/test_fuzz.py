"""Whatever a peer sends, it harms at most its own link or request."""

import random
import tracemalloc
from contextlib import suppress

import msgspec
import pytest

import tiny
from cluster import Cluster
from twinpool.bridge.channel import Broken, Channel
from twinpool.bridge.messages.attempts import Peer, Peers, Ping, Pong, Sampling
from twinpool.bridge.messages.membership import Heartbeat
from twinpool.engine.executors.remote_ffn import FFN_REPLY_SECONDS

PROMPT = tiny.random_tokens(40)
HEADER = Channel().probe()
ODD_VALUES = [0, 1, -1, 31, 33, 257, 258, 10**6, 2**31 - 1, 2**63, 1e-300, 1e300, float("nan")]
ODD_VALUES += [None, True, "", "x", b"", [], {}, [0], [[]], [2**31 - 1], {2**31 - 1: 1.0}]


def busy(cluster, salt):
    """Requests that between them send every kind of message."""
    sampling = Sampling(1, logprobs=1, logit_bias={1: 1}, stop_tokens=[2], min_tokens=3)
    cluster.submit(PROMPT, 30, "split", sampling, salt=salt)
    cluster.submit(PROMPT[:9], 9, "draft", sampling, scored=True)


@pytest.fixture(scope="module")
def frames(target, drafter):
    cluster, by_kind = Cluster(target, drafter, draft_tokens=2), {}
    cluster.tamper = lambda message: by_kind.setdefault(type(message), message) and message
    busy(cluster, "")
    cluster.settle()
    others = Heartbeat(1, True, 1, {"kv": 1}), Peers([Peer("a", "b")]), Ping(1.0), Pong(1.0)
    return [bytes(Channel().seal(message, 0))[:400] for message in (*by_kind.values(), *others)]


def test_damaged_frames_are_refused_without_a_large_allocation(frames):
    chance = random.Random(0)
    claims = [bytes([kind]) + b"\x7f\xff\xff\xff" for kind in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)]
    claims += b"\x91" * 5000, b"\xdc\xff\xff" * 100
    tracemalloc.start()
    try:
        for _ in range(30_000):
            frame = bytearray(chance.choice(frames))
            for _ in range(chance.randint(1, 3)):
                at = chance.randrange(len(HEADER) - 2, len(frame) + 1)
                junk = chance.choice([chance.randbytes(1), chance.choice(claims), b""])
                frame[at : at + chance.randrange(3)] = junk
            with suppress(Broken):
                Channel().open(memoryview(frame), 0)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def mutated(value, chance):
    if isinstance(value, list | dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], chance)
        return value
    return chance.choice(ODD_VALUES)


@pytest.mark.parametrize("seed", range(4))
def test_well_formed_nonsense_crashes_nobody_and_leaks_no_block(target, drafter, seed):
    chance, cluster = random.Random(seed), Cluster(target, drafter, seed=seed, draft_tokens=2)
    expected = cluster.generate(PROMPT, 9, "split").tokens

    def tamper(message):
        fields = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
        if chance.random() < 0.3 and fields[0] != "Abort":
            has_attempt = fields[0] in ("Generate", "Reserve", "DraftOpen")
            kept = fields[1]["id"] if has_attempt else fields[1]
            frame = HEADER + msgspec.msgpack.encode(mutated(fields, chance))
            with suppress(Broken):
                changed = Channel().open(memoryview(frame), 0)
                if not hasattr(changed, "attempt") or changed.attempt.id == kept:
                    return changed
        return message

    for turn in range(150):
        cluster.tamper = tamper
        busy(cluster, str(turn // 3))
        for answer in cluster.answers:
            answer.on_scores = answer.on_tokens = lambda *_: None
        cluster.run(150)
        cluster.tamper = lambda message: message
        for answer in cluster.answers:
            cluster.abort(answer)
        cluster.run_until(lambda: not (cluster.running or any(cluster.wires.values())))
        # An FFN reply with a wrong ticket is waited for until its deadline.
        cluster.now += 2 * FFN_REPLY_SECONDS
        cluster.workers["prefill"].role.tick(cluster.now)
        cluster.settle()
        while not cluster.router.registry.workers["prefill"].links["decode"].reachable:
            cluster.now += 1  # Until a ping is answered.
            cluster.settle()
    assert cluster.generate(PROMPT, 9, "split").tokens == expected
