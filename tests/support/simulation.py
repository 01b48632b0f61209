"""The real router, workers and channels, on a network and a clock that a seed makes up.

Frames are delayed, repeated and lost; links are cut; workers die, freeze, drain and join. KV goes
inline, or by a transport that is slow and may fail. The model is a toy whose every logit depends on
all the KV before it, so wrong KV shows as a wrong token.

    python tests/support/simulation.py FIRST_SEED [COUNT]
"""

import dataclasses
import logging
import random
import sys
from collections import Counter, deque
from concurrent.futures import Future
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from twinpool.bridge.channel import RESET, Broken, Channel
from twinpool.bridge.kv.base import OutOfReach, TransportError
from twinpool.bridge.messages.attempts import Peer, Sampling
from twinpool.bridge.messages.base import HEARTBEAT_SECONDS
from twinpool.bridge.messages.membership import (
    Deployment,
    Draining,
    FfnShards,
    Join,
    Left,
    ModelName,
    Tuning,
    WorkerInfo,
)
from twinpool.checkpoint.config import ModelConfig
from twinpool.costs.model import CostModel, Roofline
from twinpool.decode.role import DECODE
from twinpool.engine.backends.base import FfnInput, FfnOutput, steps_in_flight
from twinpool.engine.backends.cpu.paged import PagedCache
from twinpool.engine.grammar import GrammarPool
from twinpool.engine.loop import Engine
from twinpool.engine.offload import Offload
from twinpool.engine.scheduler import Limits
from twinpool.engine.slo import SloPolicy
from twinpool.engine.speculation.suffixes import SuffixIndex
from twinpool.grammar.sandbox import Sandbox
from twinpool.kvcache.host import HostMemory
from twinpool.kvcache.layout import KvFormat, block_bytes
from twinpool.kvcache.manager import window_blocks
from twinpool.kvcache.tiers import Tiers
from twinpool.prefill.role import PREFILL
from twinpool.server.routing import roles
from twinpool.server.routing.dispatcher import Dispatcher
from twinpool.server.routing.forecast import Job
from twinpool.server.routing.placement import place
from twinpool.server.routing.registry import WorkerLoad, WorkerRegistry
from twinpool.server.routing.sample import SampleSpec
from twinpool.worker.free_role import either_pool
from twinpool.worker.models import FfnModel, Models
from twinpool.worker.worker import Worker

VOCABULARY, END, CONTEXT = 257, 256, 160
CONFIG = ModelConfig(1, 64, 64, 1, 1, 1, VOCABULARY, CONTEXT, 1e-6, 1e4, True, frozenset([END]))
WINDOW, SHORT_CONTEXT = 20, 75
# Each world has one of these: the windows of its KV groups, and whether it has LongRoPE.
KINDS = ((0,), False), ((0, WINDOW), False), ((0,), False), ((WINDOW,), False), ((0,), True)
# And one of these, which its workers are each like one of.
PARTS = (), ("whole", "pipeline", "pipeline"), (), ("whole", "no experts", "no experts")
LONG_ROPE = {"kind": "longrope", "original_max_position_embeddings": SHORT_CONTEXT}
LOGITS = 3 * np.random.default_rng(0).normal(size=(509, VOCABULARY)).astype(np.float32)
BLURRED = LOGITS + np.random.default_rng(1).normal(size=LOGITS.shape).astype(np.float32)
IDENTITY = {"weights": "toy"}
DEPLOYMENT = Deployment(ModelName("toy", None), "none", "float32", CONTEXT)
PROMPTS = [random.Random(i).choices(range(256), k=100) for i in range(2)]
SAMPLINGS = [
    Sampling(),
    Sampling(1, seed=1, frequency_penalty=1, repetition_penalty=1.5, logprobs=1),
    Sampling(1, seed=2, grammar='start: "yes, " /[a-z]{9}/ " or no"'),
]
POISON = [7, 7, 7]  # Kills whoever computes it.
TICK = 0.03
EITHER = either_pool(PREFILL, DECODE)


@cache
def grammars():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    made = GrammarPool(Sandbox(tokenizer.to_str(), VOCABULARY, [END]), clock=None)
    made.wait_for = lambda job, _: job.exception()
    made.kept = made.lane(SAMPLINGS[-1].grammar)  # Or each schedule forks and compiles it again.
    return made


