"""Matrices that a family's files hold fused with others, read as if each were a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .config import CheckpointError
from .tensors import SafetensorsReader

if TYPE_CHECKING:
    import torch


class View(NamedTuple):
    """Consecutive rows of a stored tensor, counting through all its axes but the last."""

    names: tuple[str, ...]  # That the tensor may have.
    shape: tuple[int, ...]  # Of the whole.
    first_row: int
    rows: int


@dataclass(frozen=True)
class ViewReader:
    """Any other name is that of a stored tensor."""

    checkpoint: str
    files: SafetensorsReader
    views: Mapping[str, View]

    def shape(self, name: str) -> tuple[int, ...] | None:
        if not (view := self.views.get(name)):
            return self.files.shape(name)
        if (stored := self.files.shape(tensor := self._tensor_of(view))) != view.shape:
            raise CheckpointError(
                f"{self.checkpoint}: {tensor} is {list(stored) if stored else 'missing'}, and "
                f"config.json implies {list(view.shape)}; use the files of one checkpoint"
            )
        return view.rows, view.shape[-1]

    def read(self, name: str, rows: slice) -> "torch.Tensor":
        if not (view := self.views.get(name)):
            return self.files.read(name, rows)
        whole = self.files.whole(self._tensor_of(view))
        return whole.flatten(0, -2)[view.first_row :][: view.rows][rows]

    def _tensor_of(self, view: View) -> str:
        spellings = *view.names, *(name.removeprefix("model.") for name in view.names)
        return next((name for name in spellings if self.files.shape(name)), view.names[0])
