"""The tensors in transformers' modules, and which of them our kernels can multiply by."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ROUTER = re.compile(r".*\b(gate|router|shared_expert_gate)(\.\w+)?")  # Kept in floats.


class Held(NamedTuple):
    name: str
    use: Literal["table", "vector", "matrix"]
    tensor: Tensor  # A matrix is [output][input]. A vector may have any shape.


def is_linear(name: str, module: nn.Module) -> bool:
    """A subclass may do more than multiply."""
    return type(module) in (nn.Linear, Conv1D) and not _ROUTER.fullmatch(name)


def expert_stacks(module: nn.Module) -> list[str]:
    """The names of its two stacks of matrices, if it is an MoE's experts in the usual form."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return []
    return ["gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"]


def tensors_of(model: nn.Module) -> Iterator[Held]:
    """All that a checkpoint gives it. A tensor that two modules share comes for each."""
    stored = model.state_dict().keys()
    for path, module in model.named_modules(remove_duplicate=False):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for key, tensor in own:
            if (name := f"{path}.{key}".lstrip(".")) not in stored:
                continue
            if key == "weight" and is_linear(path, module):
                yield Held(name, "matrix", tensor.T if isinstance(module, Conv1D) else tensor)
            elif key == "weight" and isinstance(module, nn.Embedding):
                yield Held(name, "table", tensor)
            elif key in expert_stacks(module):
                matrices = tensor.mT if module.is_transposed else tensor
                yield from (Held(f"{name}.{n}", "matrix", each) for n, each in enumerate(matrices))
            else:
                yield Held(name, "vector", tensor)
