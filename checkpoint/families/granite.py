"""Granite 3: Llama, with multipliers on its embeddings, scores, residual branches and logits."""

from dataclasses import replace

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    config = hf.llama_shape()
    embedding, attention, residual, logits = (
        hf.positive(key, 1.0, whole=False)
        for key in (
            "embedding_multiplier",
            "attention_multiplier",
            "residual_multiplier",
            "logits_scaling",
        )
    )
    # Only norms read the residual stream, and they undo its scale. So in place of multiplying every
    # branch, we hold the stream divided by that multiplier, and the norms' epsilon to match.
    return replace(
        config,
        embedding_multiplier=embedding / residual,
        norm_epsilon=config.norm_epsilon / residual**2,
        attention_scale=attention,
        logits_multiplier=1 / logits,
    )
