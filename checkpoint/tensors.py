"""Reading a checkpoint's tensors, by transformers' names for them, whatever files hold them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from safetensors import SafetensorError, safe_open

from .config import CheckpointError
from .quantization.format import Quantized

if TYPE_CHECKING:
    import torch

# Beside a vision tower, the text model is `model.language_model`, or once `language_model.model`.
# A dot may be escaped, since quantisation settings name layers by patterns.
_TEXT_MODEL = re.compile(r"(model\\*\.)language_model\\*\.|\blanguage_model\\*\.(?=model|lm_head)")


def without_towers(text: str) -> str:
    """With the names of tensors that the text model would have if it stood alone."""
    return _TEXT_MODEL.sub(r"\1", text).replace("language_model", "model")


class TensorReader(Protocol):
    def shape(self, name: str) -> tuple[int, ...] | None:
        """Of the tensor in floats, or None if there is no such tensor. It does not import torch."""
        ...

    def read(self, name: str, rows: slice) -> "torch.Tensor | Quantized":
        """Part of its first axis, in memory that grows with that part alone.

        It is `Quantized` just where the config's `quantization` gives it a format.
        """
        ...


class SafetensorsReader:
    """Tensors as they are stored: views of the mapped files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}  # The file that holds each tensor.
        self.dtypes: dict[str, str] = {}  # As safetensors names them, such as BF16.
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.keys: dict[str, str] = {}  # What its file calls each.
        self._headers: dict[Path, Any] = {}  # Opened for numpy, which has too few dtypes.
        self._opened: dict[Path, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="np")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is damaged ({error}); fetch it again") from None
            self._headers[path] = file
            for key in file.keys():  # noqa: SIM118
                header, name = file.get_slice(key), without_towers(key)
                self.keys[name] = key
                self.paths[name], self.dtypes[name] = path, header.get_dtype()
                self._shapes[name] = tuple(header.get_shape())

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._shapes.get(name)

    def read(self, name: str, rows: slice) -> "torch.Tensor":
        return self.whole(name)[rows]

    def listed(self, name: str) -> list[int]:
        """A short vector of integers. It does not import torch."""
        return self._headers[self.paths[name]].get_tensor(self.keys[name]).tolist()

    def whole(self, name: str) -> "torch.Tensor":
        if (path := self.paths[name]) not in self._opened:
            self._opened[path] = safe_open(path, framework="pt")
        return self._opened[path].get_tensor(self.keys[name])
