"""What the engine asks of a back end."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ...checkpoint.config import ModelConfig
from ...kvcache.layout import Cache
from ..models.ops import Weight

if TYPE_CHECKING:
    import torch

Logits = NDArray[np.float32]
Rows = NDArray[np.float32]  # [row][width]
Groups = Sequence[tuple[int, int]]  # Each expert, and how many consecutive rows are its.
Ranked = list[tuple[int, float]]  # The best tokens by logit plus noise, with those scores.
Outputs = Sequence[Logits | Ranked] | Logits  # One for each row that is wanted.

CHOICES = 8  # Runners-up kept beside a pick: enough to say how sure the model was.
MOST_SCORES = 1 << 24  # Of attention in torch, which may hold them all, and in several copies.

_KEY = struct.Struct("<QQQ")


@dataclass(frozen=True)
class SamplingParams:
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

    def following(self) -> "SamplingParams":
        return replace(self, position=self.position + 1)


@dataclass(frozen=True)
class Slice:
    """Consecutive tokens of one sequence. The last `outputs` of them want logits."""

    start: int
    tokens: list[int]
    outputs: int
    blocks: list[int]
    # One for each output, if the back end may sample them in place of returning logits.
    sampling_params: tuple[SamplingParams, ...] = ()
    owner: str = ""  # Another sequence may come to have the same blocks, with other KV in them.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Source(Protocol):
    def read(self, weight: Weight, dtype: "torch.dtype | None") -> "torch.Tensor":
        """[rows][width]. With no dtype, as it is stored."""
        ...


@dataclass(frozen=True)
class Capacity:
    """The most that a step can hold."""

    rows: int
    outputs: int
    context: int


@dataclass(frozen=True)
class FfnInput:
    """A step that has stopped before a feed-forward layer."""

    rows: Rows
    topk_ids: NDArray[np.int32]  # [row][top_k]: its experts, in rising order.
    topk_weights: NDArray[np.float32]

    @classmethod
    def dense(cls, rows: Rows) -> Self:
        return cls(rows, np.zeros((len(rows), 1), np.int32), np.ones((len(rows), 1), np.float32))


def max_ffn_rows(config: ModelConfig) -> int:
    """The most in one call of `run_ffn`. They fit in 4 MiB, and so in a frame."""
    return max(1, min(128, (1 << 20) // config.hidden_size))


class Running(Protocol):
    @property
    def progress(self) -> int:
        """Operations finished. Another thread may read it during a step."""
        ...

    @property
    def cores(self) -> int:
        """Those that it could use just now, borrowed ones included."""
        ...


class Backend(Running, Protocol):
    samples_on_device: bool  # If so, it is given `SamplingParams`, and returns tokens.

    @property
    def cache(self) -> Cache: ...

    def run(self, slices: Sequence[Slice]) -> Outputs:
        """One forward pass. The outputs last until the next."""
        ...


class FfnBackend(Running, Protocol):
    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        """What each row's expert makes of it, before its routing weight is applied."""
        ...


class LayerwiseBackend(Backend, FfnBackend, Protocol):
    """It can also run a step a layer at a time, and keeps nothing but KV between layers."""

    @property
    def expert_rows(self) -> NDArray[np.int64]:
        """The rows that each expert has been picked for, over all layers."""
        ...

    def attend_layer(self, slices: Sequence[Slice], layer: int, rows: Rows | None) -> FfnInput:
        """`rows` are what the layer before made, if there is one."""
        ...

    def finish(self, rows: Rows) -> Logits: ...
