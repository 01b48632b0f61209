"""The real router and workers, joined in memory, taking turns in a seeded random order."""

import itertools
import random
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import partial

from msgspec.structs import replace as replace_struct

import tiny
from twinpool.bridge.channel import Channel
from twinpool.bridge.messages.attempts import Sampling
from twinpool.bridge.messages.base import HEARTBEAT_SECONDS
from twinpool.bridge.messages.membership import Deployment, Join, ModelName, Tuning, Welcome
from twinpool.decode.role import DECODE
from twinpool.engine.backends.storage import ffn_footprint
from twinpool.engine.loader import storage_for
from twinpool.prefill.role import PREFILL
from twinpool.server.monitoring.metrics import LatencyLimits, Metrics
from twinpool.server.routing.dispatcher import Dispatcher
from twinpool.server.routing.registry import WorkerRegistry
from twinpool.server.routing.sample import SampleSpec
from twinpool.worker.budget import Budget
from twinpool.worker.loading import LoadSettings, load
from twinpool.worker.tiers import TierSettings
from twinpool.worker.worker import Worker

GREEDY = Sampling()
NO_TIERS = TierSettings()


def simulated_seconds(task):
    """Four rows ride almost free, and a drafter is ten times as fast as its target."""
    if not task.step:
        return 0.002
    read = 0.006 if task.name == "draft" else 0.060
    return (read**4 + (read * task.step.load.rows / 4) ** 4) ** 0.25


class Answer:
    def __init__(self):
        self.tokens, self.ends, self.arrivals = [], [], []
        self.drafted = self.accepted = 0
        self.scores, self.logprobs = [], []

    def on_scores(self, scores, now):
        assert not self.tokens and scores.position == len(self.scores) + 1
        self.scores += scores.logprobs

    def on_tokens(self, tokens, now):
        assert not self.ends, "tokens after the end"
        self.tokens += tokens.tokens
        self.logprobs += tokens.logprobs
        self.arrivals.append(now)
        self.drafted += tokens.drafted
        self.accepted += tokens.accepted
        if tokens.finish:
            self.ends.append(tokens.finish)

    def on_error(self, error):
        self.ends.append(error)


class Mailbox:
    def __init__(self, cluster, owner):
        self.cluster, self.owner = cluster, owner

    def dial(self, peer):
        pass

    def bandwidth(self, peer):
        return None

    def drop(self, peer):
        pass

    def has_room(self, peer):
        return len(self.cluster.wires[self.owner, peer]) < 4

    def send(self, peer, message, now):
        frame = Channel().seal(self.cluster.tamper(message), now)
        self.cluster.sent[type(message).__name__] += 1
        self.cluster.sent_bytes[type(message).__name__] += len(frame)
        self.cluster.wires[self.owner, peer].append((now, frame))


