"""A model's weights as the kernels read them, cached in one file that workers map and share.

The file is a page that names the format, the instruction set and the model, then each weight in the
order of `Model.weights`, on a cache line, as packing.py makes it. An XXH3 checksum of each weight
ends the file.
"""

import hashlib
import mmap
import os
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ...checkpoint.files import Checkpoint
from ...checkpoint.progress import progress
from ...checkpoint.quantization.method import Method
from ...checkpoint.store import label, stored
from ...kernels.native import claim_pages, cpu
from ..models.ops import Weight
from .packing import LINE_BYTES, array_type, pack, whole_lines
from .recipe import Recipe

FORMAT_VERSION = 3  # Of the file. `cpu.WEIGHT_FORMAT` is that of the products.

_HEADER_BYTES = 4096
_CHECKSUM_BYTES = 8
_WRITE_BYTES = 8 << 20  # A file written in large, aligned pieces is cached in huge pages.


def packed_bytes(recipe: Recipe, weights: Iterable[Weight]) -> int:
    return _HEADER_BYTES + sum(_stored_bytes(recipe, each) for each in recipe.holders(weights))


def packing_bytes(recipe: Recipe) -> int:
    """The most memory that packing takes."""
    return max(_stored_bytes(recipe, each) for each in recipe.weights) + 4 * _WRITE_BYTES


def map_packed(
    checkpoint: Checkpoint, recipe: Recipe, isa: str, wanted: Iterable[Weight]
) -> dict[Weight, NDArray[Any]]:
    """Packs the model first, if no process has. Only the wanted weights take memory."""
    identity, precision = checkpoint.identity, recipe.precision
    model = f"{identity['weights']} {identity['configuration']}"
    title = f"twinpool {precision} v{cpu.WEIGHT_FORMAT} {isa} {model}".encode()
    header = title + b" format %d" % FORMAT_VERSION + b" planes" * cpu.has_planes(isa)
    header += b" " + recipe.digest.encode()
    if isinstance(method := checkpoint.config.quantization, Method):
        header += b" " + xxhash.xxh3_64_hexdigest(method.settings.encode()).encode()
    header = header.ljust(_HEADER_BYTES, b"\0")
    arrays, holders = None, set(recipe.holders(wanted))

    def is_sound(path: Path) -> bool:
        nonlocal arrays
        arrays = _map_checked(path, header, recipe, holders)
        return arrays is not None

    # The format is not in the name, so that a new file replaces an old one of many gigabytes.
    digest = hashlib.sha256(title.ljust(_HEADER_BYTES, b"\0")).hexdigest()[:32]
    name = f"{digest}.{precision}-v{cpu.WEIGHT_FORMAT}"
    path = stored(name, is_sound, lambda file: _write(checkpoint, recipe, isa, header, file))
    label(path, checkpoint.shared_name)
    assert arrays is not None
    return arrays


def _map_checked(
    path: Path, header: bytes, recipe: Recipe, wanted: set[Weight]
) -> dict[Weight, NDArray[Any]] | None:
    """None if the file is of another format, or a wanted weight is damaged."""
    every = recipe.holders(recipe.weights)
    end = packed_bytes(recipe, every)
    with path.open("rb") as file:
        size = end + _CHECKSUM_BYTES * len(every)
        if os.fstat(file.fileno()).st_size != size or file.read(_HEADER_BYTES) != header:
            return None
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    arrays, offset = {}, _HEADER_BYTES
    for is_wanted, run in groupby(every, wanted.__contains__):
        first = offset
        for weight in run:
            shape, dtype = array_type(recipe, weight)
            if is_wanted:
                arrays[weight] = np.frombuffer(memory, dtype, prod(shape), offset).reshape(shape)
            offset += _stored_bytes(recipe, weight)
        if is_wanted:
            claim_pages(memory, range(first, offset), writable=False)
    for weight, at in zip(every, range(end, size, _CHECKSUM_BYTES), strict=True):
        if weight in wanted and _checksum(arrays[weight]) != memory[at : at + _CHECKSUM_BYTES]:
            return None
    return arrays


def _checksum(array: NDArray[Any]) -> bytes:
    return xxhash.xxh3_64_digest(array.data)


def _stored_bytes(recipe: Recipe, weight: Weight) -> int:
    shape, dtype = array_type(recipe, weight)
    return whole_lines(prod(shape) * np.dtype(dtype).itemsize)


def _write(checkpoint: Checkpoint, recipe: Recipe, isa: str, header: bytes, file: BinaryIO) -> None:
    if checkpoint.config.is_native:
        from .tensors import Tensors as Source
    else:
        from .pretrained import PretrainedTensors as Source

    tensors = Source(checkpoint)
    pending, checksums = bytearray(header), bytearray()

    def append(array: NDArray[Any]) -> None:
        checksums.extend(_checksum(array))
        data = array.data.cast("B")
        for start in range(0, len(data), _WRITE_BYTES):
            pending.extend(data[start : start + _WRITE_BYTES])
            if len(pending) >= _WRITE_BYTES:
                file.write(pending[:_WRITE_BYTES])
                del pending[:_WRITE_BYTES]
        pending.extend(bytes(-len(data) % LINE_BYTES))

    title, console = f"Packing {Path(checkpoint.name).name} to {recipe.name}", Console(stderr=True)
    weights, has_bar = recipe.holders(recipe.weights), console.is_terminal
    with nullcontext() if has_bar else progress(title):
        for weight in track(weights, escape(title), console=console, disable=not has_bar):
            append(pack(tensors, recipe, weight, isa))
    file.write(pending + checksums)
