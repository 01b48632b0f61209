"""Qwen2 and 2.5. Later layers may see a sliding window."""

from ..config import ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(sliding_window=4096, max_window_layers=28)
    if not hf.fields.get("use_sliding_window"):
        return hf.llama_shape()
    config = hf.llama_shape()
    return hf.with_windows(config, range(hf.fields["max_window_layers"] or 0, config.layers))
