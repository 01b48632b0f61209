"""The attention path, on the real state machines and real tiny models, in memory."""

import numpy as np
import pytest
from msgspec.structs import replace

import tiny
from cluster import GREEDY, Cluster, TimedCluster
from twinpool.bridge import activations
from twinpool.bridge.channel import Channel
from twinpool.bridge.messages.attempts import Preempted, Sampling
from twinpool.bridge.messages.ffn import FfnReply, FfnRequest
from twinpool.bridge.messages.membership import Draining, Tuning
from twinpool.checkpoint.files import find
from twinpool.costs.model import CostModel, Roofline, StepLoad
from twinpool.costs.remote import RemoteStepTimes
from twinpool.decode import ffn_server
from twinpool.engine.backends.storage import footprint
from twinpool.engine.executors import ffn_batches
from twinpool.engine.executors.remote_ffn import FFN_REPLY_SECONDS, MicroBatchExecutor
from twinpool.engine.loader import storage_for
from twinpool.engine.loop import capacity_for
from twinpool.engine.sequence import Sequence
from twinpool.engine.slo import SloPolicy
from twinpool.prefill.role import PREFILL
from twinpool.server.errors import ApiError
from twinpool.worker.budget import BudgetError

PROMPT = tiny.random_tokens(70)
REQUESTS = [
    (PROMPT, 25, GREEDY),
    (PROMPT[:1], 30, Sampling(0.8, seed=1, logprobs=2)),
    (PROMPT[:9] * 10, 30, Sampling(0.3, seed=3, presence_penalty=0.5)),
    (PROMPT[:32], 20, Sampling(1, seed=2, grammar='start: "yes, " /[a-z]{30}/')),
    (PROMPT[5:], 2, GREEDY),
]
MODELS = {
    "dense": {"num_hidden_layers": 3},
    "experts": {"family": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 3},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("model"), **MODELS[request.param])))


@pytest.fixture(scope="module")
def expected(model):
    cluster = Cluster(model)
    answers = [cluster.generate(p, count, "local", sampling) for p, count, sampling in REQUESTS]
    return [(answer.tokens, answer.logprobs) for answer in answers]


def begin_all(cluster, paths=("attention",)):
    answers = []
    for prompt, count, sampling in REQUESTS:
        answers.append(cluster.submit(prompt, count, cluster.random.choice(paths), sampling))
        cluster.run(cluster.random.randrange(20))
    return answers


def results(cluster, answers):
    cluster.settle()
    return [(answer.tokens, answer.logprobs) for answer in answers]


