"""Launching a kernel on the card that holds its tensors."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda


@dataclass(frozen=True)
class Card:
    capability: int  # 90 is sm_90.
    processors: int  # Streaming multiprocessors.
    shared_bytes: int  # That one program may have.


_INTERPRETER = Card(0, 4, 0)  # With enough processors that work is divided.


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **options: Any) -> None:
    """From Hopper on, as a programmatic dependent launch (PDL).

    The kernel then starts before the one before it has ended, which hides the gap between them.
    So every kernel calls `await_inputs` before it touches memory that another kernel does.
    """
    overlaps = card_of(first.device).capability >= 90
    kernel[grid](first, *others, PDL=overlaps, launch_pdl=overlaps, **options)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


def padded(size: int) -> int:
    """A size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())
