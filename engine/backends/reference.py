"""The `torch` back end: the model in plain float operations. The others are judged against it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ..models import build_model
from ..models.ops import Attention, DeltaRule, Latent, Weight
from ..models.rope import rope_caches
from ..quantization.source import Source
from .attention import PagedAttention, Scoring
from .base import Capacity, FfnInput, FfnOutput, Logits, Rows, Slice
from .delta import DeltaWeights, delta_rule
from .eager import EagerOps, WrapOps, to_host


class TorchBackend(EagerOps):
    samples_on_device = False

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        caches: Sequence[DeviceCache],
        capacity: Capacity,
        threads: int,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        like = caches[0].like
        super().__init__(config, source, build_model(config).weights(), like, threads)
        self.caches, self._ops = caches, wrap(self)
        self._rope_caches = rope_caches(
            config, capacity.context, lambda rows: torch.from_numpy(rows).to(like)
        )

    def run(self, slices: Sequence[Slice]) -> Logits:
        return self.run_stage(slices, None)

    def run_stage(self, slices: Sequence[Slice], rows: Rows | None) -> Logits:
        self._begin(slices)
        x = None if rows is None else self.to_device(rows)
        return to_host(self.model.forward(self._ops, x))

    def attend_layer(
        self, slices: Sequence[Slice], layer: int, before: FfnOutput | None
    ) -> FfnInput:
        self._begin(slices)
        x = self._finish(layer - 1, before) if before else self.model.embed(self._ops)
        return self.ffn_input(self.model.attend(self._ops, layer, x), layer)

    def finish(self, slices: Sequence[Slice], last: FfnOutput) -> Logits:
        self._begin(slices)
        self._tokens = self._tokens[self._step.outputs]
        return to_host(self.model.logits(self._ops, self._finish(-1, last)))

    def embed(self, table: Weight, part: int = 0) -> Tensor:
        parts = table.rows // self._config.vocab_size
        return self._floats[table.parts][self._tokens * parts + part]

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        config, layer = self._config, attention.layer
        spec = config.kv_spec(layer)
        if attention.bias:
            qkv = self.add_bias(qkv, attention.bias)
        counts = [config.heads, *[spec.heads] * 2 * config.stores_kv(layer)]
        heads = [*qkv.unflatten(1, (-1, spec.head_size)).split(counts, dim=1)]
        if attention.qk_norm:
            weights = self._floats[attention.qk_norm.parts]
            heads[: len(weights)] = [self._normed(heads[i]) * w for i, w in enumerate(weights)]
        if attention.has_value_norm:
            heads[2] = self._normed(heads[2])
        if (rope_cache := self._rope_caches[layer]) is not None:
            cosine, sine = rope_cache[self._step.rope_rows, None].chunk(2, dim=-1)
            heads[:2] = (_rotated(each, cosine, sine) for each in heads[:2])
        sinks = attention.sinks and self._floats[attention.sinks.parts][0]
        scoring = Scoring(config.attention_scale, config.attention_softcap, sinks)
        return self._step(layer, heads[0], heads[1:], scoring).flatten(1)

    def attend_latent(self, queries: Tensor, latents: Tensor, latent: Latent) -> Tensor:
        config, rope_cache = self._config, self._rope_caches[latent.layer]
        spec = config.latent
        assert spec and rope_cache is not None
        plain, to_turn = queries.unflatten(1, (config.heads, -1)).tensor_split([spec.nope_size], 2)
        own, key = latents[:, None].tensor_split([spec.rank], 2)
        turned = torch.cat([to_turn, key], 1)
        if spec.is_interleaved:
            turned = turned.unflatten(2, (-1, 2)).mT.flatten(2)
        turned = _rotated(turned, *rope_cache[self._step.rope_rows, None].chunk(2, dim=-1))
        absorbed = torch.cat([self._by_head(plain, latent.key_up), turned[:, :-1]], 2)
        cached = torch.cat([self._weighted_norm(own, latent.norm, spec.epsilon), turned[:, -1:]], 2)
        mixed = self._step(latent.layer, absorbed, [cached], Scoring(config.attention_scale))
        return self._by_head(mixed[..., : spec.rank], latent.value_up).flatten(1)

    def delta_rule(self, inputs: Tensor, rule: DeltaRule) -> Tensor:
        config, (group, place) = self._config, self._config.kv_places[rule.layer]
        assert config.state
        conv, decay, norm = (self._floats[w.parts] for w in (rule.conv, rule.decay, rule.norm))
        weights, cache = DeltaWeights(conv, decay, norm, config.norm_epsilon), self.caches[group].kv
        return delta_rule(inputs, config.state, weights, cache[0, place], self._step.slices, group)

    def layer_norm(self, x: Tensor, norm: Weight) -> Tensor:
        weight, bias = self._floats[norm.parts]
        return functional.layer_norm(x, weight.shape, weight, bias, self._config.norm_epsilon)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._tokens = self._kept(self._tokens)
        return self._kept(x)

    def _finish(self, layer: int, output: FfnOutput) -> Tensor:
        x = self.to_device(output.rows)
        mixed = x if output.mixed is None else self.to_device(output.mixed)
        return self.model.ffns[layer].finish(self._ops, x, mixed)

    def _kept(self, rows: Tensor) -> Tensor:
        return rows[self._step.outputs]

    def _begin(self, slices: Sequence[Slice]) -> None:
        self._serve(PagedAttention(self._config, self.caches, slices))

    def _serve(self, step: Any) -> None:
        torch.set_num_threads(self.cores)
        self._step, self._tokens = step, step.tokens


def _rotated(heads: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    pairs = cosine.shape[-1]
    a, b, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], dim=-1)
