"""A pytest plugin that swaps in the kernels that `make test-sanitized` built."""

import ctypes
import importlib.util
import sys
from math import prod
from pathlib import Path

import numpy as np

(_PATH,) = (Path(__file__).parents[2] / "build" / "sanitized").glob("_cpu.*.so")
_spec = importlib.util.spec_from_file_location("twinpool.kernels._cpu", _PATH)
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])


def _guarded_zeros(shape, dtype):
    """From malloc, whose edges the sanitizer watches. It does not watch those of a mapping."""
    size, address = prod(shape) * np.dtype(dtype).itemsize, ctypes.c_void_p()
    assert ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(size)) == 0
    ctypes.memset(address, 0, size)
    return np.frombuffer((ctypes.c_char * size).from_address(address.value), dtype).reshape(shape)


importlib.import_module("twinpool.kernels.native").zeros = _guarded_zeros
