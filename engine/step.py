"""One forward pass, as plain data."""

from dataclasses import dataclass
from functools import cached_property, partial

from ..checkpoint.config import ModelConfig
from ..costs.model import StepLoad
from .backends.base import Slice
from .logits_processors import device_params
from .scheduler import Work


@dataclass(frozen=True, eq=False)
class Step:
    work: list[Work]
    slices: list[Slice]
    cores: int
    is_ahead: bool = False  # The back end began it during the step before.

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


def slice_of(work: Work, config: ModelConfig, samples_on_device: bool) -> Slice:
    """Of the last step that has begun for the sequence."""
    sequence = work.sequence
    start = sequence.computed + sequence.in_flight - work.count
    tokens = sequence.tokens[start : start + work.count] + work.draft
    end = start + len(tokens)
    outputs = max(0, end - max(start, sequence.logits_from))
    made = partial(Slice, start, tokens, outputs, sequence.blocks, rope_row=sequence.rope_row)
    if not (samples_on_device and outputs):
        return made(owner=sequence.id)
    # What a grammar allows after a draft token is not known yet.
    positions = range(end + 1 - outputs, end + 1 - len(work.draft) * bool(sequence.grammar))
    params = tuple(device_params(sequence, position, config) for position in positions)
    history = sequence.packed(work.draft) if params[-1].penalties else b""
    return made(params, sequence.id, history, work.runs_ahead)
