"""Into how many micro-batches to divide sequences whose feed-forward layers run elsewhere."""

from functools import cached_property

from ...costs.remote import MOST_MICRO_BATCHES, RemoteFfnCosts
from ..sequence import Sequence
from ..slo import SloPolicy, micro_batch_load, plain_load
from .base import Executor

_LEAST_GAIN = 1.03  # For one more micro-batch, which also takes more of both pools' time.


class MicroBatchExecutor(Executor):
    """More micro-batches hide a longer link, and each reads the weights again."""

    def __init__(self, slo: SloPolicy) -> None:
        super().__init__()
        self._slo = slo
        self.count = 1  # As last chosen.

    @cached_property
    def costs(self) -> RemoteFfnCosts:
        return RemoteFfnCosts(self._slo.costs.assured())

    def batch_size(self, decoding: list[Sequence]) -> int:
        if not decoding:
            return 0
        rounds = self._rounds(decoding, self._slo.rows_each)
        self.count = min(rounds, key=lambda count: rounds[count] * _LEAST_GAIN**count)
        self._slo.expect_batches(decoding, self.count)
        return -(-len(decoding) // self.count) if len(self.in_flight) < self.count else 0

    def round_seconds(self, decoding: list[Sequence]) -> float:
        return min(self._rounds(decoding, rows_each=1).values())

    def _rounds(self, decoding: list[Sequence], rows_each: float) -> dict[int, float]:
        """The seconds of a round, for each number of micro-batches that is allowed."""
        plain, rounds = plain_load(decoding), dict[int, float]()
        for count in self._slo.micro_batch_counts(len(decoding), MOST_MICRO_BATCHES):
            largest = micro_batch_load(plain, plain.rows / -(-plain.rows // count), rows_each)
            rounds[count] = self.costs.round_seconds(count, largest)
        return rounds
