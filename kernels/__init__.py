"""Tuned kernels. The C++ is in cpu/, and `_cpu.pyi` is its Python face."""

import mmap
from contextlib import suppress
from math import prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _cpu as cpu

__all__ = ["best_isa", "cpu", "prefer_huge_pages", "zeros"]

T = TypeVar("T", bound=np.generic)


def best_isa() -> str:
    return cpu.instruction_sets()[0]


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
        memory.madvise(mmap.MADV_HUGEPAGE)


def zeros(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """A page-aligned array whose every page is claimed now, not while a chat waits."""
    # Private, because shared anonymous memory gets no huge pages.
    memory = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0
    return np.frombuffer(memory, dtype).reshape(shape)
