"""A file for each native family, named for its `model_type`. engine/models/ has its model.

Each has `parse(hf: HfConfig) -> ModelConfig`, which may raise `NotNative`. One whose files fuse
matrices also has `views(config)`, which gives the name and the `View` of each.
"""

import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ..config import CheckpointError, ModelConfig
from ..hf_config import HfConfig, NotNative
from ..views import View

FAMILIES = tuple(module.name for module in iter_modules(__path__))

# Other names for a family, and the settings that they imply.
_ALIASES = {
    "gemma4_unified_text": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    # For text, their RoPE in three dimensions is the usual one.
    **{f"qwen2{x}_vl{y}": {"model_type": "qwen2"} for x in ("", "_5") for y in ("", "_text")},
    "qwen3_vl_text": {"model_type": "qwen3"},
    "glm4_moe_lite": {"model_type": "deepseek_v3"},
    "youtu": {"model_type": "deepseek_v3", "first_k_dense_replace": sys.maxsize},
}
# Their own defaults, where those are not the family's.
_DEFAULTS = {
    "glm4_moe_lite": {"first_k_dense_replace": 1, "num_experts_per_tok": 4, "n_group": 1}
    | {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
    "youtu": {"tie_word_embeddings": True},
}
# Checkpoints with a vision or audio tower, and the text model that each has unless it says.
_WITH_TOWERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    **{
        kind: f"{kind}_text"
        for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
    },
}


def text_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Of a config.json, those of the text model. A head that the files hold overrides the tie."""
    kind, text = str(raw.get("model_type")), raw.get("text_config")
    if not (kind in _WITH_TOWERS and isinstance(text, dict)):
        return raw
    is_tied = raw.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
    outer = {"tie_word_embeddings": is_tied, "quantization_config": raw.get("quantization_config")}
    return {"model_type": _WITH_TOWERS[kind]} | text | outer


def parse_native(name: str, raw: dict[str, Any]) -> ModelConfig:
    fields = text_fields(raw)
    kind = str(fields.get("model_type"))
    hf = HfConfig.of(name, _DEFAULTS.get(kind, {}) | fields | _ALIASES.get(kind, {}))
    if (family := hf.fields.get("model_type")) not in FAMILIES:
        raise NotNative
    config = import_module(f".{family}", __name__).parse(hf)
    pairs = max(map(config.rope_size, range(config.layers))) // 2
    for key in {"short_factor", "long_factor"} & config.rope_scaling.keys():
        if len(config.rope_scaling[key]) != pairs:
            raise CheckpointError(f"{name}: {key} must list {pairs} numbers; mend config.json")
    return config


def views_of(config: ModelConfig) -> dict[str, View]:
    is_ours = config.is_native and not config.encoder
    family = import_module(f".{config.family}", __name__) if is_ours else None
    return dict(family.views(config)) if family and hasattr(family, "views") else {}
