"""Any other attention model: transformers' own modules, with our paged attention plugged in."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor

from ...checkpoint.config import CheckpointError, read_json
from ...checkpoint.files import Checkpoint
from ...checkpoint.tensors import SafetensorsReader
from ...checkpoint.weights import INDEX
from ...kvcache.device import DeviceCache
from .attention import PagedAttention, PagedStep
from .base import Logits, Slice

log = logging.getLogger(__name__)

_NAME = "twinpool"
_TRIAL_TOKENS = 24  # Enough to compile the kernel for prompts, and within one block.


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """A step is one row of a batch, [1][head][token][dim], with the sequences end to end."""
    backend: TransformersBackend = options[_NAME]
    rows = (x[0].transpose(0, 1) for x in (query, key, value))
    attended = backend.attend(
        module.layer_idx, *rows, options.get("scaling"), options.get("softcap")
    )
    return attended[None].to(query.dtype), None


transformers.AttentionInterface.register(_NAME, _attention)


class TransformersBackend:
    samples_on_device = False

    def __init__(self, checkpoint: Checkpoint, cache: DeviceCache, threads: int) -> None:
        self.cache = cache
        self.progress = 0
        self.cores = threads
        self._config = checkpoint.config
        self._model = _load(checkpoint, cache.like.dtype).to(cache.kv.device)
        self._attention: Callable[[DeviceCache, Sequence[Slice]], PagedStep] = PagedAttention
        self._check(checkpoint.name)

    def run(self, slices: Sequence[Slice]) -> Logits:
        torch.set_num_threads(self.cores)
        step = self._step = self._attention(self.cache, slices)
        with torch.no_grad():
            logits = self._model(
                step.tokens[None],
                position_ids=step.positions[None],
                logits_to_keep=step.outputs,
                use_cache=False,
                **{_NAME: self},
            ).logits
        return logits[0].float().cpu().numpy()

    def attend(self, layer: int, *given: Any) -> Tensor:
        query, key, value, scale, cap = given
        self.progress += 1
        return self._step(layer, query, key, value, self._config.kv_spec(layer).window, scale, cap)

    def use_our_kernel(self) -> None:
        """If it gives the logits that torch's attention does."""
        try:
            from .cuda.paged import KernelAttention

            self._attention = partial(KernelAttention, self._config)
            self._compare()
        except Exception as error:  # Also no Triton, no C compiler for it, or too old a GPU.
            self._attention = PagedAttention
            log.warning("The cuda attention kernel is not used: %s.", _one_line(error))

    def _check(self, name: str) -> None:
        """A model may mix its tokens in a way that we never see. A chunked prefill shows that."""
        count = min(_TRIAL_TOKENS, self._config.context)
        self._trial_tokens = [i * 7919 % self._config.vocab_size for i in range(count)]
        try:
            with torch.no_grad():
                given = torch.tensor([self._trial_tokens], device=self.cache.kv.device)
                self._expected = self._model(given, use_cache=False).logits[0, -1].float().cpu()
            self._model.set_attn_implementation(_NAME)
            self._compare()
        except Exception as error:  # From a model's own code.
            raise CheckpointError(
                f"{name} does not work with paged attention ({_one_line(error)}); "
                "choose another model"
            ) from None

    def _compare(self) -> None:
        *prompt, last = self._trial_tokens
        self.run([Slice(0, prompt, 1, [0])])
        (ours,) = self.run([Slice(len(prompt), [last], 1, [0])])
        error = (torch.from_numpy(ours) - self._expected).norm() / self._expected.norm()
        if not error < (1e-3 if self.cache.kv.dtype == torch.float32 else 0.1):
            raise ArithmeticError("its logits change")


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


@contextmanager
def _standard_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """The files that we chose and identified, laid out as transformers expects, with an index."""
    files = SafetensorsReader(checkpoint.weight_files()).paths
    config = read_json(checkpoint.folder / "config.json")
    config.pop("transformers_weights", None)
    names = {path: f"{number}.safetensors" for number, path in enumerate(sorted({*files.values()}))}
    index = {"metadata": {}, "weight_map": {key: names[path] for key, path in files.items()}}
    with TemporaryDirectory(prefix="twinpool-") as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / INDEX).write_text(json.dumps(index))
        for path, name in names.items():
            (folder / name).symlink_to(path)
        yield folder


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with _standard_folder(checkpoint) as folder:
        try:
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,  # Those are code from the hub.
                output_loading_info=True,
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
