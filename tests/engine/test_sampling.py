import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from twinpool.bridge.messages.attempts import Sampling
from twinpool.engine.sampling import BadLogits, Sampler, params_at, softmax_top

LOGITS = np.random.default_rng(0).normal(size=45).astype(np.float32)


def pick(logits=LOGITS, position=0, **settings):
    return softmax_top(
        Sampler(len(logits)).rank(logits, params_at(Sampling(**settings), position))
    )[0][0]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.7, 0, 0.8, 0), (2, 5, 1, 0), (1.3, 20, 0.6, 0), (0.8, 0, 0.95, 0.2)],
)
def test_picks_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(LOGITS)[None].double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, scores))
    expected = MinPLogitsWarper(min_p)(None, scores)[0].softmax(-1).numpy()
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    counts = np.bincount([pick(seed=seed, **settings) for seed in range(20_000)], minlength=45)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 20_000 * expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("other", [{"position": 1}, {"sample": 1}])
def test_noise_is_independent_between_positions_and_samples(other):
    table = np.zeros((4, 4))
    for seed in range(5000):
        settings = {"logits": np.zeros(4, np.float32), "temperature": 1, "seed": seed}
        table[pick(**settings), pick(**settings, **other)] += 1
    assert chi2_contingency(table).pvalue > 0.001


def test_a_token_keeps_its_noise_whatever_the_others_are():
    for seed in range(200):
        winner = pick(temperature=1, seed=seed)
        weakened = LOGITS - np.float32(np.arange(45) != winner) * np.abs(LOGITS[::-1])
        assert pick(weakened, temperature=1, seed=seed) == winner


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1e-30},
        {"temperature": 1e-05},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_p": 0},
    ],
)
def test_the_edges_of_the_ranges_are_greedy(settings):
    assert {pick(seed=seed, **settings) for seed in range(50)} == {LOGITS.argmax()}


def test_runners_up_come_in_order_with_their_shares():
    best = np.argsort(-LOGITS)[:8]
    tokens, shares = zip(
        *softmax_top(Sampler(45).rank(LOGITS, params_at(Sampling(), 0))), strict=True
    )
    assert list(tokens) == best.tolist()
    np.testing.assert_allclose(shares, torch.tensor(LOGITS[best]).softmax(0), rtol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error(temperature):
    with pytest.raises(BadLogits):
        pick(np.full(45, np.nan, np.float32), temperature=temperature)
