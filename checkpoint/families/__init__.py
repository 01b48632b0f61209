"""A file for each native family, named for its `model_type`, as its model is in engine/models/.

Each has `parse(hf: HfConfig) -> ModelConfig`, which may raise `NotNative`. One whose files fuse
matrices also has `views(config)`, which gives the name and the `View` of each.
"""

from importlib import import_module
from pkgutil import iter_modules

from ..config import ModelConfig
from ..hf_config import HfConfig, NotNative
from ..views import View

FAMILIES = tuple(module.name for module in iter_modules(__path__))


def parse_native(hf: HfConfig) -> ModelConfig:
    if (family := hf.fields.get("model_type")) not in FAMILIES:
        raise NotNative
    return import_module(f".{family}", __name__).parse(hf)


def views_of(config: ModelConfig) -> dict[str, View]:
    family = import_module(f".{config.family}", __name__) if config.is_native else None
    return dict(family.views(config)) if family and hasattr(family, "views") else {}
