"""How a worker holds a model, and what that takes of each rank's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ...bridge.messages.base import KvPrecision, Precision
from ...checkpoint.caches import KvSpec
from ...checkpoint.config import ModelConfig
from ...kernels.gpu.layout import Layout
from ...kernels.native import cpu
from ...kvcache.layout import KvFormat
from ...kvcache.manager import window_blocks
from ...kvcache.prefix import blocks_for
from ..models import build_model
from ..models.ops import Weight
from ..models.rope import rope_floats
from ..quantization.packed_file import packed_bytes
from ..quantization.recipe import QUANTIZED, Recipe
from .base import MOST_SCORES, Capacity, kv_formats, max_ffn_rows, steps_in_flight

_TORCH_BYTES = 96 << 20  # What a rank takes beyond `PROCESS_BYTES`, since it keeps torch loaded.
SPARE_TOKENS = 4096
_USUAL_WINDOWS = 8  # A long chat takes a whole one.
# Of a recurrent state: snapshots for one prompt, and if there is room, four for each of some chats.
_LEAST_SNAPSHOTS, _USUAL_SNAPSHOTS, _BLOCKS_FOR_A_SNAPSHOT = 8, 24, 8


def uneven_heads(config: ModelConfig, unit: int) -> str | None:
    sizes = (group.spec.head_size for group in config.kv_groups if group.spec.head_size % unit)
    return next((f"its heads have {n} numbers, and not a multiple of {unit}" for n in sizes), None)


def quantization_obstacle(config: ModelConfig, device: str) -> str | None:
    if device != "cpu":
        return "the device is mps" if device == "mps" else None
    latent, state, largest = config.latent, config.state, cpu.LARGEST_STATE_HEAD
    if latent and (latent.rank % 32 or latent.value_size % 32):
        return "its latent and its values are not both a multiple of 32 numbers"
    if state and (state.value_size % 16 or max(state.head_size, state.value_size) > largest):
        return f"its state has heads of {state.head_size} by {state.value_size} numbers"
    return uneven_heads(config, 16)


def runs_layerwise(config: ModelConfig, is_packed: bool, tensor_ranks: int, stages: int) -> bool:
    """Whether a step may stop at each layer, as on the `attention` path."""
    sums_otherwise = _sums_experts_by_rank(config, is_packed, tensor_ranks) and config.holds_experts
    return config.is_native and stages == 1 and not sums_otherwise


def _sums_experts_by_rank(config: ModelConfig, is_packed: bool, tensor_ranks: int) -> bool:
    """Tensor-parallel CPUs do in a whole step, which rounds otherwise than FFN workers."""
    return is_packed and tensor_ranks > 1 and config.experts > 1


@dataclass(frozen=True)
class Storage:
    """How a worker holds one model. Workers agree on the checkpoint, and not on this."""

    kernels: str  # An instruction set, `cuda`, `torch` or `transformers`.
    precision: Precision
    block_tokens: int = cpu.BLOCK
    tensor_ranks: int = 1
    context_ranks: int = 1
    kv_precision: KvPrecision | None = None  # None is `dtype`.
    stages: int = 1  # Of its pipeline.

    @property
    def ranks(self) -> int:
        return self.tensor_ranks * self.context_ranks * self.stages

    def runs_layerwise(self, config: ModelConfig) -> bool:
        return runs_layerwise(config, self.is_packed, self.tensor_ranks, self.stages)

    @property
    def is_packed(self) -> bool:
        return self.kernels not in ("cuda", "torch", "transformers")

    def arithmetic(self, config: ModelConfig) -> str:
        """Differs wherever the same tokens could give another block of KV."""
        # Any group saves its blocks in another layout than a lone worker.
        ranks = f" {self.tensor_ranks} {self.context_ranks}" * (self.ranks > 1)
        by_rank = _sums_experts_by_rank(config, self.is_packed, self.tensor_ranks)
        ranks += " by expert" * (by_rank and not config.holds_experts)
        kv = f" {self.kv_precision} KV" if self.kv_precision else ""
        # Earlier releases rounded a card's weights another way, and their KV may be on disk.
        kernels = self.kernels + " rotated" * (self.kernels == "cuda" and self.is_quantized)
        kernels = "avx2" if kernels == "avx512" else kernels  # They give the same bits.
        precision: str = self.precision
        if self.is_quantized and precision != "int8":  # int8's KV was released without it.
            precision += f" {Recipe(config, precision).digest}"
        return f"{kernels} {precision} {self.block_tokens} {cpu.WEIGHT_FORMAT}{ranks}{kv}"

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED

    def quantized_alternatives(self, on_gpu: bool) -> list[Self]:
        """How its device would hold the model in each integer precision, from the widest."""
        kernels = "cuda" if on_gpu and self.kernels == "transformers" else self.kernels
        if kernels in ("torch", "transformers"):
            return []
        return [replace(self, kernels=kernels, precision=precision) for precision in QUANTIZED]

    @property
    def dtype(self) -> str:
        """Of what is not quantised."""
        narrow = "float16" if self.is_packed else "bfloat16"
        return narrow if self.is_quantized else self.precision

    @property
    def float_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def kv_formats(self, config: ModelConfig) -> list[KvFormat]:
        return kv_formats(config, self.kv_precision or self.dtype)


class RankHolding(NamedTuple):
    """What one rank of a group holds."""

    storage: Storage
    layers: tuple[int, int] | None = None  # In a pipeline: [first, end).

    def of(self, config: ModelConfig) -> ModelConfig:
        return replace(config, stage=range(*self.layers)) if self.layers else config


def group_kv_formats(config: ModelConfig, ranks: Sequence[Storage]) -> list[KvFormat]:
    """In which a worker gives its KV out. For unlike ranks, that is one which loses no bit."""
    dtype, *others = {storage.kv_precision or storage.dtype for storage in ranks}
    return kv_formats(config, "float32" if others else dtype)


class PoolSize(NamedTuple):
    block_bytes: int
    enough: int | None  # With a window: the blocks that serve `Footprint.useful` without one.
    is_recurrent: bool = False


@dataclass(frozen=True)
class Footprint:
    weights: int  # These two are bytes.
    workspace: int
    pools: tuple[PoolSize, ...] = ()  # For each KV group.
    useful: int = 0  # Blocks for one whole context, and some chats beside it.

    def counts(self, blocks: int) -> list[int]:
        """Each pool's blocks, where one with no window has so many.

        Beyond what is useful, a pool with a window gets as many bytes as the other. So neither
        long contexts nor many short ones have less than half of what the best division gives. A
        recurrent state gets as many bytes from the start, since its blocks are few.
        """
        full = sum(pool.block_bytes for pool in self.pools if pool.enough is None)

        def count(size: int, enough: int | None, is_recurrent: bool) -> int:
            if enough is None:
                return blocks
            if is_recurrent:
                usual = min(enough, blocks // _BLOCKS_FOR_A_SNAPSHOT)
                return _LEAST_SNAPSHOTS + max(usual, blocks * full // size)
            return min(blocks, enough + max(0, blocks - self.useful) * (full or size) // size)

        return [count(*pool) for pool in self.pools]

    def with_blocks(self, blocks: int) -> int:
        kv = (n * pool.block_bytes for n, pool in zip(self.counts(blocks), self.pools, strict=True))
        return self.weights + self.workspace + sum(kv)


def footprint(config: ModelConfig, storage: Storage, capacity: Capacity) -> Footprint:
    config, size = config.per_rank(storage.tensor_ranks), storage.block_tokens
    useful = blocks_for(capacity.context + SPARE_TOKENS, size)

    def pool(kv: KvFormat) -> PoolSize:
        if kv.is_recurrent and kv.layers:
            return PoolSize(kv.block_bytes(size), _USUAL_SNAPSHOTS, is_recurrent=True)
        in_flight = capacity.rows * steps_in_flight(storage.stages)
        enough = window_blocks(_USUAL_WINDOWS * kv.window, in_flight + SPARE_TOKENS, size)
        slides = kv.layers and 0 < kv.window < capacity.context
        return PoolSize(kv.block_bytes(size) // storage.context_ranks, enough if slides else None)

    weights = 0 if storage.is_quantized else config.parameters * storage.float_bytes
    weights = weights or _bytes_of(config, Recipe(config, storage.precision).weights, storage)
    workspace = 4 * _workspace_floats(config, storage, capacity) + _ffn_workspace(config)
    workspace += _TORCH_BYTES * (storage.is_packed and storage.ranks > 1)
    pools = tuple(map(pool, storage.kv_formats(config)))
    workspace += sum(2 * each.block_bytes for each in pools if each.is_recurrent)  # For the disk.
    return Footprint(weights, workspace, pools, useful)


def _workspace_floats(config: ModelConfig, storage: Storage, capacity: Capacity) -> int:
    # A generous count of the floats in every buffer that a row passes through.
    specs = [group.spec for group in config.kv_groups]
    attention = config.heads * sum({spec.head_size for spec in specs if isinstance(spec, KvSpec)})
    attention += sum(config.state.widths.values()) // 2 if config.state else 0
    widths = {*map(config.expert_size, range(config.layers))}
    ffn = sum(widths) * config.top_k + sum({*config.shared_sizes})
    row = 3 * config.hidden_size + 4 * attention + 7 * ffn // 2
    if not config.holds_experts:  # In place of theirs: two steps' rows, on their way out and back.
        row += config.top_k * (4 * config.hidden_size - 7 * sum(widths) // 2)
    copies = 1 if storage.is_packed and config.is_native else 7 if storage.kernels == "cuda" else 4
    logits = 0 if config.pooling else config.vocab_size * copies
    row *= 2 if storage.is_packed and not config.is_native else 1  # Ours, and torch's.
    floats = capacity.rows * row + capacity.outputs * (row + logits)
    floats += rope_floats(config, capacity.context)
    if storage.kernels in ("torch", "transformers"):
        floats += 3 * min(MOST_SCORES, config.heads * capacity.rows * capacity.context)
    elif storage.is_quantized and not storage.is_packed:
        # A prompt unpacks one matrix at a time, and has a rotated or reordered copy of its inputs.
        floats += config.hidden_size * max(*widths, *config.shared_sizes, 0)
        floats += capacity.rows * max(config.hidden_size * config.top_k, attention, ffn) // 2
    return floats


def ffn_footprint(config: ModelConfig, storage: Storage, shards: range) -> Footprint:
    config = config.per_rank(storage.tensor_ranks)
    weights = build_model(config).shard_weights(shards)
    return Footprint(_bytes_of(config, weights, storage), _ffn_workspace(config))


def largest_shard(config: ModelConfig, storage: Storage) -> range:
    """The expert shard that takes the most memory. Layers differ in their bits."""
    if not storage.is_quantized:
        return range(config.shards)[-1:]  # The last layers may be wider.
    recipe = Recipe(config, storage.precision)
    shards = (range(shard, shard + 1) for shard in range(config.shards))
    return max(shards, key=lambda shard: recipe.bits(recipe.model.shard_weights(shard)))


def _ffn_workspace(config: ModelConfig) -> int:
    return (
        4 * max_ffn_rows(config) * 4 * (config.hidden_size + config.expert_size(config.layers - 1))
    )


def _bytes_of(config: ModelConfig, weights: list[Weight], storage: Storage) -> int:
    if storage.is_packed:
        return packed_bytes(Recipe(config, storage.precision), weights)
    if not storage.is_quantized:
        once = {weight.parts: weight.rows * weight.columns for weight in weights}
        return sum(once.values()) * storage.float_bytes
    recipe = Recipe(config, storage.precision)
    return sum(_card_bytes(recipe, weight) for weight in recipe.holders(weights))


def _card_bytes(recipe: Recipe, weight: Weight) -> int:
    width = weight.columns
    layouts = [Layout(each.format, each.weight.rows, width) for each in recipe.segments(weight)]
    words = 0 if weight.heads else sum(layout.words for layout in layouts)
    return 4 * words or 2 * weight.rows * width
