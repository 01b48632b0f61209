"""The `torch` back end: the model in plain float operations. The others are judged against it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from ..model import Attention, Weight, decoder, rotary_turns, weights_of
from .attention import PagedAttention
from .base import Capacity, Logits, Slice, Source


class TorchBackend:
    picks = False

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        threads: int,
    ) -> None:
        self.cache = cache
        self.progress = 0
        self.cores = threads
        self._config = config
        dtype, device = cache.kv.dtype, cache.kv.device
        self._weights: dict[object, Tensor] = {}  # A tied head is the embedding table itself.
        for weight in weights_of(config):
            if weight.parts not in self._weights:
                self._weights[weight.parts] = source.read(weight, dtype).to(device)
        self._turns = torch.from_numpy(rotary_turns(config, capacity.context)).to(device, dtype)

    def run(self, slices: Sequence[Slice]) -> Logits:
        torch.set_num_threads(self.cores)  # A setting of the calling thread.
        self._step = PagedAttention(self.cache, slices)
        with torch.no_grad():
            return decoder(self, self._config).float().cpu().numpy()

    def embed(self, table: Weight) -> Tensor:
        return self._weights[table.parts][self._step.tokens]

    def norm(self, x: Tensor, gain: Weight) -> Tensor:
        return self._normed(x) * self._weights[gain.parts]

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        product = functional.linear(x, self._weights[matrix.parts])
        self.progress += 1
        return product if add_to is None else add_to + product

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        config = self._config
        if attention.bias:
            qkv = qkv + self._weights[attention.bias.parts].flatten()
        heads = qkv.unflatten(1, (-1, config.head_size))
        query, key, value = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if attention.gains:
            gains = self._weights[attention.gains.parts]
            query, key = self._normed(query) * gains[0], self._normed(key) * gains[1]
        cosine, sine = self._turns[self._step.positions, None].chunk(2, dim=-1)

        def turned(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)

        layer, window = attention.layer, attention.window
        return self._step(layer, turned(query), turned(key), value, window).flatten(1)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._step.outputs]

    def _normed(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=self._config.norm_epsilon).to(
            x.dtype
        )
