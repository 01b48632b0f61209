"""The `torch` back end: the model in plain float operations. The others are judged against it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.files import Checkpoint
from ...kvcache.paged import PagedCache
from ...kvcache.prefix import BLOCK_TOKENS, blocks_for
from ..model import Weight, llama, rotary_turns, weights_of
from .base import Capacity, Logits, Slice
from .tensors import Tensors


class TorchBackend:
    def __init__(
        self, checkpoint: Checkpoint, cache: PagedCache, capacity: Capacity, threads: int
    ) -> None:
        self.cache = cache
        self.progress = 0
        self._config = checkpoint.config
        self.cores = threads
        dtype = getattr(torch, cache.format.dtype)
        tensors = Tensors(checkpoint)
        by_parts: dict[object, Tensor] = {}  # A tied head is the embedding table itself.
        for weight in weights_of(self._config):
            if weight.parts not in by_parts:
                by_parts[weight.parts] = tensors.read(weight, dtype)
        self._weights = by_parts
        self._turns = torch.from_numpy(rotary_turns(self._config, capacity.context)).to(dtype)
        # Both are [layer][head][block][token][dim].
        self._keys = torch.from_numpy(cache.keys).view(dtype).transpose(-1, -2)
        self._values = torch.from_numpy(cache.values).view(dtype)
        self._slices: Sequence[Slice] = ()

    def run(self, slices: Sequence[Slice]) -> Logits:
        torch.set_num_threads(self.cores)  # A setting of the calling thread.
        self._slices = slices
        with torch.no_grad():
            return llama(self, self._config).float().numpy()

    def embed(self, table: Weight) -> Tensor:
        return self._weights[table.parts][[token for s in self._slices for token in s.tokens]]

    def norm(self, x: Tensor, gain: Weight) -> Tensor:
        normed = functional.rms_norm(x.float(), [gain.width], eps=self._config.norm_epsilon)
        return normed.to(x.dtype) * self._weights[gain.parts]

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        product = functional.linear(x, self._weights[matrix.parts])
        self.progress += 1
        return product if add_to is None else add_to + product

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        rows = qkv.split([len(s.tokens) for s in self._slices])
        return torch.cat(
            [self._attend(*pair, layer) for pair in zip(rows, self._slices, strict=True)]
        )

    def keep_outputs(self, x: Tensor) -> Tensor:
        rows = x.split([len(s.tokens) for s in self._slices])
        return torch.cat([r[len(r) - s.outputs :] for r, s in zip(rows, self._slices, strict=True)])

    def _attend(self, qkv: Tensor, part: Slice, layer: int) -> Tensor:
        config, end = self._config, part.start + len(part.tokens)
        positions = torch.arange(part.start, end)
        heads = qkv.unflatten(1, (-1, config.head_size)).transpose(0, 1)
        query, key, value = heads.split([config.heads, config.kv_heads, config.kv_heads])
        cosine, sine = self._turns[positions].chunk(2, dim=-1)

        def turned(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)

        blocks = torch.tensor(part.blocks[: blocks_for(end)])

        def with_past(cache: Tensor, new: Tensor) -> Tensor:
            cache[layer][:, blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS] = new
            return cache[layer][:, blocks].flatten(1, 2)[None, :, :end]

        attended = functional.scaled_dot_product_attention(
            turned(query)[None],
            with_past(self._keys, turned(key)),
            with_past(self._values, value),
            attn_mask=torch.arange(end) <= positions[:, None],
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)