class Cluster:
    def __init__(
        self,
        target,
        drafter="none",
        *,
        precision="int8",
        seed=0,
        threads=1,
        chunk=None,
        blocks=None,
        window_blocks=None,
        context=256,
        tiers=NO_TIERS,
        storages=(),
        ffn_workers=(),
        waits_for_masks=True,
        kv_precisions=(),
        max_queue_seconds=600,
        prefill_memory=None,
        **pinned,
    ):
        self.random = random.Random(seed)
        self.now, storages = 0.0, dict(storages)
        self.wires = defaultdict(deque)
        self.sent, self.sent_bytes = Counter(), Counter()
        self.tamper = lambda message: message
        self.running, self.counts = {}, Counter()
        self.answers = []
        self.salts = itertools.count()
        self.layer_tasks = Counter()
        self.rows = Counter()  # That the target has computed, by worker.

        named = not isinstance(drafter, str)
        drafts = ModelName(drafter.name, drafter.revision) if named else drafter
        name = ModelName(target.name, target.revision)
        deployment = Deployment(
            name, drafts, precision, context, Tuning(**pinned), ffn_only=bool(ffn_workers)
        )
        registry = WorkerRegistry(
            target.identity, drafter.identity if named else None, deployment.tuning
        )
        transport, self.metrics = Mailbox(self, "router"), Metrics(LatencyLimits(1, 1))
        self.router = Dispatcher(deployment, registry, transport, self.metrics, max_queue_seconds)
        self.workers, self.updaters = {}, {}

        def add(name, pool, memory=None, first_shard=0):
            if chunk and pool is PREFILL:
                pool = replace(pool, limits=replace(pool.limits, chunk=chunk))
            loaded = load(
                pool,
                Welcome(deployment, first_shard),
                Budget(memory, 2**34, 1, "--memory"),
                tiny.processor(threads),
                LoadSettings(
                    *storages.get(pool.name, (None, None)),
                    tiers,
                    dict(kv_precisions).get(pool.name),
                ),
            )
            for own in (
                own for engine in loaded.models.engines for own in engine.scheduler.kv.pools
            ):
                if total := window_blocks if own.window and window_blocks else blocks:
                    own.total = total
                    del own._empty[:-total]
            for engine in loaded.models.engines:  # As for a large model: the weights set the pace.
                costs = engine.slo.costs
                costs._latest = replace(costs.on(0), kv_share=1e-9, attention_share=1e-9)
            if engine := loaded.models.target:
                engine.commit = partial(self._count_rows, name, engine.commit)
            if loaded.models.grammars and waits_for_masks:
                loaded.models.grammars.wait_for = lambda job, _: job.exception()
            self.workers[name] = Worker(name, Mailbox(self, name), loaded.models, pool.role)
            self.updaters[name] = loaded.updater
            info = replace_struct(loaded.info, address="memory")
            self.router.hear(name, Join(info, deployment), self.now)
            if name not in registry.workers:
                _, frame = self.wires["router", name].pop()
                add(name, pool, memory, Channel().open(memoryview(frame), 0).first_shard)

        def add_ffn_worker(name, shards):
            storage = storage_for(target, tiny.processor(), precision, None)
            one = ffn_footprint(target.config, storage, range(1))
            add(name, DECODE, one.workspace + shards * one.weights)

        self.add_ffn_worker, self.add_prefill = add_ffn_worker, lambda name: add(name, PREFILL)
        self.add_decode = lambda name: add(name, DECODE)
        add("prefill", PREFILL, prefill_memory)
        for index, shards in enumerate(ffn_workers):
            add_ffn_worker(f"decode{index or ''}", shards)
        if not ffn_workers:
            add("decode", DECODE)

    def _count_rows(self, name, commit, step, *rest):
        self.rows[name] += step.load.rows
        return commit(step, *rest)

    @property
    def blocks_in_use(self):
        return sum(worker.kv_blocks_in_use for worker in self.workers.values())

    def record_drafter(self):
        """A list that gets the draft model's steps from now on, each with its advances."""
        steps = []
        for worker in self.workers.values():
            if engine := worker.models.drafter:

                def commit(step, *rest, commit=engine.commit):
                    steps.append((step, advances := commit(step, *rest)))
                    return advances

                engine.commit = commit
        return steps

    def tested(self, proposer, outcome="tested"):
        labels = {"proposer": proposer, "version": "0"}
        return self.metrics.registry.get_sample_value(
            f"twinpool_proposer_tokens_{outcome}_total", labels
        )

    def submit(self, prompt, count, path, sampling=GREEDY, **settings):
        return self.submit_samples(prompt, count, path, [sampling], **settings)[0]

    def submit_samples(self, prompt, count, path, samplings, salt=None, **settings):
        """Unless given a salt, they find nothing in a cache."""
        salt = str(next(self.salts)) if salt is None else salt
        limit = len(prompt) + count
        specs = [
            SampleSpec(prompt, limit, each, Answer(), salt=salt, **settings) for each in samplings
        ]
        for sample in self.router.submit(specs, path, self.now):
            sample.spec.listener.sample = sample
            self.answers.append(sample.spec.listener)
        return [spec.listener for spec in specs]

    def abort(self, answer):
        self.router.abort(answer.sample, self.now)
        answer.ends = answer.ends or ["abort"]

    def generate(self, prompt, count, path, sampling=GREEDY, **settings):
        answer = self.submit(prompt, count, path, sampling, **settings)
        self.settle()
        return answer

    def kill(self, name):
        del self.workers[name]
        self.running.pop(name, None)
        self.router.membership.lose(name, "killed", self.now)

    def run(self, moves):
        for _ in range(moves):
            self.move()

    def run_until(self, condition):
        for _ in range(200_000):
            if condition():
                return
            self.move()
        raise AssertionError("the cluster is stuck")

    def settle(self):
        """Until every request has ended, and every block is free."""
        self.run_until(
            lambda: (
                all(answer.ends for answer in self.answers)
                and not any(self.wires.values())
                and not self.running
                and not self.blocks_in_use
            )
        )
        assert all(len(answer.ends) == 1 for answer in self.answers)
        self.answers.clear()
        for name, worker in self.workers.items():
            heartbeat = worker.heartbeat(False, self.now)
            self.counts.update(heartbeat.counts)
            self.router.hear(name, replace_struct(heartbeat, speed=None), self.now)

    def deliver(self, sender, receiver):
        _, frame = self.wires[sender, receiver].popleft()
        if node := self.router if receiver == "router" else self.workers.get(receiver):
            node.hear(sender, Channel().open(memoryview(frame), self.now), self.now)

    def move(self):
        self.now += 1e-3
        self.router.pump(self.now)
        choice = self.random.choice([*(k for k, wire in self.wires.items() if wire), *self.workers])
        if isinstance(choice, tuple):
            self.deliver(*choice)
            return
        worker = self.workers[choice]
        if task := self.running.pop(choice, None):
            worker.finish(task, task.run(), simulated_seconds(task), self.now)
        elif task := worker.next_task(self.now):
            self.running[choice] = task
            self.layer_tasks[choice] += not task.step
        worker.pump(self.now)


