"""The start of a GGUF file: its metadata, and where each tensor lies.

`gguf.GGUFReader` is not used. It needs the whole file, which a router or a plan does without; it
takes many seconds over a large vocabulary; and a damaged count makes it loop until memory runs out.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    Keys,
)
from numpy import dtype, frombuffer

from ..config import CheckpointError, refusal
from .blocks import TYPES
from .names import MAGIC

# From (start, count) to those bytes of a file, or as many as there are, and the file's size.
ReadRange = Callable[[int, int], tuple[bytes, int]]

# Far above any real file's, and low enough that a damaged count is soon found out.
_MOST_BYTES, _MOST_ITEMS, _MOST_AXES = 128 << 20, 1 << 21, 4
_FIRST_READ = 1 << 20
_SCALARS = {kind: dtype(of).newbyteorder("<") for kind, of in GGUFReader.gguf_scalar_to_np.items()}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_REQUIRED: Any = object()


def damaged(name: str, fault: str) -> CheckpointError:
    return CheckpointError(f"{name} is damaged ({fault}); download or convert it again")


@dataclass(frozen=True)
class TensorInfo:
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # Rows before columns, as in torch. The file has them the other way.
    start: int  # In its file.

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def end(self) -> int:
        return self.start + prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Metadata:
    """Values are checked as they are read."""

    name: str  # Of the file, for errors.
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise damaged(self.name, f"it lacks {key}")
            return default
        value = self.values[key]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise damaged(self.name, f"{key} is {value!r:.40}")
        return value

    def positive(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        value = self.get(key, kind, default)
        if key in self.values and not 0 < value < 1 << 40:
            raise damaged(self.name, f"{key} is {value}")
        return value

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self.get(key, list)
        if (values and type(values[0]) is not kind) or length not in (None, len(values)):
            raise damaged(self.name, f"{key} has {len(values)} items, such as {values[:1]!r:.40}")
        return values


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(name: str, read: ReadRange) -> Header:
    cursor = _Cursor(name, read)
    if cursor.take(min(len(MAGIC), cursor.size)) != MAGIC:
        raise CheckpointError(f"{name} does not begin as a GGUF file does; download it again")
    if (version := cursor.number(_U32)) not in (2, 3):
        raise refusal(name, f"GGUF version {version}" if version & 0xFFFF else "big-endian numbers")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = Metadata(name, cursor.named(key_count, cursor.value))
    listed = cursor.named(tensor_count, cursor.tensor)
    alignment = metadata.positive(Keys.General.ALIGNMENT, int, GGUF_DEFAULT_ALIGNMENT)
    first = cursor.at + -cursor.at % alignment

    tensors = {}
    for key, (number, shape, offset) in listed.items():
        kind = _tensor_type(name, number)
        if offset % alignment or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(name, f"{key!r:.80} is not in whole blocks")
        tensors[key] = TensorInfo(kind, shape, first + offset)
    in_order = sorted(tensors.values(), key=lambda tensor: tensor.start)
    if any(before.end > after.start for before, after in pairwise(in_order)):
        raise damaged(name, "its tensors overlap")
    if in_order and in_order[-1].end > cursor.size:
        raise damaged(name, f"it is cut short, at {cursor.size:,} of {in_order[-1].end:,} bytes")
    return Header(metadata, tensors)


def _tensor_type(name: str, number: int) -> GGMLQuantizationType:
    if number in TYPES:
        return GGMLQuantizationType(number)
    kind = next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")
    raise CheckpointError(
        f"{name} has tensors of the type {kind}, which twinpool cannot serve; "
        "choose another quantisation, such as Q4_K_M"
    )


class _Cursor:
    def __init__(self, name: str, read: ReadRange) -> None:
        self._name, self._read, self.at = name, read, 0
        self._bytes, self.size = read(0, _FIRST_READ)

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        while self.at > len(self._bytes):
            self._read_more()
        return self._bytes[start : self.at]

    def number(self, form: struct.Struct) -> int:
        return form.unpack(self.take(form.size))[0]

    def count(self) -> int:
        if (count := self.number(_U64)) > _MOST_ITEMS:
            raise damaged(self._name, f"its header lists {count:,} items")
        return count

    def string(self) -> str:
        return self.take(self.number(_U64)).decode(errors="replace")

    def named(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (key := self.string()) in found:
                raise damaged(self._name, f"it has {key!r:.80} twice")
            found[key] = read()
        return found

    def value(self) -> Any:
        if (kind := self.number(_U32)) == GGUFValueType.ARRAY:
            return self._values(self.number(_U32), self.count())
        return self._values(kind, 1)[0]

    def tensor(self) -> tuple[int, tuple[int, ...], int]:
        """Its type, its shape, and its offset from the end of the header."""
        if not 0 < (axes := self.number(_U32)) <= _MOST_AXES:
            raise damaged(self._name, f"a tensor has {axes} axes")
        shape = [self.number(_U64) for _ in range(axes)]
        return self.number(_U32), tuple(reversed(shape)), self.number(_U64)

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise damaged(self._name, f"its header has a value of the unknown type {kind}")
        return frombuffer(self.take(count * _SCALARS[kind].itemsize), _SCALARS[kind]).tolist()

    def _read_more(self) -> None:
        if self.at > _MOST_BYTES:
            raise damaged(self._name, f"its header would take {self.at:,} bytes")
        have = len(self._bytes)
        if self.at > self.size or not (more := self._read(have, have)[0]):
            raise damaged(self._name, f"it is cut short in its header, at {self.size:,} bytes")
        self._bytes += more
