"""Keyed sampling: a pick depends on the logits, the request's parameters and the position alone.

A drafter draws the same noise as its target, so the two agree as often as their logits allow, and
accepting a draft only where it equals the target's own pick leaves the distribution exact.
"""

from math import exp, isfinite, isnan, log

import numpy as np

from ..bridge.messages.attempts import Logprob, Sampling
from ..kernels.native import best_isa, cpu
from .backends.base import CHOICES, Logits, Ranked, Sampled, SamplingParams

# Below this, dividing by the temperature overflows before it changes any pick.
_COLDEST = 1e-6
_IMPOSSIBLE = -9999.0  # JSON has no infinity.


class BadLogits(Exception):
    """No token has a finite logit."""


def params_at(sampling: Sampling, position: int) -> SamplingParams:
    temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
    cuts = sampling.top_k, sampling.top_p, sampling.min_p
    return SamplingParams(temperature, *cuts, sampling.seed, sampling.sample, position)


def softmax_top(ranked: Ranked) -> list[tuple[int, float]]:
    """The sampled token and its runners-up, with their probabilities among themselves."""
    if not (ranked and isfinite(ranked[0][1])):
        raise BadLogits
    weights = [exp(score - ranked[0][1]) for _, score in ranked]
    total = sum(weights)
    return [(token, weight / total) for (token, _), weight in zip(ranked, weights, strict=True)]


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._ranker = cpu.Ranker(best_isa(), vocabulary)

    def rank(self, logits: Logits, params: SamplingParams) -> Ranked:
        cuts = params.top_k, params.top_p, params.min_p
        return self._ranker.rank(logits, params.temperature, *cuts, params.key, CHOICES)

    def logprob(self, logits: Logits | Sampled, token: int, count: int) -> Logprob:
        """Of `token` and of the `count` likeliest, as the model gave them."""
        if isinstance(logits, Sampled):
            if isnan(logits.logprob):
                raise BadLogits
            return Logprob(token, max(_IMPOSSIBLE, logits.logprob), list(logits.top), logits.rank)
        ranked = self._ranker.rank(logits, 0, 0, 1, 0, 0, max(1, count))
        if not (ranked and isfinite(top := ranked[0][1])):
            raise BadLogits
        if not isfinite(total := top + log(np.exp(logits - np.float32(top)).sum())):
            raise BadLogits
        best = [(other, logit - total) for other, logit in ranked[:count]]
        rank = 1 + int(np.count_nonzero(logits > logits[token]))
        return Logprob(token, max(_IMPOSSIBLE, float(logits[token]) - total), best, rank)
