"""What the router holds of one sample: all that a new attempt needs, anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from ...bridge.messages.attempts import Attempt, Sampling, Scores, Tokens
from ..errors import ApiError
from .placement import Path, Placement
from .registry import WorkerState


class Listener(Protocol):
    """Hears a request's scores, then its tokens, in order, and at most one end."""

    def on_scores(self, scores: Scores, now: float) -> None: ...
    def on_tokens(self, tokens: Tokens, now: float) -> None: ...
    def on_error(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class SampleSpec:
    """One sample of one prompt."""

    prompt: list[int]
    limit: int
    sampling: Sampling
    listener: Listener
    scored: bool = False
    salt: str = ""
    priority: int = 0

    @property
    def weight(self) -> int:
        """About what it takes to hold, in tokens."""
        sampling = self.sampling
        return len(self.prompt) + len(sampling.logit_bias) + len(sampling.grammar or "") // 32


@dataclass(eq=False)
class AttemptState:
    """The router's side of an attempt."""

    id: str
    placement: Placement
    pending_tokens: int = 0  # That it has yet to prefill.
    awaited: int = 0  # Tokens whose KV has yet to reach its decode worker.
    shared: int = 0  # Tokens of its prompt that an earlier, open one has too.
    has_begun: bool = False  # Its prefill has.
    is_prefilled: bool = False
    is_handed_over: bool = False
    early: dict[int, Tokens] = field(default_factory=dict)  # Two pools' tokens can cross.

    def depends_on(self, worker_id: str) -> bool:
        """A lost drafter costs only speed, and a prefill worker that has handed over, nothing."""
        placement = self.placement
        return worker_id == placement.decode_worker.id or (
            worker_id == placement.prefill_worker.id and not self.is_handed_over
        )

    def fetches_from(self, worker: WorkerState) -> bool:
        return self.placement.kv_source is worker and not self.has_begun

    def count(self, sign: int) -> None:
        """Add it to its workers' loads as it stands, or with -1 take it off."""
        placement = self.placement
        prefill, decode = placement.prefill_worker.load, placement.decode_worker.load
        decode.requests += sign
        decode.decoding += sign
        if placement.drafter:
            placement.drafter.load.requests += sign
        for ffn_worker in placement.ffn_workers:
            ffn_worker.load.requests += sign
            ffn_worker.load.ffn_sequences += sign
        if placement.kv_target and not self.is_handed_over:
            prefill.requests += sign
        if not self.is_handed_over:
            decode.awaited += sign * self.awaited
        if not self.is_prefilled:
            prefill.prompts += sign
            prefill.pending_tokens += sign * self.pending_tokens

    @contextmanager
    def recounting(self) -> Iterator[None]:
        """Keeps its workers' loads right while its fields change."""
        self.count(-1)
        yield
        self.count(1)


@dataclass(eq=False)
class Sample:
    spec: SampleSpec
    wanted: Path | None
    placement: Placement  # The latest.
    serial: int  # Counts arrivals. Samples that arrived together have the same.
    moved_at: float
    output: list[int] = field(default_factory=list)
    score_from: int | None = None
    current: AttemptState | None = None  # None while it waits for a worker.
    interruption: str = ""  # What ended its last attempt, such as "a lost worker".

    cached: int = 0
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0
    failovers: int = 0
    strikes: int = 0  # Failovers since its last token.
    stays: bool = False  # It has left one crowd, or a copy has failed. Only a drain moves it.

    @property
    def is_decoding(self) -> bool:
        """Whether its decode worker has all its KV, and no other worker is sending any."""
        if not (attempt := self.current):
            return False
        return attempt.is_prefilled and (attempt.is_handed_over or not self.placement.kv_target)

    @property
    def length(self) -> int:
        return len(self.spec.prompt) + len(self.output)

    def as_attempt(self, id: str) -> Attempt:
        spec = self.spec
        return Attempt(
            id,
            spec.prompt + self.output,
            spec.limit,
            spec.sampling,
            len(spec.prompt),
            None if self.output else self.score_from,
            spec.salt,
            self.serial,
            spec.priority,
        )
