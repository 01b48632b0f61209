"""What a request can ask for gives the same tokens on every path, with drafts on."""

import json
import threading
from concurrent import futures
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import RepetitionPenaltyLogitsProcessor

import tiny
from cluster import GREEDY, Cluster
from processes import wait_for
from twinpool.bridge.messages.attempts import Sampling
from twinpool.bridge.messages.drafts import DraftOpen
from twinpool.checkpoint.files import find
from twinpool.engine import grammar
from twinpool.grammar.lark import to_rule
from twinpool.grammar.messages import Compile, Follow
from twinpool.grammar.sandbox import GrammarDied, Process
from twinpool.server.text.grammars import json_constraint

PATHS = "split", "draft", "attention", "local"
PROMPT = tiny.random_tokens(70)
FIELDS = {name: {"enum": ["red", "green", 17]} for name in ("first_field", "second_field")}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
GRAMMAR = "start: " + to_rule(json_constraint(SCHEMA | {"additionalProperties": False}))
FEATURES = [
    Sampling(1, seed=1, min_p=0.3, logprobs=3, ignore_eos=True),
    Sampling(0, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.3, min_tokens=90),
    Sampling(0.7, seed=2, logit_bias={5: 3, 6: -100, tiny.END: 100}, min_tokens=80),
    Sampling(0.7, seed=3, logit_bias={9: 100}, stop_tokens=[9], min_tokens=70),
    Sampling(1, seed=4, grammar=GRAMMAR, logprobs=0, ignore_eos=True, min_tokens=90),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("ends"), eos_token_id=tiny.END)))


@pytest.fixture(scope="module")
def expected(model):
    cluster = Cluster(model, draft_tokens=0)
    return [cluster.generate(PROMPT[:20], 90, "local", sampling) for sampling in FEATURES]


def test_each_feature_does_what_it_says(expected):
    _, _, biased, stopped, guided = expected
    assert (len(biased.tokens), biased.tokens[-1], biased.ends) == (81, tiny.END, ["stop"])
    assert (stopped.tokens.index(9), stopped.ends) == (70, ["stop"])
    assert list(json.loads(tiny.byte_tokenizer().decode(guided.tokens))) == list(FIELDS)
    assert guided.ends == ["stop"]


def test_ignore_eos_goes_past_the_end_token(model):
    sampling = Sampling(logit_bias={tiny.END: 100}, ignore_eos=True)
    assert Cluster(model).generate(PROMPT, 4, "split", sampling).tokens == [tiny.END] * 4


@pytest.mark.parametrize("blocks", [None, 8])
@pytest.mark.parametrize("path", PATHS)
def test_features_give_the_same_tokens_with_drafts_and_preemption(
    model, drafter, expected, path, blocks
):
    cluster = Cluster(model, drafter, blocks=blocks, draft_tokens=3, chunk=7)
    answers = [cluster.submit(PROMPT[:20], 90, path, sampling) for sampling in FEATURES]
    cluster.settle()
    assert bool(cluster.sent["Preempted"]) == bool(blocks)
    for answer, alone in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.logprobs, answer.ends) == (
            alone.tokens,
            alone.logprobs,
            alone.ends,
        )
        assert answer.accepted or blocks


def test_penalties_follow_transformers_and_openais_formula(target):
    sampling = replace(FEATURES[1], min_tokens=0)
    output = Cluster(target, precision="float32").generate(PROMPT, 40, "split", sampling).tokens
    logits = torch.tensor(tiny.expected_logits(target, PROMPT + output))
    for i, token in enumerate(output):
        so_far = torch.tensor([PROMPT + output[:i]])
        scores = RepetitionPenaltyLogitsProcessor(1.3)(so_far, logits[None, 69 + i])[0].numpy()
        counts = np.bincount(output[:i], minlength=len(scores))
        assert token == np.argmax(scores - 0.5 * counts - 1.5 * (counts > 0))


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("path", PATHS)
def test_logprobs_are_those_of_transformers(target, drafter, path, count):
    cluster, prompt = Cluster(target, drafter, precision="float32"), PROMPT * 3
    cluster.generate(prompt, 1, path, salt="")  # What is cached is scored too.
    sampling = Sampling(0.5, logprobs=2, prompt_logprobs=2, logit_bias={3: 2})
    answer = cluster.generate(prompt, count, path, sampling, scored=True, salt="")
    tokens, given = prompt + answer.tokens, answer.scores + answer.logprobs
    expected = torch.tensor(tiny.expected_logits(target, tokens)).log_softmax(-1)[:-1]
    assert (len(answer.tokens), [each.token for each in given]) == (count, tokens[1:])
    for each, row in zip(given, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.token].item(), abs=1e-3)
        assert [token for token, _ in each.top] == row.topk(2).indices.tolist()
        assert each.rank == pytest.approx(1 + (row > row[each.token]).sum().item(), abs=1)


