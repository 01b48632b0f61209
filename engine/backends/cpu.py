"""The `cpu` back end: the model is recorded once on fixed buffers, and C++ replays it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.native import cpu, zeros
from ...kvcache.paged import PagedCache
from ...kvcache.prefix import blocks_for
from ..models.layers import FeedForward
from ..models.ops import Attention, Weight
from ..models.rope import rope_cache
from ..quantization.packing import PackedMatrix, matrices
from ..quantization.recipe import Recipe
from .base import Capacity, FfnInput, Groups, Logits, Rows, Slice, max_ffn_rows

Weights = dict[Weight, NDArray[Any]]


class CpuFfnBackend:
    """A segment for each shard that it holds."""

    def __init__(
        self, recipe: Recipe, weights: Weights, shards: range, team: cpu.Team, isa: str
    ) -> None:
        self._config = config = recipe.config
        self._shards, self._team = shards, team
        self.model, rows = recipe.model, max_ffn_rows(config)
        self._ffn_program = cpu.Program(isa, team, rows, rows, context=1, blocks=1, vocabulary=1)
        recorder = _RowRecorder(self._ffn_program, recipe, weights, rows)
        self._input = recorder.floats(config.hidden_size)
        self._outputs: list[Rows] = []
        for shard in shards:
            ffn, expert = self.model.shard(shard)
            self._outputs.append(expert.forward(recorder, recorder.norm(self._input, ffn.norm)))
            recorder.used_up(self._outputs[-1])
            self._ffn_program.end_segment()

    @property
    def progress(self) -> int:
        return self._team.progress

    @property
    def cores(self) -> int:
        return self._team.free_seats

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        output, first = np.empty_like(rows), 0
        for number, count in groups:
            self._input[:count] = rows[first : first + count]
            segment = self._shards.index(self._config.shard(layer, number))
            self._ffn_program.replay(segment, count)
            output[first : first + count] = self._outputs[segment][:count]
            first += count
        return output


class CpuBackend(CpuFfnBackend):
    """Segment `2 * layer` ends before that layer's feed-forward, and the last gives the logits."""

    samples_on_device = False

    def __init__(
        self,
        recipe: Recipe,
        weights: Weights,
        cache: PagedCache,
        capacity: Capacity,
        team: cpu.Team,
        isa: str,
    ) -> None:
        config = recipe.config
        super().__init__(recipe, weights, range(config.shards), team, isa)
        self.cache = cache
        self._program = cpu.Program(
            isa,
            team,
            rows=capacity.rows,
            outputs=capacity.outputs,
            context=capacity.context,
            blocks=cache.keys.shape[2],
            vocabulary=config.vocab_size,
        )
        recorder = _Recorder(self._program, recipe, weights, cache, capacity)
        self._logits = self.model.forward(recorder)
        self._program.end_segment()
        self._ffn_input, self.expert_rows = recorder.ffn_input, recorder.expert_rows

    def run(self, slices: Sequence[Slice]) -> Logits:
        return self._logits[: self._replay(slices, 0, 2 * self._config.layers + 1)]

    def attend_layer(self, slices: Sequence[Slice], layer: int, rows: Rows | None) -> FfnInput:
        buffers = self._ffn_input
        if rows is not None:
            buffers.rows[: len(rows)] = rows
        live = self._replay(slices, 2 * layer, 2 * layer + 1)
        ids, weights = buffers.topk_ids[:live].copy(), buffers.topk_weights[:live].copy()
        return FfnInput(buffers.rows[:live].copy(), ids, weights)

    def finish(self, rows: Rows) -> Logits:
        self._ffn_input.rows[: len(rows)] = rows
        self._program.replay(2 * self._config.layers, len(rows))
        return self._logits[: len(rows)]

    def _replay(self, slices: Sequence[Slice], first: int, end: int) -> int:
        tokens: list[int] = []
        described: list[int] = []
        tables: list[int] = []
        for part in slices:
            tokens += part.tokens
            described += part.start, len(part.tokens), part.outputs, len(tables)
            tables += part.blocks[: blocks_for(part.end, cpu.BLOCK)]
        return self._program.run(tokens, described, tables, first, end)


