"""Weights that a family's files hold fused or stacked, read as if each were a tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .config import CheckpointError, ModelConfig
from .quantization.format import Quantized
from .tensors import TensorReader

if TYPE_CHECKING:
    import torch


class View(NamedTuple):
    """Some rows of a stored tensor. Of a vector, the rows are its numbers."""

    names: tuple[str, ...]  # That the tensor may have.
    shape: tuple[int, ...]  # Of the whole.
    rows: range
    expert: int | None = None  # If experts are stacked along the first axis.
    is_transposed: bool = False
    width: int = 0  # If set, each stored row is cut into rows of this width.
    plus: float = 0.0  # Added to every number.

    @classmethod
    def whole(cls, names: tuple[str, ...], *shape: int) -> "View":
        return cls(names, shape, range(shape[0]))

    @property
    def own_shape(self) -> tuple[int, ...]:
        shape = self.shape[self.expert is not None :]
        rest = (self.width,) if self.width else shape[:1] if self.is_transposed else shape[1:]
        return len(self.rows), *rest

    def within(self, stored: "torch.Tensor") -> "torch.Tensor":
        """The tensor's numbers in the order that `rows` counts, and in the same memory."""
        own = stored if self.expert is None else stored[self.expert]
        return own.view(-1, self.width) if self.width else own.T if self.is_transposed else own


def stacked_experts(
    config: ModelConfig,
    gate_up: tuple[str, ...],
    down: tuple[str, ...],
    at: str,
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Iterator[tuple[str, View]]:
    """Each expert's `matrices` under `at`, from the two tensors that hold a layer's experts."""
    experts, hidden, size = config.experts, config.hidden_size, config.intermediate_size
    views = (
        View(gate_up, (experts, 2 * size, hidden), range(size)),
        View(gate_up, (experts, 2 * size, hidden), range(size, 2 * size)),
        View(down, (experts, hidden, size), range(hidden)),
    )
    for expert in range(experts):
        for matrix, view in zip(matrices, views, strict=True):
            yield f"{at}.{expert}.{matrix}.weight", view._replace(expert=expert)


@dataclass(frozen=True)
class ViewReader:
    """Any other name is that of a stored tensor."""

    checkpoint: str
    stored: TensorReader
    views: Mapping[str, View]

    def shape(self, name: str) -> tuple[int, ...] | None:
        if not (view := self.views.get(name)):
            return self.stored.shape(name)
        if (stored := self.stored.shape(tensor := self._tensor_of(view))) != view.shape:
            raise CheckpointError(
                f"{self.checkpoint}: {tensor} is {list(stored) if stored else 'missing'}, and "
                f"config.json implies {list(view.shape)}; use the files of one checkpoint"
            )
        return view.own_shape

    def read(self, name: str, rows: slice) -> "torch.Tensor | Quantized":
        if not (view := self.views.get(name)):
            return self.stored.read(name, rows)
        tensor, wanted = self._tensor_of(view), view.rows[rows]
        rows = slice(wanted.start, wanted.stop, wanted.step)
        if view.expert is None and not (view.width or view.plus):
            return self.stored.read(tensor, rows)
        if isinstance(whole := self.stored.read(tensor, slice(None)), Quantized):
            raise CheckpointError(f"{self.checkpoint}: {tensor} is quantised; serve the original")
        own = view.within(whole)[rows]
        return own.float() + view.plus if view.plus else own

    def _tensor_of(self, view: View) -> str:
        spellings = *view.names, *(name.removeprefix("model.") for name in view.names)
        return next((name for name in spellings if self.stored.shape(name)), view.names[0])
