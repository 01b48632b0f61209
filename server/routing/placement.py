"""Which workers a request goes to, and why. No I/O and no clock."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ...bridge.messages import Attempt, Generate
from . import forecast
from .forecast import Job, WorkerLoad
from .registry import WorkerRegistry, WorkerState

Path = Literal["split", "draft", "attention", "local"]
PATHS: tuple[Path, ...] = "split", "draft", "attention", "local"

NEEDS: dict[Path, str] = {
    "split": "a prefill worker that can reach a decode worker that holds the model",
    "draft": "a prefill worker that can reach a decode worker that holds a draft model",
    "attention": "a prefill worker that can reach a decode worker that holds feed-forward weights",
    "local": "a prefill worker that is not context-parallel",
}

# No forecast counts what `split` is for: that prompts which come later will not slow this answer.
# So it is kept while moving KV costs less than this share of the request's time,
_WORTH_PAYING = 0.05
# and while a lone step in the decode pool takes less than this many of the prefill pool's.
_TOO_SLOW = 2.0
_UNNOTICED = 0.02  # Seconds of moving KV that are always worth paying.
_SHORT_SUFFIX = 256  # Tokens. More would stretch the decode pool's steps for long.
_SUFFIX_FAVOUR = 1.5  # A suffix that is read in place also spares the link and the prefill pool.
_LEAST_ATTENTION_GAIN = 1.15  # The least gain for which `attention` takes up both pools.
_PREFILLS_TRIED = 3  # The quickest few, each with every decode worker.


@dataclass(frozen=True)
class Placement:
    path: Path
    reason: str
    prefill_worker: WorkerState  # It may be of the decode pool, if little is left to prefill.
    kv_target: WorkerState | None = None  # It decodes, if the prefill worker does not.
    drafter: WorkerState | None = None
    kv_source: WorkerState | None = (
        None  # It has more of the prompt cached than the prefill worker.
    )
    ffn_workers: tuple[
        WorkerState, ...
    ] = ()  # As it was placed. Its worker uses whichever there are.

    @property
    def decode_worker(self) -> WorkerState:
        return self.kv_target or self.prefill_worker

    @property
    def worker_ids(self) -> list[str]:
        return [
            worker.id for worker in (self.prefill_worker, self.kv_target, self.drafter) if worker
        ]

    def generate(self, attempt: Attempt) -> Generate:
        """For the prefill worker. Workers know their parts, and never a path's name."""
        others = self.kv_target, self.drafter, self.kv_source
        kv_target, drafter, kv_source = [worker and worker.peer for worker in others]
        return Generate(attempt, kv_target, drafter, kv_source, remote_ffn=bool(self.ffn_workers))


def serves(worker: WorkerState, path: Path) -> bool:
    info = worker.info
    if info.pool == "prefill":
        return path == "split" or not info.prefill_only
    held = {"split": info.target, "draft": info.drafter, "attention": info.ffn_shards}
    return held.get(path) is not None


def place(
    registry: WorkerRegistry, wanted: Path | None, job: Job, loads: Mapping[str, WorkerLoad]
) -> Placement | None:
    """The workers that would be quickest on the wanted path, or on the best one."""
    options = _Options([m for m in registry.workers.values() if not m.draining], job, loads)
    if wanted is None:
        return options.best()
    option: _Option | None = getattr(options, wanted)()
    return option and option.because("asked for")


def last_resort(
    registry: WorkerRegistry, job: Job, loads: Mapping[str, WorkerLoad]
) -> Placement | None:
    """For a request that has begun, even a worker that is about to stop."""
    return _Options(list(registry.workers.values()), job, loads).best()


def usual_placement(registry: WorkerRegistry, wanted: Path | None) -> Placement | None:
    """Of a short request, if one can be served."""
    return place(registry, wanted, Job(1, 2, 256), {})


def contexts_of(registry: WorkerRegistry, wanted: Path | None = None) -> list[int]:
    """The context lengths that workers can serve, on the wanted path if it has any. Ascending."""
    infos = [worker.info for worker in registry.workers.values()]
    every = sorted({info.context for info in infos if info.target})
    on_path = [size for size in every if wanted and place(registry, wanted, Job(1, size, 1), {})]
    return on_path or sorted({o.context for o in infos if o.target and not o.prefill_only})


