"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and perhaps RoPE on part of a head."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from ..config import ModelConfig
from ..hf_config import HfConfig
from ..views import View


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    if hf.rope_type == "yarn":  # As transformers reads it, in this family.
        hf = replace(hf, rope_type="longrope")
    return hf.with_rotary_share(hf.with_windows(hf.llama_shape()))


def views(config: ModelConfig) -> Iterator[tuple[str, View]]:
    queries, keys = (heads * config.head_size for heads in (config.heads, config.kv_heads))
    fused = {
        ("self_attn", "qkv_proj"): {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        ("mlp", "gate_up_proj"): dict.fromkeys(["gate_proj", "up_proj"], config.intermediate_size),
    }
    for layer in range(config.layers):
        for (module, stored), parts in fused.items():
            at, edges = f"model.layers.{layer}.{module}", [*accumulate(parts.values(), initial=0)]
            whole = (f"{at}.{stored}.weight",), (edges[-1], config.hidden_size)
            for name, span in zip(parts, pairwise(edges), strict=True):
                yield f"{at}.{name}.weight", View(*whole, range(*span))
