"""The suffix index drafts for the draft model, and the two choose each token together."""

import gc
import random
from collections import Counter
from itertools import pairwise
from statistics import mean

import pytest

import tiny
from cluster import Cluster, TimedCluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.bridge.messages.drafts import Prices
from twinpool.checkpoint.files import find
from twinpool.engine.sequence import Sequence
from twinpool.engine.speculation.branches import Branch
from twinpool.engine.speculation.cascade import Cascade
from twinpool.engine.speculation.protocol import DraftRequest
from twinpool.engine.speculation.suffixes import SuffixIndex, SuffixProposer

TEXT, PROMPT, NOISY = list(range(100)), tiny.random_tokens(20), Sampling(1.0, seed=1)


def cascade(drafted=(), wanted=4, sent=False, others=()):
    """After 40 committed tokens of a text that the index knows. Returns it, and its proposal."""
    index, tokens = SuffixIndex(1024, 1000), [*TEXT[:40], *drafted]
    for text in TEXT, *others:
        SuffixProposer(index, "", Counter()).propose(text, 0)
    sequence = Sequence("", tokens, 999, Sampling())
    branch = Branch(sequence, 40, 40, [[(token, 1.0)] for token in drafted], sent)
    request = DraftRequest("", None, TEXT[:40], Prices([0.1] * wanted))
    own = Cascade(request, branch, SuffixProposer(index, "", Counter()))
    return own, own.propose(tokens, 0).tokens


def test_the_index_drafts_on_from_the_models_correction_as_far_as_the_verifier_could_use():
    assert cascade()[1] == TEXT[40:47]
    assert cascade(drafted=[40, 500])[1] == TEXT[42:47]
    assert cascade(wanted=1)[1] == [40]
    assert cascade(wanted=0)[1] == cascade(sent=True)[1] == []


@pytest.mark.parametrize(
    ("choices", "pick"),
    [
        ([(500, 0.8), (40, 0.2)], 40),
        ([(500, 0.9999), (40, 0.0001)], 500),
        ([(500, 0.5), (501, 0.5)], 40),
        ([(500, 0.9999), (501, 0.0001)], 500),
    ],
)
def test_a_sure_index_overrules_the_model_unless_that_is_surer(choices, pick):
    own, _ = cascade()
    weighed = own.weigh(40, choices)
    assert weighed[0][0] == pick and sum(p for _, p in weighed) == pytest.approx(1)
    assert own.weigh(900, choices) == choices


def test_a_doubtful_index_yields_to_the_one_choice_that_top_p_leaves():
    own, _ = cascade(others=[[*TEXT[:40], 600]])
    assert own.weigh(40, [(500, 1.0)])[0] == (500, pytest.approx(1, abs=0.05))


def remember(cluster, text):
    for worker in cluster.workers.values():
        SuffixProposer(worker.models.suffixes, "a", Counter()).propose(text, 0)


