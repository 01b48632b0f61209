"""Mixtral: Mistral, with a mixture of experts (MoE) in each layer."""

from dataclasses import replace

from ....checkpoint.config import ModelConfig
from ..layers import FeedForward, Mlp, Model
from ..ops import ExpertRouter, Weight
from . import llama


def moe(config: ModelConfig, layer: int) -> FeedForward:
    at = f"model.layers.{layer}.block_sparse_moe"
    hidden, intermediate = config.hidden_size, config.intermediate_size
    experts = [
        Mlp(
            Weight.matrix(own, hidden, w1=intermediate, w3=intermediate),
            Weight.matrix(own, intermediate, w2=hidden),
        )
        for own in (f"{at}.experts.{number}" for number in range(config.experts))
    ]
    dense = llama.feed_forward(config, layer)
    router = ExpertRouter(dense.norm, llama.gate(config, f"{at}.gate.weight"))
    return replace(dense, experts=experts, router=router)


def build(config: ModelConfig) -> Model:
    return llama.build(config, ffn=moe)
