import random

import pytest

from twinpool.costs.model import CostModel, Roofline, StepLoad

# Measured by `make bench-steps`, with SmolLM2-1.7B on Zen 3: for each count of cores and of rows.
MILLISECONDS = {
    1: {1: 87, 2: 91, 3: 91, 4: 106, 6: 140, 8: 192, 12: 300, 48: 1026},
    2: {1: 68, 2: 68, 3: 68, 4: 72, 6: 89, 8: 114, 12: 166, 48: 646},
}


def test_measured_steps_are_predicted_from_a_few_noisy_ones(target):
    costs, chance = CostModel(Roofline.guessed(target.config), own_cores=1), random.Random(0)
    for _ in range(300):
        cores, rows = chance.choice([1, 2]), chance.choice([1, 8, 48])
        noise = chance.choice([20] + [chance.uniform(0.95, 1.05)] * 50)
        costs.learn(cores, StepLoad(rows), noise * MILLISECONDS[cores][rows] / 1000)
    for cores, steps in MILLISECONDS.items():
        predicted = {rows: 1000 * costs.on(cores).seconds(StepLoad(rows)) for rows in steps}
        assert predicted == pytest.approx(steps, rel=0.15)
    assert costs.assured() == costs.on(1)


def test_a_longer_context_costs_more(target):
    roofline = CostModel(Roofline.guessed(target.config), own_cores=1).on(1)
    short, long = StepLoad().with_sequence(1, 10), StepLoad().with_sequence(1, 1000)
    assert roofline.seconds(StepLoad(1)) < roofline.seconds(short) < roofline.seconds(long)


def test_a_slow_first_step_does_not_leave_rows_looking_dear(target):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    for seconds in [0.24] + [0.06] * 300:
        costs.learn(1, StepLoad(1), seconds)
    assert costs.on(1).free_rows == 4


def test_admission_does_not_count_on_borrowed_cores(target):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    costs.learn(2, StepLoad(48), 0.4)
    assert costs.assured().seconds(StepLoad(48)) == pytest.approx(0.8, rel=0.01)
