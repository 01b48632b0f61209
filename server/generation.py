"""One request, from its first token to its end: its samples, its counts and its latencies."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from ..bridge.messages.attempts import Scores, Tokens
from ..learning.examples import TOP_TOKENS, ExampleMaker
from .api.choice import ChoiceBuilder, Delta
from .api.request import GenerationRequest
from .errors import ApiError
from .learning.learner import Learner
from .monitoring.metrics import Metrics, PathMetrics
from .routing.dispatcher import Dispatcher
from .routing.placement import Path
from .routing.sample import SampleSpec
from .text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Timings:
    """The first sample's times, which add up to its latency, and counts over all samples."""

    path: Path
    reason: str
    failovers: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float
    draft_tokens: int
    draft_tokens_accepted: int


@dataclass(frozen=True)
class Usage:
    """In tokens, over all samples."""

    prompt: int
    cached: int
    completion: int
    reasoning: int
    timings: Timings


class Generation:
    def __init__(
        self,
        request: GenerationRequest,
        path: Path | None,
        arrived_at: float,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        metrics: Metrics,
        learner: Learner | None = None,
    ) -> None:
        self.arrived_at = arrived_at
        self.outcome: str | None = None  # Once it has ended: stop, length, abort or error.
        self.error: ApiError | None = None
        self.drafted = self.accepted = 0
        self._request = request
        self._dispatcher = dispatcher
        self._deltas: list[Delta] = []  # Bounded by the limit on tokens, however slow the client.
        self._woken = asyncio.Event()
        self._ttft: float | None = None
        self.longest_gap = 0.0  # The worst TBT of any sample.

        prompts = [prompt for prompt in request.prompts for _ in range(request.samples)]
        self._streams = [
            _SampleStream(self, ChoiceBuilder(index, prompt, request, vocabulary))
            for index, prompt in enumerate(prompts)
        ]
        sampling = request.sampling
        if learner and learner.wants_examples:
            for prompt, stream in zip(prompts, self._streams, strict=True):
                stream.examples = learner.example_maker(prompt.tokens, sampling.temperature)
            sampling = replace(sampling, logprobs=max(TOP_TOKENS, sampling.logprobs or 0))
        specs = [
            SampleSpec(
                prompt.tokens,
                prompt.limit,
                replace(sampling, sample=index % request.samples),
                stream,
                scored=bool(prompt.offsets)
                or (request.has_prompt_logprobs and index % request.samples == 0),
                salt=request.salt,
                priority=request.priority,
            )
            for index, (prompt, stream) in enumerate(zip(prompts, self._streams, strict=True))
        ]
        self._samples = dispatcher.submit(specs, path, time.monotonic())
        self._open = dict(zip(self._streams, self._samples, strict=True))
        self.all_metrics = metrics
        for stream in self._streams:
            self._deltas += stream.choice.echo()

    @property
    def path(self) -> Path:
        """That of the first sample's latest attempt, so a failover can change it."""
        return self._samples[0].placement.path

    @property
    def reason(self) -> str:
        return self._samples[0].placement.reason

    @property
    def metrics(self) -> PathMetrics:
        return self.all_metrics.paths[self.path]

    async def next_deltas(self) -> list[Delta]:
        """The deltas so far. Waits for one, unless it has ended or somebody calls `wake`."""
        if not (self._deltas or self.outcome):
            await self._woken.wait()
        self._woken.clear()
        deltas, self._deltas = self._deltas, []
        return deltas

    @property
    def is_over(self) -> bool:
        return self.outcome is not None and not self._deltas

    def wake(self) -> None:
        self._woken.set()

    def usage(self) -> Usage:
        stream, sample = self._streams[0], self._samples[0]
        first_at = stream.first_at or time.monotonic()
        queue = max(0.0, first_at - self.arrived_at - sample.prefill_seconds)
        after_first = max(0.0, stream.last_at - first_at)
        transfer = min(after_first, sample.transfer_seconds)
        decode = after_first - transfer
        times = _ms(queue), _ms(sample.prefill_seconds), _ms(transfer), _ms(decode)
        failovers = sum(sample.failovers for sample in self._samples)
        timings = Timings(self.path, self.reason, failovers, *times, self.drafted, self.accepted)
        return Usage(
            prompt=sum(len(prompt.tokens) for prompt in self._request.prompts),
            cached=sum(sample.cached for sample in self._samples[:: self._request.samples]),
            completion=sum(stream.choice.tokens for stream in self._streams),
            reasoning=sum(stream.choice.reasoning_tokens for stream in self._streams),
            timings=timings,
        )

    def end(self, outcome: str) -> None:
        """Idempotent, and synchronous, so that it survives a cancel."""
        if self.outcome is None:
            self.outcome = outcome
            self._count(outcome)
            for stream in list(self._open):
                self._close(stream)
            self.wake()

    def add(self, stream: "_SampleStream", delta: Delta, now: float) -> None:
        if stream.first_at and self._ttft is None:
            self._ttft = now - self.arrived_at
            self.metrics.ttft.observe(self._ttft)
            self.all_metrics.recent.add_latency(self._ttft, now, first=True)
        if delta.parts or delta.logprobs or delta.finish or delta.prompt_logprobs:
            self._deltas.append(delta)
            self._woken.set()
        if delta.finish:
            self._close(stream)
            if not self._open:
                self.end(delta.finish)

    def _count(self, outcome: str) -> None:
        metrics, limits, usage = self.metrics, self.all_metrics.limits, self.usage()
        metrics.requests[outcome].inc()
        if self._ttft is not None:
            metrics.prompt_tokens.inc(usage.prompt)
            metrics.cached_tokens.inc(usage.cached)
        if outcome in ("stop", "length"):
            for phase, histogram in metrics.phases.items():
                histogram.observe(getattr(usage.timings, f"{phase}_ms") / 1000)
            if (self._ttft or 0) <= limits.ttft and self.longest_gap <= limits.tbt:
                metrics.within_limits.inc()

    def _close(self, stream: "_SampleStream") -> None:
        self._dispatcher.abort(self._open.pop(stream), time.monotonic())
        if stream.examples:
            stream.examples.flush()
        if stream.first_at and stream.choice.tokens > 1:
            mean = (stream.last_at - stream.first_at) / (stream.choice.tokens - 1)
            self.metrics.tpot.observe(mean)


