"""Runs steps on fake tensors, and compiles every kernel that they launch, as it is launched.

python tests/support/ahead_of_time.py CAPABILITY ...
"""

import re
import subprocess
import sys
from dataclasses import replace
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.base import Capacity
from twinpool.engine.backends.cuda import weights
from twinpool.engine.backends.cuda.inputs import Shape
from twinpool.engine.backends.cuda.step import FixedStep
from twinpool.engine.backends.storage import Storage
from twinpool.kernels.gpu import launch
from twinpool.kvcache.device import DeviceCache

DENSE = ModelConfig(1, 4096, 14336, 32, 8, 128, 128256, 1024, 1e-6, 1e6, family="qwen2")
EXPERTS = replace(DENSE, family="qwen3_moe", intermediate_size=768, experts=2, top_k=2)
ONE, SOME, PROMPT = Shape(1, 1, False), Shape(64, 64, False), Shape(512, 1, True)
STEPS = [
    (DENSE, Storage("cuda", "int4"), [ONE, SOME, PROMPT]),
    (EXPERTS, Storage("cuda", "bfloat16"), [ONE, SOME]),
    (EXPERTS, Storage("cuda", "int8"), [ONE]),
    (DENSE, Storage("cuda", "float32"), [PROMPT]),
    (DENSE, Storage("cuda", "int4", kv_precision="int8"), [PROMPT]),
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


def launches(capability, steps=STEPS):
    """A fake tensor raises if it is read back, or meets a tensor of another device."""
    made = {}

    def record(kernel, *arguments, grid, warmup, PDL, **options):
        source = source_of(kernel, [*arguments, PDL])
        made[repr(source)] = source, options

    launch.card_of.cache_clear()
    card = launch.Card(capability, 132, SHARED_BYTES[capability])
    with (
        patch.object(launch, "_INTERPRETER", card),
        patch.object(JITFunction, "run", record),
        patch.object(weights, "_fill", lambda *_: None),
    ):
        for config, storage, shapes in steps:
            with FakeTensorMode(allow_non_fake_inputs=True):
                cache = DeviceCache(storage.kv_format(config), 16, 64, CARD, storage.dtype)
                step = FixedStep(config, Empty(), cache, Capacity(512, 64, 1024), storage.precision)
                for shape in shapes:
                    step.run(shape)
                assert step.logprobs(range(1), 5).device == CARD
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
    for capability in map(int, sys.argv[1:]):
        for source, options in launches(capability):
            compiled = triton.compile(
                ASTSource(*source), GPUTarget("cuda", capability, 32), options
            )
            (registers, spilled), shared = usage(compiled), compiled.metadata.shared
            facts = source[0].__name__, capability, registers, spilled, shared, *source[2].values()
            print(*facts, flush=True)
            if spilled or shared > SHARED_BYTES[capability]:
                too_large.append(facts)
    assert not too_large, too_large
