"""GLM-4.5 to 4.7: dense layers first, then experts beside a shared one. RoPE is on half a head."""

from dataclasses import replace

from ..config import ModelConfig, Variant
from ..hf_config import HfConfig, NotNative


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        partial_rotary_factor=0.5,
        num_experts_per_tok=8,
        n_shared_experts=1,
        first_k_dense_replace=1,
        norm_topk_prob=True,
    )
    if hf.positive("n_group", 1) != hf.positive("topk_group", 1):  # Routing within groups.
        raise NotNative
    config = hf.with_experts(hf.without("attention_bias").llama_shape("moe_intermediate_size"))
    dense = list(range(min(config.layers, hf.count("first_k_dense_replace"))))
    shared = config.intermediate_size * hf.count("n_shared_experts")
    return replace(
        hf.with_rotary_share(hf.with_dense_layers(config, dense, shared)),
        norm_topk_prob=bool(hf.fields["norm_topk_prob"]),
        variant=Variant(
            has_qkv_bias=bool(hf.fields.get("attention_bias")),
            has_qk_norm=bool(hf.fields.get("use_qk_norm")),
            routed_scale=hf.positive("routed_scaling_factor", 1.0, whole=False),
        ),
    )
