"""Whole steps of the cuda back end, with no server, against the card's limits."""

import argparse
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch

from card import limits, seconds_of
from standalone import BLOCK_TOKENS, MODELS, backend_for, decode, parse
from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.base import Capacity, SamplingParams, Slice
from twinpool.engine.backends.trial import RandomWeights
from twinpool.engine.models import build_model
from twinpool.engine.models.ops import Weight
from twinpool.engine.quantization.recipe import QUANTIZED, Recipe
from twinpool.kvcache.prefix import blocks_for


@dataclass(frozen=True)
class DrawnOn:
    """A CPU would take minutes to draw a large model."""

    device: torch.device

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        noise = torch.randn(weight.rows, weight.columns, dtype=dtype, device=self.device)
        return RandomWeights.scaled(weight, noise)

    def slabs(self, weight: Weight) -> Iterator[torch.Tensor]:
        yield self.read(weight, None)


def measure(config: ModelConfig, precision: str, device: torch.device) -> None:
    bandwidth, arithmetic = limits(device)
    chunk, context, steps, most = (4096, 512, 16, 32) if device.type == "cuda" else (8, 8, 1, 1)
    each, matrices = blocks_for(context + steps, BLOCK_TOKENS), build_model(config).weights()
    matrices = {w: w.rows * w.columns for w in matrices if w.use == "matrix"}
    weight_bytes = 2.0 * sum(matrices.values())
    if precision in QUANTIZED:
        segments = chain.from_iterable(map(Recipe(config, precision).segments, matrices))
        weight_bytes = sum(
            s.weight.rows * s.weight.columns * s.format.bits_per_weight / 8 for s in segments
        )
    blocks = max(most * each, blocks_for(chunk, BLOCK_TOKENS))
    capacity = Capacity(chunk, 128, 2 * chunk)
    backend = backend_for(config, DrawnOn(device), precision, device, capacity, blocks)
    tables = [list(range(i * each, (i + 1) * each)) for i in range(most)]
    backend.caches[0].kv.normal_()
    for count in sorted({1, most}):
        step = seconds_of(partial(decode, backend, tables[:count], context, steps), device) / steps
        read = weight_bytes + count * context * backend.caches[0].format.token_bytes
        share = read / step / bandwidth
        print(f"{precision}, {count} decoding: {1000 * step:.2f} ms, {share:.0%} of the bandwidth")

    tokens, greedy = torch.randint(config.vocab_size, (chunk,)).tolist(), SamplingParams(0, 0, 1, 0)
    prompt = [Slice(0, tokens, 1, [list(range(blocks))], (greedy,))]
    rate = chunk / seconds_of(partial(backend.run, prompt), device)
    share = rate * sum(n for weight, n in matrices.items() if not weight.is_vocabulary) / arithmetic
    print(f"{precision}, a prompt of {chunk}: {rate:.0f} tokens/s, {share:.0%} of the arithmetic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS)
    options = parse(parser)
    device, on_gpu = options.device, options.device.type == "cuda"
    bandwidth, arithmetic = limits(device)
    print(f"It reads {bandwidth / 1e9:.0f} GB/s, and does {2 * arithmetic / 1e12:.0f} TFLOP/s.")
    for precision in ("bfloat16", *QUANTIZED) if on_gpu else ("int4",):
        measure(MODELS[options.model or ("1.7b" if on_gpu else "small")], precision, device)
        gc.collect()  # A back end refers to itself.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
