"""The attempts that are under way: their ids, their load on workers, and sending them. No clock."""

import secrets
from itertools import count, islice

from ...bridge.messages.attempts import Abort
from ...bridge.messages.membership import Heartbeat
from ...bridge.transport import Transport
from .admission import OpenPrompts
from .forecast import Job
from .sample import AttemptState, Sample


class Attempts:
    def __init__(self, transport: Transport) -> None:
        self.ids = (f"{boot}{n:x}" for boot in [secrets.token_hex(4)] for n in count())
        self._transport = transport
        self._samples: dict[str, Sample] = {}
        self._unsent: dict[str, AttemptState] = {}  # They wait for room on their worker's link.
        self._prompts = OpenPrompts()

    def sample_of(self, id: str) -> Sample | None:
        """None once that attempt is over."""
        return self._samples.get(id)

    def is_unsent(self, sample: Sample) -> bool:
        return bool(sample.current and sample.current.id in self._unsent)

    def begin(self, sample: Sample, job: Job | None) -> None:
        """With no job, it has nothing to prefill: another sample does, or its KV has moved."""
        placement = sample.placement
        attempt = sample.current = AttemptState(next(self.ids), placement)
        if job:
            attempt.shared = self._prompts.add(sample.spec, attempt)
            uncached = job.new_to(placement.kv_source or placement.prefill_worker)
            attempt.pending_tokens = min(uncached, job.length - attempt.shared)
            attempt.awaited = job.new_to(placement.kv_target) if placement.kv_target else 0
        self._samples[attempt.id], self._unsent[attempt.id] = sample, attempt
        attempt.count(1)

    def send(self, most: int, now: float) -> int:
        """Returns how many it has sent."""
        has_room, unsent = self._transport.has_room, self._unsent.values()
        ready = (attempt for attempt in unsent if has_room(attempt.placement.prefill_worker.id))
        sendable = list(islice(ready, most))
        for attempt in sendable:
            del self._unsent[attempt.id]
            message = attempt.placement.generate(self._samples[attempt.id].as_attempt(attempt.id))
            self._transport.send(attempt.placement.prefill_worker.id, message, now)
        return len(sendable)

    def beat(self, heartbeat: Heartbeat) -> None:
        """Waiting in a queue that moves counts as progress."""
        for id in *heartbeat.queued, *heartbeat.pending_tokens:
            if not ((sample := self._samples.get(id)) and (attempt := sample.current)):
                continue
            workers = attempt.placement.prefill_worker, attempt.placement.decode_worker
            sample.moved_at = max(sample.moved_at, *(worker.worked_at for worker in workers))
            if id in heartbeat.pending_tokens:
                with attempt.recounting():
                    attempt.pending_tokens, attempt.has_begun = heartbeat.pending_tokens[id], True

    def end(self, sample: Sample, now: float) -> None:
        """Idempotent."""
        attempt, sample.current = sample.current, None
        if attempt:
            del self._samples[attempt.id]
            self._prompts.discard(attempt)
            attempt.count(-1)
            if not self._unsent.pop(attempt.id, None):
                for worker_id in attempt.placement.worker_ids:
                    self._transport.send(worker_id, Abort(attempt.id), now)
