"""Runs steps on fake tensors, and compiles every kernel that they launch, as it is launched.

python tests/support/ahead_of_time.py [--all] CAPABILITY ...

Each card compiles a few of the pairs of a weight format and a kernel, or with --all, every pair.
Without --all, only the card with the least shared memory compiles `OTHER_HEADS`.
"""

import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from twinpool.checkpoint.caches import KvSpec, LatentSpec, StateSpec
from twinpool.checkpoint.config import Glu, ModelConfig
from twinpool.engine.backends.base import Capacity
from twinpool.engine.backends.cuda import weights
from twinpool.engine.backends.cuda.inputs import Shape
from twinpool.engine.backends.cuda.step import FixedStep
from twinpool.engine.backends.on_torch import device_caches
from twinpool.engine.backends.storage import Storage
from twinpool.kernels.gpu import launch, matmul, routing, rowwise
from twinpool.kernels.gpu.layout import Layout
from twinpool.kernels.gpu.packed import Packed
from weight_formats import OURS, STORED

DENSE = ModelConfig(1, 4096, 14336, 32, 8, 128, 128256, 1024, 1e-6, 1e6, family="qwen2")
EXPERTS = replace(DENSE, family="qwen3_moe", intermediate_size=768, experts=2, top_k=2)
WINDOWED = replace(DENSE, layers=2, windows=(128, 0))
GEMMA = replace(WINDOWED, family="gemma4_text", heads=8, kv_heads=4, head_size=256)
GEMMA = replace(GEMMA, global_kv=KvSpec(2, 512, 0), glu=Glu(1.596, 0.0714), logits_softcap=30)
SINKS = replace(WINDOWED, family="gpt_oss", head_size=64, experts=2, glu=Glu(1.702, 0, 7, 1))
LATENT = replace(DENSE, family="deepseek_v3", kv_heads=1, head_size=576, attention_scale=0.07)
LATENT = replace(LATENT, latent=LatentSpec(512, 1536, 128, 64, 128, is_interleaved=True))
HYBRID = replace(DENSE, layers=2, family="qwen3_5_text", heads=16, kv_heads=4, head_size=256)
HYBRID = replace(HYBRID, state=StateSpec(16, 128, 2, 128, 4), state_layers=(0,))
ONE, SOME, PROMPT = Shape(1, 1, False), Shape(64, 64, False), Shape(512, 1, True)
STEPS = [
    (DENSE, Storage("cuda", "int4"), [ONE, SOME, PROMPT]),
    (EXPERTS, Storage("cuda", "bfloat16"), [ONE, SOME]),
    (EXPERTS, Storage("cuda", "int8"), [ONE]),
    (DENSE, Storage("cuda", "float32"), [PROMPT]),
    (DENSE, Storage("cuda", "int4", kv_precision="int8"), [PROMPT]),
]
OTHER_HEADS = [
    (each, Storage("cuda", "bfloat16"), [ONE, PROMPT]) for each in (GEMMA, SINKS, LATENT, HYBRID)
]
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
CARD = torch.device("meta")  # A CPU build of torch cannot slice a fake CUDA tensor.


class Empty:
    def read(self, weight, dtype):
        return torch.empty(weight.rows, weight.columns, dtype=dtype)

    def slabs(self, weight):
        yield self.read(weight, None)


def source_of(kernel, arguments):
    signature, constants, aligned = {}, {}, []
    for at, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if isinstance(value, torch.Tensor):
            assert value.device == CARD and value.stride(-1) == 1, f"{parameter.name} of {kernel}"
            signature[parameter.name] = mangle_type(triton.MockTensor(value.dtype))
            aligned.append(at)
        elif parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = {int: "i32", float: "fp32"}[type(value)]
            if type(value) is int and value % 16 == 0 and not parameter.do_not_specialize:
                aligned.append(at)
    return kernel, signature, constants, {(at,): [["tt.divisibility", 16]] for at in aligned}


@contextmanager
def recording(capability, made):
    def record(kernel, *arguments, grid, warmup, PDL, **options):
        source = source_of(kernel, [*arguments, PDL])
        made[repr(source)] = source, options

    launch.card_of.cache_clear()
    card = launch.Card(capability, 132, SHARED_BYTES[capability])
    with patch.object(launch, "_INTERPRETER", card), patch.object(JITFunction, "run", record):
        yield


def run_steps(steps):
    """A fake tensor raises if it is read back, or meets a tensor of another device."""
    for config, storage, shapes in steps:
        with FakeTensorMode(allow_non_fake_inputs=True), patch.object(weights, "_fill"):
            blocks = replace(storage, block_tokens=32 if config.state else 64)
            caches = device_caches(config, blocks, [16, 16], CARD)
            step = FixedStep(config, Empty(), caches, Capacity(512, 64, 1024), storage.precision)
            for shape in shapes:
                step.run(shape)
            assert step.logprobs(range(1), 5).device == CARD


def uses_of(format):
    stack, arrivals = (
        Packed.zeros(Layout(format, 4096, 4096), 2, CARD),
        matmul.arrival_counters(CARD),
    )
    x, edges = torch.empty(512, 4096, dtype=torch.bfloat16, device=CARD), arrivals[:3]
    return [
        *(
            partial(matmul.multiply, x[:rows], [stack[0]], None, arrivals)
            for rows in (1, 32, 64, 512)
        ),
        *(partial(matmul.multiply_groups, x[:rows], [[stack]], edges) for rows in (2, 512)),
        partial(matmul.embed, edges, stack[0], x.dtype),
    ]


def launches(capability, has_all):
    made = {}
    with recording(capability, made):
        has_least = SHARED_BYTES[capability] == min(SHARED_BYTES.values())
        run_steps(STEPS + OTHER_HEADS * (has_all or has_least))
        uses = [use for format in (STORED | OURS).values() for use in uses_of(format)]
        first = 7 * list(SHARED_BYTES).index(capability)
        for use in uses if has_all else uses[first::30]:
            use()
        order = torch.empty(2, 4096, dtype=torch.int32, device=CARD)
        x = torch.empty(8, 4096, dtype=torch.bfloat16, device=CARD)
        rowwise.reorder(x, order[0]), rowwise.reorder(x, order, order[0, :3])
        scores = torch.empty(8, 256, device=CARD)
        routing.route(scores, routing.Rule(8, True, True, 8, 4, 1.0, 2.5), *[scores[0]] * 3)
    return made.values()


def usage(compiled):
    """Its registers, and the bytes of those that spill."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        said = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return tuple(map(int, re.search(rb"REG:(\d+) STACK:(\d+)", said).groups()))


if __name__ == "__main__":
    too_large = []
    for capability in map(int, filter(str.isdigit, sys.argv[1:])):
        for source, options in launches(capability, "--all" in sys.argv):
            compiled = triton.compile(
                ASTSource(*source), GPUTarget("cuda", capability, 32), options
            )
            (registers, spilled), shared = usage(compiled), compiled.metadata.shared
            facts = source[0].__name__, capability, registers, spilled, shared, *source[2].values()
            print(*facts, flush=True)
            if spilled or shared > SHARED_BYTES[capability]:
                too_large.append(facts)
    assert not too_large, too_large
