import random

import pytest

from twinpool.engine.costs import Costs, Load


def true_seconds(rows, read, row):
    return (read**4 + (row * rows) ** 4) ** 0.25


def test_both_speeds_are_learned_for_each_count_of_cores_despite_noise(target):
    costs, chance = Costs(target.config), random.Random(0)
    speeds = {1: (0.07, 0.02), 2: (0.06, 0.006)}
    for _ in range(300):
        cores, rows = chance.choice([1, 2]), chance.choice([1, 2, 4, 8, 48])
        noise = chance.choice([20] + [chance.uniform(0.95, 1.05)] * 50)
        costs.learn(cores, Load(rows), noise * true_seconds(rows, *speeds[cores]))
    for cores, pair in speeds.items():
        for rows in 1, 6, 30:
            expected = pytest.approx(true_seconds(rows, *pair), rel=0.1)
            assert costs.on(cores).seconds(Load(rows)) == expected
    assert costs.assured() == costs.on(1)


def test_a_longer_context_costs_more(target):
    roofline = Costs(target.config).on(1)
    short, long = Load().with_sequence(1, 10), Load().with_sequence(1, 1000)
    assert roofline.seconds(Load(1)) < roofline.seconds(short) < roofline.seconds(long)
