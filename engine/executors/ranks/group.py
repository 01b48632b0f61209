"""The ranks of one worker, the broadcasts among them, and the pulse by which they die together."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Lock, Thread
from typing import Any, NoReturn

import msgspec
import torch
import torch.distributed as dist

# A follower waits for its next command however long that takes. The pulse finds a loss.
_FOREVER = timedelta(days=3650)
_PULSE_SECONDS = 0.25
_SILENCE = timedelta(seconds=3)


class Broadcast:
    """The leader's commands of one kind, which every rank carries out in the same order."""

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=_FOREVER)
        self.lock = Lock()  # Held from a command to its end.

    def tell(self, command: msgspec.Struct) -> None:
        data = torch.frombuffer(bytearray(msgspec.msgpack.encode(command)), dtype=torch.uint8)
        dist.broadcast(torch.tensor([len(data)]), 0, self.group)
        dist.broadcast(data, 0, self.group)

    def listen(self, kind: Any) -> Any:
        dist.broadcast(size := torch.tensor([0]), 0, self.group)
        dist.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0, self.group)
        return msgspec.msgpack.decode(data.numpy().data, type=kind)


class Group:
    """Every rank makes one, once torch.distributed has been started."""

    def __init__(self, device: str, die: Callable[[str], NoReturn]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = torch.device(device)
        self.is_loading = True  # A rank may then be silent for long.
        self.wants_to_stop = False  # Set on any rank, it reaches the leader as SIGUSR2.
        self.caches: list[Any] = []  # Of the model that is loaded. Only these may use `kv`.
        self._die = die
        self.steps, self.kv = Broadcast(), Broadcast()  # KV moves while a step runs.
        self.tensors: Any = self.steps.group
        self.gpu_memory: int | None = None  # Free on the fullest GPU.
        if self.device.type == "cuda":
            self.tensors = dist.new_group(backend="nccl", timeout=_FOREVER, device_id=self.device)
            free = torch.tensor([torch.cuda.mem_get_info(self.device)[0]])
            dist.all_reduce(free, dist.ReduceOp.MIN, self.steps.group)
            self.gpu_memory = int(free)
        self._pulse: Any = dist.new_group(backend="gloo", timeout=_FOREVER)
        Thread(target=self._beat, name="pulse", daemon=True).start()

    def summed(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x := x.contiguous(), group=self.tensors)
        return x

    def side_by_side(self, x: torch.Tensor) -> torch.Tensor:
        """Each rank's columns, in order."""
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.tensors)
        return torch.cat(parts, dim=1)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A rank that fails halfway would leave the others out of step, so it ends them all."""
        try:
            yield
        except Exception as error:
            self._die(f"rank {self.rank} stopped ({' '.join(str(error).split())[:200]})")

    def _beat(self) -> None:
        has_asked = False
        with self.together():
            while True:
                stopping = torch.tensor([int(self.wants_to_stop)])
                beat: Any = dist.all_reduce(stopping, group=self._pulse, async_op=True)
                beat.wait(_FOREVER if self.is_loading else _SILENCE)
                if stopping and not (self.rank or has_asked):
                    has_asked = True
                    os.kill(os.getpid(), signal.SIGUSR2)
                time.sleep(_PULSE_SECONDS)
