"""One step on a GPU, from one buffer of inputs to buffers of outputs, with no word to the host.

So it can be captured as a CUDA graph. Under Triton's interpreter it also runs on a CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ....checkpoint.config import ModelConfig
from ....kernels.gpu import matmul, rowwise, sampling
from ....kernels.gpu.attention import Paged, paged_attention
from ....kernels.gpu.launch import card_of
from ....kernels.gpu.tiling import Tiling
from ....kvcache.device import DeviceCache
from ...models.layers import FeedForward
from ...models.ops import Attention, Weight
from ...models.rope import rope_cache
from ...quantization.source import Source
from ..base import CHOICES, Capacity
from ..eager import WrapOps
from .inputs import Layout, Shape
from .ops import GpuOps
from .weights import pack_stack


def tiling_for(config: ModelConfig, cache: DeviceCache) -> Tiling:
    head_bytes = config.head_size * cache.like.element_size()
    return Tiling.of(config.heads, config.kv_heads, head_bytes, card_of(cache.kv.device))


class FixedStep(GpuOps):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        precision: str,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        super().__init__(config, source, (), cache.like, precision)
        self._cache, self.ops, device = cache, wrap(self), cache.kv.device
        # A layer's experts lie together, so that one launch serves whichever are picked.
        self._stacks: list[list[matmul.Stack]] = []
        for ffn in self.model.ffns if config.experts > 1 else ():
            kinds = [mlp.gate_up for mlp in ffn.experts], [mlp.down for mlp in ffn.experts]
            self._stacks.append([self._stacked(matrices, source) for matrices in kinds])
        for weight in self.model.weights():
            self._hold(weight, source)
        self._rope_cache = torch.from_numpy(rope_cache(config, capacity.context)).to(device)
        self._tiling = tiling_for(config, cache)
        self.layout = Layout(capacity, cache.block_tokens, self._tiling)
        self.inputs = torch.zeros(self.layout.size, dtype=torch.int32, device=device)
        self.hidden = cache.like.new_zeros(capacity.rows, config.hidden_size)  # Between layers.
        self.mixed_rows = torch.zeros(config.experts, dtype=torch.int64, device=device)
        choices = min(CHOICES, config.vocab_size)
        self.sampler = sampling.Sampler(capacity.outputs, config.vocab_size, choices, device)

    def run(self, shape: Shape) -> None:
        self._shape, self._live = shape, self._input("slots", shape.rows)
        logits = self.model.forward(self.ops)
        self.sampler.run(logits, self._live, self._records(shape.outputs), self.inputs)

    def attend_layer(self, shape: Shape, layer: int) -> None:
        """From `hidden` to `hidden`."""
        self._shape = shape
        x = self.hidden[: shape.rows] if layer else self.model.embed(self.ops)
        x = self.model.attend(self.ops, layer, x)
        self.hidden[: len(x)] = x

    def logprobs(self, span: range, count: int) -> Tensor:
        """For each: its token's logprob and rank, the likeliest tokens, and their logprobs."""
        outputs, count = slice(span.start, span.stop), min(count, self._config.vocab_size)
        known = self._records(outputs.stop)[outputs, sampling.KNOWN_TOKEN.value, None]
        tokens = known.where(known >= 0, self.sampler.ranked[outputs, 0, :1]).long()
        logprobs = self.sampler.logits[outputs].log_softmax(-1)
        own, (best, likeliest) = logprobs.gather(1, tokens), logprobs.topk(count)
        ranks = 1 + (logprobs > own).sum(1, keepdim=True, dtype=torch.int32)
        return torch.cat([own, ranks, likeliest, best], 1)

    def embed(self, table: Weight) -> Tensor:
        tokens = self._input("tokens", self._shape.rows)
        picks = self.sampler.ranked[:, 0, 0].index_select(0, (-1 - tokens).clamp(min=0))
        tokens = tokens.where(tokens >= 0, picks.int())
        if self._segments(table):
            (packed,) = self._packed[self._recipe.holder(table)]
            return matmul.embed(tokens, packed, self._like.dtype)
        return functional.embedding(tokens, self._floats[table.parts])

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache, config, shape = self._cache, self._config, self._shape
        keys, values = cache.keys[attention.layer], cache.values[attention.layer]
        bias, qk_norm = (
            self._floats[w.parts] if w else None for w in (attention.bias, attention.qk_norm)
        )
        places = self._input("positions", shape.rows), self._input("slots", shape.rows)
        rope_cache = self._rope_cache if attention.has_rope else None
        rowwise.store_kv(
            qkv,
            config.head_size,
            bias,
            qk_norm,
            config.norm_epsilon,
            rope_cache,
            *places,
            keys,
            values,
        )
        query = qkv.unflatten(1, (-1, config.head_size))[:, : config.heads]
        plan = self.inputs[self.layout.starts["plan"] :]
        paged = Paged(self._tiling, plan, self.inputs, cache.block_tokens, shape.prefills)
        return paged_attention(
            query, keys, values, paged, attention.window, attention.scale
        ).flatten(1)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._live = self._input("outputs", self._shape.outputs)
        return x.index_select(0, self._live.clamp(min=0))

    def feed_forward(self, x: Tensor, ffn: FeedForward) -> Tensor:
        if ffn.gate:
            return super().feed_forward(x, ffn)
        return ffn.experts[0].forward(self, self.norm(x, ffn.norm), add_to=x)

    def _mix(self, h: Tensor, ffn: FeedForward, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Rows are sorted by expert on the device. Padding goes last, to none."""
        experts, (gate_up, down) = self._config.experts, self._stacks[ffn.layer]
        topk_ids, order = topk_ids.where(self._live[:, None] >= 0, experts).flatten().sort()
        edges = torch.searchsorted(topk_ids, torch.arange(experts + 1, device=h.device)).int()
        self.mixed_rows += edges.diff()
        inner = matmul.multiply_groups(h[order // self._config.top_k], gate_up, edges)
        output = matmul.multiply_groups(self.swiglu(inner), down, edges, self._swiglu_rotates)
        output = torch.empty_like(output).index_copy_(0, order, output)
        output = output.unflatten(0, topk_weights.shape)
        return (output * topk_weights[..., None]).sum(1).to(h.dtype)

    def _stacked(self, matrices: Sequence[Weight], source: Source) -> matmul.Stack:
        """Each matrix is then held as a view of the stack."""
        if self._segments(matrices[0]):
            runs = pack_stack(source, self._recipe, matrices, self._like.device)
            views = ([each[i] for each in run] for run in runs for i in range(len(run[0].words)))
            self._packed |= zip(matrices, views, strict=True)
            return runs
        for matrix in matrices:
            self._hold(matrix, source)
        stack = torch.stack([self._floats[matrix.parts] for matrix in matrices])
        self._floats |= zip((matrix.parts for matrix in matrices), stack, strict=True)
        return stack

    def _input(self, name: str, size: int) -> Tensor:
        return self.inputs[self.layout.starts[name] :][:size]

    def _records(self, outputs: int) -> Tensor:
        return self._input("sampling", outputs * sampling.FIELDS.value).view(outputs, -1)
