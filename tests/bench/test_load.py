import numpy as np
from scipy.stats import kstest

from twinpool.bench.load import at_rate


def arrivals(rate, seed):
    return [request.arrival for request in at_rate(rate, 2000, 1, 1, seed).requests]


def test_arrivals_are_poisson_at_the_rate_asked_for():
    assert kstest(np.diff(arrivals(4, seed=0)), "expon", args=(0, 1 / 4)).pvalue > 0.01


def test_the_seed_picks_the_pattern_and_the_rate_its_speed():
    assert np.allclose(arrivals(1, seed=0), 4 * np.array(arrivals(4, seed=0)))
    assert arrivals(1, seed=0) != arrivals(1, seed=1)
