"""The cuda back end on a GPU: whether it agrees with the reference, and how fast it is.

python scripts/benchmarks/gpu.py check | speed [--device cuda:0] [--model 1.7b|8b]

It needs torch, Triton and numpy, and neither an installed twinpool nor a download: the weights are
random. With TRITON_INTERPRET=1 and `--device cpu`, both run on a small model, as a rehearsal.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from types import ModuleType

import torch

# The checkout's folders, as the package. Nothing below needs the C++ extension.
sys.modules["twinpool"] = ModuleType("twinpool")
sys.modules["twinpool"].__path__ = [str(Path(__file__).parents[2])]

from twinpool.checkpoint.config import ModelConfig  # noqa: E402
from twinpool.engine.backends import trial  # noqa: E402
from twinpool.engine.backends.base import Capacity, SamplingParams, Slice  # noqa: E402
from twinpool.engine.backends.cuda import CudaBackend  # noqa: E402
from twinpool.engine.models import build_model  # noqa: E402
from twinpool.kvcache.device import DeviceCache  # noqa: E402
from twinpool.kvcache.layout import KvFormat, Region  # noqa: E402
from twinpool.kvcache.prefix import blocks_for  # noqa: E402

MODELS = {
    "small": ModelConfig(1, 64, 64, 2, 1, 16, 64, 8192, 1e-5, 1e4),
    "1.7b": ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 1.3e5),
    "8b": ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 8192, 1e-5, 5e5),
}
BUILDS = {
    "SmolLM2": MODELS["1.7b"],
    "Llama 3": MODELS["8b"],
    "Mistral": replace(MODELS["8b"], windows=(1,)),
    "Qwen2": replace(MODELS["8b"], heads=28, kv_heads=4, family="qwen2"),
    "Qwen3": replace(MODELS["8b"], heads=16, family="qwen3"),
    "Mixtral": replace(MODELS["8b"], family="mixtral", experts=8, top_k=2),
    "odd sizes": replace(MODELS["small"], hidden_size=100, heads=2, head_size=48, windows=(1,)),
}
BLOCK_TOKENS = 64


def backend_for(
    config: ModelConfig, precision: str, device: torch.device, capacity: Capacity, blocks: int
) -> CudaBackend:
    narrow = "bfloat16" if device.type == "cuda" else "float16"  # The interpreter lacks the first.
    dtype = precision if precision == "float32" else narrow
    kv = KvFormat(dtype, config.layers, config.kv_heads, config.head_size)
    cache = DeviceCache(kv, blocks, BLOCK_TOKENS, device)
    return CudaBackend(config, trial.RandomWeights(), cache, capacity, precision == "int8")


def decode(
    backend: CudaBackend, tables: list[list[int]], start: int, steps: int
) -> list[list[int]]:
    """Each step's sampled tokens. They are the next step's input, as in an engine."""
    sampled = [[1] * len(tables)]
    for position in range(start, start + steps):
        slices = []
        for i, (token, table) in enumerate(zip(sampled[-1], tables, strict=True)):
            params = SamplingParams(0.7, 20, 0.95, 0, seed=1, sample=i, position=position + 1)
            slices.append(Slice(position, [token], 1, table, (params,)))
        sampled.append([ranked[0][0] for ranked in backend.run(slices)])
    return sampled[1:]


def runs_ahead_and_moves_kv(backend: CudaBackend) -> bool:
    """KV that went out and came back into another block must give the same tokens."""
    first = decode(backend, [[0]], 0, 12)
    kv = backend.cache.format
    region = Region(range(kv.layers), range(kv.heads), range(12))
    backend.cache.write([1], region, backend.cache.read([0], region))
    again = decode(backend, [[2]], 0, 1)
    same = decode(backend, [[0]], 12, 6) == decode(backend, [[1]], 12, 6)
    return same and again == first[:1] and backend.steps_ahead > 8


def check(device: torch.device) -> bool:
    agreed = True
    for name, build in BUILDS.items() if device.type == "cuda" else list(BUILDS.items())[-1:]:
        for precision in ("float32", "bfloat16", "int8")[2 * (device.type == "cpu") :]:
            small = trial.miniature(build, device.type == "cuda")
            blocks = trial.blocks_needed(BLOCK_TOKENS)
            backend = backend_for(small, precision, device, trial.CAPACITY, blocks)
            error = trial.disagreement(backend, small, device)
            bar = 1e-3 if precision == "float32" else trial.TOLERANCE
            agrees = error < bar and runs_ahead_and_moves_kv(backend)
            print(f"{name:10} {precision:9} error {error:.1e}  {'agrees' if agrees else 'DIFFERS'}")
            agreed &= agrees
    return agreed


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6 if device.type == "cuda" else 2):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return median(times[1:])


def limits(device: torch.device, scale: int) -> tuple[float, float]:
    """Bytes that the device reads in a second, and multiply-adds that it does."""
    memory = torch.ones(scale**2 * 4, device=device)
    square = torch.randn(scale, scale, device=device).bfloat16()
    bandwidth = memory.nbytes / seconds_of(memory.sum, device)
    return bandwidth, scale**3 / seconds_of(lambda: square @ square, device)


def speed(device: torch.device, config: ModelConfig) -> None:
    on_gpu = device.type == "cuda"
    bandwidth, arithmetic = limits(device, 8192 if on_gpu else 64)
    print(f"The device reads {bandwidth / 1e9:.0f} GB/s, and does {arithmetic / 1e12:.1f} TMAC/s.")
    chunk, context, steps, most = (2048, 512, 48, 16) if on_gpu else (16, 8, 1, 2)
    weights = sum(w.rows * w.columns for w in build_model(config).weights() if w.use == "matrix")
    each = blocks_for(context + steps, BLOCK_TOKENS)
    blocks = max(most * each, blocks_for(chunk, BLOCK_TOKENS))
    tables = [list(range(i * each, (i + 1) * each)) for i in range(most)]
    prompt = [Slice(0, [1] * chunk, 1, list(range(blocks)), (SamplingParams(0, 0, 1, 0),))]

    def measure(precision: str, weight_bytes: float) -> None:
        backend = backend_for(config, precision, device, Capacity(chunk, most, chunk), blocks)
        for count in 1, most:
            action = partial(decode, backend, tables[:count], context, steps)
            step = seconds_of(action, device) / steps
            read = weights * weight_bytes + count * context * backend.cache.format.token_bytes
            print(
                f"{precision}, {count} decoding: {1000 * step:.2f} ms a step, "
                f"{read / step / bandwidth:.0%} of the bandwidth"
            )
        rate = chunk / seconds_of(lambda: backend.run(prompt), device)
        share = rate * (weights - config.vocab_size * config.hidden_size) / arithmetic
        print(
            f"{precision}, a prompt of {chunk}: {rate:.0f} tokens/s, {share:.0%} of the arithmetic"
        )

    measure("bfloat16", 2)
    measure("int8", 66 / 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["check", "speed"])
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--model", choices=MODELS)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    print(torch.cuda.get_device_name(options.device) if on_gpu else "A rehearsal, on the CPU.")
    if options.command == "speed":
        speed(options.device, MODELS[options.model or ("1.7b" if on_gpu else "small")])
    elif not check(options.device):
        sys.exit(1)


if __name__ == "__main__":
    main()
