"""Undoes llama.cpp's converter: from a file's metadata and tensors to transformers' names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import Keys

from ..config import CheckpointError, ModelConfig, refusal
from .header import Metadata, TensorInfo, damaged

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, worked out for each frequency.

_FAMILIES = {name: name for name in ("granite", "granitemoe", "llama", "qwen2", "qwen3", "smollm3")}
_FAMILIES |= {"qwen3moe": "qwen3_moe"}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# Settings that change nothing at these values, and that we do not have at any other.
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_truncate": True,
}


@dataclass(frozen=True)
class Place:
    """Where the file keeps one of transformers' tensors."""

    tensor: str
    shape: tuple[int, ...]
    expert: int | None = None  # A layer's experts are stacked in one tensor.
    # If not zero, RoPE's pairs are neighbours in each head of this size, and not its two halves.
    interleaved: int = 0


def architecture_of(metadata: Metadata) -> str:
    if metadata.get(Keys.General.TYPE, str, "model") == "adapter":
        raise CheckpointError(
            f"{metadata.name} is a LoRA adapter, not a whole model; merge it into its base model "
            "with llama-export-lora, and serve the result"
        )
    if (architecture := metadata.get(Keys.General.ARCHITECTURE, str)) not in _FAMILIES:
        raise CheckpointError(
            f"{metadata.name} has the architecture {architecture!r:.40}, and twinpool reads GGUF "
            f"only for {', '.join(_FAMILIES)}; name the model's safetensors checkpoint"
        )
    return architecture