class ToyBackend:
    cores, samples_on_device = 1, False

    def __init__(self, windows, blocks, logits):
        formats = (KvFormat("float32", 1, 1, 1, window) for window in windows)
        self.caches, self.progress, self._logits = [*map(PagedCache, formats, blocks)], 0, logits
        self.stages = LazyThread()

    def run(self, slices):
        rows = self.attend_layer(slices, 0, None).rows
        return self.finish(slices, FfnOutput(rows + self.run_ffn(0, [], rows)))

    def begin(self, slices):
        """As a pipeline: its earlier stages may run at any time before the step ends."""
        outputs = self.stages.submit(self.run, slices)

        def end():
            while not outputs.done():
                self.stages.run_one()
            return outputs.result(), 0.01

        return end

    def run_ffn(self, layer, groups, rows):
        self.progress += 1
        return 3 * rows + 1

    def finish(self, slices, last):
        return self._logits[last.rows[:, 0].astype(int) % len(self._logits)]

    def attend_layer(self, slices, layer, before):
        rows = []
        for part in slices:
            states = sum(map(partial(self._states, part), self.caches, part.tables))
            rows += (states % len(self._logits)).tolist()[len(states) - part.outputs :]
        self.progress += 1
        return FfnInput.unrouted(np.repeat(np.array(rows, np.float32)[:, None], 64, 1))

    def _states(self, part, cache, table):
        """For each token, the sum of the KV that it sees in this cache."""
        keys, values = cache.keys[0, 0, :, 0], cache.values[0, 0, :, :, 0]
        seen = (keys[table] ^ values[table]).ravel()[: part.start].tolist()
        window, states = cache.format.window, []
        for position, token in enumerate(part.tokens, part.start):
            state = sum(seen[1 - window :] if window else seen)
            key, value = hash((state, token, part.rope_row)) % 2**32, position
            at = table[position // 32], position % 32
            keys[at], values[at] = key, value
            seen.append(key ^ value)
            states.append(state + seen[-1])
        return np.array(states)


class LazyThread:
    """Does its jobs in order, when the simulation says so."""

    def __init__(self):
        self.jobs = deque()

    def submit(self, work, *arguments):
        self.jobs.append((Future(), work, arguments))
        return self.jobs[-1][0]

    def run_one(self):
        if self.jobs:
            future, work, arguments = self.jobs.popleft()
            future.set_result(work(*arguments))


class End:
    """One end of a connection."""

    def __init__(self, transport, peer):
        self.transport, self.peer = transport, peer
        self.channel, self.inbox, self.other = Channel(), deque(), None


class FakeTransport:
    """Does what `Links` does, on the made-up network."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.ends, self.calls = {}, deque()
        world.transports[name] = self

    def dial(self, peer):
        if peer.id not in self.ends:
            end = self.ends[peer.id] = End(self, peer.id)
            if callee := self.world.transports.get(peer.id):
                end.other = End(callee, self.name)
                end.other.other = end
                callee.calls.append(end.other)

    def send(self, peer, message, now):
        if end := self.ends.get(peer):
            self.world.carry(end, end.channel.seal(message, now))

    def has_room(self, peer):
        return peer in self.ends and len((self.ends[peer].other or self.ends[peer]).inbox) < 8

    def bandwidth(self, peer):
        return None

    def drop(self, peer):
        self.ends.pop(peer, None)

    def receive(self, now):
        while self.calls:
            end = self.calls.popleft()
            if self.ends.pop(end.peer, None):
                yield end.peer, Broken("the connection was interrupted")
            self.ends[end.peer] = end
        for peer, end in list(self.ends.items()):
            try:
                while end.inbox and end.inbox[0][0] <= now and self.ends.get(peer) is end:
                    if message := end.channel.open(memoryview(end.inbox.popleft()[1]), now):
                        yield peer, message
                if frame := end.channel.acknowledgement(now):
                    self.world.carry(end, frame)
                end.channel.check_alive(now)
            except Broken as reason:
                self.world.carry(end, RESET)
                if self.ends.pop(peer, None):
                    yield peer, reason


class FakeKvTransport:
    """The buffers are the world's. A pull takes a while, and reads whatever is there by then."""

    name, was_named = "fake", False
    slot_bytes = 256  # So that a block of the toy's KV fills one.

    def __init__(self, world):
        self.world, self.open = world, set()

    def stage(self, contents):
        handle, memory = b"%d" % len(self.world.buffers), contents.copy()
        self.world.buffers[handle] = memory
        return self._end(handle=handle, memory=memory)

    def attach(self, handle, size):
        if self.world.chance.random() < 0.2:
            raise OutOfReach("too far")
        return self._end(pull=partial(self._pull, self.world.buffers[handle]))

    def _end(self, **fields):
        self.open.add(token := object())
        return SimpleNamespace(close=partial(self.open.remove, token), **fields)

    def _pull(self, memory, start, end):
        world, chance = self.world, self.world.chance
        due = world.now + chance.choice([0, 0, 0.1]) + 9 * (chance.random() < world.noise)

        def arrived():
            if chance.random() < world.noise:
                raise TransportError("it broke")
            world.seen["pulled"] += world.now >= due
            return memory[start:end].data if world.now >= due else None

        return arrived


class Node:
    """Does what the worker's shell does."""

    def __init__(self, world, pool):
        chance, self.world, self.pool = world.chance, world, pool
        self.blocks, self.threads = chance.choice([5, 6, 10, 30]), []
        self.holding = world.holding(pool)
        stages = 2 if self.holding == "pipeline" else 1
        limits = Limits(4, 12, chance.choice([7, 40]), steps_in_flight(stages))
        tuning = Tuning(draft_tokens=chance.choice([None, 0, 3]))
        windows, has_long_rope = world.kind
        config = dataclasses.replace(CONFIG, rope_scaling=LONG_ROPE if has_long_rope else {})
        fewest = window_blocks(WINDOW, limits.step_tokens * limits.prompt_steps, 32)
        sizes = [max(fewest, size) for size in (0, 6, 30)]
        blocks = [chance.choice(sizes) if window else self.blocks for window in windows]

        def engine(config, logits, limits, stages):
            slo = SloPolicy(CostModel(Roofline.guessed(CONFIG), 1), tuning, stages=stages)
            backend = ToyBackend(windows, blocks, logits)
            return Engine(config, backend, blocks, limits, CONTEXT, slo, stages == 1)

        own = dataclasses.replace(config, holds_experts=self.holding != "no experts")
        target = engine(own, LOGITS, limits, stages)
        drafter = engine(config, BLURRED, dataclasses.replace(limits, prompt_steps=1), 1)
        self.threads.append(target.backend.stages)
        if chance.random() < 0.5:
            tiers = map(self._tiers, target.backend.caches, target.scheduler.kv.pools)
            target.offload = Offload(target.scheduler, list(tiers))
        ffn_model = FfnModel(CONFIG, target.backend, range(1), target.slo.costs)
        ffn_model = ffn_model if stages == 1 else None
        self.models = Models(
            target, drafter, SuffixIndex(1024, CONFIG.vocab_size), grammars(), ffn_model
        )
        self.task, self.frozen_until = None, 0
        self.kv_transports = [FakeKvTransport(world)] * chance.choice([0, 1, 1])
        self._join()

    @property
    def is_idle(self):
        return not (self.worker.kv_blocks_in_use or self.worker.sequences)

    def _tiers(self, cache, blocks):
        host = HostMemory(cache.host_slots(4), 4, block_bytes(cache), blocks.index.events)
        return Tiers(cache, blocks, host, None, lambda: self.world.now, self._thread)

    def _thread(self):
        self.threads.append(LazyThread())
        return self.threads[-1]

    def _join(self):
        self.name = f"{self.pool.name}-{len(self.world.names)}"
        self.world.names.append(self.name)
        self.transport = FakeTransport(self.world, self.name)
        self.beat_at, self.may_stop = 0, False
        self.worker = Worker(
            self.name, self.transport, self.models, self.pool.role, self.kv_transports
        )
        sizes = 2 * self.blocks, CONTEXT, "float32", IDENTITY, IDENTITY, 32 * self.blocks, 8
        self.transport.dial(Peer("router", ""))
        info = WorkerInfo(self.pool.name, 0, "", "toy", "toy", 1, 0, *sizes)
        target = self.models.target
        info = replace(
            info, runs_layerwise=bool(target.layerwise), holds_experts=target.config.holds_experts
        )
        info = replace(info, has_free_role=self.pool.has_free_role)
        if self.pool.serves_ffn and self.models.ffn_model:
            info = replace(info, ffn_shards=FfnShards(IDENTITY, (0, 1), 1, 1, 256))
        self.transport.send("router", Join(info, DEPLOYMENT), self.world.now)

    def move(self, now):
        for thread in self.threads:
            thread.run_one()
        if self.task and self.world.chance.random() < 0.8:
            self._commit(now)
        for peer, news in self.transport.receive(now):
            if peer == "router" and isinstance(news, Broken):
                self._rejoin(now)
                return
            if isinstance(news, Broken):
                self.worker.lose(peer, str(news), now)
            else:
                self.may_stop |= isinstance(news, Draining)
                self.worker.hear(peer, news, now)
        if self.may_stop and not self.worker.sequences:
            self.transport.send("router", Left(self.name), now)
            self.world.remove(self, noticed=False)
            return
        self.task = self.task or self.worker.next_task(now)
        self.worker.pump(now)
        if now >= self.beat_at:
            self.beat_at = now + HEARTBEAT_SECONDS
            self.transport.send("router", self.worker.heartbeat(bool(self.task), now), now)
        slices = self.task.step.slices if self.task and self.task.step else []
        if any(part.tokens[:3] == POISON for part in slices):
            self.world.remove(self, noticed=True)

    def _commit(self, now):
        task, self.task = self.task, None
        self.worker.finish(task, task.run(), 0.01 + 0.001 * task.rows, now)

    def _rejoin(self, now):
        if self.task:
            self._commit(now)
        self.worker.clear(now)
        del self.world.transports[self.name]
        self._join()


class RecordingListener:
    def __init__(self):
        self.tokens, self.logprobs, self.ends = [], [], []

    def on_scores(self, scores, now):
        assert not (self.ends or self.tokens) and scores.position == len(self.logprobs) + 1
        self.logprobs += scores.logprobs

    def on_tokens(self, tokens, now):
        assert not self.ends, "tokens after the end"
        self.tokens += tokens.tokens
        self.logprobs += tokens.logprobs
        self.ends += filter(None, [tokens.finish])

    def on_error(self, error):
        self.ends.append(error)


class World:
    def __init__(self, seed, pools=(PREFILL, DECODE), kind=KINDS[0], parts=()):
        self.parts, self.buffers = parts, {}
        self.chance, self.now, self.kind = random.Random(seed), 100.0, kind
        self.transports, self.names, self.cut, self.seen = {}, [], {}, Counter()
        self.noise, self.delay = 0.0, self.chance.choice([0, 0.1])
        observer = Mock(
            on_heartbeat=self._count_work,
            on_migration=lambda cause: self.seen.update([cause + " migration"]),
        )
        observer.on_role_change = lambda change: self.seen.update([f"{change.cause} role change"])
        self.transport = FakeTransport(self, "router")
        self.router = Dispatcher(
            DEPLOYMENT, WorkerRegistry(IDENTITY, IDENTITY), self.transport, observer
        )
        self.nodes = [Node(self, pool) for pool in pools for _ in range(self.chance.randint(1, 2))]
        self.asked, self.births = [], []
        self.run_until(lambda: len(self.router.registry.workers) == len(self.nodes))

    def holding(self, pool):
        """Of a new worker. Only a prefill worker does without the experts."""
        part = self.chance.choice(self.parts) if self.parts else "whole"
        part = "whole" if part == "no experts" and pool.serves_ffn else part
        self.seen[part] += 1
        return part

    def _count_work(self, pool, heartbeat):
        counts = heartbeat.counts
        self.seen.update({name: n for name, n in counts.items() if name.endswith("_ffn_rows")})

    def carry(self, end, frame):
        if not end.other or self.cut.get(frozenset([end.transport.name, end.peer]), 0) > self.now:
            return
        luck = self.chance.random()
        copies = 1 if luck >= self.noise else 2 * (luck < self.noise / 2)
        self.seen["repeated" if copies else "lost"] += copies != 1
        end.other.inbox += [(self.now + self.delay * self.chance.random(), frame)] * copies

    def remove(self, node, noticed):
        self.nodes.remove(node)
        del self.transports[node.name]
        self.births.append((self.now + self.chance.random(), node.pool))
        if noticed:
            self.router.membership.lose(node.name, "killed", self.now)

    def move(self):
        self.now += TICK
        for peer, news in self.transport.receive(self.now):
            if isinstance(news, Broken):
                self.router.membership.lose(peer, str(news), self.now)
            else:
                self.seen[type(news).__name__] += 1
                self.router.hear(peer, news, self.now)
        self.router.tick(self.now)
        self.router.pump(self.now)
        for birth in [birth for birth in self.births if birth[0] < self.now]:
            self.births.remove(birth)
            self.nodes.append(Node(self, birth[1]))
        for node in list(self.nodes):
            if node.frozen_until < self.now:
                node.move(self.now)

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.move()
        raise AssertionError("stuck")

    def submit(self, prompt, count, samplings, path=None, scored=False, priority=0):
        specs = [
            SampleSpec(
                prompt, len(prompt) + count, each, RecordingListener(), scored, priority=priority
            )
            for each in samplings
        ]
        samples = self.router.submit(specs, path, self.now)
        self.asked += samples
        return samples

    def ask_something(self):
        chance, registry = self.chance, self.router.registry
        path = chance.choice([None, None, "split", "draft", "attention", "local"])
        prompt = chance.choice(PROMPTS)[: chance.choice([1, 32, 70, 100])]
        sampling, scored = chance.choice(SAMPLINGS), chance.random() < 0.1
        samplings = [replace(sampling, sample=i) for i in range(chance.choice([1, 1, 2, 5]))]
        if place(registry, path, Job(1, 2, 1)):
            count, priority = chance.choice([1, 6, 40]), chance.choice([0, 0, 1])
            self.submit(prompt, count, samplings, path, scored, priority)

    def do_harm(self):
        chance = self.chance
        if not self.nodes:
            return
        node, other = chance.choice(self.nodes), chance.choice([*self.transports])
        harm = chance.choice(["kill", "kill", "vanish", "freeze", "drain", "cut", "abort", "join"])
        self.seen[harm] += 1
        if harm in ("kill", "vanish"):
            self.remove(node, noticed=harm == "kill")
        elif harm == "freeze":
            node.frozen_until = self.now + chance.choice([1, 5])
        elif harm == "drain":
            node.transport.send("router", Draining(), self.now)
        elif harm == "cut":
            self.cut[frozenset([node.name, other])] = self.now + chance.choice([0.3, 5])
        elif harm == "join":
            self.births.append((self.now, chance.choice([PREFILL, DECODE])))
        elif self.asked:
            sample = chance.choice(self.asked)
            self.router.abort(sample, self.now)
            sample.spec.listener.ends = sample.spec.listener.ends or ["abort"]

    def settle(self):
        self.noise = 0
        self.run_until(lambda: all(sample.spec.listener.ends for sample in self.asked))
        self.run_until(lambda: all(node.is_idle for node in self.nodes))


@cache
def undisturbed(prompt, count, kind, index, scored, model=KINDS[0]):
    world = World(0, [PREFILL], model)
    (sample,) = world.submit(
        list(prompt), count, [replace(SAMPLINGS[kind], sample=index)], "local", scored
    )
    world.settle()
    return sample.spec.listener


# So that a few requests move a role.
@patch.multiple(roles, _SECONDS=0.2, _FEWEST=2, _BUSY=0, _BUSY_ONCE_SETTLED=0)
def simulate(seed):
    """Raises AssertionError if a rule is broken. Returns counts of what happened."""
    pools = (EITHER,) * 2 if seed % 3 == 2 else (PREFILL, DECODE)
    world = World(seed, pools, kind=KINDS[seed % len(KINDS)], parts=PARTS[seed % len(PARTS)])
    world.noise = world.chance.choice([0, 0, 0.004])
    for move in range(40):
        if move < 2 or world.chance.random() < 0.06:
            world.ask_something()
        if world.chance.random() < 0.06:
            world.do_harm()
        world.move()
    world.settle()  # Rule 5: no block is left in use.

    for sample in world.asked:
        spec, answer = sample.spec, sample.spec.listener
        kind = SAMPLINGS.index(replace(spec.sampling, sample=0))
        count = spec.limit - len(spec.prompt)
        alone = undisturbed(
            tuple(spec.prompt), count, kind, spec.sampling.sample, spec.scored, world.kind
        )
        (end,) = answer.ends  # Rule 3: one end.
        whole = end != "abort" and not (isinstance(end, Exception) and sample.failovers >= 4)
        world.seen["whole"] += whole
        world.seen["failovers"] += sample.failovers
        world.seen["cached"] += sample.cached
        assert not whole or answer.ends == alone.ends
        for ours, theirs in (answer.tokens, alone.tokens), (answer.logprobs, alone.logprobs):
            assert ours == (theirs if whole else theirs[: len(ours)])  # Rule 1: the same tokens.
    router = world.router
    assert not (router.open_samples or router._open_tokens)
    assert not (router._attempts._samples or router._attempts._unsent)
    assert all(worker.load == WorkerLoad() for worker in router.registry.workers.values())
    assert not router._migrations._by_id
    for node in world.nodes:
        node.worker.kv_links.clear()
        assert not any(transport.open for transport in node.kv_transports)
    return world.seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    first, count = map(int, [*sys.argv[1:], 1][:2])
    total = Counter()
    for seed in range(first, first + count):
        try:
            total += simulate(seed)
        except Exception:
            print(f"seed {seed} fails")
            raise
    print(f"{count} schedules held: {dict(total)}")
