"""gpt-oss. Every other layer sees a sliding window. Its experts are stacked, usually in MXFP4."""

from collections.abc import Iterator
from dataclasses import replace

from ..config import Glu, ModelConfig, refusal
from ..hf_config import HfConfig, NotNative
from ..views import View

_YARN = {"factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def parse(hf: HfConfig) -> ModelConfig:
    settings = hf.fields.get("quantization_config")
    if settings and settings.get("quant_method") != "mxfp4":
        raise refusal(hf.name, "stacked experts that are quantised, and not in MXFP4 or a GGUF")
    if not (hf.fields.get("rope_scaling") or hf.fields.get("rope_parameters")):
        hf = replace(hf.with_defaults(**_YARN), rope_type="yarn")
    hf = hf.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        sliding_window=128,
        num_experts_per_tok=4,
    )
    if not hf.fields.get("attention_bias", True):
        raise NotNative
    config = hf.with_experts(hf.without("attention_bias").llama_shape())
    slope = hf.positive("swiglu_alpha", 1.702, whole=False)
    glu = Glu(slope, limit=hf.positive("swiglu_limit", 7.0, whole=False), shift=1.0)
    return replace(hf.with_windows(config, range(0, config.layers, 2)), glu=glu)


def views(config: ModelConfig) -> Iterator[tuple[str, View]]:
    """The rows of `gate_proj` and `up_proj` alternate."""
    experts, hidden, size = config.experts, config.hidden_size, config.intermediate_size
    parts = {
        "gate_proj": ("gate_up_proj", range(0, 2 * size, 2), 2 * size, hidden),
        "up_proj": ("gate_up_proj", range(1, 2 * size, 2), 2 * size, hidden),
        "down_proj": ("down_proj", range(hidden), hidden, size),
    }
    for layer in range(config.layers):
        at = f"model.layers.{layer}.mlp.experts"
        for name, (stored, rows, outputs, inputs) in parts.items():
            names, biases = (f"{at}.{stored}",), (f"{at}.{stored}_bias",)
            for expert in range(experts):
                if config.quantization:  # Its reader gives a stack as one tall matrix.
                    own = range(expert * outputs + rows.start, (expert + 1) * outputs, rows.step)
                    matrix = View(names, (experts * outputs, inputs), own)
                else:
                    matrix = View(names, (experts, inputs, outputs), rows, expert, True)
                yield f"{at}.{expert}.{name}.weight", matrix
                yield f"{at}.{expert}.{name}.bias", View(biases, (experts, outputs), rows, expert)
