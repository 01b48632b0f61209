"""Weight formats for the GPU's tests, and a checkpoint that claims to be stored in them."""

import zlib
from dataclasses import dataclass, replace

from twinpool.checkpoint.gguf.formats import GGML_FORMATS
from twinpool.checkpoint.quantization.format import Quantized, WeightFormat
from twinpool.checkpoint.tensors import SafetensorsReader
from twinpool.engine.backends.cuda.weights import random_rows

OURS = {f"int{bits}": WeightFormat(bits, 64, 64, is_rotated=True) for bits in (8, 6, 4)}
STORED = {
    **GGML_FORMATS,
    # As tensor parallelism cuts them.
    "Q6_K in 64": replace(GGML_FORMATS["Q6_K"], block=64),
    "Q3_K in 32": replace(GGML_FORMATS["Q3_K"], block=32),
    "Q4_K in 32": replace(GGML_FORMATS["Q4_K"], block=32),
    "AWQ": WeightFormat(4, 32, 64, has_offsets=True, has_multipliers=True),
    "act-order": WeightFormat(4, 32, 128, is_reordered=True),
}


@dataclass(frozen=True)
class RandomQuantization:
    """Tensors whose names have one of these parts are replaced by random ones in that format."""

    formats: tuple[tuple[str, str], ...]
    name = "random"

    def format_of(self, tensor, columns):
        return next((STORED[name] for part, name in self.formats if part in tensor), None)

    def reader(self, files):
        return _Reader(files, self)


class _Reader(SafetensorsReader):
    def __init__(self, files, quantization):
        super().__init__(files)
        self._quantization = quantization

    def read(self, name, rows):
        shape = self.shape(name)
        if len(shape) < 2 or not (format := self._quantization.format_of(name, shape[1])):
            return super().read(name, rows)
        whole = random_rows(format, *shape, zlib.crc32(name.encode()))
        multipliers = whole.multipliers if whole.multipliers is None else whole.multipliers[rows]
        return Quantized(format, whole.codes[rows], whole.scales[rows], multipliers, whole.order)


def stored_as(checkpoint, formats):
    quantization = RandomQuantization(tuple(formats.items()))
    return replace(checkpoint, config=replace(checkpoint.config, quantization=quantization))
