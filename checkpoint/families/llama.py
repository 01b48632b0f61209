"""Llama 2 and 3, and SmolLM2. Every layer caches full KV."""

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    return hf.llama_shape()
