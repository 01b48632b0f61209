"""Reading weights from safetensors files."""

from functools import reduce

import torch
from safetensors import SafetensorError, safe_open

from ...checkpoint.config import CheckpointError
from ...checkpoint.files import Checkpoint
from ..models.ops import Weight


class Tensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._files = {}
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is damaged ({error}); fetch it again") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        """Takes no memory but the result's."""
        parts = [self.part(name, rows, weight.columns) for name, rows in weight.parts]
        dtype = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
        if len(parts) == 1:
            return parts[0].to(dtype)
        whole = torch.empty(weight.rows, weight.columns, dtype=dtype)
        for place, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
            place.copy_(part)
        return whole

    def part(self, name: str, rows: int, width: int) -> torch.Tensor:
        """A view of the mapped file."""
        if name not in self._files:
            raise CheckpointError(f"{self._name} lacks the tensor {name}; check its config.json")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape == (rows * width,):
            tensor = tensor.view(rows, width)
        if tensor.shape != (rows, width) or tensor.dtype.itemsize < 2:
            raise CheckpointError(
                f"{self._name}: {name} is {tensor.dtype} {list(tensor.shape)}, and config.json "
                f"implies floats {[rows, width]}; use the files of one unquantised checkpoint"
            )
        return tensor
