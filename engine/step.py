"""One forward pass, as plain data."""

from dataclasses import dataclass
from functools import cached_property

from ..costs.model import StepLoad
from .backends.base import Slice
from .logits_processors import needs_processing
from .sampling import params_at
from .scheduler import Work


@dataclass(frozen=True, eq=False)
class Step:
    work: list[Work]
    slices: list[Slice]
    cores: int

    @property
    def kind(self) -> str:
        if any(work.count > 1 for work in self.work):
            return "prompt"
        return "verify" if any(work.draft for work in self.work) else "decode"

    @cached_property
    def load(self) -> StepLoad:
        load = StepLoad()
        for part in self.slices:
            load = load.with_sequence(len(part.tokens), part.end)
        return load


def slice_of(work: Work, samples_on_device: bool) -> Slice:
    sequence, start = work.sequence, work.sequence.computed
    tokens = sequence.tokens[start : start + work.count] + work.draft
    outputs = max(0, start + len(tokens) - max(start, sequence.logits_from))
    sampling, sampling_params = sequence.sampling, ()
    if samples_on_device and not (
        needs_processing(sequence) or sequence.score_from or sampling.logprobs is not None
    ):
        sampling_params = tuple(
            params_at(sampling, len(sequence.tokens) + i) for i in range(outputs)
        )
    return Slice(start, tokens, outputs, sequence.blocks, sampling_params, sequence.id)