class _RowRecorder:
    def __init__(self, program: cpu.Program, recipe: Recipe, weights: Weights, rows: int) -> None:
        self._program = program
        self._recipe, self._config = recipe, recipe.config
        self._weights = weights
        self._rows = rows
        self._spare: defaultdict[tuple[int, ...], list[Rows]] = defaultdict(list)

    def norm(self, x: Rows, weight: Weight) -> Rows:
        out = self.floats(weight.columns)
        self._program.norm(x, self._weights[weight][0], self._config.norm_epsilon, out)
        return out

    def linear(self, x: Rows, matrix: Weight, add_to: Rows | None = None) -> Rows:
        out, adds = self.floats(matrix.rows) if add_to is None else add_to, add_to is not None
        for part in self._matrices(matrix):
            self._program.multiply(
                x, part.layout, part.bytes, out, part.first_row, adds, part.order
            )
        self.used_up(x)
        return out

    def swiglu(self, gate_up: Rows) -> Rows:
        out = self.floats(gate_up.shape[1] // 2)
        self._program.swiglu(gate_up, out)
        self.used_up(gate_up)
        return out

    def floats(self, width: int) -> Rows:
        shape = self._rows, width
        return self._spare[shape].pop() if self._spare[shape] else zeros(shape, np.float32)

    def used_up(self, buffer: Rows) -> None:
        self._spare[buffer.shape].append(buffer)

    def _matrices(self, weight: Weight) -> list[PackedMatrix]:
        return matrices(self._recipe, weight, self._weights[self._recipe.holder(weight)])


class _Recorder(_RowRecorder):
    def __init__(
        self,
        program: cpu.Program,
        recipe: Recipe,
        weights: Weights,
        cache: PagedCache,
        capacity: Capacity,
    ) -> None:
        super().__init__(program, recipe, weights, capacity.rows)
        config, self._cache, self._outputs = recipe.config, cache, capacity.outputs
        self._rope_cache = rope_cache(config, capacity.context)
        shape = capacity.rows, config.top_k
        self.ffn_input = FfnInput(
            self.floats(config.hidden_size), zeros(shape, np.int32), np.ones(shape, np.float32)
        )
        self.expert_rows = np.zeros(config.experts, np.int64)

    def embed(self, table: Weight) -> Rows:
        if packed := self._matrices(table):
            self._program.embed_packed(packed[0].layout, packed[0].bytes, self.ffn_input.rows)
        else:
            self._program.embed(self._weights[table], self.ffn_input.rows)
        return self.ffn_input.rows

    def scale(self, x: Rows, factor: float) -> Rows:
        self._program.scale(x, factor)
        return x

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        config, layer = self._config, attention.layer
        if attention.bias:
            self._program.add(qkv, self._weights[attention.bias].reshape(-1))
        if attention.qk_norm:
            qk_norm = self._weights[attention.qk_norm]
            self._program.norm_heads(
                qkv, config.heads, config.kv_heads, qk_norm, config.norm_epsilon
            )
        out = self.floats(config.heads * config.head_size)
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        rope_cache = self._rope_cache if attention.has_rope else None
        self._program.attend(
            qkv, rope_cache, keys, values, attention.window, attention.scale or 0, out
        )
        self.used_up(qkv)
        return out

    def feed_forward(self, x: Rows, ffn: FeedForward) -> Rows:
        program, config = self._program, self._config
        topk_ids, topk_weights = self.ffn_input.topk_ids, self.ffn_input.topk_weights
        if ffn.gate:
            weight, gate = self._weights[ffn.norm][0], self._weights[ffn.gate]
            program.route(
                x, weight, config.norm_epsilon, gate, config.norm_topk_prob,
                topk_ids, topk_weights, self.expert_rows,
            )  # fmt: skip
        program.end_segment()
        h = self.norm(x, ffn.norm)
        if ffn.gate:
            for number in range(config.experts):
                its_rows = self.floats(config.hidden_size)
                program.gather(h, topk_ids, number, its_rows)
                output = ffn.experts[number].forward(self, its_rows)
                program.scatter(output, topk_weights, x)
                self.used_up(output)
            self.used_up(h)
        else:
            ffn.experts[0].forward(self, h, add_to=x)
        program.end_segment()
        return x

    def keep_outputs(self, x: Rows) -> Rows:
        self._program.keep_outputs(x)
        self._rows = min(self._rows, self._outputs)
        return x
