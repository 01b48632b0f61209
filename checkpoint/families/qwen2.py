"""Qwen2 and 2.5. Later layers may see a sliding window."""

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(sliding_window=4096, max_window_layers=28)
    config = hf.llama_shape()
    if not hf.fields.get("use_sliding_window"):
        return config
    return hf.with_windows(config, range(hf.fields["max_window_layers"] or 0, config.layers))
