"""Runs steps on fake tensors, and compiles every kernel that they launch, as it is launched.

python tests/support/ahead_of_time.py CAPABILITY ...
"""

import sys
from dataclasses import replace

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends.base import Capacity
from twinpool.engine.backends.fixed import FixedStep, Shape
from twinpool.kernels import gpu
from twinpool.kvcache.device import DeviceCache
from twinpool.kvcache.layout import KvFormat

CONFIG = ModelConfig(1, 1024, 3072, 28, 4, 128, 151936, 1024, 1e-6, 1e6, family="qwen2")
EXPERTS = replace(CONFIG, family="qwen3_moe", experts=4, top_k=2)
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int8: "*i8"}
TYPES |= {int: "i32", float: "fp32"}
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
CARD = torch.device("meta")  # A CPU build of torch cannot slice a fake CUDA tensor.
KERNELS = "_norm", "_multiply", "_multiply_groups", "_store_kv", "_attend", "_merge", "_score"


class Recorder:
    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return self.record

    def record(self, *arguments, **options):
        signature, constants, aligned = {}, {}, []
        for at, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            if isinstance(value, torch.Tensor):
                assert value.device == CARD and value.is_contiguous(), (
                    f"{parameter.name} of {self.kernel}"
                )
                signature[parameter.name] = TYPES[value.dtype]
                aligned.append(at)
            elif parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = TYPES[type(value)]
                if type(value) is int and value % 16 == 0 and not parameter.do_not_specialize:
                    aligned.append(at)
        source = (
            self.kernel,
            signature,
            constants,
            {(at,): [["tt.divisibility", 16]] for at in aligned},
        )
        self.launches[repr(source)] = source, options


class Empty:
    def read(self, weight, dtype):
        return torch.empty(weight.rows, weight.columns, dtype=dtype)


def launches():
    """A fake tensor raises if it is read back, or meets a tensor of another device."""
    made = {}
    for name in KERNELS:
        setattr(gpu, name, Recorder(getattr(gpu, name), made))
    for dtype, int8 in ("bfloat16", False), ("bfloat16", True), ("float32", False):
        with FakeTensorMode(allow_non_fake_inputs=True):
            cache = DeviceCache(KvFormat(dtype, 1, 4, 128), 16, 64, CARD)
            step = FixedStep(CONFIG, Empty(), cache, Capacity(512, 64, 1024), int8)
            for shape in Shape(1, 1, 1), Shape(64, 64, 64), Shape(512, 60, 3):
                step.run(shape)
            assert step.ranked.device == CARD
            step = FixedStep(EXPERTS, Empty(), cache, Capacity(512, 64, 1024), int8)
            for shape in Shape(1, 1, 1), Shape(512, 60, 3):
                step.run(shape)
    assert {source[0].__name__ for source, _ in made.values()} == set(KERNELS)
    return made.values()


if __name__ == "__main__":
    for source, options in launches():
        for capability in map(int, sys.argv[1:]):
            target = GPUTarget("cuda", capability, 32)
            compiled = triton.compile(ASTSource(*source), target, options)
            assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES[capability]
            print(source[0].__name__, capability, compiled.metadata.shared)
