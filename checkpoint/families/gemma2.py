"""Gemma 2. Every other layer sees a sliding window, and scores and logits are soft-capped."""

from collections.abc import Iterator
from dataclasses import replace
from math import pi, sqrt

from ..config import Glu, ModelConfig
from ..hf_config import HfConfig, NotNative
from ..views import View

# GELU's usual approximation, since 1 + tanh(x) is 2 * sigmoid(2 * x).
_GEGLU = Glu(slope=2 * sqrt(2 / pi), cubic=2 * sqrt(2 / pi) * 0.044715)
_NORMS = "input", "post_attention", "pre_feedforward", "post_feedforward"


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
    config = gemma_shape(hf.with_defaults(vocab_size=256_000, max_position_embeddings=8192), 2)
    return replace(config, attention_softcap=_softcap(hf, "attn_logit_softcapping"))


def gemma_shape(hf: HfConfig, period: int) -> ModelConfig:
    """One layer in each `period` has no window. Files often leave these defaults out."""
    hf = hf.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    is_causal = hf.fields.get("use_bidirectional_attention") in (None, False, "vision")
    if not is_causal or hf.fields.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
        raise NotNative
    config = hf.without("hidden_act").llama_shape()
    return replace(
        hf.with_windows(config, [n for n in range(config.layers) if (n + 1) % period]),
        embedding_multiplier=sqrt(config.hidden_size),
        attention_scale=hf.positive("query_pre_attn_scalar", 256, whole=False) ** -0.5,
        logits_softcap=_softcap(hf, "final_logit_softcapping"),
        glu=_GEGLU,
    )


def views(config: ModelConfig) -> Iterator[tuple[str, View]]:
    yield plus_one("model.norm.weight", config.hidden_size)
    for layer in range(config.layers):
        for norm in _NORMS:
            yield plus_one(f"model.layers.{layer}.{norm}_layernorm.weight", config.hidden_size)


def plus_one(name: str, size: int) -> tuple[str, View]:
    """A norm's weights are stored as their difference from one."""
    return name, View((name,), (size,), range(size), plus=1.0)


def _softcap(hf: HfConfig, key: str) -> float:
    return hf.positive(key, whole=False) if hf.fields.get(key) else 0.0
