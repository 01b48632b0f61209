"""Paged attention in plain torch operations, for the reference and for transformers' modules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.config import ModelConfig
from ...kvcache.device import DeviceCache
from .base import MOST_SCORES, Slice


class Scoring(NamedTuple):
    scale: float | None = None  # None is 1 / sqrt(head_size).
    softcap: float | None = None
    sinks: Tensor | None = None  # For each head, a score that takes its share and has no value.


def slots_of(cache: DeviceCache, blocks: list[int], tokens: int) -> Tensor:
    slots = torch.tensor(blocks)[:, None] * cache.block_tokens + torch.arange(cache.block_tokens)
    return slots.flatten()[:tokens].to(cache.kv.device)


class PagedStep(ABC):
    """Serves one step: it stores each layer's KV, and attends to the cache."""

    def __init__(
        self, config: ModelConfig, caches: Sequence[DeviceCache], slices: Sequence[Slice]
    ) -> None:
        self._config, self._caches, self.slices = config, caches, slices
        size = caches[0].block_tokens
        tokens, rope_rows, outputs, written = [], [], [], [[] for _ in caches]
        for part in slices:
            tokens += part.tokens
            rope_rows += range(part.rope_row + part.start, part.rope_row + part.end)
            outputs += range(len(tokens) - part.outputs, len(tokens))
            for slots, table in zip(written, part.tables, strict=False):
                slots += (
                    table[at // size] * size + at % size for at in range(part.start, part.end)
                )
        self.tokens, self.rope_rows, self.outputs, *self._written = (
            torch.tensor(rows, dtype=torch.int64, device=caches[0].kv.device)
            for rows in (tokens, rope_rows, outputs, *written)
        )

    def __call__(self, layer: int, query: Tensor, kv: Sequence[Tensor], scoring: Scoring) -> Tensor:
        """All are [row][head][dim]. `kv` is the keys and the values, if the layer has its own.

        A latent is both.
        """
        group, place = self._config.kv_places[layer]
        cache, window = self._caches[group], self._config.kv_spec(layer).window
        for half, heads in zip(cache.kv[:, place], kv, strict=False):
            half[self._written[group]] = cache.encoded(heads)
        return self._attend(query.to(cache.like), group, cache.kv[:, place], window, scoring)

    @abstractmethod
    def _attend(
        self, query: Tensor, group: int, kv: Tensor, window: int, scoring: Scoring
    ) -> Tensor: ...


class PagedAttention(PagedStep):
    """A sequence at a time."""

    @cached_property
    def _slots(self) -> list[list[Tensor]]:
        """In each group, of each sequence, from its first token on."""
        return [
            [slots_of(cache, part.tables[group], part.end) for part in self.slices]
            for group, cache in enumerate(self._caches)
        ]

    def _attend(
        self, query: Tensor, group: int, kv: Tensor, window: int, scoring: Scoring
    ) -> Tensor:
        attended: list[Tensor] = []
        queries = query.split([len(part.tokens) for part in self.slices])
        for part, slots, rows in zip(self.slices, self._slots[group], queries, strict=True):
            if self._config.encoder:
                held = self._caches[group].decoded(kv[:, slots])
                attended.append(_attend(rows, held, None, scoring))
                continue
            most = max(1, MOST_SCORES // (query.shape[1] * part.end))
            for start, some in zip(
                range(part.start, part.end, most), rows.split(most), strict=True
            ):
                first, end = max(0, start - window + 1) if window else 0, start + len(some)
                seen = torch.arange(first, end, device=kv.device)
                age = seen[start - first :, None] - seen
                visible = (age >= 0) & (age < (window or end))
                held = self._caches[group].decoded(kv[:, slots[first:end]])
                attended.append(_attend(some, held, visible, scoring))
        return torch.cat(attended)


def attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """With no sinks: the result, and the logarithm of each row's and head's total weight."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("rhgd,khd->rhgk", grouped, key).float()
    scores *= scoring.scale or query.shape[-1] ** -0.5
    if cap := scoring.softcap:
        scores = cap * torch.tanh(scores / cap)
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    sees_any = visible.any(1)[:, None, None, None]
    weights = scores.softmax(-1).where(sees_any, 0).to(value.dtype)
    mixed = torch.einsum("rhgk,khd->rhgd", weights, value)
    return mixed.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)


def _attend(query: Tensor, kv: Tensor, visible: Tensor | None, scoring: Scoring) -> Tensor:
    key, value, is_latent = kv[0], kv[-1], len(kv) == 1  # torch might copy that for every head.
    if not (scoring.softcap or is_latent) and scoring.sinks is None:
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        return functional.scaled_dot_product_attention(
            query, key, value, visible, scale=scoring.scale, enable_gqa=True
        )[0].transpose(0, 1)
    assert visible is not None
    mixed, weight = attend_unfused(query, key, value, visible, scoring)
    if scoring.sinks is None:
        return mixed
    return (mixed * torch.sigmoid(weight - scoring.sinks)[..., None]).to(mixed.dtype)
