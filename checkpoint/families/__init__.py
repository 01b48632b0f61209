"""A file for each native family, named for its `model_type`, as its model is in engine/models/.

Each has `parse(hf: HfConfig) -> ModelConfig`, which may raise `NotNative`.
"""

from importlib import import_module
from pkgutil import iter_modules

from ..config import ModelConfig
from ..hf_config import HfConfig, NotNative

FAMILIES = tuple(module.name for module in iter_modules(__path__))


def parse_native(hf: HfConfig) -> ModelConfig:
    if (family := hf.fields.get("model_type")) not in FAMILIES:
        raise NotNative
    return import_module(f".{family}", __name__).parse(hf)
