"""compressed-tensors, as llm-compressor writes it.

Its package imports torch, so the config is parsed here, where the router can. Schemes for
activations and for the KV cache are ignored.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, ValidationError, convert
from numpy.typing import NDArray

from .method import SchemeOf, Unsupported, is_table
from .scheme import FLOATS, INTEGERS, WORDS, Module, Scheme, StoredRows, covering_words, pieces

FP8 = "F8_E4M3", "F8_E5M2"
Positive = Annotated[int, Meta(gt=0)]

_PLAIN_FORMATS = "int-quantized", "float-quantized", "naive-quantized"


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Annotated[int, Meta(ge=-1)] | None = None
    block_structure: tuple[Positive, Positive] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Settings(Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


@dataclass(frozen=True, kw_only=True)
class PlainScheme(Scheme):
    """A byte for each weight. Each tensor has a row for each output, or for each block of them."""

    codes_tensor = "weight"

    is_float: bool = False
    block_rows: int = 1  # Outputs that share a scale. Zero is all.
    scales_tensor: str = "weight_scale"

    def shape(self, module: Module) -> tuple[int, int]:
        shape = module.matrix_shape("weight", FP8 if self.is_float else ["I8"])
        self._check_groups(module, *shape)
        return shape

    def read(self, module: Module, rows: range) -> StoredRows:
        scales = self._for_rows(module, self.scales_tensor, rows)
        zero_points = self._zero_points(module, rows) if self.has_zero_points else 0 * scales
        groups = module.integers("weight_g_idx") if module.dtype("weight_g_idx") else None
        if groups is not None and (groups == -1).all():  # As it is before calibration.
            groups = None
        if self.is_float:
            codes = module.floats("weight", slice(rows.start, rows.stop))
            return StoredRows(codes, scales, zero_points, groups)
        middle = 1 << self.bits - 1
        codes = self._levels(module, rows).view(np.uint8) + np.uint8(middle)
        return StoredRows(codes, scales, zero_points + middle, groups)

    def _check_groups(self, module: Module, outputs: int, inputs: int) -> None:
        grid = pieces(outputs, self.block_rows or outputs), self.group_count(inputs)
        # An axis of one is often left out.
        shapes = [grid, *[grid[:1]] * (grid[1] == 1), *[()] * (grid == (1, 1))]
        module.require(self.scales_tensor, FLOATS, *shapes)
        if self.has_zero_points:
            self._check_zero_points(module, shapes)
        if self.is_reordered or module.dtype("weight_g_idx"):
            module.require("weight_g_idx", INTEGERS, (inputs,))

    def _check_zero_points(self, module: Module, shapes: list[tuple[int, ...]]) -> None:
        module.require("weight_zero_point", FP8 if self.is_float else ["I8"], *shapes)

    def _levels(self, module: Module, rows: range) -> NDArray[np.integer]:
        """In int8, with zero in the middle."""
        return module.integers("weight")[rows.start : rows.stop]

    def _zero_points(self, module: Module, rows: range) -> NDArray[np.float32]:
        return self._for_rows(module, "weight_zero_point", rows)

    def _for_rows(self, module: Module, tensor: str, rows: range) -> NDArray[np.float32]:
        """[row][group]"""
        if not self.block_rows or not module.files.shape(f"{module.name}.{tensor}"):
            return module.floats(tensor).reshape(1, 1).repeat(len(rows), axis=0)
        blocks = np.array(rows) // self.block_rows
        values = module.floats(tensor, slice(blocks[0], blocks[-1] + 1))
        return values.reshape(len(values), -1)[blocks - blocks[0]]


@dataclass(frozen=True, kw_only=True)
class PackedScheme(PlainScheme):
    """Codes are packed along each row, and zero points, except in old files, down each column."""

    codes_tensor = "weight_packed"

    def shape(self, module: Module) -> tuple[int, int]:
        module.require("weight_shape", INTEGERS, (2,))
        outputs, inputs = self._stated_shape(module)
        if min(outputs, inputs) < 1:
            raise module.mismatch("weight_shape", f"says {[outputs, inputs]}", "a matrix")
        module.require("weight_packed", WORDS, (outputs, pieces(inputs * self.bits, 32)))
        self._check_groups(module, outputs, inputs)
        return outputs, inputs

    def _stated_shape(self, module: Module) -> list[int]:
        return module.files.listed(f"{module.name}.weight_shape")

    def _check_zero_points(self, module: Module, shapes: list[tuple[int, ...]]) -> None:
        if module.dtype("weight_zero_point") == "I8" or self.block_rows != 1:
            return super()._check_zero_points(module, shapes)
        outputs, groups = shapes[0]
        return module.require("weight_zero_point", WORDS, (pieces(outputs * self.bits, 32), groups))

    def _levels(self, module: Module, rows: range) -> NDArray[np.integer]:
        words = module.integers("weight_packed")[rows.start : rows.stop]
        return self._unpacked(words, self._stated_shape(module)[1])

    def _zero_points(self, module: Module, rows: range) -> NDArray[np.float32]:
        if module.dtype("weight_zero_point") == "I8":
            return super()._zero_points(module, rows)
        words, place = covering_words(rows, self.bits)
        levels = self._unpacked(module.integers("weight_zero_point")[words].T, place.stop)
        return levels[:, place].T.astype(np.float32)

    def _unpacked(self, words: NDArray[np.integer], count: int) -> NDArray[np.int8]:
        import torch
        from compressed_tensors.compressors import unpack_from_int32  # It takes seconds.

        shape = torch.Size([len(words), count])
        return unpack_from_int32(torch.from_numpy(words), self.bits, shape).numpy()


class _Targets:
    """Names of modules, patterns that start with `re:`, and names of classes."""

    def __init__(self, targets: list[str]) -> None:
        self._names = set(targets)
        patterns = sorted(target for target in self._names if target.startswith("re:"))
        self._patterns = [(target, re.compile(target[3:])) for target in patterns]

    def match(self, module: str) -> str | None:
        """The most specific that applies."""
        by_pattern = [target for target, pattern in self._patterns if pattern.match(module)]
        candidates = module, *by_pattern, "Embedding" if is_table(module) else "Linear"
        return next((target for target in candidates if target in self._names), None)


def parse(raw: dict[str, Any]) -> SchemeOf:
    settings = convert(raw, _Settings)
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"sparse weights in the format {sparsity!r}")
    if settings.moe_sparsity_config:
        raise Unsupported("compressed-tensors' expert sparsity")
    if settings.transform_config:
        raise Unsupported("compressed-tensors' transforms, as in SpinQuant or QuIP")
    schemes = {
        target: group.weights and _scheme(group.weights, group.format or settings.format)
        for group in (settings.config_groups or {}).values()
        for target in group.targets
    }
    targets, ignored = _Targets(list(schemes)), _Targets(settings.ignore or [])

    def scheme_of(module: str) -> Scheme | None:
        target = targets.match(module)
        return schemes[target] if target and not ignored.match(module) else None

    return scheme_of


def _scheme(weights: _Weights, format: str) -> Scheme:
    bits, kind, group = weights.num_bits, weights.type.lower(), weights.group_size or 0
    if format not in ("pack-quantized", *_PLAIN_FORMATS):
        raise Unsupported(f"compressed-tensors weights in the format {format!r}")
    is_fp8 = (kind, bits) == ("float", 8) and format in _PLAIN_FORMATS
    if not is_fp8 and not (kind == "int" and 1 <= bits <= 8):
        raise Unsupported(f"{format} weights of the type {kind!r} in {bits} bits")
    implied = "group" if group > 0 else "channel" if group else "tensor"
    match strategy := (weights.strategy or implied).lower():
        case "tensor":
            block = 0, 0
        case "channel":
            block = 1, 0
        case "group" if group > 0:
            block = 1, group
        case "block" if weights.block_structure:
            block = weights.block_structure
        case "group" | "block":
            raise ValidationError(f"the strategy {strategy!r} has no size")
        case _:
            raise Unsupported(f"compressed-tensors weights with the strategy {strategy!r}")
    return (PlainScheme if format in _PLAIN_FORMATS else PackedScheme)(
        bits=bits,
        group=block[1],
        block_rows=block[0],
        is_float=is_fp8,
        has_zero_points=not weights.symmetric,
        # With `weight` or `static`, the order mattered only during calibration.
        is_reordered=strategy == "group" and weights.actorder in (True, "group", "dynamic"),
    )
