"""Many requests on the real state machines, by a simulated clock: a step of one row is 60 ms."""

from contextlib import suppress

import numpy as np
import pytest
from msgspec.structs import replace

import tiny
from cluster import TimedCluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.server.errors import ApiError
from twinpool.server.routing import dispatcher

PROMPT = tiny.random_tokens(8)
ENDLESS = Sampling(1.0, ignore_eos=True)


def samples(count):
    return [Sampling(1.0, sample=index, ignore_eos=True) for index in range(count)]


def warmed(target, path, **settings):
    """Its workers have learned what steps cost, and have told the router."""
    cluster = TimedCluster(target, **settings)
    for count in 1, 12, 2, 12:
        cluster.submit_samples(PROMPT, 12, path, samples(count))
        cluster.settle()
    cluster.run_for(0.1)
    return cluster


@pytest.mark.parametrize("path", ["split", "local"])
def test_a_chat_beside_many_samples_is_nearly_as_quick_as_beside_one(target, path):
    def latencies(count):
        cluster = warmed(target, path)
        cluster.submit_samples(PROMPT, 200, path, samples(count))
        cluster.run_for(2)
        sent, chat = cluster.now, cluster.submit(PROMPT, 20, path, ENDLESS)
        cluster.run_until(lambda: chat.ends)
        return chat.arrivals[0] - sent, np.diff(chat.arrivals)[1:].max()

    (ttft, gap), (usual_ttft, usual_gap) = latencies(128), latencies(1)
    assert ttft < usual_ttft + 0.5  # It may wait for a crowded step of 250 ms.
    assert gap < 1.7 * usual_gap


def test_a_requests_extra_samples_pay_for_their_masks(target):
    def samples_in_a_step(mask_seconds):
        cluster = warmed(target, "local")
        grammars = cluster.workers["prefill"].models.grammars
        (lane := grammars.lane(grammar := "start: /[a-z]*/")).usual_wait = mask_seconds
        guided = [replace(each, grammar=grammar, min_tokens=200) for each in samples(8)]
        answers = cluster.submit_samples(PROMPT, 200, "local", guided)
        chat = cluster.submit(PROMPT, 40, "local", ENDLESS)
        cluster.run_until(lambda: chat.ends)
        del lane  # It lasts only as long as something holds it.
        return sum(len(answer.tokens) for answer in answers) / 40

    assert samples_in_a_step(0.06) < 1.5 and samples_in_a_step(0) > 3


@pytest.mark.parametrize("path", ["split", "draft", "attention", "local"])
def test_samples_that_make_way_still_give_their_own_tokens(target, drafter, path):
    alone, crowded = (TimedCluster(target, drafter, tbt_target=9) for _ in range(2))
    expected, answers = (c.submit_samples(PROMPT, 24, path, samples(70)) for c in (alone, crowded))
    crowded.run_until(lambda: len(answers[0].tokens) > 1)
    chat = crowded.submit(PROMPT, 3, path, ENDLESS)
    crowded.run_until(lambda: chat.ends)
    assert crowded.sent["Preempted"] and not answers[0].ends
    alone.settle()
    crowded.settle()
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]


def test_a_better_priority_is_taken_when_others_are_refused_and_goes_first(target):
    cluster, usual = warmed(target, "split", max_queue_seconds=8), []
    with suppress(ApiError):
        while True:
            usual.append(cluster.submit(PROMPT, 12, "split", ENDLESS))
    cluster.run_for(1)
    urgent = cluster.submit(PROMPT, 12, "split", ENDLESS, priority=-1)
    cluster.settle()
    assert urgent.arrivals[0] < usual[-16].arrivals[0]


@pytest.mark.parametrize("path", ["split", "local"])
@pytest.mark.parametrize(("length", "count"), [(4, 30), (100, 3)], ids=["answers", "prompts"])
def test_what_is_taken_in_overload_waits_about_as_long_as_allowed(target, path, length, count):
    cluster, taken, refusals = warmed(target, path, max_queue_seconds=10), {}, 0
    for turn in range(100):
        try:
            prompt = tiny.random_tokens(length)
            taken[cluster.submit(prompt, count + turn % 9, path, ENDLESS)] = cluster.now
        except ApiError as refusal:
            refusals += refusal.status == 429
        cluster.run_for(0.15)
    cluster.settle()
    assert refusals == 100 - len(taken) > 10
    assert all(answer.ends == ["length"] for answer in taken)
    assert 7 < max(answer.arrivals[0] - sent for answer, sent in taken.items()) < 16


def test_retry_after_is_when_a_request_would_be_taken(target):
    def submit():
        return cluster.submit(PROMPT, 60, "split", ENDLESS)

    cluster = warmed(target, "split", max_queue_seconds=3)
    with pytest.raises(ApiError) as refusal:
        while True:
            submit()
    seconds = int(refusal.value.headers["Retry-After"])
    cluster.run_for(0.7 * seconds)
    with pytest.raises(ApiError):
        submit()
    cluster.run_for(0.6 * seconds)
    assert submit()


def test_one_long_prompt_or_many_samples_get_no_chat_refused(target):
    cluster = warmed(target, "split", max_queue_seconds=1)
    cluster.submit(tiny.random_tokens(250), 5, "split")
    cluster.submit_samples(PROMPT, 200, "split", samples(128))
    assert cluster.submit(PROMPT, 5, "split")


@pytest.mark.parametrize("path", ["split", "local"])
def test_nothing_times_out_in_a_queue_that_moves(target, monkeypatch, path):
    monkeypatch.setattr(dispatcher, "STALL_SECONDS", 2)
    cluster = warmed(target, path)
    start, answers = cluster.now, cluster.submit_samples(PROMPT, 20, path, samples(50))
    answers.append(cluster.submit(tiny.random_tokens(250), 2, path, ENDLESS))
    while not all(answer.ends for answer in answers):
        cluster.run_for(1)
    assert {answer.ends[0] for answer in answers} == {"length"}
    assert min(answer.arrivals[0] for answer in answers[-2:]) > start + 2


def test_a_lost_attempt_meets_its_deadline_on_a_busy_worker(target, monkeypatch):
    monkeypatch.setattr(dispatcher, "STALL_SECONDS", 2)
    cluster = warmed(target, "local")
    cluster.submit_samples(PROMPT, 200, "local", samples(50))
    cluster.run_for(1)
    lost = cluster.submit(PROMPT, 5, "local")
    cluster.wires["router", "prefill"].clear()
    cluster.run_for(3)
    assert lost.ends[0].code == "timeout"


@pytest.mark.parametrize("path", ["split", "local"])
def test_a_prefix_that_queued_prompts_share_is_counted_once(target, path):
    def submit_all(salts):
        cluster, prefix = warmed(target, path, max_queue_seconds=20), tiny.random_tokens(240)
        for salt in salts:
            cluster.submit(prefix + tiny.random_tokens(4), 1, path, salt=salt)

    submit_all(["same"] * 100)
    with pytest.raises(ApiError, match="would wait"):
        submit_all(map(str, range(100)))
