"""One step on a GPU, from one buffer of inputs to buffers of outputs, with no word to the host.

So it can be captured as a CUDA graph. Under Triton's interpreter it also runs on a CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....checkpoint.config import ModelConfig
from ....kernels.gpu import delta, matmul, routing, rowwise, sampling
from ....kernels.gpu.attention import Paged, paged_attention
from ....kernels.gpu.latent import store_latent
from ....kernels.gpu.launch import card_of
from ....kernels.gpu.tiling import Recurrence, Tiling
from ....kvcache.device import DeviceCache
from ....kvcache.layout import StateFormat
from ...models.layers import FeedForward, Mlp
from ...models.ops import Attention, DeltaRule, Latent, Weight
from ...models.rope import rope_caches
from ...quantization.source import Source
from ..base import CHOICES, Capacity
from ..eager import WrapOps
from .inputs import Layout, Shape
from .ops import GpuOps
from .weights import pack_stack


def tiling_for(config: ModelConfig, cache: DeviceCache) -> Tiling:
    head_bytes = cache.format.head_size * cache.like.element_size()
    if config.latent:
        return Tiling.of_latents(config.heads, head_bytes, card_of(cache.kv.device))
    return Tiling.of(config.heads, cache.format.heads, head_bytes, card_of(cache.kv.device))


class _Experts(NamedTuple):
    """A layer's experts lie together, so that one launch serves whichever are picked."""

    gate_up: matmul.Stack
    down: matmul.Stack
    gate_up_bias: Tensor | None  # [expert][output]
    down_bias: Tensor | None