class _SampleStream:
    """The dispatcher's listener for one sample. `on_tokens` runs for every token relayed."""

    def __init__(self, generation: Generation, choice: ChoiceBuilder) -> None:
        self.choice = choice
        self.first_at: float | None = None
        self.last_at = 0.0
        self.examples: ExampleMaker | None = None
        self._generation = generation

    def on_scores(self, scores: Scores, now: float) -> None:
        self._generation.add(self, self.choice.add_scores(scores), now)

    def on_tokens(self, tokens: Tokens, now: float) -> None:
        generation, metrics = self._generation, self._generation.metrics
        if self.first_at is None:
            self.first_at = now
        else:
            gap = now - self.last_at
            metrics.tbt.observe(gap)
            generation.all_metrics.recent.add_latency(gap, now, first=False)
            generation.longest_gap = max(generation.longest_gap, gap)
        self.last_at = now
        metrics.output_tokens.inc(len(tokens.tokens))
        if tokens.drafted:
            generation.all_metrics.count_draft(tokens.drafted, tokens.accepted)
            generation.drafted += tokens.drafted
            generation.accepted += tokens.accepted
            metrics.drafted.inc(tokens.drafted)
            metrics.accepted.inc(tokens.accepted)
        if self.examples:
            for each in tokens.logprobs:
                self.examples.add(each.token, each.top)
        for delta in self.choice.add_tokens(tokens):
            generation.add(self, delta, now)

    def on_error(self, error: ApiError) -> None:
        self._generation.error = self._generation.error or error
        self._generation.end("error")


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
