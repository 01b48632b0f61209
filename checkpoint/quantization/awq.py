"""AWQ, in AutoAWQ's GEMM layout. Its scaling of channels is already folded into the weights."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, convert
from numpy.typing import NDArray

from .method import SchemeOf, Unsupported, is_head, is_table
from .scheme import FLOATS, WORDS, Module, Scheme, StoredRows, covering_words, unpack

# A word holds eight outputs: the even ones in its low half, and the odd ones in its high half.
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class _Settings(Struct):
    bits: int = 4
    group_size: Annotated[int, Meta(ge=-1)] = 128
    version: str | None = None
    format: str | None = None  # The later name of `version`.
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class AwqScheme(Scheme):
    """Each tensor has a column for each output, or for each word of them."""

    codes_tensor = "qweight"

    def shape(self, module: Module) -> tuple[int, int]:
        inputs, words = module.matrix_shape("qweight", WORDS)
        module.require("scales", FLOATS, (self.group_count(inputs), 8 * words))
        module.require("qzeros", WORDS, (self.group_count(inputs), words))
        return 8 * words, inputs

    def read(self, module: Module, rows: range) -> StoredRows:
        words, place = covering_words(rows, self.bits)

        def unpacked(tensor: str) -> NDArray[np.uint8]:
            codes = unpack(module.integers(tensor)[:, words], self.bits)
            return codes.reshape(-1, 8).take(_PLACES, axis=1).reshape(codes.shape)[:, place].T

        scales = module.floats("scales", slice(None), slice(rows.start, rows.stop))
        return StoredRows(unpacked("qweight"), scales.T, unpacked("qzeros"))


def parse(raw: dict[str, Any]) -> SchemeOf:
    settings = convert(raw, _Settings)
    layout = "llm-awq" if settings.backend == "llm-awq" else settings.version or settings.format
    if layout and layout.lower() != "gemm":
        raise Unsupported(f"AWQ weights in the layout {layout!r}")
    if settings.bits != 4:
        raise Unsupported(f"AWQ weights of {settings.bits} bits")
    scheme = AwqScheme(bits=4, group=max(0, settings.group_size), has_zero_points=True)

    def scheme_of(module: str) -> Scheme | None:
        is_listed = any(part in module for part in settings.modules_to_not_convert or ())
        return None if is_listed or is_head(module) or is_table(module) else scheme

    return scheme_of
