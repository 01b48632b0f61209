"""MXFP4, as gpt-oss has its experts: 4-bit floats, and a power of two for each 32 of them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..config import CheckpointError
from ..tensors import SafetensorsReader
from .format import MXFP4, Quantized, WeightFormat

if TYPE_CHECKING:
    import torch

_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_BLOCK_BYTES = 16


def scales_of(exponents: NDArray[Any]) -> NDArray[np.float16]:
    """Exact from 2 ** -24 to 2 ** 15. A smaller one becomes zero, and a larger one infinite."""
    with np.errstate(over="ignore"):
        return np.exp2(exponents.astype(np.float32) - 128).astype(np.float16)


@dataclass(frozen=True)
class Mxfp4:
    """A `Quantization`."""

    checkpoint: str
    name: str = "MXFP4"

    def format_of(self, tensor: str, columns: int) -> WeightFormat | None:
        return MXFP4 if _EXPERT.fullmatch(tensor) else None

    def reader(self, files: list[Path]) -> "Mxfp4Reader":
        return Mxfp4Reader(self.checkpoint, SafetensorsReader(files))


@dataclass(frozen=True)
class Mxfp4Reader:
    """NAME_blocks and NAME_scales are one matrix NAME, with every expert's rows in turn."""

    checkpoint: str
    files: SafetensorsReader

    def shape(self, name: str) -> tuple[int, ...] | None:
        blocks, scales = f"{name}_blocks", f"{name}_scales"
        if not (shape := self.files.shape(blocks)):
            return self.files.shape(name)
        is_whole = (*(self.files.shape(scales) or ()), _BLOCK_BYTES) == shape and len(shape) == 4
        if not is_whole or {self.files.dtypes[blocks], self.files.dtypes[scales]} != {"U8"}:
            raise CheckpointError(f"{self.checkpoint}: {blocks} is not MXFP4; fetch it again")
        return shape[0] * shape[1], shape[2] * MXFP4.block

    def read(self, name: str, rows: slice) -> "torch.Tensor | Quantized":
        if not self.files.shape(f"{name}_blocks"):
            return self.files.read(name, rows)
        pairs, exponents = (
            self.files.whole(f"{name}_{part}").flatten(0, 1)[rows].numpy()
            for part in ("blocks", "scales")
        )
        if not np.isfinite(scales := scales_of(exponents)).all():
            raise CheckpointError(f"{self.checkpoint}: {name} has huge scales; fetch it again")
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1, dtype=np.uint8).reshape(len(pairs), -1)
        return Quantized(MXFP4, codes, scales[..., None])