def test_scoring_holds_few_logits_at_once_and_a_limit_of_zero_moves_no_kv(target):
    cluster = Cluster(target)
    answers = [cluster.submit(PROMPT * 3, 0, "split", GREEDY, scored=True) for _ in range(3)]
    most = 0
    while not all(answer.ends for answer in answers):
        cluster.move()
        most = max(
            [most, *(sum(s.outputs for s in t.step.slices) for t in cluster.running.values())]
        )
    assert [len(answer.scores) for answer in answers] == [209] * 3
    assert (most <= 64, cluster.sent["Reserve"]) == (True, 0)


@pytest.mark.parametrize("length", [20, 64, 70])
@pytest.mark.parametrize("path", PATHS)
def test_samples_share_one_reading_of_the_prompt(target, drafter, path, length):
    samplings = [Sampling(1, seed=7, sample=i) for i in range(6)]
    alone = Cluster(target)
    expected = [alone.generate(PROMPT[:length], 3, "local", each).tokens for each in samplings]
    cluster = Cluster(target, drafter, chunk=16, draft_tokens=0)
    answers = cluster.submit_samples(PROMPT[:length], 3, path, samplings)
    cluster.settle()
    assert [answer.tokens for answer in answers] == expected
    assert len(set(map(tuple, expected))) == 6
    assert sum(cluster.rows.values()) == length - 1 + 6 * 3
    assert cluster.sent_bytes["KvChunk"] < 1.1 * (length + 5) * 768


def test_forced_text_is_proposed_and_the_drafter_never_gets_the_grammar(model, drafter, expected):
    answer = Cluster(model).generate(PROMPT[:20], 90, "split", FEATURES[-1])
    assert answer.tokens == expected[-1].tokens
    assert len(answer.arrivals) < len(answer.tokens) / 2

    cluster, sent = Cluster(model, drafter), []
    cluster.tamper = lambda message: sent.append(message) or message
    cluster.generate(PROMPT, 9, "draft", FEATURES[-1])
    assert [m.attempt.sampling.grammar for m in sent if isinstance(m, DraftOpen)] == [None]


@pytest.fixture
def intercept(monkeypatch):
    """Puts a function of (job, call) in place of each call to a grammar's process."""

    def put(function):
        call = Process.call
        monkeypatch.setattr(Process, "call", lambda own, job: function(job, lambda: call(own, job)))

    return put


def test_samples_compile_their_grammar_once(model, intercept):
    jobs, cluster = [], Cluster(model)
    intercept(lambda job, call: jobs.append(type(job)) or call())
    cluster.submit_samples(
        PROMPT[:9], 90, "local", [replace(FEATURES[-1], sample=i) for i in range(8)]
    )
    cluster.settle()
    assert jobs.count(Compile) == 1


@pytest.mark.parametrize("stuck_at", [0, 2, 6])
def test_a_stuck_grammar_holds_up_only_its_own_sequence(model, expected, intercept, stuck_at):
    cluster, go, jobs = Cluster(model, waits_for_masks=False), threading.Event(), []

    def stuck(job, call):
        jobs.append(job)
        if sum(isinstance(each, Follow) for each in jobs) > stuck_at:
            assert go.wait(60), "the worker waited for this mask"
        return call()

    intercept(stuck)
    guided, free = (cluster.submit(PROMPT[:20], 90, "split", FEATURES[i], salt="") for i in (-1, 0))
    cluster.run_until(lambda: free.ends)
    assert len(guided.tokens) <= stuck_at
    go.set()
    wait_for(lambda: cluster.run(100) or guided.ends)
    assert guided.tokens == expected[-1].tokens