def with_similar_answer(target, drafter, **settings):
    """A cluster whose index has an answer with every fifth token wrong, and the right answer."""
    expected = Cluster(target).generate(PROMPT, 200, "local", NOISY).tokens
    cluster, chance = TimedCluster(target, drafter, **settings), random.Random(0)
    remember(cluster, PROMPT + [t if chance.random() < 0.8 else t // 2 for t in expected])
    return cluster, expected


@pytest.mark.parametrize("path", ["split", "draft"])
@pytest.mark.parametrize("family", [{}, tiny.QWEN35], ids=["dense", "recurrent"])
def test_a_step_of_the_model_yields_many_tokens_and_the_answer_is_the_same(
    tmp_path, monkeypatch, path, family
):
    monkeypatch.setattr("twinpool.engine.speculation.model_proposer.REACH", 99)  # Always ask it.
    target = find(str(tiny.save_model(tmp_path / "target", **family)))
    drafter = find(str(tiny.save_model(tmp_path / "drafter", blur=0.006, **family)))
    cluster = TimedCluster(target, drafter)
    first = cluster.generate(PROMPT, 150, path, NOISY, salt="a")
    gains = {}
    for salt in "ab":
        steps = cluster.record_drafter()
        assert cluster.generate(PROMPT, 150, path, NOISY, salt=salt).tokens == first.tokens
        gains[salt] = [len(advance.tokens) for _, advances in steps for advance in advances]
        if salt == "a" and path == "split":
            assert any(work.count > 1 and work.draft for step, _ in steps for work in step.work)
    assert mean(gains["a"]) > 2 and mean(gains["b"]) < 1.3
    assert first.tokens == Cluster(target).generate(PROMPT, 150, "local", NOISY).tokens


def test_a_pinned_draft_length_measures_the_model_alone(target, drafter):
    cluster = TimedCluster(target, drafter, draft_tokens=3)
    steps = cluster.record_drafter()
    for path in "split", "split", "draft", "draft":
        cluster.generate(PROMPT, 60, path, NOISY, salt="")
    assert steps and not any(work.draft for step, _ in steps for work in step.work)


@pytest.mark.parametrize("larger", ["target", "drafter"])
def test_a_token_that_only_one_model_has_is_never_drafted(tmp_path, larger):
    target, drafter = (
        find(
            str(
                tiny.save_model(tmp_path / role, vocab_size=tiny.VOCABULARY + 64 * (role == larger))
            )
        )
        for role in ("target", "drafter")
    )
    cluster = TimedCluster(target, drafter)
    expected = cluster.generate(PROMPT, 30, "split", NOISY).tokens
    remember(cluster, [*PROMPT, expected[0], tiny.VOCABULARY + 5])
    assert cluster.generate(PROMPT, 30, "split", NOISY, salt="a").tokens == expected


@pytest.mark.parametrize("path", ["local", "split", "draft"])
@pytest.mark.parametrize("context", [56, 64, 72])
def test_no_step_passes_the_draft_models_own_context(target, tmp_path, path, context):
    short = find(str(tiny.save_model(tmp_path, blur=0.006, max_position_embeddings=context)))
    cluster, expected = with_similar_answer(target, short)
    assert cluster.generate(PROMPT, 80, path, NOISY, salt="a").tokens == expected[:80]


@pytest.mark.parametrize("seconds", [0.08, 0.1])
def test_the_time_spent_drafting_counts_against_a_tbt_target(target, drafter, seconds):
    cluster, _ = with_similar_answer(target, drafter, tbt_target=seconds)
    answer = cluster.generate(PROMPT, 200, "split", NOISY, salt="a")
    assert answer.accepted > 80
    assert sum(b - a > 1.05 * seconds for a, b in pairwise(answer.arrivals[1:])) <= 2


def test_the_time_before_a_verdict_does_not_count_as_the_draft_models(target, drafter):
    cluster, _ = with_similar_answer(target, drafter, tbt_target=0.1)
    waits = []
    for engine in filter(None, (worker.models.drafter for worker in cluster.workers.values())):

        def drafts(proposals, waited, share, drafts=engine.slo.drafts):
            waits.append(waited)
            return drafts(proposals, waited, share)

        engine.slo.drafts = drafts
    cluster.generate(PROMPT, 200, "split", NOISY, salt="a")
    assert len(waits) > 20 and max(waits) < 0.01


@pytest.mark.parametrize("path", ["split", "draft"])
def test_a_models_acceptance_leaves_out_the_indexs_help(target, drafter, monkeypatch, path):
    weigh = Cascade.weigh  # This model always prefers a token that the answer never has.
    monkeypatch.setattr(
        Cascade,
        "weigh",
        lambda own, at, choices: weigh(own, at, [(unused, 0.51), (choices[0][0], 0.49)]),
    )
    cluster, expected = with_similar_answer(target, drafter)
    unused = min({*range(256)} - {*expected})
    steps = cluster.record_drafter()
    cluster.generate(PROMPT, 200, path, NOISY, salt="a")
    assert sum(advance.accepted for _, advances in steps for advance in advances) > 20
    assert cluster.tested("model") > 20 and cluster.tested("model", "accepted") == 0


def test_branches_are_freed_without_the_garbage_collector(target, drafter):
    cluster = TimedCluster(target, drafter)
    gc.collect()
    gc.disable()
    try:
        cluster.generate(PROMPT, 60, "draft", NOISY)
        assert not any(type(each) is Branch for each in gc.get_objects())
    finally:
        gc.enable()
