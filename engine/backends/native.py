"""The `cpu` back end: the model is recorded once on fixed buffers, and C++ replays it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoint.config import ModelConfig
from ...kernels.native import cpu, zeros
from ...kvcache.paged import PagedCache
from ...kvcache.prefix import blocks_for
from ..model import Attention, Weight, decoder, rotary_turns
from .base import Capacity, Logits, Slice

# Floats are [row][width]. Quantised rows are plain bytes.
Buffer = NDArray[Any]


class CpuBackend:
    picks = False

    def __init__(
        self,
        config: ModelConfig,
        weights: dict[Weight, NDArray[Any]],
        cache: PagedCache,
        capacity: Capacity,
        team: cpu.Team,
        isa: str,
    ) -> None:
        self.cache = cache
        self._team = team
        self._program = cpu.Program(
            isa,
            team,
            rows=capacity.rows,
            outputs=capacity.outputs,
            context=capacity.context,
            blocks=cache.keys.shape[2],
            vocabulary=config.vocabulary,
        )
        recorder = _Recorder(self._program, config, weights, cache, capacity)
        self._logits = decoder(recorder, config)

    @property
    def progress(self) -> int:
        return self._team.progress

    @property
    def cores(self) -> int:
        return self._team.free_seats

    def run(self, slices: Sequence[Slice]) -> Logits:
        tokens: list[int] = []
        described: list[int] = []
        tables: list[int] = []
        for part in slices:
            tokens += part.tokens
            described += part.start, len(part.tokens), part.outputs, len(tables)
            tables += part.blocks[: blocks_for(part.end, cpu.BLOCK)]
        self._program.run(tokens, described, tables)
        return self._logits[: sum(part.outputs for part in slices)]


class _Recorder:
    def __init__(
        self,
        program: cpu.Program,
        config: ModelConfig,
        weights: dict[Weight, NDArray[Any]],
        cache: PagedCache,
        capacity: Capacity,
    ) -> None:
        self._program = program
        self._config = config
        self._weights = weights
        self._cache = cache
        self._rows, self._outputs = capacity.rows, capacity.outputs
        self._turns = rotary_turns(config, capacity.context)
        self._spare: defaultdict[tuple[int, ...], list[Buffer]] = defaultdict(list)

    def embed(self, table: Weight) -> Buffer:
        out = self._floats(table.width)
        self._program.embed(self._weights[table], out)
        return out

    def norm(self, x: Buffer, gain: Weight) -> Buffer:
        out = self._quantized(gain.width)
        self._program.norm(x, self._weights[gain][0], self._config.norm_epsilon, out)
        return out

    def linear(self, x: Buffer, matrix: Weight, add_to: Buffer | None = None) -> Buffer:
        if x.dtype == np.float32:
            floats, x = x, self._quantized(matrix.width)
            self._program.quantize(floats, x)
            self._used_up(floats)
        out = self._floats(matrix.rows) if add_to is None else add_to
        self._program.multiply(x, matrix.width, self._weights[matrix], out, add=add_to is not None)
        self._used_up(x)
        return out

    def swiglu(self, gate_up: Buffer) -> Buffer:
        out = self._quantized(gate_up.shape[1] // 2)
        self._program.swiglu(gate_up, out)
        self._used_up(gate_up)
        return out

    def attend(self, qkv: Buffer, attention: Attention) -> Buffer:
        config, layer = self._config, attention.layer
        if attention.bias:
            self._program.add(qkv, self._weights[attention.bias].reshape(-1))
        if attention.gains:
            gains = self._weights[attention.gains]
            self._program.norm_heads(qkv, config.heads, config.kv_heads, gains, config.norm_epsilon)
        out = self._floats(config.heads * config.head_size)
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        self._program.attend(qkv, self._turns, keys, values, attention.window, out)
        self._used_up(qkv)
        return out

    def keep_outputs(self, x: Buffer) -> Buffer:
        self._program.keep_outputs(x)
        self._rows = min(self._rows, self._outputs)
        return x

    def _floats(self, width: int) -> Buffer:
        return self._buffer((self._rows, width), np.float32)

    def _quantized(self, width: int) -> Buffer:
        groups = self._rows * -(-width // cpu.GROUP)
        return self._buffer((groups * cpu.INPUT_GROUP_BYTES,), np.uint8)

    def _buffer(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Buffer:
        return self._spare[shape].pop() if self._spare[shape] else zeros(shape, dtype)

    def _used_up(self, buffer: Buffer) -> None:
        self._spare[buffer.shape].append(buffer)
