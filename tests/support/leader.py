"""Leads a real group through some checkpoints, beside one rank alone, and prints what differs.

python tests/support/leader.py RANKS KIND:KERNELS:FOLDER ...
"""

import json
import os
import sys
from dataclasses import replace

import numpy as np

from twinpool.checkpoint.files import find
from twinpool.cli.ranks import form
from twinpool.engine.backends.base import Capacity, Slice
from twinpool.engine.executors.ffn_batches import combine, dispatch
from twinpool.engine.loader import Processor, load_backend, storage_for
from twinpool.kvcache.layout import Region
from twinpool.worker.machine.host import Share

# Each step's (sequence, tokens, outputs). Short ones come first, and lengths divide by nothing.
STEPS = (
    [(0, 3, 1)],
    [(0, 30, 2), (1, 1, 1)],
    [(0, 101, 0), (1, 37, 5), (2, 2, 1)],
    [(0, 7, 7), (1, 1, 1)],
)
TOKENS = np.random.default_rng(0).integers(256, size=(3, 200)).tolist()
CAPACITY, BLOCKS = Capacity(160, 16, 256), 24


def blocks(sequence):
    return list(range(BLOCKS))[sequence::4][::-1]


def logits(backend):
    starts, rows = [0, 0, 0], []
    for step in STEPS:
        slices = []
        for which, count, outputs in step:
            start, starts[which] = starts[which], starts[which] + count
            slices.append(
                Slice(start, TOKENS[which][start : start + count], outputs, [blocks(which)] * 2)
            )
        rows += map(np.array, backend.run(slices))
    return np.array(rows)


def next_logits(backend, table):
    return np.array(backend.run([Slice(141, [5], 1, [table] * 2)])[0])


def moved(source, destination, table):
    """In regions that begin within a block, and between two ranks' heads."""
    for ours, theirs in zip(source.caches, destination.caches, strict=True):
        for heads in filter(None, (range(1), range(1, ours.format.heads))):
            for tokens in range(45), range(45, 46), range(46, 141):
                region = Region(range(ours.format.layers), heads, tokens)
                theirs.write(table, region, ours.read(blocks(0), region))
    return next_logits(destination, table)


def by_layer(backend, config):
    slices, rows = [Slice(141, [5], 1, [blocks(0)] * 2)], None
    for layer in range(config.layers):
        input = backend.attend_layer(slices, layer, rows)
        batches = [batch for _, batch in dispatch(config, layer, input, lambda *_: None)]
        rows = combine(config, input, [(batch, backend.run_ffn(*batch[:3])) for batch in batches])
    return backend.finish(slices, rows)[0]


def sizes(backend):
    own = getattr(backend, "_own", backend)
    weights = getattr(own, "_floats", None) or own._step._floats
    return np.array(
        [sum(w.untyped_storage().nbytes() for w in weights.values()), own.caches[0].kv.nbytes]
    )


def compare(group, kind, kernels, folder, kv=None):
    checkpoint, alone = find(folder), Processor.with_threads([(-1, -1)])
    leader = replace(alone, group=group, parallel=kind)
    storage = replace(storage_for(checkpoint, leader, "float32", None, kv), kernels=kernels)
    many = load_backend(checkpoint, storage, CAPACITY, [BLOCKS] * 2, leader)
    one = load_backend(
        checkpoint,
        storage_for(checkpoint, alone, "float32", None, kv),
        CAPACITY,
        [BLOCKS] * 2,
        alone,
    )
    assert group.caches is many.caches
    errors = {"logits": logits(many) - logits(one)}
    expected = next_logits(one, blocks(0))
    errors["sent"] = moved(many, one, blocks(3)) - expected
    errors["received"] = moved(one, many, blocks(3)) - expected
    for cache in many.caches:
        saved = np.empty(cache.format.token_bytes * cache.block_tokens, np.uint8)
        cache.save(blocks(0)[0], saved)
        cache.restore(blocks(1)[0], saved)
        cache.copy(blocks(0)[1], blocks(1)[1])
    errors["copied"] = next_logits(many, blocks(1)[:2] + blocks(0)[2:]) - expected
    if kind == "tensor":
        errors["by layer"] = by_layer(many, checkpoint.config) - expected
    shares = dict(zip(("weights", "kv"), (sizes(many) / sizes(one)).tolist(), strict=True))
    return shares | {"errors": {name: float(np.abs(error).max()) for name, error in errors.items()}}


if __name__ == "__main__":
    group, _ = form(["cpu"] * int(sys.argv[1]), Share([-1], 0, 1, ""), sys.stderr)
    print(json.dumps([compare(group, *each.split(":")) for each in sys.argv[2:]]), flush=True)
    os._exit(0)
