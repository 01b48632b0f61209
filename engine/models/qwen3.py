"""Qwen3: Llama, with a norm within each head of queries and keys."""

from ...checkpoint.config import ModelConfig
from . import llama
from .layers import Model, SelfAttention
from .ops import Weight


def self_attention(config: ModelConfig, layer: int) -> SelfAttention:
    at = f"model.layers.{layer}.self_attn"
    qk_norm = Weight.vector(config.head_size, f"{at}.q_norm.weight", f"{at}.k_norm.weight")
    return llama.self_attention(config, layer, qk_norm=qk_norm)


def build(config: ModelConfig) -> Model:
    return llama.build(config, attention=self_attention)
