"""Which workers a request goes to, and why. No I/O and no clock."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ..bridge.membership import Member, Roster
from ..bridge.messages import Attempt, Generate
from . import forecast
from .forecast import Job, Load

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
_WORTH_CUTTING = 1.15  # The least gain for which `attention` takes up both pools.
_READERS_TRIED = 3  # The quickest few, each with every decode worker.


@dataclass(frozen=True)
class Placement:
    path: Path
    reason: str
    reader: Member  # Of the prompt.
    decoder: Member | None = None  # If the reader does not go on itself.
    drafter: Member | None = None
    lender: Member | None = None  # It has more of the prompt cached than the reader.
    feeders: tuple[Member, ...] = ()  # As it was placed. Its worker uses whichever there are.

    @property
    def writer(self) -> Member:
        return self.decoder or self.reader

    @property
    def workers(self) -> list[str]:
        return [member.id for member in (self.reader, self.decoder, self.drafter) if member]

    def generate(self, attempt: Attempt) -> Generate:
        """The reader's orders. Workers know their parts, and never a path's name."""
        others = self.decoder, self.drafter, self.lender
        decoder, drafter, lender = [member and member.peer for member in others]
        return Generate(attempt, decoder, drafter, lender, feeds_out=bool(self.feeders))


def serves(member: Member, path: Path) -> bool:
    offer = member.offer
    if offer.pool == "prefill":
        return path == "split" or not offer.reads_only
    held = {"split": offer.target, "draft": offer.drafter, "attention": offer.feeds}
    return held.get(path) is not None


def place(
    roster: Roster, wanted: Path | None, job: Job, loads: Mapping[str, Load]
) -> Placement | None:
    """The workers that would be quickest on the wanted path, or on the best one."""
    options = _Options([m for m in roster.members.values() if not m.draining], job, loads)
    if wanted is None:
        return options.best()
    option: _Option | None = getattr(options, wanted)()
    return option and option.because("asked for")


def last_resort(roster: Roster, job: Job, loads: Mapping[str, Load]) -> Placement | None:
    """For a request that has begun, even a worker that is about to stop."""
    return _Options(list(roster.members.values()), job, loads).best()


def usual_placement(roster: Roster, wanted: Path | None) -> Placement | None:
    """Of a short request, if one can be served."""
    return place(roster, wanted, Job(1, 2, 256), {})


def contexts_of(roster: Roster, wanted: Path | None = None) -> list[int]:
    """The context lengths that workers can serve, on the wanted path if it has any. Ascending."""
    offers = [member.offer for member in roster.members.values()]
    every = sorted({offer.context for offer in offers if offer.target})
    on_path = [size for size in every if wanted and place(roster, wanted, Job(1, size, 1), {})]
    return on_path or sorted({o.context for o in offers if o.target and not o.reads_only})


@dataclass(frozen=True)
class _Option:
    path: Path
    reader: Member
    reading: float  # Seconds.
    writing: float
    moving: float = 0.0  # What is left of the transfer when the prompt has been read.
    waiting: float = 0.0  # For room in the decode pool.
    decoder: Member | None = None
    drafter: Member | None = None
    lender: Member | None = None
    feeders: tuple[Member, ...] = ()

    @property
    def seconds(self) -> float:
        return self.waiting + self.reading + self.moving + self.writing

    def because(self, reason: str) -> Placement:
        others = self.decoder, self.drafter, self.lender, self.feeders
        return Placement(self.path, reason, self.reader, *others)


def _are_alike(one: Member, other: Member) -> bool:
    """On one machine, and held in the same way: any difference in their steps is noise."""
    ours, theirs = ((m.offer.device, m.offer.precision) for m in (one, other))
    return ours == theirs and all(m.offer.address.startswith("ipc://") for m in (one, other))


def _quickest(options: list[_Option]) -> _Option | None:
    return min(options, key=lambda option: option.seconds, default=None)


def _reaching(options: list[_Option], members: list[Member]) -> list[_Option]:
    return [o for o in options if any(o.reader.link_to(m).reachable for m in members)]


class _Options:
    def __init__(self, able: list[Member], job: Job, loads: Mapping[str, Load]) -> None:
        self._job, self._loads = job, loads
        fitting = [m for m in able if m.offer.target and m.offer.context >= job.limit]
        self._decoders = [m for m in fitting if m.offer.pool == "decode"]
        self._drafters = [m for m in able if m.offer.pool == "decode" and m.offer.drafter]
        self._feeders = [m for m in able if m.offer.pool == "decode" and m.offer.feeds]
        self._readers = [self._alone(m) for m in fitting if m.offer.pool == "prefill"]
        self._locals = [own for own in self._readers if not own.reader.offer.reads_only]

    def best(self) -> Placement | None:
        usual, local = self._best_uncut(), self.local()
        if not (usual and local and usual.path != "split" and (cut := self.attention())):
            return usual
        offer = local.reader.offer  # Left alone, it has the cores of an idle decode pool too.
        gain = (
            local.writing / cut.writing * offer.cores / max(1, offer.cores + offer.borrowed_cores)
        )
        loses_drafts = usual.drafter and not cut.reader.offer.drafter
        if gain < _WORTH_CUTTING or cut.seconds >= local.seconds or loses_drafts:
            return usual
        return cut.because(f"both pools together write {gain:.1f} times as fast")

    def attention(self) -> _Option | None:
        return _quickest([self._cutting(own) for own in _reaching(self._locals, self._feeders)])

    def _cutting(self, own: _Option) -> _Option:
        job, reader = self._job, own.reader
        feeders = [member for member in self._feeders if reader.link_to(member).reachable]
        loaded = [(member, self._load(member)) for member in feeders]
        step = forecast.cut_step(reader, loaded, self._load(reader).decoding + 1, job.length)
        writing = max(1, job.output) * step
        return replace(own, path="attention", writing=writing, feeders=tuple(feeders))

    def _best_uncut(self) -> Placement | None:
        job, split, local = self._job, self.split(), self.local()
        if split and not local:
            return split.because("the prefill pool only reads prompts")
        if not local:
            alone = _quickest([self._alone(member) for member in self._decoders])
            return alone and alone.because("there is no prefill worker")
        if split and split.decoder and not _are_alike(split.decoder, local.reader):
            lone_steps = [
                forecast.step(m.speed, 1, job.length) for m in (split.decoder, local.reader)
            ]
            if (
                slower := lone_steps[0] / lone_steps[1]
            ) > _TOO_SLOW and local.seconds < split.seconds:
                return local.because(f"a step takes {slower:.1f} times as long in the decode pool")

        usual = min(local.reading, split.reading + split.moving) if split else local.reading
        if (suffix := self._suffix()) and suffix.reading <= _SUFFIX_FAVOUR * usual:
            new = job.new_to(suffix.reader)
            return suffix.because(f"the decode worker reads the last {new} tokens or fewer itself")
        if not split:
            lack = "can be reached" if self._decoders else "holds the model"
            return self._without_kv(local, f"no decode worker {lack}")

        saved = max(0.0, local.seconds - split.reading - split.writing)
        if split.moving + split.waiting <= saved + max(_UNNOTICED, _WORTH_PAYING * local.seconds):
            return split.because(f"moving KV adds {1000 * split.moving:.0f} ms")
        if split.waiting > split.moving:
            return local.because("the decode pool is full")
        cost = f"moving KV would add {1000 * split.moving:.0f} ms and save {1000 * saved:.0f} ms"
        return self._without_kv(local, cost)

    def local(self) -> _Option | None:
        return _quickest(self._locals)

    def split(self) -> _Option | None:
        readers = sorted(
            _reaching(self._readers, self._decoders), key=lambda option: option.reading
        )
        return _quickest(
            [
                self._handing(reader, member)
                for reader in readers[:_READERS_TRIED]
                for member in self._decoders
                if reader.reader.link_to(member).reachable
            ]
        )

    def draft(self) -> _Option | None:
        if not (own := _quickest(_reaching(self._locals, self._drafters))):
            return None
        drafter = min(
            (member for member in self._drafters if own.reader.link_to(member).reachable),
            key=lambda member: (
                forecast.round_trip(own.reader, member)
                + member.speed.step * (1 + self._load(member).requests)
            ),
        )
        return _Option(
            "draft", own.reader, own.reading, own.writing, drafter=drafter, lender=own.lender
        )

    def _without_kv(self, local: _Option, reason: str) -> Placement:
        """A drafter elsewhere helps only if its drafts can arrive within a step."""
        draft = self.draft()
        if draft and draft.drafter:
            step = forecast.step(draft.reader.speed, 1, self._job.length)
            is_near = forecast.round_trip(draft.reader, draft.drafter) < step
            if is_near or not draft.reader.offer.drafter:
                return draft.because(reason)
        return local.because(reason)

    def _suffix(self) -> _Option | None:
        short = min(_SHORT_SUFFIX, self._job.length // 2)
        return _quickest([self._alone(m) for m in self._decoders if self._job.new_to(m) <= short])

    def _alone(self, member: Member) -> _Option:
        job, load = self._job, self._load(member)
        new, fetching, lender = job.new_to(member), 0.0, None
        if member.offer.pool == "prefill" and (lender := self._lender_for(member)):
            fetching = forecast.moving(member, lender, new - job.new_to(lender))
            new = job.new_to(lender)
        reading = fetching + forecast.reading(member, load, new, job.length)
        return _Option(
            "local" if member.offer.pool == "prefill" else "split",
            member,
            forecast.waiting(member, load, job) + reading,
            forecast.writing(member, load, job),
            lender=lender,
        )

    def _lender_for(self, reader: Member) -> Member | None:
        """With as many whole blocks as the reader, it may still have the end of the last answer."""
        job = self._job
        lenders = [
            member
            for member in self._decoders
            if job.new_to(member) <= min(job.new_to(reader), job.length - 1)
            and reader.link_to(member).reachable
            and forecast.moving(reader, member, 1) < reader.speed.token
        ]
        return min(lenders, key=job.new_to, default=None)

    def _handing(self, own: _Option, decoder: Member) -> _Option:
        job, reader, load = self._job, own.reader, self._load(decoder)
        new = job.new_to(decoder) if job.output > 1 else 0
        crossing = forecast.moving(reader, decoder, new + min(load.awaited, load.decoding * new))
        return _Option(
            "split",
            reader,
            own.reading,
            forecast.writing(decoder, load, job),
            max(0.0, crossing - own.reading) + forecast.round_trip(reader, decoder) * bool(new),
            forecast.waiting(decoder, load, job),
            decoder=decoder,
            lender=own.lender,
        )

    def _load(self, member: Member) -> Load:
        return self._loads.get(member.id) or Load()
