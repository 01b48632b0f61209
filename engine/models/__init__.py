"""A file for each native family, named for its `model_type`, on the layers of layers.py.

Each has `build(config: ModelConfig) -> Model`, and knows its checkpoint's tensor names.
"""

from importlib import import_module

from ...checkpoint.config import ModelConfig
from .layers import Model


def build_model(config: ModelConfig) -> Model:
    """It names its weights, and holds none."""
    return import_module(f".{config.family}", __name__).build(config)