@dataclass(frozen=True)
class _Option:
    path: Path
    prefill_worker: WorkerState
    prefill_seconds: float  # Seconds.
    decode_seconds: float
    transfer_seconds: float = 0.0  # What is left of the transfer when the prompt has been read.
    kv_wait_seconds: float = 0.0  # For room in the decode pool.
    kv_target: WorkerState | None = None
    drafter: WorkerState | None = None
    kv_source: WorkerState | None = None
    ffn_workers: tuple[WorkerState, ...] = ()

    @property
    def seconds(self) -> float:
        return (
            self.kv_wait_seconds
            + self.prefill_seconds
            + self.transfer_seconds
            + self.decode_seconds
        )

    def because(self, reason: str) -> Placement:
        others = self.kv_target, self.drafter, self.kv_source, self.ffn_workers
        return Placement(self.path, reason, self.prefill_worker, *others)


def _are_alike(one: WorkerState, other: WorkerState) -> bool:
    """On one machine, and held in the same way: any difference in their steps is noise."""
    ours, theirs = ((m.info.device, m.info.precision) for m in (one, other))
    return ours == theirs and all(m.info.address.startswith("ipc://") for m in (one, other))


def _quickest(options: list[_Option]) -> _Option | None:
    return min(options, key=lambda option: option.seconds, default=None)


def _reaching(options: list[_Option], workers: list[WorkerState]) -> list[_Option]:
    return [o for o in options if any(o.prefill_worker.link_to(m).reachable for m in workers)]


