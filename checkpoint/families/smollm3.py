"""SmolLM3. Some layers have no RoPE, and those may see a sliding window."""

from dataclasses import replace

from ..config import CheckpointError, ModelConfig
from ..hf_config import HfConfig


def parse(hf: HfConfig) -> ModelConfig:
    hf = hf.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    config, interval = hf.llama_shape(), hf.positive("no_rope_layer_interval", 4)
    layers = range(config.layers)
    # In spite of its name, this lists a 1 for each layer that has RoPE.
    has_rope = hf.fields.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    if not isinstance(has_rope, list) or len(has_rope) < config.layers:
        raise CheckpointError(f"{hf.name}: no_rope_layers must list every layer; mend config.json")
    config = replace(config, nope_layers=tuple(layer for layer in layers if not has_rope[layer]))
    return hf.with_windows(
        config, config.nope_layers if hf.fields.get("use_sliding_window") else ()
    )
