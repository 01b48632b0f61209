"""A model that runs through transformers, as far as holding its weights needs to know it."""

import re
from dataclasses import dataclass

from ...checkpoint.config import ModelConfig
from .ops import Part, Weight

_KV = re.compile(r"\.(k_proj|v_proj|qkv_proj|c_attn|query_key_value|Wqkv)\.")
_DOWN = re.compile(r"\.(\d+)\..*(down_proj|fc2|fc_out|dense_4h_to_h|mlp\.c_proj)\.")


@dataclass(frozen=True)
class ListedModel:
    """A matrix's role is told from the names that transformers' models usually give it."""

    config: ModelConfig

    def weights(self) -> list[Weight]:
        return [
            Weight(use, ((name, rows),), width) for name, use, rows, width in self.config.tensors
        ]

    @property
    def head(self) -> Weight:
        return [weight for weight in self.weights() if weight.use == "matrix"][-1]

    def kv_parts(self) -> list[Part]:
        return [part for part in self._parts() if _KV.search(part[0])]

    def gate_parts(self) -> list[Part]:
        return [part for part in self._parts() if ".gate_proj." in part[0]]

    def down_parts(self) -> dict[Part, int]:
        """With each one's layer."""
        return {part: int(match[1]) for part in self._parts() if (match := _DOWN.search(part[0]))}

    def _parts(self) -> list[Part]:
        return [(each.name, each.rows) for each in self.config.tensors]
