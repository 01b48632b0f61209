"""Loading one rank's share of a model."""

from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Struct

from ....checkpoint.config import ModelConfig
from ....checkpoint.files import Checkpoint, find
from ....kernels.native import cpu
from ....kvcache.layout import Cache
from ...backends.base import Capacity, FfnBackend
from ...backends.cpu import CpuBackend, CpuFfnBackend, host_caches
from ...backends.on_torch import device_caches, tensor_backend, tensor_ffn_backend
from ...backends.recorder import Recorder
from ...backends.storage import RankHolding, group_kv_formats
from ...quantization.packed_file import map_packed
from ...quantization.recipe import Recipe
from ...quantization.sharding import shard_of
from ...quantization.tensors import tensors_of
from .cache import GroupCache, KvShard
from .group import Group
from .ring import RingBackend
from .tensor import TensorParallelOps, TensorParallelRecorder


class LoadModel(Struct, tag=True):
    name: str
    revision: str | None
    tied_head: bool  # As the weights have shown it to the leader.
    holds_experts: bool
    ranks: list[RankHolding]
    capacity: Capacity | None  # With none, it holds only the feed-forward `shards`.
    blocks: tuple[int, ...] = ()
    shards: tuple[int, int] = (0, 0)

    def checkpoint(self) -> Checkpoint:
        found = find(self.name, self.revision)
        config = replace(found.config, tied_head=self.tied_head, holds_experts=self.holds_experts)
        return replace(found, config=config)


class RankLoader:
    def __init__(self, command: LoadModel, whole: Checkpoint, group: Group, team: cpu.Team) -> None:
        self._command, self._whole, self._group, self._team = command, whole.config, group, team
        holding = command.ranks[group.rank]
        self._storage = holding.storage
        self._checkpoint = replace(whole, config=holding.of(whole.config))
        self._config = self._config_of(group.rank)

    def ffn_backend(self) -> FfnBackend:
        config, storage, shards = self._config, self._storage, range(*self._command.shards)
        if not storage.is_packed:
            source, device = tensors_of(self._checkpoint, config), str(self._group.device)
            return tensor_ffn_backend(
                config, source, storage, shards, device, self._team.free_seats
            )
        recipe, isa = Recipe(config, storage.precision), storage.kernels
        weights = map_packed(self._checkpoint, recipe, isa, recipe.model.shard_weights(shards))
        return CpuFfnBackend(recipe, weights, shards, self._team, isa)

    def backend(self, capacity: Capacity) -> Any:
        config, storage, group, team = self._config, self._storage, self._group, self._team
        stage, blocks, is_sharded = (
            self._checkpoint.config,
            self._command.blocks,
            config.tensor_ranks > 1,
        )
        if storage.is_packed:
            recipe, isa = Recipe(config, storage.precision), storage.kernels
            weights = map_packed(self._checkpoint, recipe, isa, recipe.weights)
            recorder = partial(TensorParallelRecorder, stage, group) if is_sharded else Recorder
            paged = host_caches(config, storage, blocks)
            return CpuBackend(recipe, weights, paged, capacity, team, isa, recorder)
        source = tensors_of(self._checkpoint, config)
        caches = device_caches(config, storage, blocks, group.device)
        if storage.context_ranks > 1:
            return RingBackend(config, source, caches, capacity, team.free_seats, group)
        wrap = [partial(TensorParallelOps, config=stage, group=group)] * is_sharded
        return tensor_backend(config, source, storage, caches, capacity, team.free_seats, *wrap)

    def group_caches(self, own: list[Cache]) -> list[GroupCache]:
        formats = group_kv_formats(self._whole, [each.storage for each in self._command.ranks])
        by_rank = [self._kv_shards(rank) for rank in range(self._group.size)]
        return [
            GroupCache(number, own[number], kv, [shards[number] for shards in by_rank], self._group)
            for number, kv in enumerate(formats)
        ]

    def _config_of(self, rank: int) -> ModelConfig:
        holding = self._command.ranks[rank]
        size = holding.storage.tensor_ranks
        return holding.of(self._whole).per_rank(size, rank % size)

    def _kv_shards(self, rank: int) -> list[KvShard]:
        """For each KV group."""
        config, stride, shards = self._config_of(rank), self._storage.context_ranks, []
        for own, whole in zip(config.kv_groups, self._whole.kv_groups, strict=True):
            first = sum(layer < config.own_layers.start for layer in whole.layers)
            heads = range(whole.spec.heads)[shard_of(whole.spec.heads, own.spec.heads, config)]
            layers = range(first, first + len(own.layers))
            shards.append(KvShard(layers, heads, rank % stride, stride))
        return shards
