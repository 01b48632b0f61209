"""FP8, as DeepSeek, Qwen, AutoFP8 and FBGEMM write it. Scales for activations are ignored."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, convert

from .compressed import PlainScheme, Positive
from .method import SchemeOf, Unsupported
from .scheme import FLOATS, Module, StoredRows


class _Settings(Struct):
    weight_block_size: tuple[Positive, Positive] | None = None
    weight_scale_semantics: str | None = None  # Only GPTQModel has this, and it divides by scales.


@dataclass(frozen=True, kw_only=True)
class Fp8Scheme(PlainScheme):
    """The files say which layers are quantised and, if there are no blocks, what shares a scale."""

    def shape(self, module: Module) -> tuple[int, int]:
        return self._as_stored(module).shape(module)

    def read(self, module: Module, rows: range) -> StoredRows:
        return self._as_stored(module).read(module, rows)

    def _as_stored(self, module: Module) -> PlainScheme:
        # In spite of its name, `weight_scale_inv` multiplies too.
        names = ("weight_scale", "weight_scale_inv")[:: -1 if self.group else 1]
        scales = next(filter(module.dtype, names), names[0])
        is_single = all(size == 1 for size in module.shape(scales, FLOATS))
        rows = 0 if is_single and not self.group else self.block_rows
        return PlainScheme(
            bits=8, is_float=True, group=self.group, block_rows=rows, scales_tensor=scales
        )


def parse(raw: dict[str, Any]) -> SchemeOf:
    settings = convert(raw, _Settings)
    if settings.weight_scale_semantics:
        raise Unsupported("FP8 weights with GPTQModel's scales")
    rows, inputs = settings.weight_block_size or (1, 0)
    scheme = Fp8Scheme(bits=8, group=inputs, block_rows=rows)
    return lambda _: scheme
