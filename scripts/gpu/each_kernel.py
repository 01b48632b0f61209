"""Each kernel alone, in the shape of an 8B model, against the card's limits and torch's own."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from card import limits, seconds_of
from standalone import BLOCK_TOKENS, FORMATS, MODELS, dtype_on, parse
from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.base import CHOICES, Capacity, Penalties, SamplingParams, Slice
from twinpool.engine.backends.cuda.graphs import Graphs
from twinpool.engine.backends.cuda.inputs import Layout, Shape
from twinpool.engine.backends.cuda.weights import pack, random_rows
from twinpool.kernels.gpu import attention, matmul, rowwise
from twinpool.kernels.gpu.launch import card_of
from twinpool.kernels.gpu.packed import Packed
from twinpool.kernels.gpu.sampling import Sampler
from twinpool.kernels.gpu.tiling import DECODE_QUERIES, Queries, Tiling
from twinpool.kvcache.device import in_int8
from twinpool.kvcache.prefix import blocks_for

_EXPERTS = 16


class Case(NamedTuple):
    name: str
    launches: Sequence[Callable[[], object]]  # Alike, but on other data, or the L2 would hold it.
    bytes: float
    products: float = 0  # Multiply-adds.


class Cases:
    def __init__(self, config: ModelConfig, device: torch.device, copies: int) -> None:
        self._config, self._device, self._copies = config, device, copies
        self._random = partial(torch.randn, dtype=getattr(torch, dtype_on(device)), device=device)
        head_bytes = config.head_size * self._random(1).element_size()
        self._tiling = Tiling.of(config.heads, config.kv_heads, head_bytes, card_of(device))

    def products(self, format: str | None, all_rows: Sequence[int]) -> Iterator[Case]:
        config, arrivals = self._config, matmul.arrival_counters(self._device)
        hidden, inner = config.hidden_size, config.intermediate_size
        qkv = (config.heads + 2 * config.kv_heads) * config.head_size
        shapes = (qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        layer, count = [self._random(shape) for shape in shapes], sum(a * b for a, b in shapes)
        multiply, size, name = functional.linear, 2 * count, "bfloat16 (torch)"
        if format:
            layer = [[self._packed(format, *shape)] for shape in shapes]
            # In a step, the kernel before most products rotates their inputs.
            is_rotated = FORMATS[format].is_rotated
            multiply = partial(
                matmul.multiply, added=None, arrivals=arrivals, is_rotated=is_rotated
            )
            size, name = sum(each.words.nbytes for (each,) in layer), format
        for rows in all_rows:
            inputs = [self._random(rows, width) for _, width in shapes]
            launches = [lambda inputs=inputs: list(map(multiply, inputs, layer))] * self._copies
            yield Case(f"a layer's 4 products, {name}, {rows} rows", launches, size, rows * count)

    def _packed(self, format: str, outputs: int, inputs: int) -> Packed:
        """Its rows repeat, since a CPU draws them."""
        rows = gcd(outputs, 512)
        slabs = [random_rows(FORMATS[format], rows, inputs)] * (outputs // rows)
        return pack([slabs], FORMATS[format], outputs, self._device)[0]

    def experts(self, format: str | None, rows_each: int) -> Iterator[Case]:
        """Of a size that mixtures often have, and each with so many rows."""
        outputs, inputs = self._config.intermediate_size // 8, self._config.hidden_size
        if format:
            one = self._packed(format, outputs, inputs)
            copies = [Packed.zeros(one.layout, _EXPERTS, self._device) for _ in range(self._copies)]
            for packed in copies:
                packed.words.copy_(one.words)
            stacks, size = [[[packed]] for packed in copies], copies[0].words.nbytes
        else:
            stacks = self._random(self._copies, _EXPERTS, outputs, inputs)
            size = stacks[0].nbytes
        x = self._random(_EXPERTS * rows_each, inputs)
        edges = torch.arange(0, len(x) + 1, rows_each, dtype=torch.int32, device=self._device)
        launches = [partial(matmul.multiply_groups, x, stack, edges, True) for stack in stacks]
        name = f"{_EXPERTS} experts, {format or 'bfloat16'}, {rows_each} rows each"
        yield Case(name, launches, size, len(x) * outputs * inputs)

    def attention(
        self, sequences: int, rows: int, context: int, int8: bool = False
    ) -> Iterator[Case]:
        config, blocks = self._config, blocks_for(context, BLOCK_TOKENS)
        heads, kv_heads, dim = config.heads, config.kv_heads, config.head_size
        queries = (Queries(i * rows, rows, context - rows, i * blocks) for i in range(sequences))
        plan = torch.tensor(self._tiling.plan(queries), dtype=torch.int32, device=self._device)
        tables = torch.randperm(sequences * blocks, dtype=torch.int32, device=self._device)
        paged = attention.Paged(self._tiling, plan, tables, BLOCK_TOKENS, rows > DECODE_QUERIES)
        query = self._random(sequences * rows, heads, dim)
        layers = self._random(self._copies, 2, len(tables) * BLOCK_TOKENS, kv_heads, dim)
        layers = [in_int8(kv) for kv in layers] if int8 else layers
        launches = [partial(attention.paged_attention, query, *kv, paged, 0) for kv in layers]
        products = 2 * query.numel() * (context - rows / 2)
        name = f"attention, {sequences} x {rows} rows, context {context}{', int8 KV' * int8}"
        yield (case := Case(name, launches, layers[0].nbytes, products))
        if rows < context or self._device.type != "cuda":
            return
        unpaged = [x.transpose(0, 1)[None] for x in (query, *layers[0])]
        for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
            launch = partial(
                functional.scaled_dot_product_attention, *unpaged, is_causal=True, enable_gqa=True
            )
            with sdpa_kernel(backend), suppress(RuntimeError):  # This torch or card may lack it.
                launch()
                name = f"the same, unpaged, by torch's {backend.name.lower()}"
                yield case._replace(name=name, launches=[launch] * self._copies)

    def rowwise(self, rows: int) -> Iterator[Case]:
        hidden, inner = self._config.hidden_size, self._config.intermediate_size
        xs, weight = self._random(self._copies, rows, hidden), self._random(hidden)
        order = torch.randperm(hidden, dtype=torch.int32, device=self._device)
        for name, kernel in {
            "norm": partial(rowwise.norm, weight=weight, epsilon=1e-5),
            "rotation": rowwise.rotate,
            "act-order's reordering": partial(rowwise.reorder, order=order),
        }.items():
            yield Case(f"{name}, {rows} rows", [partial(kernel, x) for x in xs], 2 * xs[0].nbytes)
        xs = self._random(self._copies, rows, 2 * inner)
        yield Case(
            f"SwiGLU, {rows} rows",
            [partial(rowwise.glu, x, self._config.glu) for x in xs],
            1.5 * xs[0].nbytes,
        )

    def storing_kv(self, rows: int) -> Iterator[Case]:
        heads, kv_heads, dim = self._config.heads, self._config.kv_heads, self._config.head_size
        qkvs = self._random(self._copies, rows, heads + 2 * kv_heads, dim)
        kv, angles = self._random(2, rows, kv_heads, dim), self._random(rows, dim).float()
        at = torch.arange(rows, dtype=torch.int32, device=self._device)
        rest = heads, None, None, False, 1e-5, angles, at, at, *kv
        launches = [partial(rowwise.store_kv, qkv, *rest) for qkv in qkvs]
        yield Case(f"RoPE and storing KV, {rows} rows", launches, 2 * qkvs[0].nbytes)

    def sampling(self, rows: int) -> Iterator[Case]:
        vocabulary, device, context = self._config.vocab_size, self._device, 1024
        sampler, logits = (
            Sampler(rows, vocabulary, CHOICES, device),
            3 * self._random(rows, vocabulary),
        )
        layout = Layout(Capacity(rows, rows, context), BLOCK_TOKENS, [self._tiling])
        history = np.random.default_rng(0).integers(vocabulary, size=context, dtype=np.int32)
        plain = SamplingParams(0.7, 0, 1, 0, position=context)
        for name, params in {
            "greedy": replace(plain, temperature=0),
            "top-p": replace(plain, top_p=0.9),
            "top-k, top-p and a penalty": replace(
                plain, top_k=20, top_p=0.8, penalties=Penalties(1.05, 0, 0, context)
            ),
        }.items():
            part = Slice(0, [0], 1, [[0]], (params,), history=history.tobytes())
            written = np.zeros(layout.size, np.int32)
            layout.write([part] * rows, Shape(rows, rows, False), written)
            inputs = torch.from_numpy(written).to(device)
            outputs, records = (inputs[layout.starts[each] :] for each in ("outputs", "sampling"))
            launches = [partial(sampler.run, logits, outputs, records, inputs)] * self._copies
            yield Case(f"sampling, {name}, {rows} rows", launches, logits.nbytes)


def all_cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cuda":
        cases, all_rows = Cases(MODELS["8b"], device, 8), (1, 32, 256, 4096)
        attentions = (1, 1, 1024), (1, 1, 32768), (32, 1, 4096), (1, 64, 32768), (1, 4096, 4096)
    else:
        cases, all_rows, attentions = Cases(MODELS["small"], device, 1), (1,), [(1, 1, 8)]
    for format in None, "int8", "int6", "int4":
        yield from cases.products(format, all_rows)
    for format in ("Q4_K", "Q6_K", "IQ4_XS", "act-order") if device.type == "cuda" else ("Q4_0",):
        yield from cases.products(format, all_rows[:2])
    for format, rows in product((None, "int4"), all_rows[::2]):
        yield from cases.experts(format, rows)
    for shape in attentions:
        yield from cases.attention(*shape)
    yield from cases.attention(*attentions[len(attentions) // 2], int8=True)
    for rows in sorted({1, all_rows[-1]}):
        yield from cases.rowwise(rows)
        yield from cases.storing_kv(rows)
    for rows in all_rows[:2]:
        yield from cases.sampling(rows)


def seconds_for(case: Case, device: torch.device) -> float:
    """In a CUDA graph, as it runs in a step."""
    replay = partial(Graphs(device).run, case.name, lambda: [launch() for launch in case.launches])
    return seconds_of(replay, device) / len(case.launches)


def main() -> None:
    device = parse(argparse.ArgumentParser(description=__doc__)).device
    bandwidth, arithmetic = limits(device)
    print("| kernel | microseconds | of the bandwidth | of the arithmetic |\n|---|---|---|---|")
    for case in all_cases(device):
        seconds = seconds_for(case, device)
        shares = case.bytes / seconds / bandwidth, case.products / seconds / arithmetic
        print(f"| {case.name} | {1e6 * seconds:.1f} | {shares[0]:.0%} | {shares[1]:.0%} |")


if __name__ == "__main__":
    main()
