"""Which sequences run in the next step, and with how many tokens. No torch and no clock."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count as count_up

from ..kvcache.blocks import BLOCK_TOKENS, Blocks, blocks_for
from .sequence import Sequence


@dataclass(frozen=True)
class Limits:
    """A pool's batching policy."""

    sequences: int  # Admitted at once.
    decode_rows: int  # In one step, drafts included. At least one for each sequence.
    chunk: int  # Prompt tokens in one step, at most.


@dataclass(frozen=True)
class Work:
    """One sequence's part in a step: `count` known tokens, then a draft to verify."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, blocks: Blocks, limits: Limits) -> None:
        self.blocks = blocks
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # In the order of admission.
        self._serials = count_up()

    def add(self, sequence: Sequence) -> None:
        sequence.serial = next(self._serials)
        self.waiting.append(sequence)

    def admit(self, has_time_for: Callable[[Sequence], bool] = lambda _: True) -> list[Sequence]:
        """Give blocks to waiting sequences, in order.

        One that lacks blocks is overtaken only by those that leave it enough, once the sequences
        ahead of it have ended. So a short prompt need not wait, and a long one cannot starve.
        """
        admitted: list[Sequence] = []
        to_spare = self.blocks.total
        overtaken = out_of_time = False
        for sequence in list(self.waiting):
            if len(self.running) >= self.limits.sequences:
                break
            needed = blocks_for(len(sequence.tokens))
            # A block in hand for each running sequence, or a newcomer is preempted at once.
            if needed + len(self.running) > self.blocks.free or needed > to_spare:
                if not overtaken:
                    younger = [s for s in self.running if s.serial > sequence.serial]
                    to_spare -= needed + sum(len(s.blocks) + 1 for s in younger) + 1
                    overtaken = True
                continue
            if sequence.decodes_here and (out_of_time or not has_time_for(sequence)):
                out_of_time = True
                continue
            to_spare -= (needed + 1) * overtaken
            sequence.blocks = self.blocks.take(needed)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """Run `child` on the whole blocks that it inherits from `parent`, and one of its own."""
        if len(self.running) >= min(self.limits.sequences, self.blocks.free):
            return False
        whole = parent.blocks[: child.computed // BLOCK_TOKENS]
        child.blocks = self.blocks.share(whole) + self.blocks.take(1)
        self.running.append(child)
        return True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks = []

    def decoding(self) -> list[Sequence]:
        return [s for s in self.running if not s.paused and s.pending == 1]

    def prompts(self) -> list[Sequence]:
        return [s for s in self.running if not s.paused and s.pending > 1]

    def plan(self, drafts: Mapping[Sequence, list[int]], chunk: int) -> Plan:
        """`drafts` has an entry, perhaps empty, for each decoding sequence that is to go now."""
        plan = Plan()
        for sequence in list(self.running):
            if not sequence.paused and sequence not in plan.preempted:
                self._make_room(sequence, plan.preempted)

        ready = [sequence for sequence in self.decoding() if sequence in drafts]
        spare_rows = self.limits.decode_rows - len(ready)
        for sequence in ready:
            draft = self._fit(sequence, drafts[sequence][: min(spare_rows, sequence.room)])
            spare_rows -= len(draft)
            plan.work.append(Work(sequence, 1, draft))
        plan.work += self._chunks(chunk)
        return plan

    def _make_room(self, sequence: Sequence, preempted: list[Sequence]) -> None:
        """Find blocks for its known tokens, at the cost of the youngest sequences."""
        needed = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        while needed > self.blocks.free:
            victim = next(s for s in reversed(self.running) if not s.paused)
            self.remove(victim)
            preempted.append(victim)
            if victim is sequence:
                return
        sequence.blocks += self.blocks.take(max(0, needed))

    def _fit(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """As much of a draft as free blocks can hold. A guess is not worth a preemption."""
        reach = (len(sequence.blocks) + self.blocks.free) * BLOCK_TOKENS
        draft = draft[: reach - len(sequence.tokens)]
        needed = blocks_for(len(sequence.tokens) + len(draft)) - len(sequence.blocks)
        sequence.blocks += self.blocks.take(max(0, needed))
        return draft

    def _chunks(self, budget: int) -> list[Work]:
        """The shortest prompts go first, but a quarter of each chunk is the oldest one's."""
        if not (prompts := self.prompts()):
            return []
        counts = dict.fromkeys(prompts, 0)
        counts[prompts[0]] = min(prompts[0].pending, -(-budget // 4))
        budget -= counts[prompts[0]]
        for sequence in sorted(prompts, key=lambda s: s.pending):
            more = min(budget, sequence.pending - counts[sequence])
            counts[sequence] += more
            budget -= more
        return [Work(sequence, count) for sequence, count in counts.items() if count]
