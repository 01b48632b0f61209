"""One step on a GPU, from one buffer of inputs to buffers of outputs, with no word to the host.

So it can be captured as a CUDA graph. Under Triton's interpreter it also runs on a CPU.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...checkpoint.config import ModelConfig
from ...kernels import gpu
from ...kvcache.device import DeviceCache
from ...kvcache.prefix import blocks_for
from ..models.layers import FeedForward
from ..models.ops import Attention, Weight
from ..models.rope import rope_cache
from .base import CHOICES, Capacity, FfnInput, Groups, Rows, Slice, Source
from .eager import EagerOps, WrapOps

LAST_PICK = -1  # As a token: the one that the step before picked in this row.


@dataclass(frozen=True)
class Shape:
    rows: int
    tiles: int
    outputs: int


class GpuOps(EagerOps):
    """The operations that need no KV, with our kernels where torch has none."""

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        weights: Iterable[Weight],
        like: Tensor,
        int8: bool,
    ) -> None:
        self._is_int8 = int8
        self._int8: dict[Weight, gpu.Int8] = {}
        super().__init__(config, source, weights, like)

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        with self.on_device():
            self.progress += 1
            return super().run_ffn(layer, groups, rows)

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._like.device) if self._like.is_cuda else nullcontext()

    def norm(self, x: Tensor, weight: Weight) -> Tensor:
        return gpu.norm(x, self._floats[weight.parts], self._config.norm_epsilon)

    def linear(self, x: Tensor, matrix: Weight, add_to: Tensor | None = None) -> Tensor:
        if self._is_int8:
            return gpu.multiply(x, self._int8[matrix], add_to)
        weights = self._floats[matrix.parts].T
        return x @ weights if add_to is None else add_to.addmm_(x, weights)

    def _hold(self, weight: Weight, source: Source) -> None:
        if self._is_int8 and weight.use == "matrix":
            plain = source.read(weight, self._like.dtype)
            self._int8[weight] = gpu.Int8.of(plain, self._like.device)
        else:
            super()._hold(weight, source)


class FixedStep(GpuOps):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        cache: DeviceCache,
        capacity: Capacity,
        int8: bool,
        wrap: WrapOps = lambda ops: ops,
    ) -> None:
        super().__init__(config, source, (), cache.kv, int8)
        self._cache, self.ops, device = cache, wrap(self), cache.kv.device
        # A layer's experts lie together, so that one launch serves whichever are picked.
        self._stacks: list[list[Tensor | gpu.Int8]] = []
        for ffn in self.model.ffns if config.experts > 1 else ():
            kinds = [mlp.gate_up for mlp in ffn.experts], [mlp.down for mlp in ffn.experts]
            self._stacks.append([self._stacked(matrices, source) for matrices in kinds])
        for weight in self.model.weights():
            if weight not in self._int8:
                self._hold(weight, source)
        self._rope_cache = torch.from_numpy(rope_cache(config, capacity.context)).to(device)
        self.mixed_rows = torch.zeros(config.experts, dtype=torch.int64, device=device)

        rows, outputs = capacity.rows, capacity.outputs
        sizes = {
            "tokens": rows,
            "positions": rows,
            "slots": rows,
            "outputs": outputs,
            "sampling": outputs * gpu.SAMPLING_FIELDS,
            "tiles": rows * gpu.TILE_FIELDS,
            # Last, since only its start is in use. Each sequence could want an output.
            "tables": outputs * blocks_for(capacity.context, cache.block_tokens),
        }
        *starts, end = accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self.inputs = torch.zeros(end, dtype=torch.int32, device=device)
        self.logits = torch.zeros(outputs, config.vocab_size, device=device)
        self.choices = min(CHOICES, config.vocab_size)
        # [output][tokens, scores][choice]. float32 holds any token id exactly.
        self.ranked = torch.zeros(outputs, 2, self.choices, device=device)

    def exact_shape(self, slices: Sequence[Slice]) -> Shape:
        rows = sum(len(part.tokens) for part in slices)
        tiles = sum(-(-len(part.tokens) // self._tile_queries(rows)) for part in slices)
        return Shape(rows, tiles, max(1, sum(part.outputs for part in slices)))

    def describe(self, slices: Sequence[Slice], shape: Shape, inputs: NDArray[np.int32]) -> int:
        """Fill a host copy of `inputs`, and return how much of it matters."""
        at = {name: inputs[start:] for name, start in self._starts.items()}
        inputs[: self._starts["tables"]] = 0
        at["slots"][: shape.rows] = at["outputs"][: shape.outputs] = -1  # Padding.
        size, queries = self._cache.block_tokens, self._tile_queries(shape.rows)
        sampling = at["sampling"][: shape.outputs * gpu.SAMPLING_FIELDS].reshape(shape.outputs, -1)
        tiles: list[int] = []
        row = output = table = 0
        for part in slices:
            count, blocks = len(part.tokens), part.blocks[: blocks_for(part.end, size)]
            rows, positions = slice(row, row + count), np.arange(part.start, part.end)
            at["tables"][table : table + len(blocks)] = blocks
            at["tokens"][rows], at["positions"][rows] = part.tokens, positions
            at["slots"][rows] = at["tables"][table + positions // size] * size + positions % size
            wanted = range(rows.stop - part.outputs, rows.stop)
            at["outputs"][output : output + part.outputs] = wanted
            for first in range(0, count, queries):
                tiles += row + first, min(queries, count - first), part.start + first, table
            for fields, params in zip(sampling[output:], part.sampling_params, strict=False):
                fields.view(np.float32)[:3] = params.temperature, params.top_p, params.min_p
                fields.view(np.uint32)[3:] = params.top_k, params.key % 2**32, params.key >> 32
            row, output, table = rows.stop, output + part.outputs, table + len(blocks)
        at["tiles"][: len(tiles)] = tiles
        return self._starts["tables"] + table

    def run(self, shape: Shape) -> None:
        self._shape, self._live = shape, self._input("slots", shape.rows)
        logits = self.logits[: shape.outputs].copy_(self.model.forward(self.ops))
        scores = gpu.score(logits, self._input("sampling", shape.outputs * gpu.SAMPLING_FIELDS))
        best, tokens = scores.topk(self.choices)
        tokens[:, 0] = scores.argmax(-1)  # Of equals it takes the first, as the CPU does.
        self.ranked[: shape.outputs].copy_(torch.stack([tokens.float(), best], dim=1))

    def attend_layer(self, shape: Shape, outputs: int, layer: int, rows: Rows | None) -> FfnInput:
        self._shape, config = shape, self._config
        x = self.ops.embed(self.model.embeddings) if rows is None else self.to_device(rows)
        x = self.model.attend(self.ops, layer, x)
        return self.ffn_input(x[:outputs] if layer == config.layers - 1 else x, layer)

    def embed(self, table: Weight) -> Tensor:
        tokens = self._input("tokens", self._shape.rows)
        if len(tokens) <= len(self.ranked):
            picks = self.ranked[: len(tokens), 0, 0].int()
            tokens = torch.where(tokens == LAST_PICK, picks, tokens)
        return functional.embedding(tokens, self._floats[table.parts])

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache, shape = self._cache, self._shape
        keys, values = cache.keys[attention.layer], cache.values[attention.layer]
        bias, qk_norm = (
            self._floats[w.parts] if w else None for w in (attention.bias, attention.qk_norm)
        )
        places = self._input("positions", shape.rows), self._input("slots", shape.rows)
        gpu.store_kv(
            qkv, bias, qk_norm, self._config.norm_epsilon, self._rope_cache, *places, keys, values
        )
        tiles = self._input("tiles", shape.tiles * gpu.TILE_FIELDS)
        tables, tiling = self.inputs[self._starts["tables"] :], self._tiling(shape.rows)
        return gpu.attend(
            qkv, keys, values, tiles, tables, cache.block_tokens, attention.window, tiling
        )

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._live = self._input("outputs", self._shape.outputs)
        return x.index_select(0, self._live.clamp(min=0))

    def _mix(self, h: Tensor, ffn: FeedForward, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Rows are sorted by expert on the device. Padding goes last, to none."""
        experts, (gate_up, down) = self._config.experts, self._stacks[ffn.layer]
        topk_ids, order = topk_ids.where(self._live[:, None] >= 0, experts).flatten().sort()
        edges = torch.searchsorted(topk_ids, torch.arange(experts + 1, device=h.device)).int()
        self.mixed_rows += edges.diff()
        inner = gpu.multiply_groups(h[order // self._config.top_k], gate_up, edges)
        output = gpu.multiply_groups(self.swiglu(inner), down, edges)
        output = torch.empty_like(output).index_copy_(0, order, output)
        output = output.unflatten(0, topk_weights.shape)
        return (output * topk_weights[..., None]).sum(1).to(h.dtype)

    def _stacked(self, matrices: Sequence[Weight], source: Source) -> Tensor | gpu.Int8:
        """Each matrix is then held as a view of the stack."""
        for matrix in matrices:
            self._hold(matrix, source)
        if not self._is_int8:
            stack = torch.stack([self._floats[matrix.parts] for matrix in matrices])
            self._floats |= zip((matrix.parts for matrix in matrices), stack, strict=True)
            return stack
        weights = torch.stack([self._int8[matrix].weights for matrix in matrices])
        scales = torch.stack([self._int8[matrix].scales for matrix in matrices])
        self._int8 |= zip(matrices, map(gpu.Int8, weights, scales), strict=True)
        return gpu.Int8(weights, scales)

    def _input(self, name: str, size: int) -> Tensor:
        return self.inputs[self._starts[name] : self._starts[name] + size]

    def _tiling(self, rows: int) -> gpu.Tiling:
        return gpu.Tiling.of(rows, self._config.heads, self._config.kv_heads)

    def _tile_queries(self, rows: int) -> int:
        return self._tiling(rows).lanes // (self._config.heads // self._config.kv_heads)
