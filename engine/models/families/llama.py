"""Llama. Other families reuse the parts that they have in common with it."""

from collections.abc import Callable
from dataclasses import replace

from ....checkpoint.config import ModelConfig
from ..layers import FeedForward, Mlp, Model
from ..mixers import Mixer, SelfAttention
from ..ops import Attention, Weight

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def embeddings(config: ModelConfig) -> Weight:
    table = Weight.table(EMBEDDINGS, config.vocab_size, config.hidden_size // config.tensor_ranks)
    return replace(table, is_vocabulary=True)


def input_norm(config: ModelConfig, layer: int) -> Weight:
    return Weight.vector(config.hidden_size, f"model.layers.{layer}.input_layernorm.weight")


def self_attention(
    config: ModelConfig, layer: int, bias: Weight | None = None, qk_norm: Weight | None = None
) -> SelfAttention:
    at, hidden, kv = f"model.layers.{layer}", config.hidden_size, config.kv_spec(layer)
    queries, keys = config.heads * kv.head_size, kv.heads * kv.head_size
    return SelfAttention(
        norm=input_norm(config, layer),
        qkv=Weight.matrix(f"{at}.self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
        attention=Attention(layer, bias, qk_norm),
        output=Weight.matrix(f"{at}.self_attn", queries, o_proj=hidden),
    )


def mlp(config: ModelConfig, at: str, size: int = 0) -> Mlp:
    hidden, size = config.hidden_size, size or config.intermediate_size
    gate_up = Weight.matrix(at, hidden, gate_proj=size, up_proj=size)
    return Mlp(gate_up, Weight.matrix(at, size, down_proj=hidden))


def gate(config: ModelConfig, name: str) -> Weight:
    """Of a router."""
    return Weight("vector", ((name, config.experts),), config.hidden_size, is_router=True)


def feed_forward(config: ModelConfig, layer: int) -> FeedForward:
    at = f"model.layers.{layer}"
    norm = Weight.vector(config.hidden_size, f"{at}.post_attention_layernorm.weight")
    return FeedForward(layer, norm, None, [mlp(config, f"{at}.mlp")])


def build(
    config: ModelConfig,
    attention: Callable[[ModelConfig, int], Mixer] = self_attention,
    ffn: Callable[[ModelConfig, int], FeedForward] = feed_forward,
) -> Model:
    table = embeddings(config)
    head = table.parts if config.tied_head else ((HEAD, config.vocab_size),)
    return Model(
        config,
        embeddings=table,
        attentions=[attention(config, layer) for layer in range(config.layers)],
        ffns=[ffn(config, layer) for layer in range(config.layers)],
        norm=Weight.vector(config.hidden_size, "model.norm.weight"),
        head=replace(table, use="matrix", parts=head),
    )
