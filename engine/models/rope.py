"""Rotary position embeddings (RoPE), and the ways in which they are scaled."""

from math import ceil, floor, log, tau
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoint.config import ModelConfig


def rope_cache(config: ModelConfig, positions: int) -> NDArray[np.float32]:
    """[position][cosines, then sines]. The angles are rounded to float32, as in training."""
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    frequencies = 1 / (config.rope_theta**exponents).astype(np.float32)
    factor, length = config.rope_scaling.get("factor", 1), 1.0
    slowed = _slowed_share(config, frequencies)
    divisors = np.array(config.rope_scaling.get("divisors", 1), np.float32)  # A GGUF may list them.
    frequencies = (frequencies * (1 - slowed + slowed / factor)).astype(np.float32) / divisors
    if config.rope_scaling.get("kind") == "yarn":
        length = config.rope_scaling.get("attention_factor") or 1 + 0.1 * log(max(1, factor))
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
    return (length * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)


def _slowed_share(config: ModelConfig, frequencies: NDArray[Any]) -> NDArray[Any]:
    """How far scaling slows each pair: those that turned often within the first context, least."""
    scaling = config.rope_scaling
    trained = scaling.get("original_max_position_embeddings", config.context)
    if scaling.get("kind") == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return np.clip((high - trained * frequencies / tau) / (high - low), 0, 1)
    if scaling.get("kind") == "yarn":
        first, last = (
            len(frequencies) * log(trained / (rotations * tau)) / log(config.rope_theta)
            for rotations in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        first, last = max(0, floor(first)), min(ceil(last), config.head_size - 1)
        return np.clip((np.arange(len(frequencies)) - first) / ((last - first) or 1e-3), 0, 1)
    return np.ones_like(frequencies)
