"""Loading one rank's share of a model."""

from dataclasses import replace
from functools import partial

from msgspec import Struct

from ....checkpoint.config import ModelConfig
from ....checkpoint.files import Checkpoint, find
from ....kernels.native import cpu
from ....kvcache.layout import Cache
from ...backends.base import Backend, Capacity, FfnBackend
from ...backends.build import BackendBuilder
from ...backends.on_torch import device_caches
from ...backends.storage import RankHolding, group_kv_formats
from ...quantization.sharding import shard_of
from ...quantization.tensors import Tensors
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
        self._command, self._whole, self._group = command, whole.config, group
        holding, config = command.ranks[group.rank], self._config_of(group.rank)
        stage, device = replace(whole, config=holding.of(whole.config)), str(group.device)
        self._own = BackendBuilder(stage, config, holding.storage, device, team, team.free_seats)

    def ffn_backend(self) -> FfnBackend:
        return self._own.ffn_backend(range(*self._command.shards))

    def backend(self, capacity: Capacity) -> Backend:
        own, group, blocks = self._own, self._group, self._command.blocks
        if own.storage.context_ranks > 1:
            caches = device_caches(own.config, own.storage, blocks, own.device)
            source = Tensors(own.checkpoint)
            return RingBackend(own.config, source, caches, capacity, own.threads, group)
        if own.storage.tensor_ranks == 1:
            return own.backend(capacity, blocks)
        recorder = partial(TensorParallelRecorder, own.checkpoint.config, group)
        wrap = partial(TensorParallelOps, config=own.checkpoint.config, group=group)
        return own.backend(capacity, blocks, recorder, wrap)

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
        config, stride, shards = self._config_of(rank), self._own.storage.context_ranks, []
        for own, whole in zip(config.kv_groups, self._whole.kv_groups, strict=True):
            first = sum(layer < config.own_layers.start for layer in whole.layers)
            heads = range(whole.spec.heads)[shard_of(whole.spec.heads, own.spec.heads, config)]
            layers = range(first, first + len(own.layers))
            shards.append(KvShard(layers, heads, rank % stride, stride))
        return shards
