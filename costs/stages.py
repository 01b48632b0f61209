"""Dividing layers among a pipeline's stages by what they cost. Workers and the planner both do."""

from collections.abc import Sequence
from itertools import accumulate

WANTED_KV_TOKENS = 8192  # A fast stage takes no layers at the price of having fewer.


def balanced(
    costs: Sequence[float], seconds: Sequence[float], edges: Sequence[int], most: Sequence[int]
) -> list[range] | None:
    """Consecutive layers for each stage, so that the slowest is as quick as it can be.

    A layer takes its cost times its stage's `seconds`. A stage has from one to `most` layers.
    """
    before = [*accumulate(costs, initial=0)]
    best: dict[int, tuple[float, float, list[range]]] = {0: (0.0, 0.0, [])}  # By where they end.
    for each, limit in zip(seconds, most, strict=True):
        longer: dict[int, tuple[float, float, list[range]]] = {}
        for first, (slowest, total, division) in best.items():
            for end in (edge for edge in edges if first < edge <= first + limit):
                own = each * (before[end] - before[first])
                if end not in longer or (max(slowest, own), total + own) < longer[end][:2]:
                    longer[end] = max(slowest, own), total + own, [*division, range(first, end)]
        best = longer
    return best[len(costs)][2] if len(costs) in best else None
