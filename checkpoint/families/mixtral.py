"""Mixtral: Mistral with experts."""

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(
        rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2, num_key_value_heads=8
    )
    return hf.with_experts(hf.with_windows(hf.llama_shape()))
