import random

import pytest

from twinpool.costs.model import CostModel, Roofline, StepLoad
from twinpool.costs.remote import RemoteFfnCosts, RemoteStepTimes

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


def test_a_slow_spell_does_not_leave_rows_looking_cheap(target):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    costs.begin(1, 0.087, 48, 1.026)
    for slowness in [1] * 20 + [2] * 20:
        costs.learn(1, StepLoad(3), slowness * MILLISECONDS[1][3] / 1000)
    assert costs.on(1).seconds(StepLoad(6)) == pytest.approx(2 * 0.140, rel=0.1)


def test_fewer_cores_are_first_taken_to_have_fewer_free_rows(target):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    costs.begin(2, 0.06, 48, 0.48)
    costs.learn(1, StepLoad(1), 0.09)
    assert (costs.on(2).free_rows, costs.on(1).free_rows) == (6, 3)


@pytest.mark.parametrize(("rows", "error"), [(1, 3), (1, 5), (2, 2), (3, 2), (3, 4)])
def test_rows_that_a_slow_trial_made_look_dear_do_not_stay_so(target, rows, error):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    costs.begin(1, 0.087, 48, error * 1.026)
    for _ in range(3000):
        costs.learn(1, StepLoad(rows), MILLISECONDS[1][rows] / 1000)
    assert costs.on(1).free_rows == 4


def test_rows_that_are_dear_stay_so_while_steps_differ(target):
    costs, chance = CostModel(Roofline.guessed(target.config), own_cores=1), random.Random(0)
    costs.begin(1, 0.1, 48, 48 * 0.07)
    for rows in chance.choices([1, 2, 3], k=3000):
        costs.learn(1, StepLoad(rows), (0.1**4 + (0.07 * rows) ** 4) ** 0.25)
    assert costs.on(1).row == pytest.approx(0.07, rel=0.1)


def test_one_slow_early_step_is_not_exaggerated(target):
    costs = CostModel(Roofline.guessed(target.config), own_cores=1)
    costs.begin(1, 0.087, 48, 1.026)
    costs.learn(1, StepLoad(1), 0.087)
    costs.learn(1, StepLoad(48), 1.4 * 1.026)
    assert 1.026 < costs.on(1).seconds(StepLoad(48)) < 1.41 * 1.026


def test_a_second_micro_batch_is_not_taken_for_a_second_core(target):
    costs = RemoteFfnCosts(Roofline.guessed(target.config))
    for count in 1, 2:
        costs.learn(count, StepLoad(1), 10.0, RemoteStepTimes())
    one, two = (costs.round_seconds(count, StepLoad(48)) for count in (1, 2))
    assert two == pytest.approx(2 * one, rel=0.01)
