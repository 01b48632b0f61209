"""The C++ kernels, whose Python face is `_cpu.pyi`, and memory to run them on."""

import ctypes
import mmap
from contextlib import suppress
from math import prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _cpu as cpu

__all__ = ["best_isa", "claim_pages", "cpu", "release_freed_memory", "zeros"]

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second came with Linux 6.1.

T = TypeVar("T", bound=np.generic)


def best_isa() -> str:
    return cpu.instruction_sets()[0]


def claim_pages(memory: mmap.mmap, part: range | None = None, *, writable: bool) -> None:
    """Fault every page in now, not while a chat waits; as huge pages, where the system has them."""
    first, end = (part.start - part.start % mmap.PAGESIZE, part.stop) if part else (0, len(memory))

    def advise(advice: int) -> None:
        with suppress(OSError):  # Only Linux takes this advice, and not every Linux.
            if hasattr(mmap, "MADV_HUGEPAGE"):
                memory.madvise(advice, first, end - first)

    advise(_MADV_HUGEPAGE)
    pages = np.frombuffer(memory, np.uint8)[first : end : mmap.PAGESIZE]
    if writable:
        pages[:] = 0
    else:
        pages.sum()
        advise(_MADV_COLLAPSE)  # A file that was cached in small pages stays so unless asked again.


def release_freed_memory() -> None:
    """glibc keeps what trials and packing have freed: about 100 MB, which no budget counts."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def zeros(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """A page-aligned array with all its pages claimed."""
    # Private, because shared anonymous memory gets no huge pages.
    memory = mmap.mmap(-1, max(1, prod(shape) * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    claim_pages(memory, writable=True)
    return np.frombuffer(memory, dtype, prod(shape)).reshape(shape)
