"""Cached prefixes save work, in every tier, and change no token."""

import random
import threading

import pytest

import tiny
from cluster import Cluster
from twinpool.bridge.messages.attempts import Attempt, Sampling
from twinpool.bridge.messages.kv import KvChunk
from twinpool.engine.sequence import Kind, Sequence
from twinpool.kvcache import tiers
from twinpool.kvcache.disk import Disk
from twinpool.worker.tiers import TierSettings

PATHS = "split", "draft", "local"
PROMPT, MORE = tiny.random_tokens(100), tiny.random_tokens(9, seed=1)
TOKEN_BYTES = 768


def two_turns(cluster, first, second):
    """The second's answer, the rows that it took, and the tokens of KV that it moved."""
    history = PROMPT + cluster.generate(PROMPT, 50, first, salt="").tokens + MORE
    cluster.rows.clear()
    cluster.sent_bytes.clear()
    answer = cluster.generate(history, 4, second, salt="")
    return answer, sum(cluster.rows.values()), cluster.sent_bytes["KvChunk"] // TOKEN_BYTES


@pytest.mark.parametrize("second", [*PATHS, None])
@pytest.mark.parametrize("first", PATHS)
def test_a_chats_next_turn_computes_and_sends_only_what_is_new(target, drafter, first, second):
    plain = Cluster(target)
    history = PROMPT + plain.generate(PROMPT, 50, "local").tokens + MORE
    answer, rows, moved = two_turns(Cluster(target, drafter, draft_tokens=0), first, second)
    assert answer.tokens == plain.generate(history, 4, "local").tokens
    assert (answer.sample.cached, rows) == (149, 10 + 3)
    if first == "split":
        # Its answer goes back to a prefill worker that lacks it, and the suffix forth.
        assert moved == {"split": 49 + 10, None: 0}.get(second, 49)
    elif second:
        assert moved == (159 if second == "split" else 0)


def test_a_salt_keeps_tenants_apart(target):
    cluster = Cluster(target)
    cached = [cluster.generate(PROMPT, 3, "split", salt=salt).sample.cached for salt in "aba"]
    assert cached == [0, 0, 99]


def test_fetched_kv_that_arrives_damaged_is_computed_instead(target):
    expected, cluster = two_turns(Cluster(target), "split", "local")[0], Cluster(target)
    cluster.tamper = lambda m: (
        KvChunk(m.id, m.dtype, m.layers, m.heads, m.tokens, 0, m.data)
        if isinstance(m, KvChunk) and m.tokens[1] > 100
        else m
    )
    answer = two_turns(cluster, "split", "local")[0]
    assert (answer.tokens, answer.sample.cached) == (expected.tokens, 100)


def evict_all(cluster):
    for seed in range(2, 5):
        cluster.generate(tiny.random_tokens(200, seed), 3, "local")


def test_evicted_blocks_come_back_from_host_memory_within_its_limit(target):
    for blocks, cached in (100, 96), (4, 0):
        limit = blocks * 32 * TOKEN_BYTES
        cluster = Cluster(target, blocks=8, tiers=TierSettings(limit))
        first = cluster.generate(PROMPT, 5, "local", salt="")
        evict_all(cluster)
        again = cluster.generate(PROMPT, 5, "local", salt="")
        assert (again.tokens, again.sample.cached) == (first.tokens, cached)
        assert 0 < cluster.router.registry.workers["prefill"].heartbeat.tiers["host"] <= limit


def test_a_full_cache_admits_a_burst_of_prompts_together(target):
    cluster = Cluster(target, blocks=16, tiers=TierSettings(100 * 32 * TOKEN_BYTES))
    evict_all(cluster)
    engine = cluster.workers["prefill"].target
    engine.admit()
    engine.offload.tiers[0]._mover.submit(int).result()  # It has caught up.
    for seed in range(4):
        attempt = Attempt(str(seed), tiny.random_tokens(40, 10 + seed), 50, Sampling())
        engine.add(Sequence.of(attempt, Kind.WHOLE))
    assert len(engine.admit()) == 4


def test_the_disk_outlives_its_workers_and_serves_only_their_like(target, drafter, tmp_path):
    def turn(model, **settings):
        cluster = Cluster(model, tiers=TierSettings(0, tmp_path, 2**30), **settings)
        answer = cluster.generate(PROMPT, 5, "split", salt="")
        for worker in cluster.workers.values():
            worker.target.offload.flush(30)
        return answer.tokens, answer.sample.cached, cluster.sent_bytes["KvChunk"] // TOKEN_BYTES

    tokens, *_ = turn(target)
    assert turn(target) == (tokens, 96, 4)
    assert turn(drafter)[1] == turn(target, precision="bfloat16")[1] == 0
    int8_kv = {"prefill": "int8", "decode": "int8"}
    assert [turn(target, kv_precisions=int8_kv)[1] for _ in range(2)] == [0, 96]


def test_each_request_heals_all_its_damaged_entries(target, tmp_path):
    def cached():
        cluster = Cluster(target, tiers=TierSettings(0, tmp_path, 2**30))
        tiers, go = cluster.workers["prefill"].target.offload.tiers[0], threading.Event()
        tiers._writer.submit(go.wait, 60)  # So the first has not healed when the second misses.
        answers = [cluster.submit(PROMPT, 5, "local", salt=salt) for salt in "ab"]
        cluster.settle()
        go.set()
        tiers.flush(30)
        return [answer.sample.cached for answer in answers]

    cached()
    for entry in tmp_path.glob("*.kv"):
        entry.write_bytes(entry.read_bytes()[:-500] + bytes(500))
    assert [cached(), cached()] == [[0, 0], [96, 96]]


def test_a_stalled_disk_is_a_miss(target, tmp_path, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(tiers, "READ_SECONDS", 0.01)
    monkeypatch.setattr(Disk, "read", lambda *_: not go.wait(60))
    try:
        cluster = Cluster(target, tiers=TierSettings(0, tmp_path, 2**30))
        assert [len(cluster.generate(PROMPT, 5, "split").tokens) for _ in range(2)] == [5, 5]
    finally:
        go.set()


@pytest.mark.parametrize("seed", range(8))
def test_no_hit_eviction_or_abort_changes_a_token(target, drafter, tmp_path, seed):
    chance, plain = random.Random(seed), Cluster(target)
    lower = TierSettings(6 * 32 * TOKEN_BYTES * (seed % 2), tmp_path if seed > 3 else None, 2**19)
    cluster = Cluster(target, drafter, blocks=10, seed=seed, chunk=16, tiers=lower)
    histories, hits = [PROMPT], 0
    for _ in range(8):
        asked = []
        for _ in range(4):
            old = chance.choice(histories)
            prompt = old[: chance.randint(1, min(150, len(old)))] + MORE[: chance.randrange(9)]
            request = prompt, chance.randint(1, 40), chance.choice([*PATHS, None])
            asked.append((request, cluster.submit(*request, Sampling(1, seed=seed), salt="")))
            cluster.run(chance.randrange(30))
        cluster.abort(asked.pop()[1])
        cluster.settle()
        for (prompt, count, _), answer in asked:
            assert (
                answer.tokens
                == plain.generate(prompt, count, "local", Sampling(1, seed=seed)).tokens
            )
            histories.append(prompt + answer.tokens)
            hits += answer.sample.cached
    assert hits > 200
