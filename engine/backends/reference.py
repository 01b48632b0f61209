"""The `torch` back end: the model in plain float operations. The others are judged against it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ..models import build_model
from ..models.ops import Attention, Weight
from ..models.rope import rope_cache
from ..quantization.source import Source
from .attention import PagedAttention
from .base import Capacity, FfnInput, Logits, Rows, Slice
from .eager import EagerOps, WrapOps, to_host


class TorchBackend(EagerOps):
    samples_on_device = False

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        threads: int,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        super().__init__(config, source, build_model(config).weights(), cache.like, threads)
        self.cache, self._ops = cache, wrap(self)
        self._rope_cache = torch.from_numpy(rope_cache(config, capacity.context)).to(cache.like)

    def run(self, slices: Sequence[Slice]) -> Logits:
        self._begin(slices)
        return to_host(self.model.forward(self._ops))

    def attend_layer(self, slices: Sequence[Slice], layer: int, rows: Rows | None) -> FfnInput:
        self._begin(slices)
        x = self.model.embed(self._ops) if rows is None else self.to_device(rows)
        return self.ffn_input(self.model.attend(self._ops, layer, x), layer)

    def finish(self, rows: Rows) -> Logits:
        return to_host(self.model.logits(self._ops, self.to_device(rows)))

    def embed(self, table: Weight) -> Tensor:
        return self._floats[table.parts][self._step.tokens]

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        config = self._config
        if attention.bias:
            qkv = qkv + self._floats[attention.bias.parts].flatten()
        heads = qkv.unflatten(1, (-1, config.head_size))
        query, key, value = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if attention.qk_norm:
            qk_norm = self._floats[attention.qk_norm.parts]
            query, key = self._normed(query) * qk_norm[0], self._normed(key) * qk_norm[1]
        if attention.has_rope:
            cosine, sine = self._rope_cache[self._step.positions, None].chunk(2, dim=-1)
            query, key = _rotated(query, cosine, sine), _rotated(key, cosine, sine)
        layer, window = attention.layer, attention.window
        return self._step(layer, query, key, value, window, attention.scale).flatten(1)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._step.outputs]

    def _begin(self, slices: Sequence[Slice]) -> None:
        torch.set_num_threads(self.cores)
        self._step: Any = PagedAttention(self.cache, slices)


def _rotated(heads: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    a, b = heads.chunk(2, dim=-1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)
