"""Each model, defined once: its family's file gives the layers of layers.py their weights."""

from importlib import import_module

from ...checkpoint.config import ModelConfig
from . import encoder
from .layers import Model


def build_model(config: ModelConfig) -> Model:
    """It names its weights, and holds none."""
    if config.encoder:
        return encoder.build(config)
    return import_module(f".families.{config.family}", __name__).build(config)
