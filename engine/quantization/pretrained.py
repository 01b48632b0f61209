"""A checkpoint as transformers loads it. That knows how each family names its tensors."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from ...checkpoint.config import CheckpointError, read_json
from ...checkpoint.families import text_fields
from ...checkpoint.files import Checkpoint
from ...checkpoint.modules import tensors_of
from ...checkpoint.tensors import SafetensorsReader
from ...checkpoint.weights import INDEX
from ..models.ops import Weight
from .tensors import SLAB_WEIGHTS

log = logging.getLogger(__name__)

# The names that the text model has beside a vision tower.
_TEXT_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
_SETTINGS: dict[str, Any] = {"attn_implementation": "eager", "trust_remote_code": False}


class PretrainedTensors:
    """A `Source`. Tensors stay in their mapped files, unless transformers has to stack them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        experts = (each for each in checkpoint.config.tensors if each.name[-1].isdigit())
        if stacked := sum(2 * each.rows * each.columns for each in experts):
            log.warning("transformers takes %.1f GB for a while, to stack experts.", stacked / 1e9)
        model = load_pretrained(checkpoint, "auto")
        self._tensors = {held.name: held.tensor.detach() for held in tensors_of(model)}

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        ((name, rows),) = weight.parts
        return self._tensors[name].reshape(rows, weight.columns).to(dtype=dtype)

    def slabs(self, weight: Weight) -> Iterator[torch.Tensor]:
        return iter(self.read(weight, None).split(max(1, SLAB_WEIGHTS // weight.columns)))


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    raw = read_json(checkpoint.folder / "config.json")
    with _standard_folder(checkpoint) as folder:
        try:
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                key_mapping=None if text_fields(raw) is raw else _TEXT_NAMES,
                use_safetensors=True,
                use_kernels=False,  # Those are code from the hub.
                output_loading_info=True,
                **_SETTINGS,
            )
        except Exception as error:  # transformers raises many kinds.
            raise CheckpointError(
                f"cannot load {checkpoint.name} ({error}); fetch it again"
            ) from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # It would fill them with noise.
        raise CheckpointError(
            f"{checkpoint.name} lacks the tensor {missing[0]}; check its config.json"
        )
    return model


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Its weights are never written, so they take no memory. Its buffers are made as usual."""
    transformers.logging.set_verbosity_error()
    fields = _config_fields(checkpoint)
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **_SETTINGS)
    return model.eval()


def _config_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    fields = text_fields(read_json(checkpoint.folder / "config.json"))
    return {
        k: v for k, v in fields.items() if k not in ("transformers_weights", "quantization_config")
    }


@contextmanager
def _standard_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """The files that we chose and identified, laid out as transformers expects, with an index."""
    reader = SafetensorsReader(checkpoint.weight_files())
    names = {path: f"{n}.safetensors" for n, path in enumerate(sorted({*reader.paths.values()}))}
    weight_map = {reader.keys[name]: names[path] for name, path in reader.paths.items()}
    with TemporaryDirectory(prefix="twinpool-") as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(_config_fields(checkpoint)))
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        for path, name in names.items():
            (folder / name).symlink_to(path)
        yield folder