class _Options:
    def __init__(self, able: list[WorkerState], job: Job, loads: Mapping[str, WorkerLoad]) -> None:
        self._job, self._loads = job, loads
        fitting = [m for m in able if m.info.target and m.info.context >= job.limit]
        self._decoders = [m for m in fitting if m.info.pool == "decode"]
        self._drafters = [m for m in able if m.info.pool == "decode" and m.info.drafter]
        self._ffn_workers = [m for m in able if m.info.pool == "decode" and m.info.ffn_shards]
        self._prefills = [self._alone(m) for m in fitting if m.info.pool == "prefill"]
        self._locals = [own for own in self._prefills if not own.prefill_worker.info.prefill_only]

    def best(self) -> Placement | None:
        usual, local = self._best_without_remote_ffn(), self.local()
        if not (usual and local and usual.path != "split" and (remote := self.attention())):
            return usual
        info = local.prefill_worker.info  # Left alone, it has the cores of an idle decode pool too.
        gain = (
            local.decode_seconds
            / remote.decode_seconds
            * info.cores
            / max(1, info.cores + info.borrowed_cores)
        )
        loses_drafts = usual.drafter and not remote.prefill_worker.info.drafter
        if gain < _LEAST_ATTENTION_GAIN or remote.seconds >= local.seconds or loses_drafts:
            return usual
        return remote.because(f"both pools together write {gain:.1f} times as fast")

    def attention(self) -> _Option | None:
        return _quickest(
            [self._with_remote_ffn(own) for own in _reaching(self._locals, self._ffn_workers)]
        )

    def _with_remote_ffn(self, own: _Option) -> _Option:
        job, prefill_worker = self._job, own.prefill_worker
        ffn_workers = [
            worker for worker in self._ffn_workers if prefill_worker.link_to(worker).reachable
        ]
        loaded = [(worker, self._load(worker)) for worker in ffn_workers]
        step = forecast.remote_ffn_step(
            prefill_worker, loaded, self._load(prefill_worker).decoding + 1, job.length
        )
        decode_seconds = max(1, job.output) * step
        return replace(
            own, path="attention", decode_seconds=decode_seconds, ffn_workers=tuple(ffn_workers)
        )

    def _best_without_remote_ffn(self) -> Placement | None:
        job, split, local = self._job, self.split(), self.local()
        if split and not local:
            return split.because("the prefill pool only reads prompts")
        if not local:
            alone = _quickest([self._alone(worker) for worker in self._decoders])
            return alone and alone.because("there is no prefill worker")
        if split and split.kv_target and not _are_alike(split.kv_target, local.prefill_worker):
            lone_steps = [
                forecast.step(m.speed, 1, job.length)
                for m in (split.kv_target, local.prefill_worker)
            ]
            if (
                slower := lone_steps[0] / lone_steps[1]
            ) > _TOO_SLOW and local.seconds < split.seconds:
                return local.because(f"a step takes {slower:.1f} times as long in the decode pool")

        usual = (
            min(local.prefill_seconds, split.prefill_seconds + split.transfer_seconds)
            if split
            else local.prefill_seconds
        )
        if (suffix := self._suffix()) and suffix.prefill_seconds <= _SUFFIX_FAVOUR * usual:
            new = job.new_to(suffix.prefill_worker)
            return suffix.because(f"the decode worker reads the last {new} tokens or fewer itself")
        if not split:
            lack = "can be reached" if self._decoders else "holds the model"
            return self._without_kv(local, f"no decode worker {lack}")

        saved = max(0.0, local.seconds - split.prefill_seconds - split.decode_seconds)
        transfer, wait = split.transfer_seconds, split.kv_wait_seconds
        if transfer + wait <= saved + max(_UNNOTICED, _WORTH_PAYING * local.seconds):
            return split.because(f"moving KV adds {1000 * transfer:.0f} ms")
        if wait > transfer:
            return local.because("the decode pool is full")
        cost = f"moving KV would add {1000 * transfer:.0f} ms and save {1000 * saved:.0f} ms"
        return self._without_kv(local, cost)

    def local(self) -> _Option | None:
        return _quickest(self._locals)

    def split(self) -> _Option | None:
        prefills = sorted(
            _reaching(self._prefills, self._decoders), key=lambda option: option.prefill_seconds
        )
        return _quickest(
            [
                self._handing(prefill_worker, worker)
                for prefill_worker in prefills[:_PREFILLS_TRIED]
                for worker in self._decoders
                if prefill_worker.prefill_worker.link_to(worker).reachable
            ]
        )

    def draft(self) -> _Option | None:
        if not (own := _quickest(_reaching(self._locals, self._drafters))):
            return None
        drafter = min(
            (worker for worker in self._drafters if own.prefill_worker.link_to(worker).reachable),
            key=lambda worker: (
                forecast.round_trip(own.prefill_worker, worker)
                + worker.speed.step * (1 + self._load(worker).requests)
            ),
        )
        return _Option(
            "draft",
            own.prefill_worker,
            own.prefill_seconds,
            own.decode_seconds,
            drafter=drafter,
            kv_source=own.kv_source,
        )

    def _without_kv(self, local: _Option, reason: str) -> Placement:
        """A drafter elsewhere helps only if its drafts can arrive within a step."""
        draft = self.draft()
        if draft and draft.drafter:
            step = forecast.step(draft.prefill_worker.speed, 1, self._job.length)
            is_near = forecast.round_trip(draft.prefill_worker, draft.drafter) < step
            if is_near or not draft.prefill_worker.info.drafter:
                return draft.because(reason)
        return local.because(reason)

    def _suffix(self) -> _Option | None:
        short = min(_SHORT_SUFFIX, self._job.length // 2)
        return _quickest([self._alone(m) for m in self._decoders if self._job.new_to(m) <= short])

    def _alone(self, worker: WorkerState) -> _Option:
        job, load = self._job, self._load(worker)
        new, fetching, kv_source = job.new_to(worker), 0.0, None
        if worker.info.pool == "prefill" and (kv_source := self._kv_source_for(worker)):
            fetching = forecast.transfer_seconds(worker, kv_source, new - job.new_to(kv_source))
            new = job.new_to(kv_source)
        prefill_seconds = fetching + forecast.prefill_seconds(worker, load, new, job.length)
        return _Option(
            "local" if worker.info.pool == "prefill" else "split",
            worker,
            forecast.kv_wait_seconds(worker, load, job) + prefill_seconds,
            forecast.decode_seconds(worker, load, job),
            kv_source=kv_source,
        )

    def _kv_source_for(self, prefill_worker: WorkerState) -> WorkerState | None:
        """With as many whole blocks as ours, a worker may still have the end of the last answer."""
        job = self._job
        sources = [
            worker
            for worker in self._decoders
            if job.new_to(worker) <= min(job.new_to(prefill_worker), job.length - 1)
            and prefill_worker.link_to(worker).reachable
            and forecast.transfer_seconds(prefill_worker, worker, 1) < prefill_worker.speed.token
        ]
        return min(sources, key=job.new_to, default=None)

    def _handing(self, own: _Option, kv_target: WorkerState) -> _Option:
        job, prefill_worker, load = self._job, own.prefill_worker, self._load(kv_target)
        new = job.new_to(kv_target) if job.output > 1 else 0
        crossing = forecast.transfer_seconds(
            prefill_worker, kv_target, new + min(load.awaited, load.decoding * new)
        )
        return _Option(
            "split",
            prefill_worker,
            own.prefill_seconds,
            forecast.decode_seconds(kv_target, load, job),
            max(0.0, crossing - own.prefill_seconds)
            + forecast.round_trip(prefill_worker, kv_target) * bool(new),
            forecast.kv_wait_seconds(kv_target, load, job),
            kv_target=kv_target,
            kv_source=own.kv_source,
        )

    def _load(self, worker: WorkerState) -> WorkerLoad:
        return self._loads.get(worker.id) or WorkerLoad()
