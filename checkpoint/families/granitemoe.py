"""Granite with experts. Its files stack each layer's experts in two tensors."""

from collections.abc import Iterator

from ..config import ModelConfig, refusal
from ..hf_config import HfConfig, NotNative
from ..views import View, stacked_experts
from . import granite


def parse(hf: HfConfig) -> ModelConfig:
    if hf.fields.get("quantization_config"):
        raise refusal(hf.name, "stacked experts in a quantised checkpoint other than a GGUF")
    hf = hf.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    if hf.fields["num_local_experts"] == 1:
        raise NotNative
    return hf.with_experts(granite.parse(hf))


def views(config: ModelConfig) -> Iterator[tuple[str, View]]:
    """They have Mixtral's names. A stored tensor has IBM's name, or the one in transformers 5."""
    for layer in range(config.layers):
        at = f"model.layers.{layer}.block_sparse_moe"
        router = f"{at}.router.layer.weight", f"{at}.router.weight"
        gate_up = f"{at}.input_linear.weight", f"{at}.experts.gate_up_proj"
        down = f"{at}.output_linear.weight", f"{at}.experts.down_proj"
        yield f"{at}.gate.weight", View.whole(router, config.experts, config.hidden_size)
        yield from stacked_experts(config, gate_up, down, f"{at}.experts", ("w1", "w3", "w2"))
