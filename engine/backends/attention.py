"""Paged attention in plain torch operations, for the reference and for transformers' modules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ...kvcache.device import DeviceCache
from .base import MOST_SCORES, Slice


def slots_of(cache: DeviceCache, blocks: list[int], tokens: int) -> Tensor:
    slots = torch.tensor(blocks)[:, None] * cache.block_tokens + torch.arange(cache.block_tokens)
    return slots.flatten()[:tokens].to(cache.kv.device)


class PagedStep(ABC):
    """Serves one step: it stores each layer's KV, and attends to the cache."""

    def __init__(self, cache: DeviceCache, slices: Sequence[Slice]) -> None:
        self._cache, self._slices = cache, slices
        size = cache.block_tokens
        tokens, positions, outputs, written = [], [], [], []
        for part in slices:
            tokens += part.tokens
            positions += (own := range(part.start, part.end))
            outputs += range(len(tokens) - part.outputs, len(tokens))
            written += (part.blocks[at // size] * size + at % size for at in own)
        self.tokens, self.positions, self.outputs, self._written = (
            torch.tensor(rows, dtype=torch.int64, device=cache.kv.device)
            for rows in (tokens, positions, outputs, written)
        )

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """All are [row][head][dim]."""
        cache = self._cache
        keys, values = cache.keys[layer], cache.values[layer]
        keys[self._written], values[self._written] = cache.encoded(key), cache.encoded(value)
        return self._attend(query.to(cache.like), keys, values, window, scale, cap)

    @abstractmethod
    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int,
        scale: float | None,
        cap: float | None,
    ) -> Tensor: ...


class PagedAttention(PagedStep):
    """A sequence at a time."""

    @cached_property
    def _slots(self) -> list[Tensor]:
        """Of each sequence, from its first token on."""
        return [slots_of(self._cache, part.blocks, part.end) for part in self._slices]

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int,
        scale: float | None,
        cap: float | None,
    ) -> Tensor:
        attended: list[Tensor] = []
        queries = query.split([len(part.tokens) for part in self._slices])
        for part, slots, rows in zip(self._slices, self._slots, queries, strict=True):
            most = max(1, MOST_SCORES // (query.shape[1] * part.end))
            for start, some in zip(
                range(part.start, part.end, most), rows.split(most), strict=True
            ):
                first, end = max(0, start - window + 1) if window else 0, start + len(some)
                seen, places = torch.arange(first, end, device=keys.device), slots[first:end]
                age = seen[start - first :, None] - seen
                visible = (age >= 0) & (age < (window or end))
                cached = (self._cache.decoded(half[places]) for half in (keys, values))
                heads = (x.transpose(0, 1)[None] for x in (some, *cached))
                attended.append(
                    _attend(*heads, visible=visible, scale=scale, cap=cap)[0].transpose(0, 1)
                )
        return torch.cat(attended)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    visible: Tensor,
    scale: float | None,
    cap: float | None,
) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=True
        )
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    scores = (cap * torch.tanh(scores / cap)).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value
