"""What the engine asks of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...kvcache.paged import PagedCache

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Slice:
    """Consecutive tokens of one sequence. The last `outputs` of them want logits."""

    start: int
    tokens: list[int]
    outputs: int
    blocks: list[int]


@dataclass(frozen=True)
class Capacity:
    """The most that a step can hold."""

    rows: int
    outputs: int
    context: int


class Backend(Protocol):
    cache: PagedCache

    @property
    def progress(self) -> int:
        """Operations finished. Another thread may read it during a step."""
        ...

    @property
    def cores(self) -> int:
        """Those that it could use just now, borrowed ones included."""
        ...

    def run(self, slices: Sequence[Slice]) -> Logits:
        """One forward pass. The logits, [output][token], last until the next."""
        ...
