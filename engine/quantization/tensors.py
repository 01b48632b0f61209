"""A model's weights, from its checkpoint's tensors."""

from collections.abc import Iterator
from functools import reduce

import torch

from ...checkpoint.config import CheckpointError, ModelConfig
from ...checkpoint.files import Checkpoint
from ...checkpoint.quantization.format import Quantized, WeightFormat
from ...checkpoint.tensors import TensorReader
from ..models import build_model
from ..models.families.llama import EMBEDDINGS, HEAD
from ..models.ops import Weight
from .sharding import shard, shard_of, whole_weights

SLAB_WEIGHTS = 1 << 20


class Tensors:
    def __init__(self, checkpoint: Checkpoint, other: TensorReader | None = None) -> None:
        """With `other`, of a file beside the model's weights."""
        self._name, self._reader = checkpoint.name, other or checkpoint.reader()
        self._is_tied, self._encoder = checkpoint.config.tied_head, checkpoint.config.encoder
        self._quantization = checkpoint.config.quantization
        if checkpoint.config.is_native and not other:  # Now, and not after minutes of packing.
            for weight in build_model(checkpoint.config).weights():
                for name, rows in weight.parts:
                    self._key(name, rows, weight.columns)

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        """Stored floats take no memory but the result's."""
        parts = [self.part(name, rows, weight.columns, dtype) for name, rows in weight.parts]
        dtype = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
        if len(parts) == 1:
            return parts[0].to(dtype).contiguous()
        whole = torch.empty(weight.rows, weight.columns, dtype=dtype)
        for place, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
            place.copy_(part)
        return whole

    def slabs(self, weight: Weight) -> Iterator[torch.Tensor | Quantized]:
        for name, rows in weight.parts:
            yield from self.part_slabs(name, rows, weight.columns)

    def part_slabs(
        self, name: str, rows: int, width: int, wanted: slice = slice(None)
    ) -> Iterator[torch.Tensor | Quantized]:
        key, own = self._key(name, rows, width), range(rows)[wanted]
        step = max(1, SLAB_WEIGHTS // width)
        for first in own[::step]:
            yield self._rows(key, slice(first, min(first + step, own.stop)))

    def part(
        self,
        name: str,
        rows: int,
        width: int,
        dtype: torch.dtype | None = None,
        shard: tuple[slice, slice] = (slice(None), slice(None)),
    ) -> torch.Tensor:
        """In floats: a view of the mapped file, or from a quantised checkpoint a `dtype` copy."""
        key = self._key(name, rows, width)
        if not self._quantization or self._reader.shape(key) != (rows, width):
            return as_floats(self._rows(key, slice(None))).reshape(rows, width)[shard]
        own, whole, first = range(rows)[shard[0]], None, 0
        for slab in self.part_slabs(name, rows, width, shard[0]):
            floats = as_floats(slab)[:, shard[1]]
            if whole is None:
                whole = torch.empty(len(own), floats.shape[1], dtype=dtype or floats.dtype)
            whole[first : first + len(floats)] = floats
            first += len(floats)
        assert whole is not None
        return whole

    def _rows(self, key: str, rows: slice) -> torch.Tensor | Quantized:
        stored = self._reader.read(key, rows)
        if isinstance(stored, torch.Tensor) and stored.dtype.itemsize < 2:
            raise CheckpointError(
                f"{self._name}: {key} is {stored.dtype}, and config.json implies floats; "
                "use the files of one checkpoint"
            )
        return stored

    def _key(self, name: str, rows: int, width: int) -> str:
        # As in transformers, a base model's names lack the prefix, and tying works both ways.
        spellings = [name, name.removeprefix("model.")]
        if self._is_tied and name == EMBEDDINGS:
            spellings.append(HEAD)
        if self._encoder:  # The first BERTs had TensorFlow's names for a norm's tensors.
            older = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            spellings += older, f"{self._encoder.prefix}.{name}", f"{self._encoder.prefix}.{older}"
        for key in spellings:
            if (shape := self._reader.shape(key)) is None:
                continue
            if shape not in ((rows, width), (rows * width,)):
                raise CheckpointError(
                    f"{self._name}: {name} is {list(shape)}, and config.json implies "
                    f"{[rows, width]}; use the files of one checkpoint"
                )
            if key == name or self._format(key, width) == self._format(name, width):
                return key
        raise CheckpointError(f"{self._name} lacks the tensor {name}; check its config.json")

    def _format(self, name: str, width: int) -> WeightFormat | None:
        return self._quantization.format_of(name, width) if self._quantization else None


class ShardedTensors:
    """Reads only one tensor-parallel rank's part of each tensor."""

    def __init__(self, checkpoint: Checkpoint, own: ModelConfig) -> None:
        self._tensors, self._own = Tensors(checkpoint), own
        model = build_model(checkpoint.config)
        self._whole = whole_weights(checkpoint.config, own.tensor_ranks)
        weights = *model.weights(), model.head  # A first stage may hold a tied table as the head.
        self._shapes = {name: (rows, w.columns) for w in weights for name, rows in w.parts}
        # These are added before the ranks' results are summed, so each rank adds a share.
        self._summed = {mlp.down_bias for ffn in model.ffns for mlp in ffn.experts}

    def read(self, weight: Weight, dtype: torch.dtype | None) -> torch.Tensor:
        whole = self._whole[weight]
        columns = shard_of(whole.columns, weight.columns, self._own)
        parts = [
            self._tensors.part(
                name, all_rows, whole.columns, dtype, (shard_of(all_rows, rows, self._own), columns)
            ).to(dtype=dtype)
            for (name, rows), (_, all_rows) in zip(weight.parts, whole.parts, strict=True)
        ]
        own = torch.cat(parts)  # Also a copy, so that the whole can leave memory.
        return own / self._own.tensor_ranks if whole in self._summed else own

    def slabs(self, weight: Weight) -> Iterator[torch.Tensor | Quantized]:
        for name, rows in weight.parts:
            all_rows, all_columns = self._shapes[name]
            own = shard_of(all_rows, rows, self._own)
            for slab in self._tensors.part_slabs(name, all_rows, all_columns, own):
                yield shard(slab, shard_of(all_columns, weight.columns, self._own))


def tensors_of(checkpoint: Checkpoint, own: ModelConfig) -> Tensors | ShardedTensors:
    """`own` is the checkpoint's config, or that of one of its tensor-parallel ranks."""
    return ShardedTensors(checkpoint, own) if own.tensor_ranks > 1 else Tensors(checkpoint)


def as_floats(stored: torch.Tensor | Quantized) -> torch.Tensor:
    return torch.from_numpy(stored.floats()) if isinstance(stored, Quantized) else stored
