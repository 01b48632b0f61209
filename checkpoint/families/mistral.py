"""Mistral. Every layer sees a sliding window, if it has one."""

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return hf.with_windows(hf.llama_shape())
