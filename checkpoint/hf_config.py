"""The fields of a config.json, checked as they are read. Every family parses with this."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

from .config import CheckpointError, ModelConfig, refusal

_MOST_EXPERTS = 1024  # As kernels/cpu/program.h has it.
# The numbers that each RoPE scaling needs, and those that it may have. `dynamic` changes nothing
# within the trained context.
_TRAINED = "original_max_position_embeddings"
_SCALINGS: dict[str, tuple[list[str], list[str]]] = {
    "default": ([], []),
    "dynamic": ([], []),
    "linear": (["factor"], []),
    "llama3": (["factor", "low_freq_factor", "high_freq_factor", _TRAINED], []),
    "yarn": (["factor"], [_TRAINED, "attention_factor", "beta_fast", "beta_slow"]),
}


class NotNative(Exception):
    """This variant of a family is left to transformers."""


@dataclass(frozen=True)
class HfConfig:
    name: str  # Of the checkpoint, for errors.
    fields: dict[str, Any]  # With those of its RoPE scaling among them.
    rope_type: str

    @classmethod
    def of(cls, name: str, raw: dict[str, Any]) -> Self:
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        kind = rope.get("rope_type") or rope.get("type") if isinstance(rope, dict) else rope
        if kind not in (None, *_SCALINGS, "longrope"):
            raise refusal(name, f"the rotary scaling {kind!r}")
        return cls(name, raw | rope, kind or "default")

    def with_defaults(self, **defaults: Any) -> Self:
        """Add transformers' defaults for this family, for the fields that the file lacks."""
        return replace(self, fields=defaults | self.fields)

    def positive(self, key: str, default: float | None = None, *, whole: bool = True) -> Any:
        value = default if self.fields.get(key) is None else self.fields[key]
        if type(value) not in ((int,) if whole else (int, float)) or not value or not value > 0:
            raise CheckpointError(f"{self.name}: {key} is {value!r}; set it in config.json")
        return value

    def llama_shape(self, intermediate_size: str = "intermediate_size") -> ModelConfig:
        """A dense model, each of whose layers caches full KV."""
        unknown = "attention_bias", "mlp_bias", "mscale", "mscale_all_dim"
        is_plain = self.fields.get("hidden_act", "silu") == "silu" and self.rope_type in _SCALINGS
        has_unknown = any(map(self.fields.get, unknown)) or not self.fields.get("truncate", True)
        if has_unknown or not is_plain:
            raise NotNative
        layers, hidden_size = self.positive("num_hidden_layers"), self.positive("hidden_size")
        heads, (needed, optional) = self.positive("num_attention_heads"), _SCALINGS[self.rope_type]
        given = [*needed, *filter(self.fields.get, optional)]
        rope = {key: self.positive(key, whole=False) for key in given}
        stretched = int(rope["factor"] * rope.get(_TRAINED, 0)) if self.rope_type == "yarn" else 0
        return ModelConfig(
            layers=layers,
            hidden_size=hidden_size,
            intermediate_size=self.positive(intermediate_size),
            heads=heads,
            kv_heads=self.positive("num_key_value_heads", heads),
            head_size=self.positive("head_dim", hidden_size // heads),
            vocab_size=self.positive("vocab_size"),
            context=max(self.positive("max_position_embeddings"), stretched),
            norm_epsilon=self.positive("rms_norm_eps", 1e-6, whole=False),
            rope_theta=self.positive("rope_theta", 10_000, whole=False),
            tied_head=bool(self.fields.get("tie_word_embeddings")),
            family=self.fields["model_type"],
            rope_scaling=rope and {"kind": self.rope_type} | rope,
        )

    def with_windows(
        self, config: ModelConfig, layers: Container[int] | None = None
    ) -> ModelConfig:
        """These layers, or else all, see a sliding window, unless `layer_types` names others."""
        if not self.fields.get("sliding_window"):
            return config
        kinds, window = self.fields.get("layer_types"), self.positive("sliding_window")
        if isinstance(kinds, list) and len(kinds) == config.layers:
            slides = [kind == "sliding_attention" for kind in kinds]
        else:
            slides = [layers is None or layer in layers for layer in range(config.layers)]
        return replace(config, windows=tuple(window * each for each in slides))

    def with_experts(self, config: ModelConfig) -> ModelConfig:
        experts = self.positive("num_local_experts", self.fields.get("num_experts"))
        top_k = self.positive("num_experts_per_tok")
        if not max(2, top_k) <= experts <= _MOST_EXPERTS:
            raise refusal(self.name, f"{experts} experts, of which a token uses {top_k}")
        return replace(config, experts=experts, top_k=top_k)