def shares(model, count):
    return [-(-model.config.shards // count)] * count


@pytest.mark.parametrize(("micro_batches", "workers"), [(1, 1), (2, 2), (3, 3), (8, 2), (None, 3)])
def test_tokens_and_logprobs_equal_locals(model, expected, drafter, micro_batches, workers):
    pinned = {"micro_batches": micro_batches, "draft_tokens": workers - 1}
    cluster = Cluster(model, drafter, seed=workers, ffn_workers=shares(model, workers), **pinned)
    answers = begin_all(cluster)
    assert results(cluster, answers) == expected
    assert cluster.counts["remote_ffn_rows"] and not cluster.counts["local_ffn_rows"]
    assert any(answer.accepted for answer in answers) == (workers > 1)
    assert not cluster.sent["KvChunk"] and all(
        cluster.layer_tasks[name] for name in cluster.workers
    )


@pytest.mark.parametrize("seed", range(3))
def test_it_shares_both_pools_with_the_other_paths(model, expected, drafter, seed):
    cluster = Cluster(model, drafter, seed=seed, chunk=7)
    first = cluster.submit(*REQUESTS[1][:2], "attention", REQUESTS[1][2])
    answers = begin_all(cluster, ("split", "draft", "attention", "local"))
    assert results(cluster, [*answers, first]) == [*expected, expected[1]]


def test_rows_that_are_too_many_for_a_frame_go_in_several(model, expected, monkeypatch):
    monkeypatch.setattr(ffn_batches, "max_ffn_rows", lambda _: 2)
    cluster = Cluster(model, ffn_workers=shares(model, 2), micro_batches=1)
    assert results(cluster, begin_all(cluster)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_killed_ffn_worker_costs_no_token_and_its_successor_takes_its_place(
    model, expected, seed
):
    cluster = Cluster(model, seed=seed, ffn_workers=shares(model, 2), micro_batches=2)
    answers = begin_all(cluster)
    cluster.run_until(lambda: cluster.wires["prefill", "decode"])
    shards = cluster.workers["decode"].models.ffn_model.shards
    cluster.kill("decode")
    cluster.run_until(lambda: cluster.workers["prefill"].counts["local_ffn_rows"])
    cluster.add_ffn_worker("again", len(shards))
    assert cluster.workers["again"].models.ffn_model.shards == shards
    assert results(cluster, answers) == expected
    assert cluster.layer_tasks["again"] and not any(answer.sample.failovers for answer in answers)


def test_workers_divide_the_model_among_themselves(model):
    cluster = Cluster(model, ffn_workers=[1, model.config.shards - 2, 1])
    held = [w.models.ffn_model.shards for name, w in cluster.workers.items() if name != "prefill"]
    assert sorted(shard for shards in held for shard in shards) == list(range(model.config.shards))
    assert not any(m.info.kv_blocks for m in cluster.router.registry.pool("decode"))


def test_what_no_worker_holds_runs_in_the_prefill_pool(model, expected):
    cluster = Cluster(model, ffn_workers=[1])
    assert results(cluster, begin_all(cluster)) == expected
    assert cluster.counts["remote_ffn_rows"] and cluster.counts["local_ffn_rows"]


def flipped(message):
    return replace(message, data=memoryview(bytes([message.data[0] ^ 1]) + message.data[1:]))


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        (FfnRequest, flipped),
        (FfnReply, flipped),
        (FfnReply, lambda message: replace(message, data=message.data[4:])),
        (FfnRequest, lambda message: replace(message, layer=1 - min(1, message.layer))),
        (
            FfnRequest,
            lambda m: activations.request(
                m.ticket, 99, m.groups, np.frombuffer(m.data, np.float32)
            ),
        ),
        (
            FfnRequest,
            lambda m: activations.request(
                m.ticket, 0, [(0, 999)], np.zeros((999, 100), np.float32)
            ),
        ),
    ],
)
def test_a_damaged_frame_changes_no_token(model, expected, kind, spoil):
    cluster = Cluster(model, ffn_workers=shares(model, 1))
    cluster.tamper = lambda m: spoil(m) if type(m) is kind and m.ticket % 5 == 0 else m
    assert results(cluster, begin_all(cluster)) == expected
    assert cluster.counts["local_ffn_rows"]


def test_an_answer_that_comes_late_or_twice_reaches_no_other_step(model, expected):
    cluster = Cluster(model, ffn_workers=shares(model, 1), micro_batches=2)
    answers, prefill = begin_all(cluster), cluster.workers["prefill"]
    cluster.run_until(lambda: cluster.wires["decode", "prefill"])
    late = cluster.wires["decode", "prefill"].popleft()
    beat = prefill.heartbeat(False, cluster.now + FFN_REPLY_SECONDS + 1)  # It gives up, and pings.
    for _ in range(5):
        cluster.run(40)
        cluster.wires["decode", "prefill"].append(late)
    assert results(cluster, answers) == expected
    assert beat.counts["local_ffn_rows"]


def test_an_ffn_worker_with_a_full_queue_sends_the_work_back(model, expected, monkeypatch):
    monkeypatch.setattr(ffn_server, "MOST_QUEUED_BYTES", 0)
    cluster = Cluster(model, ffn_workers=shares(model, 1), micro_batches=4)
    assert results(cluster, begin_all(cluster)) == expected
    assert cluster.counts["local_ffn_rows"]


def test_an_ffn_worker_serves_several_prefill_workers(model, expected):
    cluster = Cluster(model, ffn_workers=shares(model, 1))
    cluster.add_prefill("other")
    answers = begin_all(cluster)
    assert results(cluster, answers) == expected
    assert {answer.sample.placement.prefill_worker.id for answer in answers} == {"prefill", "other"}


def test_aborts_and_preemption_in_mid_step_leave_nothing_behind(model):
    requests = [(PROMPT[i : i + 20], 60, Sampling(1, seed=i)) for i in range(4)]
    alone = [Cluster(model).generate(p, n, "local", s).tokens for p, n, s in requests[1:]]
    cluster = Cluster(model, ffn_workers=shares(model, 2), blocks=7, micro_batches=3)
    answers = [cluster.submit(p, n, "attention", s) for p, n, s in requests]
    cluster.run_until(lambda: len(answers[0].tokens) > 3 and cluster.wires["prefill", "decode"])
    cluster.abort(answers[0])
    cluster.settle()
    assert [answer.tokens for answer in answers[1:]] == alone and cluster.sent["Preempted"]


def test_the_oldest_sequence_is_never_preempted_for_a_younger(model):
    cluster, preempted = Cluster(model, ffn_workers=shares(model, 1), blocks=9, micro_batches=3), []
    cluster.tamper = lambda m: (isinstance(m, Preempted) and preempted.append(m.id), m)[1]
    answers = [cluster.submit(PROMPT[i : i + 20], 100, "attention") for i in range(4)]
    oldest = answers[0].sample.current.id
    cluster.settle()
    assert preempted and oldest not in preempted


def test_an_ffn_request_that_has_waited_long_goes_before_the_workers_own_step(model):
    cluster = Cluster(model)
    chat = cluster.submit(PROMPT, 50, "split")
    cluster.run_until(lambda: len(chat.tokens) > 3 and "decode" not in cluster.running)
    decode = cluster.workers["decode"]
    decode.hear(
        "other", activations.request(0, 0, [(0, 1)], np.ones((1, 100), np.float32)), cluster.now
    )
    assert decode.next_task(cluster.now + 2).name == "feed"


def test_a_worker_that_serves_ffn_layers_still_drafts(model, drafter):
    cluster = Cluster(model, drafter, draft_tokens=2)
    cluster.generate(PROMPT, 9, "draft")
    cluster.submit(PROMPT, 150, "draft")
    cluster.run_until(lambda: any(b"DraftOpen" in f for _, f in cluster.wires["prefill", "decode"]))
    decode = cluster.workers["decode"]
    for ticket in range(60):
        decode.hear(
            "other", activations.request(ticket, 0, [(0, 1)], np.ones((1, 100), np.float32)), 0
        )
    cluster.run_until(lambda: getattr(cluster.running.get("decode"), "name", "") == "draft")
    assert decode.tasks


def test_a_worker_that_is_not_needed_moves_to_a_gap(model):
    shards = model.config.shards
    # The last is a spare, at the first shard.
    cluster = Cluster(model, ffn_workers=[shards - 1, 1, 1])
    cluster.kill("decode1")
    _, frame = cluster.wires["router", "decode2"].pop()
    assert Channel().open(memoryview(frame), 0).first_shard == shards - 1


def test_a_second_turn_finds_the_first_in_the_cache(model):
    cluster = Cluster(model, ffn_workers=shares(model, 2))
    turn = PROMPT + cluster.generate(PROMPT, 20, "attention", salt="").tokens + [1]
    second = cluster.generate(turn, 9, "attention", salt="")
    assert second.sample.cached == 89
    assert second.tokens == Cluster(model).generate(turn, 9, "local").tokens


@pytest.mark.parametrize("model", ["experts"], indirect=True)
@pytest.mark.parametrize("path", ["local", "attention"])
def test_expert_load_counts_every_pick(model, path):
    cluster = Cluster(model)
    cluster.generate(PROMPT, 10, path)
    read = cluster.metrics.registry.get_sample_value
    loads = [read("twinpool_expert_rows_total", {"expert": str(e)}) for e in range(5)]
    # The last layer sees only the rows that want logits.
    assert min(loads) > 0 and sum(loads) == 3 * (79 + 10)


@pytest.mark.parametrize(
    ("read", "row", "crossing", "count"),
    [(0.1, 0.001, 0.0, 1), (0.01, 0.01, 0.0, 2), (0.001, 0.01, 0.02, 4), (0.1, 0.001, 1.0, 1)],
)
def test_micro_batches_are_as_many_as_pay_for_reading_the_weights_again(read, row, crossing, count):
    """In the third, a quarter of the batch takes as long as one way, so 2(1 + Tc / Tf) is 4."""
    whole = Roofline(read, row, 1e-9, 1e-9, ffn_share=0.5)
    executor = MicroBatchExecutor(SloPolicy(CostModel(whole, 1), Tuning()))
    for _ in range(40):
        for batches in 1, 2:
            half = whole.seconds(StepLoad(8 // batches)) / 2
            times = RemoteStepTimes()
            times.add(0, "decode", half, crossing)
            executor.costs.learn(batches, StepLoad(8 // batches), half, times)
    assert executor.batch_size([Sequence("", [1], 9, GREEDY)] * 8) == 8 // count


def short_of_the_experts(model, **settings):
    storage = storage_for(model, tiny.processor(), "int8", None)
    whole = footprint(model.config, storage, capacity_for(PREFILL.limits, 256)).with_blocks(8)
    cluster = TimedCluster(model, prefill_memory=whole - 1, chunk=192, **settings)
    assert not cluster.router.registry.workers["prefill"].info.holds_experts
    return cluster


def test_a_prefill_worker_with_no_room_for_the_experts_sends_its_prompts_too(model, expected):
    cluster = short_of_the_experts(model, ffn_workers=shares(model, 2))
    assert results(cluster, begin_all(cluster, ["attention", None])) == expected
    assert cluster.counts["remote_ffn_rows"] > 200 and not cluster.counts["local_ffn_rows"]
    with pytest.raises(ApiError, match="holds the whole model"):
        cluster.submit(PROMPT, 5, "local")


def test_the_router_warns_until_the_decode_pool_holds_every_expert(model, caplog):
    first, second = shares(model, 2)
    cluster = short_of_the_experts(model, ffn_workers=[first])
    assert f"holds {100 * first // model.config.shards}% of the feed-forward" in caplog.text
    caplog.clear()
    cluster.add_ffn_worker("decode1", second)
    assert "feed-forward" not in caplog.text


def test_without_the_experts_requests_wait_for_a_lost_holders_replacement(model, expected):
    cluster = short_of_the_experts(model, ffn_workers=[model.config.shards])
    answers = [cluster.submit(*REQUESTS[0][:2], "attention")]
    cluster.run_until(lambda: len(answers[0].tokens) > 3)
    cluster.kill("decode")
    answers.append(cluster.submit(*REQUESTS[1][:2], "attention", REQUESTS[1][2]))
    cluster.run_for(2 * FFN_REPLY_SECONDS)
    assert len(answers[0].tokens) < 6 and not any(answer.ends for answer in answers)
    for number, shards in enumerate(shares(model, 2)):
        cluster.add_ffn_worker(f"other{number}", shards)
    cluster.run_for(1)
    assert results(cluster, answers) == expected[:2]


def test_a_request_that_leaves_while_it_waits_for_a_holder_frees_its_blocks(model):
    cluster = short_of_the_experts(model, ffn_workers=[model.config.shards])
    cluster.kill("decode")
    answer = cluster.submit(PROMPT, 5, "attention")
    cluster.run_for(1)
    assert cluster.blocks_in_use
    cluster.abort(answer)
    cluster.run_for(1)
    assert not cluster.blocks_in_use


def test_the_only_holder_drains_by_finishing_the_requests_that_need_it(model, expected):
    cluster = short_of_the_experts(model, ffn_workers=[model.config.shards])
    answer = cluster.submit(*REQUESTS[0][:2], "attention")
    cluster.router.hear("decode", Draining(), cluster.now)
    cluster.router.tick(cluster.now)
    assert not cluster.sent["Draining"]
    assert results(cluster, [answer]) == expected[:1]
    cluster.router.tick(cluster.now)
    assert cluster.sent["Draining"]


def test_a_model_that_does_not_fit_is_refused_with_the_ways_that_would_serve_it(model, monkeypatch):
    monkeypatch.setattr("twinpool.engine.backends.storage._TORCH_BYTES", 0)  # More than the model.
    said = r"--path attention.*--max-context 256`.*`twinpool prefill .* --pipeline-parallel 2 "
    with pytest.raises(BudgetError, match=said):
        short_of_the_experts(model)
