"""Running a step through a model's modules, with our paged attention plugged in."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from ....checkpoint.config import CheckpointError
from ....checkpoint.files import Checkpoint
from ....kvcache.layout import Cache
from ..attention import Scoring
from ..base import Logits, Running, Slice
from ..trial import tolerance

log = logging.getLogger(__name__)

_NAME = "twinpool"
_TRIAL_TOKENS = 24  # Enough to compile the kernel for prompts, and within one block.


class StepAttention(Protocol):
    """As `PagedStep` has it."""

    def __call__(
        self, layer: int, query: Tensor, kv: Sequence[Tensor], scoring: Scoring
    ) -> Tensor: ...


AttentionFor = Callable[[Sequence[Slice]], StepAttention]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A step is one row of a batch, [1][head][token][dim], with the sequences end to end."""
    if attention_mask is not None:
        raise NotImplementedError("it has a mask of its own")
    query, *kv = (x[0].transpose(0, 1) for x in (query, key, value))
    scoring = Scoring(options.get("scaling"), options.get("softcap"))
    return options[_NAME](module.layer_idx, query, kv, scoring)[None].to(query.dtype), None


transformers.AttentionInterface.register(_NAME, _attention)


class TransformersBackend:
    samples_on_device = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        caches: Sequence[Cache],
        attention: AttentionFor,
        threads: int,
        kernels: Running | None = None,
    ) -> None:
        """`threads` are torch's. The `cpu` back end's `kernels` have their own."""
        self.caches = caches
        self._config, self._model, self._attention = checkpoint.config, model, attention
        self._threads, self._kernels, self._layers_run = threads, kernels, 0
        self._device = model.get_input_embeddings().weight.device
        self._check(checkpoint.name)

    @property
    def progress(self) -> int:
        return self._layers_run + (self._kernels.progress if self._kernels else 0)

    @property
    def cores(self) -> int:
        return self._kernels.cores if self._kernels else self._threads

    def run(self, slices: Sequence[Slice]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for part in slices:
            tokens += part.tokens
            positions += range(part.start, part.end)
            outputs += range(len(tokens) - part.outputs, len(tokens))
        attend = partial(self._attend, self._attention(slices), set())
        options = {"position_ids": self._numbers(positions)[None], _NAME: attend}
        return self._logits(tokens, outputs, **options).numpy()

    def try_attention(self, attention: AttentionFor) -> None:
        """Use it from now on, if it gives the same logits."""
        before, self._attention = self._attention, attention
        try:
            self._compare()
        except Exception as error:  # Also no Triton, no C compiler for it, or too old a GPU.
            self._attention = before
            log.warning("The cuda attention kernel is not used: %s.", _one_line(error))

    def _attend(self, attention: StepAttention, seen: set[int], layer: int, *given: Any) -> Tensor:
        if layer in seen:  # It would overwrite its own KV.
            raise NotImplementedError(f"layer {layer} attends twice")
        seen.add(layer)
        self._layers_run += 1
        return attention(layer, *given)

    def _numbers(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)

    def _logits(self, tokens: list[int], outputs: list[int], **options: Any) -> Tensor:
        torch.set_num_threads(self._threads)
        ids, kept = self._numbers(tokens)[None], self._numbers(outputs)
        with torch.inference_mode():
            result = self._model(ids, logits_to_keep=kept, use_cache=False, **options)
        return result.logits[0].float().cpu()

    def _check(self, name: str) -> None:
        """A model may mix its tokens in a way that we never see. A chunked prefill shows that."""
        count = min(_TRIAL_TOKENS, self._config.context)
        self._trial_tokens = [i * 7919 % self._config.vocab_size for i in range(count)]
        try:
            self._expected = self._logits(self._trial_tokens, [count - 1])[-1]
            self._model.set_attn_implementation(_NAME)
            self._compare()
        except Exception as error:  # From a model's own code.
            cure = "try --precision float32" if self._kernels else "choose another model"
            raise CheckpointError(
                f"{name} does not work with paged attention ({_one_line(error)}); {cure}"
            ) from None

    def _compare(self) -> None:
        (*prompt, last), tables = self._trial_tokens, [[0]] * len(self.caches)
        self.run([Slice(0, prompt, 1, tables)])
        (ours,) = self.run([Slice(len(prompt), [last], 1, tables)])
        ours, expected = (each - each.mean() for each in (torch.from_numpy(ours), self._expected))
        error = (ours - expected).norm() / expected.norm()
        if not error < tolerance(self.caches[0].format.dtype):
            raise ArithmeticError("its logits change")


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