@pytest.fixture
def waits_in_steps(model, intercept, monkeypatch):
    """The timeouts of the waits for masks in each step, if each mask takes `seconds`."""

    def run(seconds, samples, step_seconds=0.001):
        cluster, steps = Cluster(model, waits_for_masks=False), [[]]
        grammars = cluster.workers["prefill"].models.grammars
        renew = grammars.renew_patience
        grammars.renew_patience = lambda _: steps.append([]) or renew(step_seconds)
        grammars._clock = lambda: seconds * sum(map(len, steps))
        intercept(lambda job, call: replace(call(), seconds=seconds))
        monkeypatch.setattr(grammar, "wait", lambda j, t: steps[-1].append(t) or futures.wait(j))
        samplings = [replace(FEATURES[-1], sample=i) for i in range(samples)]
        answers = cluster.submit_samples(PROMPT[:20], 90, "local", samplings)
        wait_for(lambda: cluster.run(100) or all(answer.ends for answer in answers))
        return steps, len(answers[0].tokens)

    return run


@pytest.mark.parametrize(("seconds", "is_waited_for"), [(0.0002, True), (0.02, False)])
def test_steps_wait_only_for_quick_masks(waits_in_steps, seconds, is_waited_for):
    steps, tokens = waits_in_steps(seconds, samples=1)
    assert sum(map(len, steps)) == (tokens if is_waited_for else 1)


def test_a_step_waits_5_ms_for_all_its_masks_together(waits_in_steps):
    steps, _ = waits_in_steps(0.0015, samples=8)
    assert max(steps, key=len) == pytest.approx([0.005, 0.0035, 0.002, 0.0005])


def test_a_long_step_waits_longer_for_its_masks_but_5_ms_for_each(waits_in_steps):
    steps, _ = waits_in_steps(0.0015, samples=8, step_seconds=0.028)
    assert max(steps[1:], key=len) == pytest.approx([0.005, 0.005, 0.004, 0.0025, 0.001])


def test_a_masks_cost_is_learned_from_the_waits_for_it():
    grammars = grammar.GrammarPool(None, clock=partial(next, count(step=0.0008)))
    (job := futures.Future()).set_result(None)
    lane = grammars.lane("any")
    for _ in range(30):
        grammars.renew_patience(0)
        grammars.wait_for(job, lane)
    assert lane.usual_wait == pytest.approx(0.0008, rel=0.01)


def test_a_later_requests_mask_is_asked_for_before_a_crowds_extra_samples(model, intercept):
    cluster, asked = Cluster(model), []
    crowd = [replace(FEATURES[-1], sample=i, grammar="start: /[a-z]{40}/") for i in range(4)]
    cluster.submit_samples(PROMPT[:20], 40, "local", crowd)
    (chat,) = cluster.submit_samples(PROMPT[:20], 40, "local", crowd[:1])
    cluster.run_until(lambda: len(chat.tokens) > 5)
    intercept(lambda job, call: asked.append(job.sequence) or call())
    cluster.run_until(lambda: len(chat.tokens) > 6)
    assert asked[:2] == [0, 4] and len(asked) > 2


def test_a_mask_that_came_too_late_is_not_waited_for_again(model, intercept):
    cluster, go, waits = Cluster(model, waits_for_masks=False), threading.Event(), []
    grammars = cluster.workers["prefill"].models.grammars
    grammars._clock = lambda: waits.append(None) or 0.0  # Read before and after each wait.
    intercept(lambda job, call: go.wait(60) and call())
    cluster.submit_samples(PROMPT[:20], 9, "local", [FEATURES[-1]] * 8)
    cluster.run(100)
    go.set()
    assert len(waits) == 2


def test_a_crash_in_a_mask_fails_only_the_sequence_that_caused_it(model, expected, intercept):
    def crash(job, call):
        if isinstance(job, Follow) and job.sequence == 1 and job.tokens:
            raise GrammarDied("it is nested too deeply")
        return call()

    intercept(crash)
    cluster = Cluster(model)
    spared, failed = (cluster.submit(PROMPT[:20], 90, "local", FEATURES[-1]) for _ in range(2))
    cluster.settle()
    assert spared.tokens == expected[-1].tokens
    assert [(end.status, "nested too deeply" in str(end)) for end in failed.ends] == [(400, True)]
