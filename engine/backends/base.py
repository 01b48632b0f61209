"""What the engine asks of a back end."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ...kvcache.layout import Cache
from ..model import Weight

if TYPE_CHECKING:
    import torch

Logits = NDArray[np.float32]
Ranked = list[tuple[int, float]]  # The best tokens by logit plus noise, with those scores.
Outputs = Sequence[Logits | Ranked] | Logits  # One for each row that is wanted.

CHOICES = 8  # Runners-up kept beside a pick: enough to say how sure the model was.
MOST_SCORES = 1 << 24  # Of attention in torch, which may hold them all, and in several copies.

_KEY = struct.Struct("<QQQ")


@dataclass(frozen=True)
class Draw:
    """All that a pick depends on, beside its logits."""

    temperature: float  # Zero is greedy.
    top_k: int
    top_p: float
    min_p: float
    seed: int = 0
    sample: int = 0
    position: int = 0

    @property
    def key(self) -> int:
        packed = _KEY.pack(self.seed, self.sample, self.position)
        return int.from_bytes(blake2b(packed, digest_size=8).digest(), "little")

    def following(self) -> "Draw":
        return replace(self, position=self.position + 1)


@dataclass(frozen=True)
class Slice:
    """Consecutive tokens of one sequence. The last `outputs` of them want logits."""

    start: int
    tokens: list[int]
    outputs: int
    blocks: list[int]
    draws: tuple[Draw, ...] = ()  # One for each output, if its picks will do for its logits.
    owner: str = ""  # Another sequence may come to have the same blocks, with other KV in them.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Source(Protocol):
    def read(self, weight: Weight, dtype: "torch.dtype") -> "torch.Tensor":
        """[rows][width]"""
        ...


@dataclass(frozen=True)
class Capacity:
    """The most that a step can hold."""

    rows: int
    outputs: int
    context: int


class Backend(Protocol):
    picks: bool  # Whether it takes draws.

    @property
    def cache(self) -> Cache: ...

    @property
    def progress(self) -> int:
        """Operations finished. Another thread may read it during a step."""
        ...

    @property
    def cores(self) -> int:
        """Those that it could use just now, borrowed ones included."""
        ...

    def run(self, slices: Sequence[Slice]) -> Outputs:
        """One forward pass. The outputs last until the next."""
        ...
