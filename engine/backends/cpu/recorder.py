"""The operations of the `cpu` back end. Each picks its buffers, and records itself."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....kernels.native import cpu, zeros
from ...models.layers import FeedForward
from ...models.ops import Attention, DeltaRule, ExpertRouter, Latent, Weight
from ...models.rope import rope_caches
from ...quantization.packing import PackedMatrix, matrices
from ...quantization.recipe import Recipe
from ..base import Capacity, Rows
from .paged import PagedCache

Weights = dict[Weight, NDArray[Any]]


class RowRecorder:
    def __init__(self, program: cpu.Program, recipe: Recipe, weights: Weights, rows: int) -> None:
        self._program = program
        self._recipe, self._config = recipe, recipe.config
        self._weights = weights
        self._rows = rows
        self._spare: defaultdict[tuple[int, ...], list[Rows]] = defaultdict(list)

    def norm(self, x: Rows, weight: Weight) -> Rows:
        out = self.floats(weight.columns)
        self._program.norm(x, self._vector(weight), self._config.norm_epsilon, out)
        return out

    def linear(self, x: Rows, matrix: Weight, add_to: Rows | None = None) -> Rows:
        out = self.floats(matrix.rows) if add_to is None else add_to
        self._multiply(x, matrix, out, adds=add_to is not None)
        self.used_up(x)
        return out

    def add_bias(self, x: Rows, bias: Weight) -> Rows:
        self._program.add_bias(x, self._vector(bias))
        return x

    def sigmoid_gate(self, x: Rows, gate: Rows) -> Rows:
        self._program.sigmoid_gate(x, gate)
        self.used_up(gate)
        return x

    def glu(self, gate_up: Rows) -> Rows:
        out = self.floats(gate_up.shape[1] // 2)
        self._program.glu(gate_up, gate_up, out, *astuple(self._config.glu))
        self.used_up(gate_up)
        return out

    def floats(self, width: int) -> Rows:
        shape = self._rows, width
        return self._spare[shape].pop() if self._spare[shape] else zeros(shape, np.float32)

    def used_up(self, buffer: Rows) -> None:
        self._spare[buffer.shape].append(buffer)

    def _multiply(self, x: Rows, matrix: Weight, out: Rows, adds: bool = False) -> None:
        for part in self._matrices(matrix):
            self._program.multiply(
                x, part.layout, part.bytes, out, part.first_row, adds, part.order, matrix.heads or 1
            )

    def _vector(self, weight: Weight) -> NDArray[np.float32]:
        return self._weights[weight].reshape(-1)

    def _matrices(self, weight: Weight) -> list[PackedMatrix]:
        return matrices(self._recipe, weight, self._weights[self._recipe.holder(weight)])


class Recorder(RowRecorder):
    """It ends a segment before each layer's experts, and another after them."""

    def __init__(
        self,
        program: cpu.Program,
        recipe: Recipe,
        weights: Weights,
        caches: Sequence[PagedCache],
        capacity: Capacity,
    ) -> None:
        super().__init__(program, recipe, weights, capacity.rows)
        config, self._caches, self._outputs = recipe.config, caches, capacity.outputs
        self._rope_caches = rope_caches(config, capacity.context, np.asarray)
        self.expert_rows = np.zeros(config.experts, np.int64)
        # What passes between the segments.
        self.stream: Rows = np.empty(0, np.float32)
        self.topk_ids = zeros((capacity.rows, config.top_k), np.int32)
        self.topk_weights = zeros((capacity.rows, config.top_k), np.float32)
        self.mixed: dict[int, Rows] = {}  # By layer.

    def used_up(self, buffer: Rows) -> None:
        if buffer is not self.stream:
            super().used_up(buffer)

    def input(self) -> Rows | None:
        """Where a later stage of a pipeline finds its rows, and an encoder its positions'."""
        if self._config.is_first_stage and not self._config.encoder:
            return None
        self.stream = self.floats(self._config.hidden_size)
        return self.stream

    def embed(self, table: Weight, part: int = 0) -> Rows:
        out = self.floats(table.columns)
        if packed := self._matrices(table):
            self._program.embed_packed(packed[0].layout, packed[0].bytes, part, out)
        else:
            self._program.embed(self._weights[table], part, out)
        return out

    def add(self, x: Rows, add_to: Rows) -> Rows:
        self._program.add(x, add_to)
        self.used_up(x)
        return add_to

    def scale(self, x: Rows, factor: float | Weight) -> Rows:
        self._program.scale(x, self._vector(factor)[0] if isinstance(factor, Weight) else factor)
        return x

    def softcap(self, x: Rows, cap: float) -> Rows:
        self._program.softcap(x, cap)
        return x

    def post_norm(
        self, x: Rows, weight: Weight, add_to: Rows | None = None, epsilon: float | None = None
    ) -> Rows:
        self._program.norm(x, self._vector(weight), epsilon or self._config.norm_epsilon, x)
        return x if add_to is None else self.add(x, add_to)

    def layer_norm(self, x: Rows, norm: Weight) -> Rows:
        weight, bias = self._weights[norm]
        self._program.layer_norm(x, weight, bias, self._config.norm_epsilon)
        return x

    def gelu(self, x: Rows) -> Rows:
        self._program.gelu(x)
        return x

    def gated(self, gate: Rows, up: Rows) -> Rows:
        self._program.glu(gate, up, up, *astuple(self._config.glu))
        self.used_up(gate)
        return up

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        config, layer = self._config, attention.layer
        kv, (group, place) = config.kv_spec(layer), config.kv_places[layer]
        if attention.bias:
            self.add_bias(qkv, attention.bias)
        if attention.qk_norm:
            rows = [*self._weights[attention.qk_norm]]
            rows += [np.ones_like(rows[0])] * attention.has_value_norm
            by_head = np.repeat(rows, [config.heads, kv.heads, kv.heads][: len(rows)], axis=0)
            self._program.norm_heads(qkv, by_head, config.norm_epsilon)
        out, cache = self.floats(config.heads * kv.head_size), self._caches[group]
        self._program.attend(
            qkv, self._rope_caches[layer], group, cache.keys[place], cache.values[place], out,
            kv.window, config.attention_scale or 0, config.attention_softcap,
            attention.sinks and self._vector(attention.sinks), not config.encoder,
        )  # fmt: skip
        self.used_up(qkv)
        return out

    def attend_latent(self, queries: Rows, latents: Rows, latent: Latent) -> Rows:
        config, rope_cache = self._config, self._rope_caches[latent.layer]
        spec, (group, place) = config.latent, config.kv_places[latent.layer]
        assert spec and config.attention_scale and rope_cache is not None
        absorbed, mixed = (self.floats(config.heads * n) for n in (config.head_size, spec.rank))
        self._multiply(queries, latent.key_up, absorbed)
        self._program.attend_latent(
            queries, latents, absorbed, rope_cache, group, self._caches[group].values[place], mixed,
            self._vector(latent.norm), spec.epsilon, spec.is_interleaved, config.attention_scale,
        )  # fmt: skip
        for buffer in queries, latents, absorbed:
            self.used_up(buffer)
        return self.linear(mixed, latent.value_up)

    def delta_rule(self, inputs: Rows, rule: DeltaRule) -> Rows:
        config, (log_rates, biases) = self._config, self._weights[rule.decay]
        rates = np.exp(log_rates, dtype=float).astype(np.float32)  # The same bits on any CPU.
        spec, (group, place) = config.state, config.kv_places[rule.layer]
        assert spec
        out, cache = self.floats(spec.widths["v"]), self._caches[group].values[place]
        self._program.delta_rule(
            inputs, group, cache.view(np.float32), out, spec.head_size,
            self._weights[rule.conv].T.copy(), rates, biases, self._vector(rule.norm),
            config.norm_epsilon,
        )  # fmt: skip
        self.used_up(inputs)
        return out

    def feed_forward(self, x: Rows, ffn: FeedForward) -> Rows:
        self.stream, mixed = x, x if ffn.adds_in_place else None
        if ffn.router:
            self._route(x, ffn.router)
        self._program.end_segment()
        if not self._config.holds_experts:
            mixed = self.floats(x.shape[1]) if mixed is None else mixed
        elif ffn.router:
            mixed = self._mix(self.norm(x, ffn.norm), ffn, mixed)
        elif ffn.experts:
            mixed = ffn.experts[0].forward(self, self.norm(x, ffn.norm), add_to=mixed)
        self._program.end_segment()
        assert mixed is not None
        self.mixed[ffn.layer] = mixed
        return mixed

    def keep_outputs(self, x: Rows) -> Rows:
        self._program.keep_outputs(x)
        self._rows = min(self._rows, self._outputs)
        return x

    def _route(self, x: Rows, router: ExpertRouter) -> None:
        config = self._config

        def each_expert(weight: Weight | None, otherwise: float) -> NDArray[np.float32]:
            return (
                self._vector(weight) if weight else np.full(config.experts, otherwise, np.float32)
            )

        self._program.route(
            x,
            self.topk_ids,
            self.topk_weights,
            self.expert_rows,
            norm=self._vector(router.norm) * np.float32(router.input_scale),
            epsilon=config.norm_epsilon,
            gate=self._weights[router.gate],
            is_sigmoid=router.is_sigmoid,
            normalises=config.norm_topk_prob,
            groups=config.expert_groups,
            top_groups=config.top_groups,
            bias=each_expert(router.bias, 0),
            correction=each_expert(router.correction, 0),
            scales=each_expert(router.expert_scales, 1) * np.float32(router.output_scale),
        )

    def _mix(self, h: Rows, ffn: FeedForward, mixed: Rows | None) -> Rows:
        program = self._program
        if mixed is None:
            program.clear(mixed := self.floats(h.shape[1]))
        for expert in ffn.experts:
            program.begin_expert(its_rows := self.floats(h.shape[1]))
            program.end_expert(output := expert.forward(self, its_rows))
            self.used_up(output)
        program.mix(h, self.topk_ids, self.topk_weights, mixed)
        self.used_up(h)
        return mixed
