"""The drafts that the suffix index gives, alone and in the real workers."""

from collections import Counter
from math import inf

import pytest

import tiny
from cluster import Cluster, TimedCluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.bridge.messages.membership import Tuning
from twinpool.checkpoint.files import find
from twinpool.costs.model import CostModel, Roofline
from twinpool.engine.sequence import Sequence
from twinpool.engine.slo import SloPolicy
from twinpool.engine.speculation.proposer import Proposal
from twinpool.engine.speculation.suffixes import SuffixIndex, SuffixProposer

PROMPT, NOISY = tiny.random_tokens(20), Sampling(1.0, seed=1)


def proposer(index, salt="", tally=None):
    return SuffixProposer(index, salt, Counter() if tally is None else tally)


def remembering(*texts):
    index = SuffixIndex(1024, 1000)
    for text in texts:
        proposer(index).propose(text, 0)
    return index


def test_the_longest_match_leads_and_among_equals_the_most_frequent():
    tokens = [1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3]
    assert proposer(SuffixIndex(1024, 1000)).propose(tokens, 0).tokens[:2] == [4, 5]
    index = remembering([1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 5])
    assert proposer(index).propose([1, 2, 3], 0).tokens[0] == 4
    assert proposer(index, "another").propose([1, 2, 3], 0).tokens == []


def test_a_models_draft_is_carried_on_and_gives_way_where_the_indexs_is_worth_more():
    text = list(range(100))
    carried = proposer(remembering(text)).extend([500], Proposal(text[10:20], [0.9] * 10))
    assert carried.tokens[:13] == text[10:23] and carried.chances[:10] == [0.9] * 10
    assert proposer(remembering(text)).extend(text[:40], Proposal([500], [0.3])).tokens[0] == 40


def test_only_the_indexs_own_verified_tokens_count_for_it():
    text, tally = list(range(100)), Counter()
    own = proposer(remembering(text), tally=tally)
    draft = own.extend(text[:40], Proposal(text[40:42], [1.0] * 2)).tokens
    own.verifying(text[:40], draft[:8], 0)
    own.ended([*text[:45], 500], 0)
    own.propose([*text[:45], 500], 0)
    own.verifying([*text[:45], 500], [7, 8], 0)  # As a grammar forces them.
    own.ended([*text[:45], 500, 7, 8, 9], 0)
    assert tally == {("suffix", 0, True): 3, ("suffix", 0, False): 1}


@pytest.mark.parametrize("path", ["local", "split", "draft"])
def test_a_past_answer_is_drafted_at_length_under_its_own_salt_alone(target, wrong_drafter, path):
    cluster = TimedCluster(target, wrong_drafter if path == "draft" else "ngram")
    first, other, again = (cluster.generate(PROMPT, 200, path, NOISY, salt=s) for s in "aba")
    assert first.tokens == other.tokens == again.tokens
    assert len(again.arrivals) < 30 and len(other.arrivals) > 100
    assert max(len(work.draft) for step, _ in cluster.steps for work in step.work) > 8


@pytest.mark.parametrize(
    ("chance", "share", "lengths"),
    [(0.999, inf, (30, 60)), (0.7, inf, (5, 12)), (0.999, 1, (10, 22))],
)
def test_a_sure_draft_is_as_long_as_pays_within_its_share(chance, share, lengths):
    slo = SloPolicy(CostModel(Roofline(0.1, 0.1 / 16, 1e-9, 1e-9), 1), Tuning())
    own = Sequence("", [1], 999, Sampling())
    drafts = slo.drafts({own: Proposal([1] * 60, [chance] * 60)}, 0, share)
    assert lengths[0] <= len(drafts[own]) <= lengths[1]


def test_the_rows_that_a_draft_model_catches_up_on_leave_less_for_its_draft():
    slo = SloPolicy(CostModel(Roofline(0.1, 0.1 / 16, 1e-9, 1e-9), 1), Tuning(tbt_target=0.2))

    def length(pending):
        own = Sequence("", [1] * pending, 999, Sampling())
        return len(slo.drafts({own: Proposal([1] * 60, [0.999] * 60)}, 0, 1)[own])

    assert length(1) > length(12) > length(24) > length(40) == 0


def test_a_chat_in_another_micro_batch_keeps_drafts_short(target):
    cluster = TimedCluster(target, "ngram", micro_batches=2)
    cluster.generate(PROMPT, 200, "local", NOISY, salt="")
    cluster.submit(PROMPT[:2], 250, "local", NOISY)
    again = cluster.generate(PROMPT, 200, "local", NOISY, salt="")
    assert again.accepted > 100 and max(len(w.draft) for s, _ in cluster.steps for w in s.work) <= 6


def test_one_salts_misses_leave_anothers_drafts_alone():
    index, text = SuffixIndex(1 << 16, 1000), list(range(100))
    for miss in range(100, 300):
        (own := proposer(index, "a")).propose(text[:50], 0)
        own.ended([*text[:50], miss], 0)
    proposer(index, "b").propose(text, 0)
    assert len(proposer(index, "b").propose(text[:50], 0).tokens) > 30


def test_long_drafts_keep_to_a_tbt_target(target):
    cluster = TimedCluster(target, "ngram", tbt_target=0.12)
    *_, again = (cluster.generate(PROMPT, 200, "local", NOISY, salt="") for _ in range(2))
    assert again.accepted > 150
    assert max(seconds for step, seconds in cluster.steps if step.kind == "verify") < 0.14


def test_the_draft_model_rests_while_the_index_knows_the_text(target, drafter):
    cluster, tested = TimedCluster(target, drafter), []
    for _ in range(2):
        cluster.generate(PROMPT, 200, "split", NOISY, salt="")
        tested.append(cluster.tested("model"))
    assert tested[1] - tested[0] < tested[0] / 3


def test_a_recurrent_state_forgets_a_long_draft_that_fails(tmp_path):
    hybrid = find(str(tiny.save_model(tmp_path, **tiny.QWEN35)))
    cluster, plain = TimedCluster(hybrid, "ngram", draft_tokens=47), Cluster(hybrid)
    answer = cluster.generate(PROMPT, 150, "local", NOISY, salt="").tokens
    prompt = [*PROMPT, *answer[:70], *PROMPT[::-1], *PROMPT]  # Its draft follows another text.
    for each in PROMPT, prompt:
        drafted = cluster.generate(each, 120, "local", NOISY, salt="")
        assert drafted.tokens == plain.generate(each, 120, "local", NOISY).tokens
    assert drafted.drafted - drafted.accepted > 40
