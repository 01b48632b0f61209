"""Keyed sampling: a pick depends on the logits, the request's parameters and the position alone.

A drafter draws the same noise as its target, so the two agree as often as their logits allow, and
accepting a draft only where it equals the target's own pick leaves the distribution exact.
"""

import struct
from math import exp, isfinite, log

import numpy as np
import xxhash

from ..bridge.messages import Logprob, Sampling
from ..kernels import best_isa, cpu
from .backends.base import Logits

# Below this, dividing by the temperature overflows before it changes any pick.
_COLDEST = 1e-6
_KEY = struct.Struct("<QQQ")
_IMPOSSIBLE = -9999.0  # JSON has no infinity.


class BadLogits(Exception):
    """No token has a finite logit."""


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._ranker = cpu.Ranker(best_isa(), vocabulary)

    def choices(
        self, logits: Logits, sampling: Sampling, position: int, count: int
    ) -> list[tuple[int, float]]:
        """The pick for `position` and up to `count - 1` runners-up, each with its share of them."""
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
        key = xxhash.xxh3_64_intdigest(_KEY.pack(sampling.seed, sampling.sample, position))
        ranked = self._ranker.rank(
            logits, temperature, sampling.top_k, sampling.top_p, sampling.min_p, key, count
        )
        if not ranked or ranked[0][1] == float("inf"):
            raise BadLogits
        weights = [exp(score - ranked[0][1]) for _, score in ranked]
        total = sum(weights)
        return [(token, weight / total) for (token, _), weight in zip(ranked, weights, strict=True)]

    def logprob(self, logits: Logits, token: int, count: int) -> Logprob:
        """Of `token` and of the `count` likeliest, as the model gave them."""
        ranked = self._ranker.rank(logits, 0, 0, 1, 0, 0, max(1, count))
        if not (ranked and isfinite(top := ranked[0][1])):
            raise BadLogits
        if not isfinite(total := top + log(np.exp(logits - np.float32(top)).sum())):
            raise BadLogits
        best = [(other, logit - total) for other, logit in ranked[:count]]
        return Logprob(token, max(_IMPOSSIBLE, float(logits[token]) - total), best)
