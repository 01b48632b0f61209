"""What is worth a step's time: whom to admit, who goes now, which drafts, how much prompt.

Every choice comes from the measured costs. No torch and no clock.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from operator import mul

from ..bridge.messages.drafts import Prices
from ..bridge.messages.membership import Tuning
from ..costs.model import STRETCH, CostModel, Roofline, StepLoad
from .sequence import Sequence
from .speculation.proposer import Proposal

_LONGEST_DRAFT = 8  # That a draft model is asked for.
_DRAFT_STRETCH = 1.3  # Drafts alone stretch a step by less than a prompt chunk may.
_CROWDED_SECONDS = 0.25  # Admission stops at such a step: a larger batch gains nothing.
# A chunk is a whole number of units. A small one is a multiple of every CPU kernel's tile, and a
# large one fills the CUDA graph that it is padded to.
_SMALL_UNIT, _LARGE_UNIT, _LARGE_CHUNK = 24, 128, 256
# A drafter also takes memory bandwidth and cores that could be lent, which no cost here counts.
_LEAST_GAIN = 1.08


@dataclass(frozen=True)
class DraftBudget:
    """What a draft is worth to a verifier."""

    prices: Prices
    patience: float  # Seconds. Waiting longer loses more than the draft gains.
    worth: float = inf  # The tokens of it that can be expected to hold.


def plain_load(sequences: Iterable[Sequence]) -> StepLoad:
    contexts = [len(sequence.tokens) for sequence in sequences]
    return StepLoad(len(contexts), sum(contexts), sum(contexts))


def micro_batch_load(plain: StepLoad, groups: float, rows_each: float = 1) -> StepLoad:
    rows, cached = plain.rows * rows_each / groups, plain.cached / groups
    return StepLoad(max(1, round(rows)), int(cached), int(cached * rows_each))


class SloPolicy:
    def __init__(
        self, costs: CostModel, tuning: Tuning, chunk_scale: int = 1, stages: int = 1
    ) -> None:
        self.stages = stages  # Of a pipeline. `costs` are of a step through them all.
        self._chunk_scale = chunk_scale
        self.costs = costs
        self.tuning = tuning
        self.cores = 0  # Those that the next step can expect.
        self.micro_batch = StepLoad(1)  # A recent one's plain load, which drafts are priced for.
        self.rows_each = 1.0  # Lately, drafts included.

    @property
    def roofline(self) -> Roofline:
        return self.costs.on(self.cores)

    @property
    def overlaps_drafting(self) -> bool:
        """Drafting ahead on cores that a step could borrow spends them on what may be discarded."""
        return self.tuning.overlap and not self.costs.borrowing()

    def bound(self, plain: StepLoad, stretch: float = STRETCH) -> float:
        """The longest that a step may be planned to take while these sequences decode."""
        return self.tuning.tbt_target or self.roofline.stretched_seconds(plain, stretch)

    def spare_seconds(self, decoding: list[Sequence]) -> float:
        """What a drafter on the same cores may take between two steps, to catch up."""
        plain = plain_load(decoding)
        return self.bound(plain, _DRAFT_STRETCH) - self.roofline.seconds(plain)

    def admits(self, decoding: list[Sequence], seconds: float) -> bool:
        """Whether these may decode at once, if a step of each takes `seconds` in all."""
        alone = self.costs.assured().seconds(plain_load(decoding[:1]))
        return len(decoding) == 1 or seconds <= self._crowded_seconds(alone)

    def most_admitted(self, context: int, most: int) -> int:
        """Of sequences of this length, up to `most`."""
        roofline = self.costs.assured()

        def seconds(count: int) -> float:
            return roofline.seconds(StepLoad.decoding(-(-count // self.stages), context))

        limit = self._crowded_seconds(seconds(1))
        return max(1, bisect_right(range(1, most + 1), limit, key=seconds))

    def fair_count(self, decoding: list[Sequence], assured: int) -> int:
        """How many may step: the first `assured`, and more while those hardly notice."""
        roofline = self.roofline

        def seconds(count: int) -> float:
            masks = sum(s.grammar.mask_seconds for s in decoding[assured:count] if s.grammar)
            return roofline.seconds(plain_load(decoding[:count])) + masks

        limit = self.tuning.tbt_target or STRETCH * seconds(max(1, assured))
        return assured + bisect_right(range(assured + 1, len(decoding) + 1), limit, key=seconds)

    def micro_batch_counts(self, sequences: int, most: int) -> range:
        """Those that the user's settings allow."""
        pinned = self.tuning.micro_batches
        most = min(sequences, pinned or (most if self.tuning.overlap else 1))
        return range(most if pinned else 1, most + 1)

    def draft_budget(self, acceptance: float, draft_seconds: float, crowd: int) -> DraftBudget:
        """For a drafter with this acceptance, each of whose steps delays us by `draft_seconds`.

        Steps are taken to have as many sequences as lately, or `crowd` if that is more.
        """
        if (pinned := self.tuning.draft_tokens) is not None:
            return DraftBudget(Prices([0.0] * pinned), inf)
        plain = self.micro_batch.with_rows(max(0, crowd - self.micro_batch.rows), 0)
        bound = self.bound(plain, _DRAFT_STRETCH)
        steps = [
            self.roofline.seconds(StepLoad(plain.rows * n, plain.cached, plain.attended * n))
            for n in range(1, _LONGEST_DRAFT + 2)
        ]
        # For each length of draft: the time of a round, and the tokens that it gives a sequence.
        rounds = [step + length * draft_seconds for length, step in enumerate(steps)]
        tokens = list(accumulate(acceptance**length for length in range(len(steps))))
        target = self.tuning.tbt_target  # One that the user set bounds the wait for a draft too.
        allowed = range(max(1, sum(seconds <= bound for seconds in (rounds if target else steps))))
        best = max(allowed, key=lambda length: tokens[length] / rounds[length])
        rate = tokens[best] / rounds[best]
        if rate * steps[0] < _LEAST_GAIN:
            return DraftBudget(Prices(), 0.0)
        prices = Prices(
            [rate * (steps[i] - steps[i - 1]) for i in allowed[1:]], rate * draft_seconds
        )
        patience = min(steps[0] * tokens[best], target or inf) - steps[best]
        return DraftBudget(prices, patience, tokens[best] - 1)

    def drafts(
        self, proposals: Mapping[Sequence, Proposal], waited: float, share: float
    ) -> dict[Sequence, list[int]]:
        """The likeliest draft tokens, as many as give the most tokens for the time.

        They may take `share` of the time that a step has to spare. Under a TBT target, at most
        what is left of it after `waited`, the seconds since the last step.
        """
        if (pinned := self.tuning.draft_tokens) is not None:
            lengths = {s: min(pinned, len(proposal.tokens)) for s, proposal in proposals.items()}
        else:
            lengths = self._lengths_that_pay(proposals, waited, share)
        self.rows_each += 0.2 * (1 + sum(lengths.values()) / len(lengths) - self.rows_each)
        return {sequence: proposals[sequence].tokens[:n] for sequence, n in lengths.items()}

    def rows_within(self, load: StepLoad, context: int, seconds: float, most: int) -> int:
        """How many fit beside `load` in a step of `seconds`. At least one, so that none starves."""
        return max(1, self.roofline.rows_within(load, context, seconds, most))

    def chunk_rows(self, context: int, most: int) -> int:
        """For a step in which nothing decodes."""
        rows = self._chunk_scale * self.roofline.chunk_rows(context)
        unit = _LARGE_UNIT if rows > _LARGE_CHUNK else _SMALL_UNIT
        return min(most, unit * max(1, round(rows / unit)))

    def _crowded_seconds(self, alone: float) -> float:
        return self.tuning.tbt_target or max(_CROWDED_SECONDS, STRETCH * alone)

    def _lengths_that_pay(
        self, proposals: Mapping[Sequence, Proposal], waited: float, share: float
    ) -> dict[Sequence, int]:
        candidates = [
            (chance, sequence)
            for sequence, proposal in proposals.items()
            for chance in accumulate(proposal.chances[: sequence.max_draft], mul)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        load, tokens = plain_load(proposals), float(len(proposals))
        for sequence in proposals:  # A draft model may end its catching up in this step.
            load = load.with_rows(max(0, sequence.pending - 1), len(sequence.tokens))
        plain = self.roofline.seconds(load)
        spare = self.bound(load, _DRAFT_STRETCH) - plain
        bound = plain + share * spare
        if self.tuning.tbt_target:
            bound = min(bound, plain + spare - waited)
        waited = min(waited, plain)
        best_rate, best = tokens / (plain + waited), 0
        for count, (chance, sequence) in enumerate(candidates, 1):
            load, tokens = load.with_rows(1, len(sequence.tokens)), tokens + chance
            if (seconds := self.roofline.seconds(load)) > bound:
                break
            if tokens / (seconds + waited) > best_rate:
                best_rate, best = tokens / (seconds + waited), count
        lengths = dict.fromkeys(proposals, 0)
        for _, sequence in candidates[:best]:
            lengths[sequence] += 1
        return lengths
