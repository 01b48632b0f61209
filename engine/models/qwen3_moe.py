"""Qwen3, with a mixture of experts (MoE) in each layer."""

from dataclasses import replace

from ...checkpoint.config import ModelConfig
from . import llama, qwen3
from .layers import FeedForward, Model
from .ops import Weight


def moe(config: ModelConfig, layer: int) -> FeedForward:
    at = f"model.layers.{layer}.mlp"
    experts = [llama.mlp(config, f"{at}.experts.{number}") for number in range(config.experts)]
    gate = Weight("vector", ((f"{at}.gate.weight", config.experts),), config.hidden_size)
    return replace(llama.feed_forward(config, layer), experts=experts, gate=gate)


def build(config: ModelConfig) -> Model:
    return llama.build(config, attention=qwen3.self_attention, ffn=moe)