class TimedCluster(Cluster):
    """Takes turns by a simulated clock instead, with a core for each pool."""

    def __init__(self, *models, round_trip=0.0002, **settings):
        super().__init__(*models, **settings)
        self.one_way = round_trip / 2
        self.due = {}
        self.steps = []  # The target's, with their seconds.

    def kill(self, name):
        super().kill(name)
        self.due.pop(name, None)

    def count(self, name):
        return self.counts[name]

    def run_for(self, seconds):
        """With heartbeats and deadlines."""
        end = self.now + seconds
        while self.now < end:
            beat_at = min(end, self.now + HEARTBEAT_SECONDS)
            while self.now < beat_at:
                self.move()
            for name, worker in self.workers.items():
                self.router.hear(name, worker.heartbeat(name in self.running, self.now), self.now)
            self.router.tick(self.now)

    def move(self):
        self.router.pump(self.now)
        arrivals = [wire[0][0] + self.one_way for wire in self.wires.values() if wire]
        self.now = max(self.now, min([self.now + 0.002, *arrivals, *self.due.values()]))
        for pair, wire in list(self.wires.items()):
            while wire and wire[0][0] + self.one_way <= self.now:
                self.deliver(*pair)
        for name, worker in self.workers.items():
            if name in self.running and self.due[name] <= self.now:
                task = self.running.pop(name)
                del self.due[name]
                worker.finish(task, task.run(), simulated_seconds(task), self.now)
            if name not in self.running and (task := worker.next_task(self.now)):
                seconds = simulated_seconds(task)
                self.running[name], self.due[name] = task, self.now + seconds
                if task.step and task.name != "draft":
                    self.steps.append((task.step, seconds))
            worker.pump(self.now)
