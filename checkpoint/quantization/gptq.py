"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, convert
from numpy.typing import NDArray

from .method import SchemeOf, Unsupported, is_head, is_table
from .scheme import (
    FLOATS,
    INTEGERS,
    WORDS,
    Module,
    Scheme,
    StoredRows,
    covering_words,
    pieces,
    unpack,
)


class _Settings(Struct):
    bits: int
    group_size: Annotated[int, Meta(ge=-1)] = 128
    # Where a file does not say, these two assume the least.
    sym: bool = False
    desc_act: bool = True
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str | None = None  # The later name of `checkpoint_format`.
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    adapter: Any = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    dynamic: dict[str, dict[str, Any] | None] | None = None  # Settings for modules, by pattern.


@dataclass(frozen=True, kw_only=True)
class GptqScheme(Scheme):
    """Each tensor has a column for each output. Codes are packed down it, zero points across."""

    codes_tensor = "qweight"

    is_v1: bool  # It stores each zero point less one.

    def shape(self, module: Module) -> tuple[int, int]:
        words, outputs = module.matrix_shape("qweight", WORDS)
        if 32 * words % self.bits or (self.bits == 3 and outputs % 32):
            raise module.mismatch("qweight", f"is {[words, outputs]}", f"{self.bits}-bit codes")
        inputs = 32 * words // self.bits
        groups = self.group_count(inputs)
        module.require("scales", FLOATS, (groups, outputs))
        module.require("qzeros", WORDS, (groups, pieces(outputs * self.bits, 32)))
        if self.is_reordered or module.dtype("g_idx"):
            module.require("g_idx", INTEGERS, (inputs,))
        return outputs, inputs

    def read(self, module: Module, rows: range) -> StoredRows:
        outputs = slice(rows.start, rows.stop)
        return StoredRows(
            unpack(module.integers("qweight")[:, outputs].T, self.bits),
            module.floats("scales", slice(None), outputs).T,
            self._zero_points(module, rows).T,
            module.integers("g_idx") if module.dtype("g_idx") else None,
        )

    def _zero_points(self, module: Module, rows: range) -> NDArray[np.uint8]:
        stored, middle = self._stored_zero_points(module, rows), 1 << self.bits - 1
        if self.has_zero_points:
            return stored
        # Some files name the wrong one of the two layouts, which puts every zero point off by one.
        if np.ptp(stored) or abs(int(stored[0, 0]) - middle) > 1:
            raise module.mismatch("qzeros", "has zero points", "symmetric codes")
        return np.full_like(stored, middle)

    def _stored_zero_points(self, module: Module, rows: range) -> NDArray[np.uint8]:
        words, place = covering_words(rows, self.bits)
        packed = module.integers("qzeros")[:, words]
        if not self.is_v1:
            return unpack(packed, self.bits)[:, place]
        if self.bits == 3:
            return (unpack(packed, 3)[:, place] + 1) % 8
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        ones = np.int32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return unpack(packed + ones, self.bits)[:, place]


def parse(raw: dict[str, Any]) -> SchemeOf:
    settings = convert(raw, _Settings)
    usual = _scheme(settings)
    # The first pattern that matches decides. One that starts with `-:` leaves its modules alone.
    overrides = [
        (re.compile(pattern.removeprefix("-:")), None)
        if pattern.startswith("-:")
        else (
            re.compile(pattern.removeprefix("+:")),
            _scheme(convert(raw | (own or {}), _Settings)),
        )
        for pattern, own in (settings.dynamic or {}).items()
    ]
    steps = settings.modules_in_block_to_quantize or ()
    listed = tuple(name for step in steps for name in ([step] if isinstance(step, str) else step))

    def scheme_of(module: str) -> Scheme | None:
        is_wanted = settings.lm_head if is_head(module) else not listed or module.endswith(listed)
        if is_table(module) or not is_wanted:
            return None
        return next((scheme for pattern, scheme in overrides if pattern.match(module)), usual)

    return scheme_of


def _scheme(settings: _Settings) -> GptqScheme:
    layout = (settings.checkpoint_format or settings.format or "gptq").lower()
    if settings.is_marlin_format:
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise Unsupported(f"GPTQ weights in the layout {layout!r}")
    if settings.bits not in (2, 3, 4, 8):
        raise Unsupported(f"GPTQ weights of {settings.bits} bits")
    if settings.pack_dtype != "int32":
        raise Unsupported(f"GPTQ weights packed in {settings.pack_dtype!r}")
    if settings.rotation:
        raise Unsupported(f"GPTQ weights with the rotation {settings.rotation!r}")
    if settings.adapter:
        raise Unsupported("GPTQ weights with an adapter")
    return GptqScheme(
        bits=settings.bits,
        group=max(0, settings.group_size),
        has_zero_points=not settings.sym,
        is_reordered=settings.desc_act and settings.group_size > 0,
        is_v1=layout == "gptq",
    )
