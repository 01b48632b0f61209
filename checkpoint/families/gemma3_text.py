"""Gemma 3. Five layers in six see a sliding window, and have a RoPE of their own."""

from collections.abc import Iterator

from ..config import ModelConfig
from ..hf_config import HfConfig
from ..views import View
from . import gemma2


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(
        vocab_size=262_208,
        max_position_embeddings=131_072,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    )
    return hf.with_local_rope(gemma2.gemma_shape(hf, hf.positive("sliding_window_pattern", 6)))


def views(config: ModelConfig) -> Iterator[tuple[str, View]]:
    yield from gemma2.views(config)
    for layer in range(config.layers):
        for x in "qk":
            name = f"model.layers.{layer}.self_attn.{x}_norm.weight"
            yield gemma2.plus_one(name, config.head_size)
