"""What AWQ, GPTQ, compressed-tensors and FP8 share: a weight is `scale * (code - zero point)`.

They differ in the tensors that hold a layer's codes, scales and zero points, and in their packing.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from math import gcd
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..config import CheckpointError
from ..tensors import SafetensorsReader
from .format import WeightFormat

FLOATS, INTEGERS, WORDS = ("F16", "BF16", "F32"), ("I32", "I64"), ("I32",)

# The bits and the group size of each of the kernels' formats, from the narrowest.
_KERNELS = (2, 16), (3, 16), (4, 32), (5, 32), (6, 16)


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer or embedding table."""

    checkpoint: str  # Its name, for errors.
    files: SafetensorsReader
    name: str

    def dtype(self, tensor: str) -> str | None:
        return self.files.dtypes.get(f"{self.name}.{tensor}")

    def shape(self, tensor: str, dtypes: Collection[str]) -> tuple[int, ...]:
        if (shape := self.files.shape(f"{self.name}.{tensor}")) is None:
            raise CheckpointError(
                f"{self.checkpoint} lacks the tensor {self.name}.{tensor}; check its config.json"
            )
        if self.dtype(tensor) not in dtypes:
            raise self.mismatch(tensor, f"is {self.dtype(tensor)}", " or ".join(dtypes))
        return shape

    def matrix_shape(self, tensor: str, dtypes: Collection[str]) -> tuple[int, int]:
        if len(shape := self.shape(tensor, dtypes)) != 2 or not all(shape):
            raise self.mismatch(tensor, f"is {list(shape)}", "a matrix")
        return shape[0], shape[1]

    def require(self, tensor: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        if (shape := self.shape(tensor, dtypes)) not in shapes:
            raise self.mismatch(tensor, f"is {list(shape)}", str(list(shapes[0])))

    def mismatch(self, tensor: str, found: str, implied: str) -> CheckpointError:
        return CheckpointError(
            f"{self.checkpoint}: {self.name}.{tensor} {found}, and its configuration implies "
            f"{implied}; use the files of one checkpoint"
        )

    def integers(self, tensor: str) -> NDArray[np.integer]:
        """A view of the mapped file."""
        return self.files.whole(f"{self.name}.{tensor}").numpy()

    def floats(self, tensor: str, *index: slice) -> NDArray[np.float32]:
        return self.files.whole(f"{self.name}.{tensor}")[index].float().numpy()


@dataclass(frozen=True)
class StoredRows:
    """Some outputs of a layer, unpacked. Integer codes and their zero points count from zero."""

    codes: NDArray[np.uint8] | NDArray[np.float32]  # [row][input]
    scales: NDArray[np.float32]  # [row][group]
    zero_points: NDArray[np.number]  # [row][group]
    groups: NDArray[np.integer] | None = None  # Each input's, unless groups are consecutive inputs.


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """How one layer is quantised and stored."""

    codes_tensor: ClassVar[str]

    bits: int
    group: int = 0  # Inputs that share a scale. Zero is all.
    has_zero_points: bool = False  # Or else each is the middle code.
    is_reordered: bool = False  # A group's inputs may lie anywhere.

    @abstractmethod
    def shape(self, module: Module) -> tuple[int, int]:
        """Outputs and inputs, once all the module's tensors are found to agree. No torch."""

    @abstractmethod
    def read(self, module: Module, rows: range) -> StoredRows: ...

    def group_count(self, inputs: int) -> int:
        return pieces(inputs, self.group or inputs)

    def format(self, inputs: int) -> WeightFormat | None:
        """The narrowest that holds every code exactly. A group may become several blocks."""
        common = gcd(self.group, inputs)
        block = common & -common
        for bits, group in _KERNELS:
            if bits >= self.bits and block >= group:
                return WeightFormat(
                    bits,
                    group,
                    block,
                    has_offsets=self.has_zero_points,
                    has_multipliers=self.has_zero_points,
                    is_reordered=self.is_reordered,
                )
        return None


def pieces(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: NDArray[np.integer], bits: int) -> NDArray[np.uint8]:
    """The codes in each row of 32-bit words, which is one stream of bits from the lowest up."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(octets, axis=1, bitorder="little").reshape(len(words), -1, bits)
        return np.einsum("rcb,b->rc", stream, 1 << np.arange(bits, dtype=np.uint8))
    codes = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(codes, axis=-1, dtype=np.uint8).reshape(len(words), -1)


def covering_words(codes: range, bits: int) -> tuple[slice, slice]:
    """Words that hold these codes and cut none in two, and where the codes lie once unpacked."""
    run, skipped = divmod(codes.start, 32)
    return slice(run * bits, pieces(codes.stop, 32) * bits), slice(skipped, skipped + len(codes))
