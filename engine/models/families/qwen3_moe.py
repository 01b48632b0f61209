"""Qwen3, with a mixture of experts (MoE) in each layer that is not dense."""

from dataclasses import replace

from ....checkpoint.config import ModelConfig
from ..layers import FeedForward, Model
from ..ops import ExpertRouter
from . import llama, qwen3


def moe(config: ModelConfig, layer: int) -> FeedForward:
    at, dense = f"model.layers.{layer}.mlp", llama.feed_forward(config, layer)
    if layer in config.dense_layers:
        return replace(dense, experts=[], shared=llama.mlp(config, at, config.shared_sizes[layer]))
    experts = [llama.mlp(config, f"{at}.experts.{number}") for number in range(config.experts)]
    router = ExpertRouter(dense.norm, llama.gate(config, f"{at}.gate.weight"))
    return replace(dense, experts=experts, router=router)


def build(config: ModelConfig) -> Model:
    return llama.build(config, attention=qwen3.self_attention, ffn=moe)
