"""The C++ kernels, whose Python face is `_cpu.pyi`, and memory to run them on."""

import mmap
from contextlib import suppress
from math import prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _cpu as cpu

__all__ = ["best_isa", "claim_pages", "cpu", "zeros"]

_MADV_COLLAPSE = 25  # Linux 6.1; Python has no name for it.

T = TypeVar("T", bound=np.generic)


def best_isa() -> str:
    return cpu.instruction_sets()[0]


def claim_pages(memory: mmap.mmap, *, writable: bool) -> None:
    """Fault every page in now, not while a chat waits; as huge pages, where the system has them."""
    _advise(memory, getattr(mmap, "MADV_HUGEPAGE", None))
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    if writable:
        pages[:] = 0
    else:
        pages.sum()
        # A file that was cached in small pages stays so unless asked again.
        _advise(memory, _MADV_COLLAPSE if hasattr(mmap, "MADV_HUGEPAGE") else None)


def _advise(memory: mmap.mmap, advice: int | None) -> None:
    with suppress(OSError):  # Only Linux takes this advice, and not every Linux.
        if advice is not None:
            memory.madvise(advice)


def zeros(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """A page-aligned array with all its pages claimed."""
    # Private, because shared anonymous memory gets no huge pages.
    memory = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    claim_pages(memory, writable=True)
    return np.frombuffer(memory, dtype).reshape(shape)
