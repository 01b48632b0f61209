"""ggml's tensor types, and their blocks as `Quantized` rows with the same values.

`gguf.dequantize` gives only floats, from which the codes and scales cannot be had again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf.quants import Q4_K
from numpy.typing import NDArray

from ..quantization.format import Quantized, WeightFormat
from ..quantization.mxfp4 import scales_of
from .formats import GGML_FORMATS

Bytes = NDArray[Any]  # [block][byte], of uint8. numpy's stubs lose that in a shift.
# Of each block: its codes, the bytes of its scale and any offset, and any multipliers.
Unpacked = tuple[Bytes, Bytes, NDArray[np.int8] | None]


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` numbers in their lowest `bits`, the next `run` above, and on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts
    fields &= (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _with_minimums(scales: Bytes, minimums: Bytes) -> NDArray[np.int8]:
    """A K-quant subtracts its minimum, where we add an offset."""
    return np.stack([scales.astype(np.int8), -minimums.astype(np.int8)], axis=-1)


def _signed(low: Bytes, high: Bytes) -> NDArray[np.int8]:
    """Six bits, from -32."""
    return (low | high << 4).astype(np.int8) - np.int8(32)


def _q4(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, -16:], 4, 16), blocks[:, :-16], None


def _q5(blocks: Bytes) -> Unpacked:
    scales, high, low = np.hsplit(blocks, [-20, -16])
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4, scales, None


def _q2_k(blocks: Bytes) -> Unpacked:
    groups, codes, scales = np.hsplit(blocks, [16, 80])
    return _fields(codes, 2, 32), scales, _with_minimums(groups & 15, groups >> 4)


def _q3_k(blocks: Bytes) -> Unpacked:
    high, low, groups_low, groups_high, scale = np.hsplit(blocks, [32, 96, 104, 108])
    multipliers = _signed(_fields(groups_low, 4, 8), _fields(groups_high, 2, 4))
    return _fields(low, 2, 32) | _fields(high, 1, 32) << 2, scale, multipliers


def _q4_k(blocks: Bytes) -> Unpacked:
    scales, groups, codes = np.hsplit(blocks, [4, 16])
    return _fields(codes, 4, 32), scales, _with_minimums(*Q4_K.get_scale_min(groups))


def _q5_k(blocks: Bytes) -> Unpacked:
    scales, groups, high, low = np.hsplit(blocks, [4, 16, 48])
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return codes, scales, _with_minimums(*Q4_K.get_scale_min(groups))


def _q6_k(blocks: Bytes) -> Unpacked:
    low, high, groups, scale = np.hsplit(blocks, [128, 192, 208])
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, scale, groups.astype(np.int8)


def _iq4_xs(blocks: Bytes) -> Unpacked:
    scale, groups_high, groups_low, codes = np.hsplit(blocks, [2, 4, 8])
    multipliers = _signed(_fields(groups_low, 4, 1), _fields(groups_high, 2, 1))
    return _fields(codes, 4, 16), scale, multipliers


def _mxfp4(blocks: Bytes) -> Unpacked:
    return _fields(blocks[:, 1:], 4, 16), scales_of(blocks[:, :1]), None


_UNPACKERS: dict[Type, Callable[[Bytes], Unpacked]] = {
    **dict.fromkeys([Type.Q4_0, Type.Q4_1, Type.IQ4_NL], _q4),
    **dict.fromkeys([Type.Q5_0, Type.Q5_1], _q5),
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}
FLOAT_TYPES = {Type.F32, Type.F16, Type.BF16}
TYPES = {*FLOAT_TYPES, Type.Q8_0, *_UNPACKERS}


def format_of(kind: Type) -> WeightFormat | None:
    """None for a type of 8 bits or more."""
    return GGML_FORMATS.get(kind.name)


def quantized(kind: Type, rows: NDArray[np.uint8]) -> Quantized:
    format, unpack = GGML_FORMATS[kind.name], _UNPACKERS[kind]
    codes, scales, multipliers = unpack(rows.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    shape = len(rows), -1, 1 + format.has_offsets
    return Quantized(
        format,
        codes.reshape(len(rows), -1),
        np.ascontiguousarray(scales).view(np.float16).reshape(shape),
        None if multipliers is None else multipliers.reshape(shape),
    )
