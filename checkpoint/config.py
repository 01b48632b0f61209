"""A model's configuration, reduced to what we compute with."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class CheckpointError(Exception):
    """A model cannot be served. The message is one line that says what to change."""


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rotary_base: float
    tied_head: bool
    end_tokens: frozenset[int]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, in any encoding that an editor saves JSON in; empty if no file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as JSON ({error}); mend or replace it") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; mend or replace it")
    return content


def read_config(name: str, folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    if not raw:
        raise CheckpointError(f"{name} has no config.json; name a Hugging Face checkpoint")
    rotary = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if feature := _unsupported(raw, rotary):
        raise CheckpointError(
            f"{name} has {feature}, which twinpool cannot serve; "
            "choose a plain Llama model, such as HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    raw |= rotary

    def positive(key: str, default: float | None = None, *, whole: bool = True) -> Any:
        value = default if raw.get(key) is None else raw[key]
        if type(value) not in ((int,) if whole else (int, float)) or not value or not value > 0:
            raise CheckpointError(f"{name}: {key} is {value!r}; set it in config.json")
        return value

    width, heads = positive("hidden_size"), positive("num_attention_heads")
    config = ModelConfig(
        layers=positive("num_hidden_layers"),
        width=width,
        inner_width=positive("intermediate_size"),
        heads=heads,
        kv_heads=positive("num_key_value_heads", heads),
        head_size=positive("head_dim", width // heads),
        vocabulary=positive("vocab_size"),
        context=positive("max_position_embeddings"),
        norm_epsilon=positive("rms_norm_eps", 1e-6, whole=False),
        rotary_base=positive("rope_theta", 10_000, whole=False),
        tied_head=bool(raw.get("tie_word_embeddings")),
        end_tokens=_end_tokens(raw) | _end_tokens(read_json(folder / "generation_config.json")),
    )
    if config.heads % config.kv_heads:
        raise CheckpointError(
            f"{name}: num_key_value_heads does not divide num_attention_heads; mend config.json"
        )
    return config


def _unsupported(raw: dict[str, Any], rotary: object) -> str | None:
    if raw.get("model_type") != "llama":
        return f"the architecture {raw.get('model_type')!r}"
    if raw.get("quantization_config"):
        return "quantised weights"
    if raw.get("attention_bias") or raw.get("mlp_bias"):
        return "biases"
    if raw.get("hidden_act", "silu") != "silu":
        return f"the activation {raw['hidden_act']!r}"
    kind = rotary.get("rope_type") or rotary.get("type") if isinstance(rotary, dict) else rotary
    if kind not in (None, "default"):
        return f"the rotary scaling {kind!r}"
    return None


def _end_tokens(raw: dict[str, Any]) -> frozenset[int]:
    ids = raw.get("eos_token_id")
    return frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))
