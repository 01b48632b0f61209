"""Qwen3, which is configured as Qwen2 is."""

from ..config import ModelConfig
from ..hf_config import HfConfig
from . import qwen2


def parse(hf: HfConfig) -> ModelConfig:
    return qwen2.parse(hf.with_defaults(head_dim=128))
