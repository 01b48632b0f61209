"""Qwen3 with experts in every layer."""

from dataclasses import replace

from ..config import ModelConfig
from ..hf_config import HfConfig, NotNative


def parse(hf: HfConfig) -> ModelConfig:
    if hf.fields.get("decoder_sparse_step", 1) != 1 or hf.fields.get("mlp_only_layers"):
        raise NotNative
    hf = hf.with_defaults(sliding_window=4096, num_experts_per_tok=8, num_key_value_heads=4)
    config = hf.with_experts(hf.llama_shape("moe_intermediate_size"))
    if hf.fields.get("use_sliding_window"):
        config = hf.with_windows(config)
    return replace(config, norm_topk_prob=bool(hf.fields.get("norm_topk_prob")))
