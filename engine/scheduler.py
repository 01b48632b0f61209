"""Which sequences run in the next step, and with how many tokens. No torch and no clock."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import count as count_up
from itertools import islice
from operator import le

from ..kvcache.blocks import Blocks
from ..kvcache.manager import Counts, KvManager, Match
from ..kvcache.prefix import SPAN, common_length, extend_hashes
from .fairness import WaitingQueue, in_turns, turns_of
from .sequence import Sequence, Status

_LOOKAHEAD = 256  # Waiting sequences that one `admit` considers, since it runs before every step.


@dataclass(frozen=True)
class Limits:
    """A pool's batching policy."""

    sequences: int  # Admitted at once.
    decode_rows: int  # In one step, drafts included. At least one for each sequence.
    chunk: int  # Prompt tokens in one step, at most.
    prompt_steps: int = 1  # That one prompt may have in flight. They must end in order.

    @property
    def step_tokens(self) -> int:
        return self.decode_rows + self.chunk


@dataclass(frozen=True)
class Work:
    """One sequence's part in a step: `count` known tokens, then a draft to verify."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)
    runs_ahead: bool = False  # Its next step may begin before this one is committed.


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, pools: list[Blocks], limits: Limits, copies: list[Callable[[int, int], None]]
    ) -> None:
        """There is a pool for each KV group, and a function that copies one of its blocks."""
        self.kv = KvManager(pools, limits.step_tokens * limits.prompt_steps, copies)
        self.limits = limits
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # In the order of admission.
        # As of the last `admit`: preempting these would let in a request that has nothing running.
        self.to_preempt: list[Sequence] = []
        self._serials = count_up()
        # Who waits for whom to publish how many tokens.
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}

    def add(self, sequence: Sequence) -> None:
        sequence.serial = next(self._serials)
        self.waiting.add(sequence)

    def admit(
        self,
        has_time_for: Callable[[list[Sequence]], bool] = lambda _: True,
        may_evict: Callable[[Counts], bool] = lambda _: True,
    ) -> list[Sequence]:
        """Give blocks to waiting sequences, in turn, beginning with any that hold their prefix.

        One that lacks blocks is overtaken only by those that leave it enough, once the sequences
        ahead of it have ended. So a short prompt need not wait, and a long one cannot starve.
        """
        self.to_preempt = []
        if not self.waiting:
            return []
        admitted: list[Sequence] = []
        turns = turns_of(self.running)
        extra_samples = [sequence for sequence in self.running if turns[sequence]]
        kv, overtaken, out_of_time = self.kv, False, False
        to_spare = [pool.total for pool in kv.pools]

        def fits(needed: Counts) -> bool:
            # A block in hand for each running sequence, or a newcomer is preempted at once.
            free = (pool.free - len(self.running) for pool in kv.pools)
            return all(map(le, needed, map(min, to_spare, free)))

        def set_aside(needed: Counts, holders: list[Sequence]) -> None:
            for pool, count in enumerate(needed):
                to_spare[pool] -= count + 1 + sum(len(s.tables[pool].held) + 1 for s in holders)

        def stepping_with(sequence: Sequence) -> list[Sequence]:
            # Samples of a later turn can sit its steps out.
            peers = [s for s in self.running if s.decodes_here and turns[s] <= turns[sequence]]
            return [*peers, sequence]

        in_order = self.waiting.in_order(Counter(sequence.request for sequence in self.running))
        for sequence, turn in islice(in_order, _LOOKAHEAD):
            turns[sequence] = turn
            is_full = len(self.running) >= self.limits.sequences
            may_preempt = bool(extra_samples) and not turn and not overtaken
            if is_full and not may_preempt:
                break
            length = len(sequence.tokens)
            if self._still_follows(sequence) or (
                overtaken and not fits(kv.needed(None, 0, length))
            ):
                continue
            if sequence.decodes_here and (out_of_time or not has_time_for(stepping_with(sequence))):
                out_of_time = True
                continue
            hashes = extend_hashes(sequence.hashes, sequence.tokens, sequence.logits_from)
            match = kv.match(hashes, sequence.tokens, sequence.logits_from, sequence.arrives_at)
            if self._finds_leader(sequence, match, turns):
                continue
            position = sequence.arrives_at or match.length
            needed = kv.needed(match, position, length, sequence.prompt_length)
            if is_full or not fits(needed):
                if may_preempt:
                    self.to_preempt = self._enough_of(extra_samples, needed, sequence.priority)
                if is_full or self.to_preempt:
                    break
                set_aside(needed, [s for s in self.running if s.serial > sequence.serial])
                overtaken = True
                continue
            if not may_evict(needed):
                break
            if overtaken:
                set_aside(needed, [])
            self.waiting.admit(sequence)
            self._start(sequence, match, position)
            admitted.append(sequence)
        return admitted

    def publish(self, sequence: Sequence) -> None:
        """Let others find the KV that it has by now."""
        if new := range(sequence.published, sequence.settled):
            hashes = extend_hashes(sequence.hashes, sequence.tokens, new.stop)
            self.kv.publish(sequence.tables, hashes, sequence.tokens, new)
            sequence.published = new.stop

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """Run `child` at once, on the KV of `parent`'s first `child.computed` tokens."""
        free = (pool.free for pool in self.kv.pools)
        if len(self.running) >= min(self.limits.sequences, *free):
            return False
        self._start(child, Match(parent.blocks, child.computed), child.settled)
        child.published = min(child.published, parent.published)
        return True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.waiting.end_turn(sequence.request)
        self.waiting.discard(sequence)
        self._leaders.pop(sequence, None)
        self.kv.release(sequence.tables)
        sequence.tables, sequence.status = [], Status.WAITING

    def skip(self, sequence: Sequence, position: int) -> bool:
        """Make room for KV from elsewhere, up to `position`. False if there is none.

        If that KV never comes, and a window has moved on for it, the sequence is preempted.
        """
        return self.kv.skip(sequence.tables, sequence.computed, position, len(sequence.tokens))

    def begin_loading(self, sequence: Sequence) -> None:
        _move(sequence, _first_status(sequence), Status.LOADING)

    def end_loading(self, sequence: Sequence) -> None:
        _move(sequence, Status.LOADING, _first_status(sequence))

    def begin_step(self, sequence: Sequence, count: int = 1) -> None:
        _move(sequence, Status.STEPPING if sequence.in_flight else Status.READY, Status.STEPPING)
        sequence.in_flight += count

    def end_step(self, sequence: Sequence, count: int = 1) -> None:
        sequence.in_flight -= count
        _move(sequence, Status.STEPPING, Status.STEPPING if sequence.in_flight else Status.READY)

    def pause(self, sequence: Sequence) -> None:
        if sequence.status is Status.READY:
            sequence.status = Status.PAUSED

    def resume(self, sequence: Sequence) -> None:
        if sequence.status is Status.PAUSED:
            sequence.status = Status.READY

    def decoding(self) -> list[Sequence]:
        return [s for s in self.running if s.pending == 1 and s.can_step]

    def prompts(self) -> list[Sequence]:
        return [s for s in self.running if s.pending > 1 and s.can_step]

    def next_chunks(self) -> dict[Sequence, int]:
        """The prompts that could be in a further step, and with how many tokens at most."""
        steps, chunk = self.limits.prompt_steps, self.limits.chunk
        return {
            prompt: prompt.pending - prompt.in_flight
            for prompt in self.prompts()
            if prompt.in_flight < prompt.pending and prompt.in_flight <= (steps - 1) * chunk
        }

    def plan(
        self, drafts: Mapping[Sequence, list[int]], chunk: int, ending: Container[Sequence] = ()
    ) -> Plan:
        """`drafts` has an entry, perhaps empty, for each decoding sequence that is to go now.

        A prompt's entry counts if this step has the rest of that prompt.
        """
        plan = Plan()
        roomless = [
            sequence
            for sequence in list(self.running)
            if sequence.is_active and not self._make_room(sequence, plan.preempted)
        ]

        ready = [s for s in self.decoding() if s in drafts and s not in roomless]
        left = {s: n for s, n in self.next_chunks().items() if not (s in roomless or s in ending)}
        spare_rows = self.limits.decode_rows - len(ready)
        for sequence, count in (dict.fromkeys(ready, 1) | self._chunks(left, chunk)).items():
            draft = drafts.get(sequence, []) if count == sequence.pending else []
            draft = self._fit(sequence, draft[: min(spare_rows, sequence.max_draft)])
            spare_rows -= len(draft)
            plan.work.append(Work(sequence, count, draft))
        return plan

    def reserve_next(self, sequences: list[Sequence]) -> bool:
        """Whether each has, or can be given, a block for one more token."""
        return all(self._fit(sequence, [0]) for sequence in sequences)

    def _start(self, sequence: Sequence, match: Match, position: int) -> None:
        sequence.tables = self.kv.start(
            match, position, len(sequence.tokens), sequence.prompt_length
        )
        sequence.computed = sequence.cached = match.length
        sequence.published = match.length // self.kv.size * self.kv.size
        sequence.status, sequence.in_flight = _first_status(sequence), 0
        self.running.append(sequence)

    def _enough_of(self, samples: list[Sequence], needed: Counts, priority: int) -> list[Sequence]:
        """The fewest, from the last in turn, that would leave `needed` blocks; or else none."""
        samples = [sample for sample in in_turns(samples)[::-1] if sample.priority >= priority]
        free = [pool.free - len(self.running) for pool in self.kv.pools]
        for count, sample in enumerate(samples, 1):
            for number, pool in enumerate(self.kv.pools):
                free[number] += pool.freed_by(sample.tables[number].held) + 1
            if all(map(le, needed, free)):
                return samples[:count]
        return []

    def _finds_leader(self, sequence: Sequence, match: Match, turns: dict[Sequence, int]) -> bool:
        """Whether another is about to compute its next tokens, as for the samples of one prompt.

        One that would go after this one does not count: a much longer prompt, a worse priority
        or a later turn. Nor does one that may have to wait for another grammar.

        One that is past those tokens may yet publish the window or the snapshot that makes them a
        hit, or show where this one's own snapshot should be.
        """
        cached = match.length
        reach = min(cached + SPAN, sequence.logits_from)
        for other in self.running if reach > cached else ():
            is_sibling = other.request == sequence.request
            if (
                (other.published < reach or other.pending > 1)
                and other.pending <= 2 * (len(sequence.tokens) - cached)
                and (other.priority, turns[other]) <= (sequence.priority, turns[sequence])
                and (other.status is not Status.PAUSED or sequence.has_peer or is_sibling)
                and other.sampling.grammar in (None, sequence.sampling.grammar)
                and other.hashes[0] == sequence.hashes[0]
                and other.tokens[:reach] == sequence.tokens[:reach]
            ):
                shared = min(common_length(other.tokens, sequence.tokens), sequence.logits_from)
                is_of_use = shared > match.longest or self.kv.keeps(other.tables, reach, shared)
                if other.published < shared and is_of_use:
                    self._leaders[sequence] = other, shared
                    return True
        return False

    def _still_follows(self, sequence: Sequence) -> bool:
        if sequence in self._leaders:
            leader, shared = self._leaders[sequence]
            if not leader.tables or leader.published >= shared:
                del self._leaders[sequence]
        return sequence in self._leaders

    def _make_room(self, sequence: Sequence, preempted: list[Sequence]) -> bool:
        """Find blocks for its known tokens, at the cost of the sequences that are last in turn.

        If the last is in a step, this one waits for that to end. If its own KV will not do to go on
        from, it is preempted itself.
        """
        kv, tables, length = self.kv, sequence.tables, len(sequence.tokens)
        if not kv.has_windows and length <= min(kv.size * len(tables[0].blocks), sequence.kv_limit):
            return True  # As in most steps.
        kv.slide(tables, sequence.settled)
        needed = kv.lacking(tables, sequence.computed, length)
        is_stale = length > sequence.kv_limit or not kv.covers(tables, sequence.computed)
        while is_stale or not kv.has_free(needed):
            victim = (
                sequence if is_stale else [s for s in in_turns(self.running) if s.is_active][-1]
            )
            if victim.status is Status.STEPPING:
                return False
            self.remove(victim)
            preempted.append(victim)
            if victim is sequence:
                return False
        kv.grow(tables, needed)
        return True

    def _fit(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """As much of a draft as free blocks can hold. A draft is not worth a preemption."""
        kv, tables, length = self.kv, sequence.tables, len(sequence.tokens)
        if draft and any(length + len(draft) > kv.size * len(table.blocks) for table in tables):
            draft = draft[: kv.reach(tables) - length]
            kv.grow(tables, kv.lacking(tables, sequence.computed, length + len(draft)))
        return draft

    def _chunks(self, left: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
        """Requests take turns, shortest prompt first. A quarter of a chunk is the oldest one's."""
        if not left:
            return {}
        if any(prompt.score_from for prompt in left):
            budget = min(budget, self.limits.sequences)  # A step has room for that many logits.
        counts, oldest = dict.fromkeys(left, 0), next(iter(left))
        counts[oldest] = min(left[oldest], -(-budget // 4))
        budget -= counts[oldest]
        for sequence in in_turns(sorted(left, key=left.__getitem__)):
            more = min(budget, left[sequence] - counts[sequence])
            counts[sequence] += more
            budget -= more
        return {sequence: count for sequence, count in counts.items() if count}


def _move(sequence: Sequence, old: Status, new: Status) -> None:
    assert sequence.status is old, f"{sequence.status} cannot become {new}"
    sequence.status = new


def _first_status(sequence: Sequence) -> Status:
    return Status.PAUSED if sequence.has_peer else Status.READY
