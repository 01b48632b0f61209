"""A group as one back end. The leader announces each call, and every rank makes it on its share."""

import gc
from collections.abc import Sequence
from functools import partial
from threading import Thread
from typing import Any, Literal, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from numpy.typing import NDArray

from ....checkpoint.files import Checkpoint, find
from ...backends.base import Capacity, FfnInput, FfnOutput, Groups, Logits, Outputs, Rows, Slice
from ...backends.head import with_stored_head
from ...backends.on_torch import device_caches, tensor_backend, tensor_ffn_backend
from ...backends.storage import Storage
from ...quantization.tensors import Tensors
from .cache import Copy, GroupCache, Move
from .group import Group
from .ring import RingBackend
from .tensor import ShardedSource, TensorParallelOps


class LoadModel(Struct, tag=True):
    name: str
    revision: str | None
    storage: Storage
    capacity: Capacity | None  # With none, it holds only the feed-forward `shards`.
    blocks: tuple[int, ...] = ()
    shards: tuple[int, int] = (0, 0)


class BackendCall(Struct, tag=True):
    method: Literal["run", "attend_layer", "finish", "run_ffn"]
    slices: list[Slice] = []
    layer: int = 0
    groups: list[tuple[int, int]] = []
    rows: list[bytes] = []  # Those of `run_ffn`, or the arrays of an `FfnOutput`.


class GroupBackend:
    def __init__(
        self, command: LoadModel, checkpoint: Checkpoint, group: Group, threads: int
    ) -> None:
        """Every rank makes one at the same time."""
        self._group, self._hidden_size = group, checkpoint.config.hidden_size
        group.is_loading = True
        storage, config = command.storage, checkpoint.config.per_rank(command.storage.tensor_ranks)
        source = tensors = Tensors(checkpoint)
        if storage.tensor_ranks > 1:
            source = ShardedSource(tensors, checkpoint.config, group)
        self._own: Any
        if not (capacity := command.capacity):
            shards, device = range(*command.shards), str(group.device)
            self._own = tensor_ffn_backend(config, source, storage, shards, device, threads)
        else:
            caches = device_caches(config, storage, command.blocks, group.device)
            group.caches = self.caches = [
                GroupCache(number, caches[number], whole, storage.block_tokens, group)
                for number, whole in enumerate(storage.kv_formats(checkpoint.config))
            ]
            if storage.context_ranks > 1:
                self._own = RingBackend(config, source, caches, capacity, threads, group)
            else:
                wrap = partial(TensorParallelOps, config=checkpoint.config, group=group)
                self._own = tensor_backend(config, source, storage, caches, capacity, threads, wrap)
            self.samples_on_device: bool = self._own.samples_on_device
        with group.together():
            dist.barrier(group.steps.group)
        group.is_loading = False

    @property
    def progress(self) -> int:
        return self._own.progress

    @property
    def cores(self) -> int:
        return self._own.cores

    @property
    def expert_rows(self) -> NDArray[np.int64]:
        return self._own.expert_rows

    def run(self, slices: Sequence[Slice]) -> Outputs:
        return self._command(BackendCall("run", list(slices)))

    def attend_layer(
        self, slices: Sequence[Slice], layer: int, before: FfnOutput | None
    ) -> FfnInput:
        return self._command(BackendCall("attend_layer", list(slices), layer, rows=_sent(before)))

    def finish(self, slices: Sequence[Slice], last: FfnOutput) -> Logits:
        return self._command(BackendCall("finish", list(slices), rows=_sent(last)))

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        return self._command(BackendCall("run_ffn", [], layer, list(groups), [rows.tobytes()]))

    def obey(self, call: BackendCall) -> Any:
        if self._group.device.type == "cuda":
            torch.cuda.set_device(self._group.device)  # A setting of the calling thread.
        rows = [
            np.frombuffer(each, np.float32).reshape(-1, self._hidden_size) for each in call.rows
        ]
        match call.method:
            case "run":
                return self._own.run(call.slices)
            case "attend_layer":
                before = FfnOutput(*rows) if rows else None
                return self._own.attend_layer(call.slices, call.layer, before)
            case "finish":
                return self._own.finish(call.slices, FfnOutput(*rows))
            case "run_ffn":
                output = self._own.run_ffn(call.layer, call.groups, *rows)
                dist.all_reduce(torch.from_numpy(output), group=self._group.steps.group)
                return output

    def _command(self, call: BackendCall) -> Any:
        with self._group.together():
            self._group.steps.tell(call)
            return self.obey(call)


def _sent(output: FfnOutput | None) -> list[bytes]:
    return [rows.tobytes() for rows in output or () if rows is not None]


def lead(
    group: Group,
    threads: int,
    checkpoint: Checkpoint,
    storage: Storage,
    capacity: Capacity | None = None,
    blocks: Sequence[int] = (),
    shards: range = range(0),
) -> GroupBackend:
    """Load a model on every rank."""
    checkpoint.weight_files()  # Downloaded once, if the ranks share a folder.
    name, held = checkpoint.shared_name, (shards.start, shards.stop)
    command = LoadModel(name, checkpoint.revision, storage, capacity, tuple(blocks), held)
    with group.together():
        group.steps.tell(command)
    return GroupBackend(command, checkpoint, group, threads)


def follow(group: Group, threads: int) -> NoReturn:
    """The whole life of a rank that does not lead."""
    backend: Any = None

    def move_kv() -> None:
        with group.together():
            while command := group.kv.listen(Copy | Move):
                group.caches[command.cache].obey(command)

    Thread(target=move_kv, name="kv", daemon=True).start()
    while True:
        with group.together():
            command = group.steps.listen(LoadModel | BackendCall)
            if isinstance(command, BackendCall):
                backend.obey(command)
            else:
                backend, group.caches = None, []
                gc.collect()  # A back end and its operations refer to each other.
                torch.cuda.empty_cache()
                checkpoint = with_stored_head(find(command.name, command.revision))
                backend = GroupBackend(command, checkpoint, group, threads)
