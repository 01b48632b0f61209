"""A model's modules with their KV in torch: in floats on any device, or quantised on a GPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....checkpoint.files import Checkpoint
from ....kvcache.device import DeviceCache
from ...quantization.pretrained import PretrainedTensors, empty_model, load_pretrained
from ...quantization.recipe import QUANTIZED, Recipe
from ..attention import PagedAttention
from ..base import Slice
from .backend import StepAttention, TransformersBackend
from .quantized import Product, fill

_TILE_ROWS = 1, 17, 33, 65, 129, 193, 257  # Each count of rows at which another kernel may run.


def device_backend(
    checkpoint: Checkpoint, precision: str, caches: Sequence[DeviceCache], threads: int
) -> TransformersBackend:
    config, like = checkpoint.config, caches[0].like
    if precision in QUANTIZED:
        model = _quantized(checkpoint, Recipe(config, precision), like)
    else:
        model = load_pretrained(checkpoint, like.dtype).to(like.device)

    def with_kernel(slices: Sequence[Slice]) -> StepAttention:
        from ..cuda.paged import KernelAttention  # It needs Triton.

        return KernelAttention(config, caches, slices)

    in_torch = partial(PagedAttention, config, caches)
    backend = TransformersBackend(checkpoint, model, caches, in_torch, threads)
    if like.is_cuda:
        backend.try_attention(with_kernel)
    return backend


def _quantized(checkpoint: Checkpoint, recipe: Recipe, like: Tensor) -> Any:
    from ....kernels.gpu import matmul
    from ..cuda.weights import pack_stack

    source, model = PretrainedTensors(checkpoint), empty_model(checkpoint, like.dtype)
    named = {weight.parts[0][0]: weight for weight in recipe.weights}
    arrivals, compiled = matmul.arrival_counters(like.device), set()

    def product(name: str) -> Product:
        ((stack,),) = pack_stack(source, recipe, [named[name]], like.device)
        may_unpack = named[name].rows != recipe.config.vocab_size

        def multiply(x: Tensor) -> Tensor:
            if not len(x):  # A chunk that wants no logits.
                return x.new_empty(0, named[name].rows)
            with torch.cuda.device_of(x):
                return matmul.multiply(
                    x.contiguous(), [stack[0]], None, arrivals, False, may_unpack
                )

        if like.is_cuda and stack.layout not in compiled:
            compiled.add(stack.layout)
            for rows in _TILE_ROWS:  # A compilation while serving would look like a hung worker.
                multiply(like.new_zeros(rows, named[name].columns))
        return multiply

    def floats(name: str) -> Tensor:
        """A model may keep some vectors in float32."""
        dtype = like.dtype if named[name].use == "table" else torch.float32
        return source.read(named[name], dtype).clone()

    fill(model, floats, product, like)
    return model
