"""A pooled model's step: whole inputs go in, and a vector comes out for each. No KV outlasts it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import itemgetter
from typing import TYPE_CHECKING, cast

import numpy as np

from ...bridge.messages.pooling import Input
from ...checkpoint.config import ModelConfig
from ...checkpoint.pooling.spec import Mode
from ...kvcache.prefix import blocks_for
from ..backends.base import Backend, Capacity, Rows, Slice

if TYPE_CHECKING:
    from ..backends.cpu.backend import CpuBackend

_POOLINGS: dict[Mode, Callable[[Rows], Rows]] = {
    "cls": itemgetter(0),
    "lasttoken": itemgetter(-1),
    "mean": partial(np.mean, axis=0),
    "max": partial(np.max, axis=0),
}


@dataclass(frozen=True)
class Pooler:
    config: ModelConfig
    backend: Backend
    capacity: Capacity
    tables: Sequence[Rows]  # An encoder's `input_tables`.
    layers: Sequence[tuple[Rows, Rows, bool]]  # Weights, biases, and whether tanh follows.

    def run(self, inputs: Sequence[Input]) -> Rows:
        """They fit in one step, unless there is only one."""
        pooling, sizes = self.config.pooling, [len(each.tokens) for each in inputs]
        assert pooling
        chunks = [*self._hidden_states(inputs)]
        if self._gives_last_rows:
            vectors = chunks[-1]
        else:
            states = np.split(np.concatenate(chunks), [*accumulate(sizes[:-1])])
            vectors = np.array([*map(_POOLINGS[pooling.mode], states)])
        for weights, biases, has_tanh in self.layers:
            # Not by BLAS, whose sums would depend on the batch, and whose threads would spin.
            vectors = np.einsum("ri,oi->ro", vectors, weights) + biases
            vectors = np.tanh(vectors) if has_tanh else vectors
        return vectors

    @property
    def _gives_last_rows(self) -> bool:
        """A decoder can drop the others after its last attention."""
        pooling = self.config.pooling
        return bool(pooling and pooling.mode == "lasttoken" and not self.config.encoder)

    def _hidden_states(self, inputs: Sequence[Input]) -> Iterator[Rows]:
        """Those that the pooling reads, a step at a time."""
        backend, rows = cast("CpuBackend", self.backend), self.capacity.rows
        counts = [blocks_for(len(each.tokens), backend.caches[0].block_tokens) for each in inputs]
        for start in range(0, max(len(each.tokens) for each in inputs), rows):
            slices: list[Slice] = []
            for each, end, count in zip(inputs, accumulate(counts), counts, strict=True):
                tokens, table = each.tokens[start : start + rows], [*range(end - count, end)]
                outputs = 1 if self._gives_last_rows else len(tokens)
                slices.append(Slice(start, tokens, outputs, [table] * len(backend.caches)))
            yield np.array(backend.run_stage(slices, self._placed(inputs)))

    def _placed(self, inputs: Sequence[Input]) -> Rows | None:
        if not (spec := self.config.encoder):
            return None
        positions, types = self.tables
        at = [np.arange(len(each.tokens)) for each in inputs]
        is_second = (own >= (each.second or len(own)) for own, each in zip(at, inputs, strict=True))
        kinds = np.fromiter(chain(*is_second), int).clip(max=spec.token_types - 1)
        return positions[spec.first_position + np.concatenate(at)] + types[kinds]
