"""A file for each native family, named for its `model_type`, as its model is in engine/models/.

Each has `parse(hf: HfConfig) -> ModelConfig | None`. None leaves a checkpoint to transformers.
"""

from importlib import import_module
from pkgutil import iter_modules

from ..config import ModelConfig
from ..hf_config import HfConfig

FAMILIES = tuple(module.name for module in iter_modules(__path__))


def parse_native(hf: HfConfig) -> ModelConfig | None:
    family = hf.fields.get("model_type")
    return import_module(f".{family}", __name__).parse(hf) if family in FAMILIES else None
