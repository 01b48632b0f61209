"""A group as one back end. The leader announces each call, and every rank makes it on its share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from numpy.typing import NDArray

from ....checkpoint.files import Checkpoint
from ....kernels.native import cpu
from ...backends.base import Capacity, FfnInput, FfnOutput, Groups, Logits, Outputs, Rows, Slice
from ...backends.storage import RankHolding
from .group import Group
from .loading import LoadModel, RankLoader
from .stage import Arrival, Stage, StageStep, expect


class BackendCall(Struct, tag=True):
    method: Literal["attend_layer", "finish", "run_ffn"]
    slices: list[Slice] = []
    layer: int = 0
    groups: list[tuple[int, int]] = []
    rows: list[bytes] = []  # Those of `run_ffn`, or the arrays of an `FfnOutput`.


class GroupBackend:
    def __init__(
        self, command: LoadModel, checkpoint: Checkpoint, group: Group, team: cpu.Team
    ) -> None:
        """Every rank makes one at the same time."""
        self._group, self._hidden_size = group, checkpoint.config.hidden_size
        group.is_loading = True
        loader = RankLoader(command, checkpoint, group, team)
        self._own: Any = (
            loader.backend(command.capacity) if command.capacity else loader.ffn_backend()
        )
        if command.capacity:
            group.caches = self.caches = loader.group_caches(self._own.caches)
            self.samples_on_device: bool = self._own.samples_on_device
        self._stage = Stage(self._own, group)
        group.backend = self._own
        with group.together():
            dist.barrier(group.host)
        group.is_loading = False

    @property
    def progress(self) -> int:
        """It moves while this rank waits for an earlier stage, if that one does."""
        return self._own.progress + self._group.progress

    @property
    def cores(self) -> int:
        return self._own.cores

    @property
    def expert_rows(self) -> NDArray[np.int64]:
        return self._own.expert_rows

    def run(self, slices: Sequence[Slice]) -> Outputs:
        return self.begin(slices)()[0]

    def begin(self, slices: Sequence[Slice]) -> Callable[[], tuple[Outputs, float]]:
        with self._group.together():
            self._group.steps.tell(step := StageStep(list(slices), self._hidden_size))
            return partial(self.run_stage, expect(step, self._group))

    def run_stage(self, arrival: Arrival) -> tuple[Outputs, float]:
        with self._group.together():
            self._use_device()
            return self._stage.run(arrival)

    def attend_layer(
        self, slices: Sequence[Slice], layer: int, before: FfnOutput | None
    ) -> FfnInput:
        return self._command(BackendCall("attend_layer", list(slices), layer, rows=_sent(before)))

    def finish(self, slices: Sequence[Slice], last: FfnOutput) -> Logits:
        return self._command(BackendCall("finish", list(slices), rows=_sent(last)))

    def run_ffn(self, layer: int, groups: Groups, rows: Rows) -> Rows:
        return self._command(BackendCall("run_ffn", [], layer, list(groups), [rows.tobytes()]))

    def obey(self, call: BackendCall) -> Any:
        self._use_device()
        rows = [
            np.frombuffer(each, np.float32).reshape(-1, self._hidden_size) for each in call.rows
        ]
        match call.method:
            case "attend_layer":
                before = FfnOutput(*rows) if rows else None
                return self._own.attend_layer(call.slices, call.layer, before)
            case "finish":
                return self._own.finish(call.slices, FfnOutput(*rows))
            case "run_ffn":
                output = self._own.run_ffn(call.layer, call.groups, *rows)
                self._group.add_up(output)
                return output

    def _use_device(self) -> None:
        if self._group.device.type == "cuda":
            torch.cuda.set_device(self._group.device)  # A setting of the calling thread.

    def _command(self, call: BackendCall) -> Any:
        with self._group.together():
            self._group.steps.tell(call)
            return self.obey(call)


def _sent(output: FfnOutput | None) -> list[bytes]:
    return [rows.tobytes() for rows in output or () if rows is not None]


def lead(
    group: Group,
    team: cpu.Team,
    checkpoint: Checkpoint,
    ranks: Sequence[RankHolding],
    capacity: Capacity | None = None,
    blocks: Sequence[int] = (),
    shards: range = range(0),
) -> GroupBackend:
    """Load a model on every rank."""
    config = checkpoint.config
    model = checkpoint.shared_name, checkpoint.revision, config.tied_head, config.holds_experts
    command = LoadModel(*model, list(ranks), capacity, tuple(blocks), (shards.start, shards.stop))
    with group.together():
        group.steps.tell(command)
    return GroupBackend(command, checkpoint, group, team)
