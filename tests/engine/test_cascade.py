"""The suffix index drafts for the draft model, and the two choose each token together."""

from collections import Counter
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


def cascade(drafted=(), wanted=4, sent=False):
    """After 40 committed tokens of a text that the index knows. Returns it, and its proposal."""
    index, tokens = SuffixIndex(1024, 1000), [*TEXT[:40], *drafted]
    SuffixProposer(index, "", Counter()).propose(TEXT, 0)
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


def drafter_steps(cluster):
    """Records the draft model's steps from now on."""
    steps = []
    for worker in cluster.workers.values():
        if engine := worker.models.drafter:

            def commit(step, *rest, commit=engine.commit):
                steps.append((step, advances := commit(step, *rest)))
                return advances

            engine.commit = commit
    return steps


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
        steps = drafter_steps(cluster)
        assert cluster.generate(PROMPT, 150, path, NOISY, salt=salt).tokens == first.tokens
        gains[salt] = [len(advance.tokens) for _, advances in steps for advance in advances]
        if salt == "a" and path == "split":
            assert any(work.count > 1 and work.draft for step, _ in steps for work in step.work)
    assert mean(gains["a"]) > 2 and mean(gains["b"]) < 1.3
    assert first.tokens == Cluster(target).generate(PROMPT, 150, "local", NOISY).tokens


def test_a_pinned_draft_length_measures_the_model_alone(target, drafter):
    cluster = TimedCluster(target, drafter, draft_tokens=3)
    steps = drafter_steps(cluster)
    for path in "split", "split", "draft", "draft":
        cluster.generate(PROMPT, 60, path, NOISY, salt="")
    assert steps and not any(work.draft for step, _ in steps for work in step.work)


def test_a_token_that_only_the_other_model_has_is_never_drafted(target, drafter):
    cluster = TimedCluster(target, drafter)
    expected = cluster.generate(PROMPT, 30, "split", NOISY).tokens
    for worker in cluster.workers.values():
        text = [*PROMPT, *expected[:10], 10**6]
        SuffixProposer(worker.models.suffixes, "a", Counter()).propose(text, 0)
    assert cluster.generate(PROMPT, 30, "split", NOISY, salt="a").tokens == expected
