"""The router's side of learning, on a cluster in memory. The trainer's process is never started."""

import pytest

from cluster import Mailbox, TimedCluster
from twinpool.bridge.messages.learned import UseDrafter
from twinpool.bridge.messages.membership import Acceptance, Heartbeat
from twinpool.checkpoint.learned import BASE, WEIGHTS, DrafterStore
from twinpool.learning.trainer import Report
from twinpool.server.errors import ApiError
from twinpool.server.learning import trainer_process
from twinpool.server.learning.general_answers import GeneralAnswers
from twinpool.server.learning.learner import Learner
from twinpool.server.learning.trainer_process import TrainerProcess, TrainerSettings


@pytest.fixture
def parts(target, drafter, tmp_path):
    cluster, store = TimedCluster(target, drafter), DrafterStore("0" * 32, tmp_path)
    store.create("target")
    general = GeneralAnswers(cluster.router, [[1, 2, token] for token in range(5)], "local")
    trainer, link = TrainerProcess(TrainerSettings(None, False), ()), Mailbox(cluster, "router")
    return (
        cluster,
        store,
        general,
        Learner(store, trainer, general, cluster.router, link, cluster.metrics),
    )


def answer(learner, tokens):
    maker = learner.example_maker([1], 0.0)
    for token in range(tokens):
        maker.add(token, [(token, 0.0)])
    maker.flush()


def test_the_trainer_and_the_general_prompts_wait_for_a_lull_and_give_way(parts):
    cluster, _, general, learner = parts

    def run(seconds):
        for _ in range(round(10 * seconds)):
            cluster.run_for(0.1)
            learner.tick(64, True, cluster.now)

    run(1)
    assert not general.open
    answer(learner, 1)
    run(0.2)
    assert len(general.open) == 4 and learner.trainer.is_paused
    learner.give_way(cluster.now)
    assert not cluster.router.open_samples
    run(1)
    cluster.router.fail_all(ApiError(503, "Lost."), cluster.now)
    run(20)
    assert len({each.prompt for each in general.examples}) == 5 and not learner.trainer.is_paused
    request = cluster.submit([1], 50, "local")
    run(1)
    assert learner.trainer.is_paused and not request.ends


def test_a_full_queue_drops_examples_and_counts_them(parts, monkeypatch):
    cluster, *_, learner = parts
    monkeypatch.setattr(trainer_process, "_QUEUE_BYTES", 60_000)
    answer(learner, 5 * 512)
    name, sample = (
        "twinpool_training_example_tokens_total",
        cluster.metrics.registry.get_sample_value,
    )
    assert [sample(name, {"fate": fate}) for fate in ("queued", "dropped")] == [1024, 1536]
    assert not learner.wants_examples


def test_workers_are_told_of_a_version_and_of_its_fall(parts):
    cluster, store, _, learner = parts
    told = []
    cluster.tamper = lambda message: told.append(message) or message

    def beat(version, accepted):
        counts = [Acceptance("model", version, 500, accepted)]
        learner.hear("decode", Heartbeat(0, False, 0, {}, acceptance=counts), 0)
        learner.tick(64, True, 0)

    beat(0, 400)
    for number in 1, 2:
        version = store.commit(number, lambda folder: (folder / WEIGHTS).write_text("weights"))
        learner.hear_report(Report("better", 1, 0.5, 0.6, version))
    assert store.proven().accepted == 400
    for _ in range(2):
        beat(2, 200)
        beat(0, 400)
    assert [m.number for m in told if isinstance(m, UseDrafter)][::2] == [0, 1, 2, 0, 2, 0]
    assert store.latest() == BASE


def test_a_version_whose_trainer_died_before_its_report_is_used_and_its_trial_recorded(parts):
    _, store, _, learner = parts
    version = store.commit(1, lambda folder: (folder / WEIGHTS).write_text("weights"))
    learner._forget_trainer()
    passed = [Acceptance("model", 1, 4000, 3000)]
    learner.hear("decode", Heartbeat(0, False, 0, {}, acceptance=passed), 0)
    assert learner.rollout.version == store.proven().version == version
