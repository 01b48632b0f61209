"""Putting quantised matrices in a model's modules, in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ....checkpoint.modules import expert_stacks, is_linear, tensors_of

Product = Callable[[Tensor], Tensor]  # From [row][input] to [row][output].


class QuantizedLinear(nn.Module):
    def __init__(self, product: Product, bias: Tensor | None, like: Tensor) -> None:
        super().__init__()
        self._product, self.bias = product, bias
        self.weight = like  # Models ask it for their dtype and device.

    def forward(self, x: Tensor) -> Tensor:
        out = self._product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return out if self.bias is None else out.add_(self.bias)


class QuantizedExperts(nn.Module):
    """As transformers calls an MoE's experts. It keeps the original's biases and activation."""

    def __init__(self, original: Any, first: list[Product], second: list[Product]) -> None:
        super().__init__()
        self._products, names = [first, second], expert_stacks(original)
        self._biases = [
            getattr(original, f"{n}_bias") if original.has_bias else None for n in names
        ]
        self._activation = original._apply_gate if "gate_up_proj" in names else original.act_fn
        for name in names:
            delattr(original, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, places = (top_k_index == expert).nonzero(as_tuple=True)
            inner = self._activation(self._linear(0, expert, hidden_states[rows]))
            output = self._linear(1, expert, inner) * top_k_weights[rows, places, None]
            mixed.index_add_(0, rows, output.to(mixed.dtype))
        return mixed

    def _linear(self, which: int, expert: int, x: Tensor) -> Tensor:
        out, biases = self._products[which][expert](x), self._biases[which]
        return out if biases is None else out + biases[expert]


def fill(
    model: nn.Module,
    floats: Callable[[str], Tensor],
    product: Callable[[str], Product],
    like: Tensor,
) -> None:
    """Give an empty model its weights, by their names. A table keeps the dtype that it comes in."""
    for name, use, empty in list(tensors_of(model)):
        if use != "matrix":
            given = floats(name).view(empty.shape).to(like.device)
            empty.requires_grad_(False).data = given if use == "table" else given.to(empty.dtype)
    for path, module in list(model.named_modules()):
        if is_linear(path, module):
            bias = getattr(module, "bias", None)
            model.set_submodule(path, QuantizedLinear(product(f"{path}.weight"), bias, like))
        elif stacks := expert_stacks(module):
            experts = range(len(module.get_parameter(stacks[0])))
            first, second = ([product(f"{path}.{s}.{n}") for n in experts] for s in stacks)
            model.set_submodule(path, QuantizedExperts(module, first, second))
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda module, ids, rows: rows.to(like.dtype))
    model.to(like.device)
