"""Dividing a layer's rows into calls of its feed-forward network (FFN), and summing the results."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from ...checkpoint.config import ModelConfig
from ..backends.base import FfnInput, FfnOutput, Rows, max_ffn_rows

Holder = str | None  # A worker, or None for this one.


class FfnBatch(NamedTuple):
    """One call of `run_ffn`."""

    layer: int
    groups: list[tuple[int, int]]  # Each expert, and how many consecutive rows are its.
    rows: Rows
    slots: slice | list[int]  # Where they are in the layer's flattened `topk_ids`.

    def by_expert(self) -> Iterator["FfnBatch"]:
        ends = accumulate(count for _, count in self.groups)
        for (expert, count), end in zip(self.groups, ends, strict=True):
            own = slice(end - count, end)
            slots = self.slots if isinstance(self.slots, slice) else self.slots[own]
            yield FfnBatch(self.layer, [(expert, count)], self.rows[own], slots)


def dispatch(
    config: ModelConfig, layer: int, input: FfnInput, holder_of: Callable[[int, int], Holder]
) -> Iterator[tuple[Holder, FfnBatch]]:
    """`holder_of` is asked who runs each shard that is needed, with its count of rows."""
    most = max_ffn_rows(config)
    if config.experts == 1:
        for first in range(0, len(input.rows), most):
            rows = input.rows[first : first + most]
            batch = FfnBatch(layer, [(0, len(rows))], rows, slice(first, first + most))
            yield holder_of(layer, len(rows)), batch
        return

    experts: list[int] = input.topk_ids.ravel().tolist()
    by_holder: defaultdict[Holder, list[list[int]]] = defaultdict(list)
    in_order = sorted(range(len(experts)), key=experts.__getitem__)
    for expert, its in ((n, list(its)) for n, its in groupby(in_order, experts.__getitem__)):
        calls = by_holder[holder_of(config.shard(layer, expert), len(its))]
        if calls and len(calls[-1]) + len(its) <= most:
            calls[-1] += its
        else:  # An expert is divided only if it alone is too much for a call.
            calls += (its[first : first + most] for first in range(0, len(its), most))
    for holder, calls in by_holder.items():
        for slots in calls:
            groups = [(n, len(list(its))) for n, its in groupby(slots, experts.__getitem__)]
            rows = input.rows[[slot // config.top_k for slot in slots]]
            yield holder, FfnBatch(layer, groups, rows, slots)


def combine(
    config: ModelConfig, input: FfnInput, results: list[tuple[FfnBatch, Rows]]
) -> FfnOutput:
    """The same sums, in the same order, as in a step that runs whole. It reuses `input.rows`."""
    mixed = input.rows if input.adds_in_place else np.zeros_like(input.rows)
    if config.experts == 1:
        for batch, output in results:
            mixed[batch.slots] += output
    else:
        top_k = input.topk_ids.shape[1]
        by_slot = np.empty((input.topk_ids.size, mixed.shape[1]), np.float32)
        for batch, output in results:
            by_slot[batch.slots] = output
        for k in range(top_k):
            mixed += input.topk_weights[:, k, None] * by_slot[k::top_k]
    return FfnOutput(input.rows, None if input.adds_in_place else mixed)
