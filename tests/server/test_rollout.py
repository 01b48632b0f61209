import random

import pytest

from twinpool.bridge.messages.membership import Acceptance
from twinpool.checkpoint.learned import BASE, Proven, Version
from twinpool.server.learning.rollout import Rollout

FIRST, SECOND = Version(1, "a", 1), Version(2, "b", 1)


def serve(rollout, rates, tokens=6000, seed=0):
    """Each version's drafts hold at its rate. Returns the changes."""
    chance, changes = random.Random(seed), []
    for _ in range(tokens // 20):
        number = rollout.version.number
        accepted = sum(chance.random() < rates[number] for _ in range(20))
        changes.append(rollout.count(Acceptance("model", number, 20, accepted)))
        changes.append(rollout.count(Acceptance("suffix", 0, 20, 0)))
    return [change for change in changes if change]


def after_installing(version):
    serve(rollout := Rollout(BASE, Proven()), {0: 0.75})
    rollout.install(version)
    return rollout


@pytest.mark.parametrize("seed", range(10))
def test_a_version_that_is_as_good_stays(seed):
    assert serve(after_installing(FIRST), {1: 0.75}, seed=seed) == []


@pytest.mark.parametrize(("rate", "tokens"), [(0.65, 5000), (0.1, 280)])
def test_the_old_one_returns_the_sooner_the_further_acceptance_falls(rate, tokens):
    rollout = after_installing(FIRST)
    changes = [change for change, _ in serve(rollout, {0: 0.75, 1: rate}, tokens)]
    assert (changes, rollout.version) == (["returned", "reinstated", "returned", "retired"], BASE)


def test_one_hard_answer_costs_no_version():
    rollout = after_installing(FIRST)
    assert rollout.count(Acceptance("model", 1, 200, 110)) == ("returned", FIRST)
    assert serve(rollout, {0: 0.75, 1: 0.8}) == [("reinstated", FIRST)]
    assert rollout.proven.version == FIRST


def test_harder_traffic_costs_no_version():
    rollout = after_installing(FIRST)
    assert serve(rollout, {0: 0.5, 1: 0.6}) == [("returned", FIRST), ("reinstated", FIRST)]
    assert rollout.version == FIRST


def test_a_version_that_passed_its_trial_is_not_blamed_later():
    serve(rollout := after_installing(FIRST), {1: 0.8})
    assert serve(rollout, {1: 0.3}) == []


def test_what_returns_is_the_last_version_that_has_done_well_live():
    (rollout := after_installing(FIRST)).install(SECOND)
    assert serve(rollout, {0: 0.75, 1: 0.3, 2: 0.3})[-1] == ("retired", SECOND)
    assert rollout.version == BASE


def test_a_trial_goes_on_after_a_restart():
    rollout = Rollout(FIRST, after_installing(FIRST).proven)
    assert serve(rollout, {0: 0.75, 1: 0.5})[-1] == ("retired", FIRST)
