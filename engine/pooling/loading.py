"""The memory that a pooled model takes, and loading it."""

import numpy as np

from ...bridge.messages.pooling import MOST_INPUTS
from ...checkpoint import hub
from ...checkpoint.config import CheckpointError, ModelConfig
from ...checkpoint.files import Checkpoint
from ...checkpoint.pooling.spec import Dense
from ...kvcache.prefix import blocks_for
from ..backends.base import Capacity, Rows
from ..backends.storage import Storage, footprint
from ..loader import Processor, load_backend
from ..models.encoder import input_tables
from .pooler import Pooler

# More would leave the processor's caches between two operations.
_CPU_ROWS, _GPU_ROWS = 512, 8192


def pooled_bytes(config: ModelConfig, storage: Storage, context: int, on_gpu: bool) -> int:
    held = footprint(config, storage, capacity := _capacity(config, context, on_gpu))
    kv = _blocks(capacity, storage) * sum(pool.block_bytes for pool in held.pools)
    return held.weights + held.workspace + kv


def _capacity(config: ModelConfig, context: int, on_gpu: bool) -> Capacity:
    """A decoder can take a longer input in chunks."""
    rows = max(_GPU_ROWS if on_gpu else _CPU_ROWS, context if config.encoder else 0)
    return Capacity(rows, rows, context)


def _blocks(capacity: Capacity, storage: Storage) -> int:
    """Each input begins a block."""
    return blocks_for(max(capacity.rows, capacity.context), storage.block_tokens) + MOST_INPUTS


def load_pooler(
    checkpoint: Checkpoint, storage: Storage, context: int, processor: Processor
) -> Pooler:
    from ..quantization.tensors import Tensors  # It imports torch.

    config, tensors = checkpoint.config, Tensors(checkpoint)
    assert config.pooling
    capacity = _capacity(config, context, processor.device != "cpu")
    blocks = [_blocks(capacity, storage)] * len(config.kv_groups)
    backend = load_backend(checkpoint, storage, capacity, blocks, processor)
    tables = input_tables(config) if config.encoder else ()
    floats = [tensors.read(table, None).float().numpy() for table in tables]
    layers = [_read_dense(checkpoint, layer) for layer in config.pooling.layers]
    return Pooler(config, backend, capacity, floats, layers)


def _read_dense(checkpoint: Checkpoint, layer: Dense) -> tuple[Rows, Rows, bool]:
    from ...checkpoint.tensors import SafetensorsReader
    from ..quantization.tensors import Tensors

    reader = None
    if file := layer.file:
        if checkpoint.revision and not (checkpoint.folder / file).exists():
            hub.download_weights(checkpoint.name, checkpoint.revision, [file])
        if not (checkpoint.folder / file).exists():
            raise CheckpointError(f"{checkpoint.name} lacks {file}; save it as safetensors")
        reader = SafetensorsReader([checkpoint.folder / file])
    tensors = Tensors(checkpoint, reader)

    def read(name: str, rows: int, columns: int) -> Rows:
        return tensors.part(f"{layer.name}.{name}", rows, columns).float().numpy()

    biases = read("bias", 1, layer.outputs) if layer.has_bias else np.zeros(1, np.float32)
    return read("weight", layer.outputs, layer.inputs), biases, layer.has_tanh
