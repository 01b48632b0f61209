"""Prints what transformers makes of a config.json that we have no definition for.

It is a program of its own, because the router must not import torch. No weights are read.
"""

import json
import sys
from typing import Any

import torch
import transformers

from .modules import tensors_of


class _Unsupported(Exception):
    pass


def describe(raw: dict[str, Any]) -> dict[str, Any]:
    kind = raw.pop("model_type", None)
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        unknown = f"the architecture {kind!r}"
        raise _Unsupported(f"remote code, for {unknown}" if raw.get("auto_map") else unknown)
    whole = transformers.AutoConfig.for_model(kind, **raw)
    if type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or whole.is_encoder_decoder:
        raise _Unsupported(f"the architecture {kind!r}, which is not decoder-only")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(whole, trust_remote_code=False)
    config = whole.get_text_config()
    _check(kind, model, config)

    def setting(*names: str) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    heads, window = config.num_attention_heads, setting("sliding_window") or 0
    kinds = setting("layer_types") or ["sliding_attention"] * config.num_hidden_layers
    intermediate_size = setting("intermediate_size", "n_inner", "ffn_dim")
    return {
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": intermediate_size or 4 * config.hidden_size,
        "heads": heads,
        "kv_heads": 1 if setting("multi_query") else setting("num_key_value_heads") or heads,
        "head_size": setting("head_dim") or config.hidden_size // heads,
        "vocab_size": config.vocab_size,
        "context": _usable_context(config),
        "windows": [window * (each == "sliding_attention") for each in kinds],
        "tied_head": model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        "parameters": model.num_parameters(),
        "tensors": [
            (name, use, *((1, tensor.numel()) if use == "vector" else tensor.shape))
            for name, use, tensor in tensors_of(model)
        ],
    }


def _check(kind: str, model: Any, config: Any) -> None:
    other_layers = set(getattr(config, "layer_types", None) or ())
    other_layers -= {"full_attention", "sliding_attention"}
    if getattr(model, "_is_stateful", False) or other_layers & {"linear_attention", "mamba"}:
        raise _Unsupported(f"recurrent layers ({kind!r})")
    if other_layers:
        raise _Unsupported(f"layers of the kind {min(other_layers)!r}")
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_masked and not getattr(config, "is_decoder", False)
    if is_encoder or getattr(config, "use_bidirectional_attention", None):
        raise _Unsupported(f"the architecture {kind!r}, which is not decoder-only")
    if not model._supports_attention_backend:
        raise _Unsupported(f"the architecture {kind!r}, whose attention cannot be replaced")
    if getattr(config, "kv_lora_rank", None):
        raise _Unsupported("latent attention")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise _Unsupported("attention sinks")


def _usable_context(config: Any) -> int:
    """Past its original length, LongRoPE rotates every position anew, and cached keys go stale."""
    rope = getattr(config, "rope_parameters", None) or {}
    scalings = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    longrope = [each for each in scalings if each.get("rope_type") == "longrope"]
    original = [each["original_max_position_embeddings"] for each in longrope]
    return min([config.max_position_embeddings, *original])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    try:
        answer = describe(json.load(sys.stdin))
    except _Unsupported as feature:
        answer = {"refused": str(feature)}
    except Exception as error:  # transformers raises many kinds.
        answer = {"refused": f"a configuration that transformers rejects ({str(error)[:200]})"}
    print(json.dumps(answer))