def hf_fields(metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """The config.json that the file was made from, as far as it tells."""
    arch = architecture_of(metadata)

    def size(key: str, *default: int | None) -> Any:
        return metadata.positive(f"{arch}.{key}", int, *default)

    hidden, heads = size("embedding_length"), size("attention.head_count")
    kv_heads = size("attention.head_count_kv", heads)
    head_size = size("attention.key_length", hidden // heads)
    if heads % kv_heads or not head_size or head_size % 2:
        raise damaged(metadata.name, f"it has {heads} heads of {head_size}, and {kv_heads} for KV")
    whole_heads = dict.fromkeys(["attention.value_length", "rope.dimension_count"], head_size)
    for key, neutral in (_NEUTRAL | whole_heads).items():
        if (value := metadata.values.get(f"{arch}.{key}", neutral)) != neutral:
            raise refusal(metadata.name, f"{arch}.{key} = {value!r:.40}")
    if _EMBEDDINGS not in tensors:
        raise damaged(metadata.name, f"it lacks the tensor {_EMBEDDINGS}")
    layers, experts = size("block_count"), metadata.get(f"{arch}.expert_count", int, 0)
    if layers > len(tensors):
        raise damaged(metadata.name, f"it has {len(tensors)} tensors for {layers} layers")

    fields = {
        "model_type": _FAMILIES[arch],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": max(1, tensors[_EMBEDDINGS].shape[0]),
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": _real(metadata, f"{arch}.attention.layer_norm_rms_epsilon"),
        "rope_theta": _real(metadata, f"{arch}.rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(metadata, arch),
        "tie_word_embeddings": _HEAD not in tensors,
    }
    if arch == "qwen3moe":
        fields |= {"moe_intermediate_size": size("expert_feed_forward_length")}
        fields |= {"num_experts": size("expert_count"), "norm_topk_prob": True}
    else:
        fields |= {"intermediate_size": size("feed_forward_length")}
    if arch == "llama":  # Which also stands for Mistral and Mixtral.
        window = metadata.get(f"{arch}.attention.sliding_window", int, 0)
        if experts or window:
            fields |= {"model_type": "mistral", "sliding_window": window or None}
        if experts:
            fields |= {"model_type": "mixtral", "num_local_experts": size("expert_count")}
    if arch.startswith("granite"):
        if metadata.values.get(f"{arch}.rope.scaling.finetuned") is False:  # Here it means NoPE.
            raise refusal(metadata.name, "Granite's layers without RoPE")
        fields |= {field: _real(metadata, f"{arch}.{key}") for key, field in _GRANITE.items()}
    if arch == "granitemoe":
        fields |= {"num_local_experts": size("expert_count")}
    return fields | ({"num_experts_per_tok": size("expert_used_count")} if experts else {})


def _real(metadata: Metadata, key: str, *default: float) -> float:
    """The file has it in float32, where 1e-05 is 9.99999975e-06."""
    return float(str(np.float32(metadata.positive(key, float, *default))))


def _rope_scaling(metadata: Metadata, arch: str) -> dict[str, Any] | None:
    at, older = f"{arch}.rope.scaling", f"{arch}.rope.scale_linear"
    if (kind := metadata.get(f"{at}.type", str, "linear")) not in ("none", "linear", "yarn"):
        raise refusal(metadata.name, f"the rotary scaling {kind!r:.40}")
    factor = next((key for key in (f"{at}.factor", older) if metadata.values.get(key)), None)
    if kind == "none" or not factor:
        return None
    scaling = {"rope_type": kind, "factor": _real(metadata, factor)}
    if kind == "yarn":
        context = metadata.positive(f"{arch}.context_length")
        trained = metadata.positive(f"{at}.original_context_length", int, context)
        given = (key for key in _YARN if f"{at}.{key}" in metadata.values)
        scaling |= {_YARN[key]: _real(metadata, f"{at}.{key}") for key in given}
        scaling |= {"original_max_position_embeddings": trained}
    return scaling


def places(name: str, config: ModelConfig, tensors: Mapping[str, TensorInfo]) -> dict[str, Place]:
    """By transformers' names. The file must have just these, or it is another kind of model."""
    found, unused = {}, tensors.keys() - {ROPE_DIVISORS}
    for key, place in _expected(config):
        if place.tensor not in tensors:
            raise damaged(name, f"it lacks the tensor {place.tensor}")
        shape = place.shape if place.expert is None else (config.experts, *place.shape)
        if (stored := tensors[place.tensor].shape) != shape:
            raise damaged(name, f"{place.tensor} is {list(stored)}, and not {list(shape)}")
        found[key] = place
        unused.discard(place.tensor)
    if unused:
        raise refusal(name, f"the tensor {min(unused)!r:.80}")
    return found


def _expected(config: ModelConfig) -> Iterator[tuple[str, Place]]:
    table = config.vocab_size, config.hidden_size
    yield "model.embed_tokens.weight", Place(_EMBEDDINGS, table)
    yield "model.norm.weight", Place("output_norm.weight", (config.hidden_size,))
    if not config.tied_head:
        yield "lm_head.weight", Place(_HEAD, table)
    for layer in range(config.layers):
        for part in _attention, _feed_forward:
            for key, place in part(config, f"blk.{layer}"):
                yield f"model.layers.{layer}.{key}", place


def _attention(config: ModelConfig, at: str) -> Iterator[tuple[str, Place]]:
    hidden, size = config.hidden_size, config.head_size
    yield "input_layernorm.weight", Place(f"{at}.attn_norm.weight", (hidden,))
    yield (
        "self_attn.o_proj.weight",
        Place(f"{at}.attn_output.weight", (hidden, config.heads * size)),
    )
    for x, heads in ("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads):
        interleaved = size * (x != "v" and not config.family.startswith("qwen"))
        matrix = Place(f"{at}.attn_{x}.weight", (heads * size, hidden), interleaved=interleaved)
        yield f"self_attn.{x}_proj.weight", matrix
        if config.family == "qwen2":
            yield f"self_attn.{x}_proj.bias", Place(f"{at}.attn_{x}.bias", (heads * size,))
        if config.family.startswith("qwen3") and x != "v":
            yield f"self_attn.{x}_norm.weight", Place(f"{at}.attn_{x}_norm.weight", (size,))


def _feed_forward(config: ModelConfig, at: str) -> Iterator[tuple[str, Place]]:
    hidden, intermediate = config.hidden_size, config.intermediate_size
    has_mixtral_names = config.family in ("mixtral", "granitemoe")
    module = "block_sparse_moe" if has_mixtral_names else "mlp"
    yield "post_attention_layernorm.weight", Place(f"{at}.ffn_norm.weight", (hidden,))
    if config.experts > 1:
        yield f"{module}.gate.weight", Place(f"{at}.ffn_gate_inp.weight", (config.experts, hidden))
    for matrix, in_mixtral in ("gate", "w1"), ("down", "w2"), ("up", "w3"):
        own = f"{in_mixtral}.weight" if has_mixtral_names else f"{matrix}_proj.weight"
        shape = (hidden, intermediate) if matrix == "down" else (intermediate, hidden)
        if config.experts == 1:
            yield f"mlp.{own}", Place(f"{at}.ffn_{matrix}.weight", shape)
            continue
        stacked = f"{at}.ffn_{matrix}_exps.weight"
        for expert in range(config.experts):
            yield f"{module}.experts.{expert}.{own}", Place(stacked, shape, expert)
