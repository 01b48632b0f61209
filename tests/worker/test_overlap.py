"""The choices that make it fast, on the real state machines under a simulated clock."""

import shutil
from itertools import pairwise

import pytest
from safetensors.numpy import load_file, save_file

import tiny
from cluster import TimedCluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.checkpoint.files import find

PROMPT = tiny.random_tokens(20)


def chat(cluster, path="draft", chats=1, tokens=200, prompt=PROMPT):
    """The simulated seconds that it took, and the answers."""
    started = cluster.now
    answers = [cluster.submit(prompt, tokens, path, Sampling(0.5, seed=i)) for i in range(chats)]
    cluster.settle()
    return cluster.now - started, answers


def verified(cluster):
    return [work for step, _ in cluster.steps for work in step.work if work.count == 1]


def test_drafting_ahead_beats_lock_step_with_the_same_tokens(target, drafter):
    lock_step, overlapped = (
        TimedCluster(target, drafter, overlap=False),
        TimedCluster(target, drafter),
    )
    (slow, (expected,)), (fast, (answer,)) = chat(lock_step), chat(overlapped)
    assert answer.tokens == expected.tokens
    assert fast < slow / 1.1
    assert overlapped.count("drafts_ahead") > len(answer.arrivals) / 2
    assert overlapped.count("drafts_discarded") > 0
    assert lock_step.sent["Verifying"] == 0
    assert lock_step.count("drafts_ahead") < len(expected.arrivals) / 10  # A long draft's rest.


def test_nothing_is_drafted_ahead_on_cores_that_the_verifier_borrows(target, drafter):
    cluster = TimedCluster(target, drafter)
    cluster.workers["prefill"].target.slo.costs.begin(2, 0.03, 8, 0.06)
    assert chat(cluster, tokens=60)[1][0].accepted and not cluster.sent["Verifying"]


@pytest.mark.parametrize("tokens", range(40, 44))
def test_drafting_ahead_to_an_answers_limit_leaves_its_last_steps_their_drafts(target, tokens):
    cluster = TimedCluster(target, target, draft_tokens=3)
    chat(cluster, tokens=tokens)
    assert all(work.draft for work in verified(cluster)[-4:-1])


def test_branches_put_more_drafts_ahead_and_spoil_none(target, drafter):
    ahead, accepted = [], []
    for branches in 0, 3:
        cluster = TimedCluster(target, drafter, draft_tokens=3, draft_branches=branches)
        accepted.append(chat(cluster)[1][0].accepted)
        ahead.append(cluster.count("drafts_ahead"))
    assert ahead[1] > 1.3 * ahead[0]
    assert accepted[0] == accepted[1]


@pytest.mark.parametrize("path", ["split", "draft"])
def test_a_drafter_that_is_always_wrong_costs_little(target, tmp_path, path):
    weights = load_file(shutil.copytree(target.folder, tmp_path / "m") / "model.safetensors")
    weights["lm_head.weight"] *= -100  # Sure of the least likely token, whatever the noise.
    save_file(weights, tmp_path / "m" / "model.safetensors")
    cluster = TimedCluster(target, find(str(tmp_path / "m")))
    assert chat(cluster, path)[0] < 1.05 * chat(TimedCluster(target), "local")[0]
    assert 0 < cluster.tested("model") < 40


@pytest.mark.parametrize("fault", ["wrong", "slow"])
def test_a_drafter_that_was_given_up_on_is_tried_again(target, drafter, fault):
    cluster = TimedCluster(target, drafter)
    chat(cluster, "split", tokens=5)
    (record,) = cluster.workers["decode"]._speculator._records.values()
    if fault == "slow":
        record.step_seconds = 1.0
    for _ in range(500 * (fault == "wrong")):
        record.acceptance.add(0)
    *_, (last,) = [chat(cluster, "split")[1] for _ in range(2)]
    assert last.accepted > 80


def test_drafts_shrink_as_the_batch_makes_rows_dear(target, drafter):
    def drafted_each(chats):
        cluster = TimedCluster(target, drafter)
        chat(cluster, "split", chats, tokens=80)
        return sum(len(work.draft) for work in verified(cluster)) / len(verified(cluster))

    assert drafted_each(1) > 1.5
    assert drafted_each(8) < 0.3


def test_the_verifier_does_not_wait_for_drafts_over_a_slow_link(target, drafter):
    slow = chat(TimedCluster(target, drafter, round_trip=0.4), tokens=100)[0]
    assert slow < 0.8 + 1.1 * chat(TimedCluster(target), "local", tokens=100)[0]


def test_micro_batches_keep_the_verifier_busy_across_a_link(target, drafter):
    def run(**pinned):
        cluster = TimedCluster(target, drafter, round_trip=0.04, draft_tokens=3, **pinned)
        seconds, _ = chat(cluster, chats=8, tokens=100, prompt=PROMPT[:2])
        size = max(len(step.work) for step, _ in cluster.steps[10:20])
        return sum(busy for _, busy in cluster.steps) / seconds, size

    (lock_step, whole), (overlapped, part) = run(overlap=False), run()
    assert lock_step < 0.92 < overlapped
    assert part < whole == 8
    assert run(micro_batches=4)[1] == 2


@pytest.mark.parametrize("path", ["split", "draft", "local"])
def test_admission_drafts_and_prompt_chunks_keep_to_the_target(target, drafter, path):
    cluster = TimedCluster(target, drafter, tbt_target=0.085)
    chat(cluster, path, chats=3, tokens=30)  # It learns its costs.
    cluster.steps.clear()
    answers = [cluster.submit(PROMPT * n, 40, path) for n in (1, 9, 1, 1, 8, 1, 1, 1, 1)]
    cluster.settle()
    decoding = [
        s
        for step, s in cluster.steps
        if step.slices[0].start >= len(PROMPT) and step.work[0].count == 1
    ]
    assert len(decoding) > 40
    assert sorted(decoding)[int(0.98 * len(decoding))] < 1.1 * 0.085
    assert all(len(answer.tokens) == 40 for answer in answers)


def test_a_long_prompt_does_not_stall_a_chat_on_split(target, drafter):
    cluster = TimedCluster(target, drafter)
    answer = cluster.submit(PROMPT, 200, "split")
    cluster.run_until(lambda: answer.tokens)
    long = cluster.submit(PROMPT * 11, 30, "split")
    cluster.settle()
    assert long.arrivals[0] < answer.arrivals[-1]
    assert long.accepted > 0
    assert max(b - a for a, b in pairwise(answer.arrivals)) < 0.16


def test_nobody_waits_for_a_drafter_that_cannot_keep_up(target, tmp_path):
    short = find(str(tiny.save_model(tmp_path, max_position_embeddings=8)))
    seconds = chat(TimedCluster(target, short, round_trip=0.03), tokens=100)[0]
    assert seconds < 1.05 * chat(TimedCluster(target), "local", tokens=100)[0]


def test_a_lone_chats_gaps_keep_to_the_target_with_its_drafting_included(target, drafter):
    cluster = TimedCluster(target, drafter, tbt_target=0.08)
    _, (answer,) = chat(cluster, "split")
    assert answer.accepted > 40
    assert max(b - a for a, b in pairwise(answer.arrivals[10:])) < 1.1 * 0.08


def test_micro_batches_can_be_pinned_on_any_path(target):
    cluster = TimedCluster(target, micro_batches=2)
    chat(cluster, "split", chats=4, tokens=30, prompt=PROMPT[:2])
    assert max(len(step.work) for step, _ in cluster.steps[1:] if step.work[0].count == 1) == 2