class FixedStep(GpuOps):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        caches: Sequence[DeviceCache],
        capacity: Capacity,
        precision: str,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        super().__init__(config, source, (), like := caches[0].like, precision)
        self._caches, self.ops, device = caches, wrap(self), like.device
        own = (self.model.ffns[layer] for layer in config.own_layers)
        routed = (ffn for ffn in own if ffn.router and self.runs_experts(ffn))
        self._experts = {ffn.layer: self._stack_experts(ffn.experts, source) for ffn in routed}
        for weight in self.model.weights():
            self._hold(weight, source)
        self._rope_caches = rope_caches(
            config, capacity.context, lambda rows: torch.from_numpy(rows).to(device)
        )
        self._tilings = [
            tiling_for(config, each) for each in caches if not each.format.is_recurrent
        ]
        plans = [*self._tilings, *[Recurrence()] * bool(config.state)]
        self.layout = Layout(capacity, caches[0].block_tokens, plans)
        self.inputs = torch.zeros(self.layout.size, dtype=torch.int32, device=device)
        # Between layers: the residual stream, and the sum of the experts' outputs.
        self.hidden, self.mixed = like.new_zeros(2, capacity.rows, config.hidden_size)
        self.mixed_rows = torch.zeros(config.experts, dtype=torch.int64, device=device)
        choices = min(CHOICES, config.vocab_size)
        self.sampler = sampling.Sampler(capacity.outputs, config.vocab_size, choices, device)

    def run(self, shape: Shape) -> None:
        """Between the stages of a pipeline, the rows are in `hidden`."""
        self._begin(shape)
        x = None if self._config.is_first_stage else self.hidden[: shape.rows].clone()
        result = self.model.forward(self.ops, x)
        if self._config.is_last_stage:
            self.sampler.run(result, self._live, self._records(shape.outputs), self.inputs)
        else:
            self.hidden[: shape.rows] = result

    def attend_layer(self, shape: Shape, layer: int) -> None:
        """From `hidden` and `mixed`, to `hidden`."""
        self._begin(shape)
        x = self._finish(layer - 1, shape.rows) if layer else self.model.embed(self.ops)
        x = self.model.attend(self.ops, layer, x)
        self.hidden[: len(x)] = x

    def logits(self, shape: Shape) -> Tensor:
        """From `hidden` and `mixed`, after the last layer's experts."""
        self._begin(shape)
        self._keep_tokens()
        return self.model.logits(self.ops, self._finish(-1, shape.outputs))

    def logprobs(self, span: range, count: int) -> Tensor:
        """For each: its token's logprob and rank, the likeliest tokens, and their logprobs."""
        outputs, count = slice(span.start, span.stop), min(count, self._config.vocab_size)
        known = self._records(outputs.stop)[outputs, sampling.KNOWN_TOKEN.value, None]
        tokens = known.where(known >= 0, self.sampler.ranked[outputs, 0, :1]).long()
        logprobs = self.sampler.logits[outputs].log_softmax(-1)
        own, (best, likeliest) = logprobs.gather(1, tokens), logprobs.topk(count)
        ranks = 1 + (logprobs > own).sum(1, keepdim=True, dtype=torch.int32)
        return torch.cat([own, ranks, likeliest, best], 1)

    def embed(self, table: Weight, part: int = 0) -> Tensor:
        ids, parts = self._tokens, table.rows // self._config.vocab_size
        ids = ids if parts == 1 else ids * parts + part
        if self._segments(table):
            (packed,) = self._packed[self._recipe.holder(table)]
            return matmul.embed(ids, packed, self._like.dtype)
        return functional.embedding(ids, self._floats[table.parts])

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        config, layer, rows = self._config, attention.layer, self._shape.rows
        spec, (group, place) = config.kv_spec(layer), config.kv_places[layer]
        cache, heads = self._caches[group], qkv.unflatten(1, (-1, spec.head_size))
        keys, values = cache.kv[:, place]
        bias, qk_norm, sinks = (
            self._floats[w.parts] if w else None
            for w in (attention.bias, attention.qk_norm, attention.sinks)
        )
        rowwise.store_kv(
            heads, config.heads, bias, qk_norm, attention.has_value_norm, config.norm_epsilon,
            self._rope_caches[layer], self._input("rope rows", rows),
            self._input(f"slots {group}", rows), keys, values,
        )  # fmt: skip
        scoring = spec.window, config.attention_scale, config.attention_softcap, sinks
        paged = self._paged(group)
        return paged_attention(heads[:, : config.heads], keys, values, paged, *scoring).flatten(1)

    def attend_latent(self, queries: Tensor, latents: Tensor, latent: Latent) -> Tensor:
        config, rows, rope_cache = self._config, self._shape.rows, self._rope_caches[latent.layer]
        spec, (group, place) = config.latent, config.kv_places[latent.layer]
        assert spec and rope_cache is not None
        cache, queries = self._caches[group].kv[0, place], queries.unflatten(1, (config.heads, -1))
        absorbed = queries.new_empty(rows, config.heads, config.head_size)
        absorbed[..., : spec.rank] = self._by_head(queries[..., : spec.nope_size], latent.key_up)
        store_latent(
            queries, latents, self._floats[latent.norm.parts], spec.epsilon, rope_cache,
            spec.is_interleaved, self._input("rope rows", rows),
            self._input(f"slots {group}", rows), cache, absorbed,
        )  # fmt: skip
        mixed = paged_attention(
            absorbed,
            cache,
            cache,
            self._paged(group),
            0,
            config.attention_scale,
            tail=spec.rope_size,
        )
        return self._by_head(mixed, latent.value_up).flatten(1).contiguous()

    def delta_rule(self, inputs: Tensor, rule: DeltaRule) -> Tensor:
        group, place = self._config.kv_places[rule.layer]
        state, cache = self._caches[group].format, self._caches[group].kv[0, place]
        assert isinstance(state, StateFormat)
        sizes = delta.Sizes(
            state.heads,
            state.head_size,
            state.group,
            state.value_size,
            state.conv_size,
            state.row_items,
        )
        conv, decay, norm = (self._floats[w.parts] for w in (rule.conv, rule.decay, rule.norm))
        return delta.delta_rule(
            inputs, sizes, cache, self._plan(group), self.inputs, self._shape.outputs, conv, decay,
            norm, self._config.norm_epsilon,
        )  # fmt: skip

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._keep_tokens()
        return x.index_select(0, self._live.clamp(min=0))

    def feed_forward(self, x: Tensor, ffn: FeedForward) -> Tensor:
        if ffn.router or not (self.runs_experts(ffn) and ffn.adds_in_place):
            return super().feed_forward(x, ffn)
        return ffn.experts[0].forward(self, self.norm(x, ffn.norm), add_to=x)

    def _begin(self, shape: Shape) -> None:
        self._shape, self._live = shape, self._input("slots 0", shape.rows)
        tokens = self._input("tokens", shape.rows)
        picks = self.sampler.ranked[:, 0, 0].index_select(0, (-1 - tokens).clamp(min=0))
        self._tokens = tokens.where(tokens >= 0, picks.int())

    def _plan(self, group: int) -> Tensor:
        return self.inputs[self.layout.starts[f"plan {group}"] :]

    def _paged(self, group: int) -> Paged:
        size, prefills = self._caches[group].block_tokens, self._shape.prefills
        return Paged(self._tilings[group], self._plan(group), self.inputs, size, prefills)

    def _keep_tokens(self) -> None:
        self._live = self._input("outputs", self._shape.outputs)
        if self._config.per_layer_size:  # No other model looks its tokens up again.
            self._tokens = self._tokens.index_select(0, self._live.clamp(min=0))

    def _finish(self, layer: int, rows: int) -> Tensor:
        ffn, x = self.model.ffns[layer], self.hidden[:rows]
        return ffn.finish(self.ops, x, x if ffn.adds_in_place else self.mixed[:rows])

    def _mix(self, h: Tensor, ffn: FeedForward, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        own, choices = self._experts[ffn.layer], routing.sort(topk_ids, self._live, self.mixed_rows)

        def biased(x: Tensor, bias: Tensor | None) -> Tensor:
            return x if bias is None else x + bias.index_select(0, choices.experts)

        inner = matmul.multiply_groups(h.index_select(0, choices.rows), own.gate_up, choices.edges)
        inner = self.glu(biased(inner, own.gate_up_bias))
        outputs = matmul.multiply_groups(inner, own.down, choices.edges, self._glu_rotates)
        return routing.mix(biased(outputs, own.down_bias), topk_weights, choices)

    def _stack_experts(self, experts: Sequence[Mlp], source: Source) -> _Experts:
        def biases(weights: list[Weight | None]) -> Tensor | None:
            given = [weight for weight in weights if weight]
            return self._stacked_floats(given, source).flatten(1) if given else None

        return _Experts(
            self._stacked([mlp.gate_up for mlp in experts], source),
            self._stacked([mlp.down for mlp in experts], source),
            biases([mlp.gate_up_bias for mlp in experts]),
            biases([mlp.down_bias for mlp in experts]),
        )

    def _stacked(self, matrices: Sequence[Weight], source: Source) -> matmul.Stack:
        """Each matrix is then held as a view of the stack."""
        if self._segments(matrices[0]):
            runs = pack_stack(source, self._recipe, matrices, self._like.device)
            views = ([each[i] for each in run] for run in runs for i in range(len(run[0].words)))
            self._packed |= zip(matrices, views, strict=True)
            return runs
        return self._stacked_floats(matrices, source)

    def _stacked_floats(self, matrices: Sequence[Weight], source: Source) -> Tensor:
        for matrix in matrices:
            self._hold(matrix, source)
        stack = torch.stack([self._floats[matrix.parts] for matrix in matrices])
        self._floats |= zip((matrix.parts for matrix in matrices), stack, strict=True)
        return stack

    def _input(self, name: str, size: int) -> Tensor:
        return self.inputs[self.layout.starts[name] :][:size]

    def _records(self, outputs: int) -> Tensor:
        return self._input("sampling", outputs * sampling.FIELDS.value).view(outputs, -1)
