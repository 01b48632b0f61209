"""The ranks of one worker, the broadcasts among them, and the pulse by which they die together."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from threading import Event, Lock, Thread
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from ...backends.base import Rows, Running

# A follower waits for its next command however long that takes. The pulse finds a loss.
_FOREVER = timedelta(days=3650)
_PULSE_SECONDS = 0.25
SILENCE = timedelta(seconds=3)
_SILENCE_WHILE_LOADING = timedelta(minutes=5)


def _gloo(ranks: list[int] | None = None) -> Any:
    """Its threads inherit a policy by which they do not preempt ours.

    gloo's polling thread spins for a lock that the caller holds. With one core for both, that
    took 2.6 ms of each exchange, against 0.4.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return dist.new_group(ranks, _FOREVER, "gloo")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        return dist.new_group(ranks, _FOREVER, "gloo")
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def cause_of(error: Exception) -> str:
    """In one short line, without gloo's source file and its guesses."""
    return " ".join(re.sub(r"^\[\S+:\d+\]|\. This is typically(?s:.*)", "", str(error)).split())[
        :300
    ]


def _bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Broadcast:
    """The leader's commands of one kind, which every rank carries out in the same order."""

    def __init__(self) -> None:
        self.group = _gloo()
        self._lock, self._turnstile = Lock(), Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """From a command to its end. A thread with many lets one that waits go in between."""
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def tell(self, command: msgspec.Struct) -> None:
        data = _bytes(msgspec.msgpack.encode(command))
        dist.broadcast(torch.tensor([len(data)]), 0, self.group)
        dist.broadcast(data, 0, self.group)

    def listen(self, kind: Any) -> Any:
        dist.broadcast(size := torch.tensor([0]), 0, self.group)
        dist.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0, self.group)
        return msgspec.msgpack.decode(data.numpy().data, type=kind)


class Group:
    """Every rank makes one, once torch.distributed has been started.

    Consecutive ranks share a stage of the pipeline. The leader's is the last stage, and the only
    one if there is no pipeline.
    """

    def __init__(self, device: str, stages: int, die: Callable[[str], NoReturn]) -> None:
        self.rank, self.size, self.stages = dist.get_rank(), dist.get_world_size(), stages
        self.stage_size = self.size // stages
        self.device = torch.device(device)
        self.is_loading = True  # A rank may then be silent for long.
        self.wants_to_stop = False  # Set on any rank, it reaches the leader as SIGUSR2.
        self.caches: list[Any] = []  # Of the model that is loaded. Only these may use `kv`.
        self.is_ending = False  # Then a rank that is lost has only ended sooner.
        self.backend: Running | None = None  # This rank's.
        # As of the last pulse: the sum of the ranks' progress, and whether the leader has loaded.
        self.progress, self.is_serving = 0, False
        self._die = die
        self.steps, self.kv = Broadcast(), Broadcast()  # KV moves while a step runs.
        self.host, self.activations, self._pulse = (_gloo() for _ in range(3))
        self.devices = [each.decode() for each in self.gathered(device.encode())]
        for first in range(0, self.size, self.stage_size):  # Every rank takes part in each call.
            members = list(range(first, first + self.stage_size))
            is_own = self.rank in members
            on_gpus = all(self.devices[member].startswith("cuda") for member in members)
            if on_gpus and len(members) > 1:
                card = self.device if is_own else None
                made = dist.new_group(members, _FOREVER, "nccl", device_id=card)
            else:
                made = _gloo(members)
            if is_own:
                self.tensors: Any = made
                self._peers = members
        Thread(target=self._beat, name="pulse", daemon=True).start()

    def gathered(self, data: bytes) -> list[bytes]:
        """Every rank's."""
        sizes = [torch.tensor([0]) for _ in range(self.size)]
        dist.all_gather(sizes, torch.tensor([len(data)]), self.host)
        own = _bytes(data.ljust(int(max(map(int, sizes)))))
        dist.all_gather(parts := [torch.empty_like(own) for _ in sizes], own, self.host)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    # Among the ranks of one stage.

    def summed(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x := x.contiguous(), group=self.tensors)
        return x

    def side_by_side(self, x: torch.Tensor) -> torch.Tensor:
        """Each rank's columns, in order."""
        parts = [torch.empty_like(x) for _ in self._peers]
        dist.all_gather(parts, x.contiguous(), group=self.tensors)
        return torch.cat(parts, dim=1)

    def exchanged(self, rows: Rows) -> list[Rows]:
        """Each rank's, in order. They cross in one hop, where gloo's collectives take several."""
        parts = [rows if peer == self.rank else np.empty_like(rows) for peer in self._peers]
        others = [each for each in zip(self._peers, parts, strict=True) if each[0] != self.rank]
        os.sched_yield()  # A time slice that ended within gloo's lock would leave it spinning.
        moves = [self.host.recv([torch.from_numpy(part)], peer, 0) for peer, part in others]
        moves += [self.host.send([torch.from_numpy(rows)], peer, 0) for peer, _ in others]
        for move in moves:
            move.wait()
        return parts

    def add_up(self, rows: Rows) -> None:
        """In the order of the ranks. An all-reduce's order would depend on a row's place."""
        rows[:] = reduce(np.add, self.exchanged(rows))

    @contextmanager
    def together(self) -> Iterator[None]:
        """A rank that fails halfway would leave the others out of step, so it ends them all."""
        try:
            yield
        except Exception as error:
            if self.is_ending:
                Event().wait()  # The thread that ends this process says why.
            self._die(f"rank {self.rank} stopped ({cause_of(error)})")

    def _beat(self) -> None:
        has_asked = False
        with self.together():
            while True:
                progress = getattr(self.backend, "progress", 0)
                is_serving = self.rank == 0 and not self.is_loading
                news = torch.tensor([self.wants_to_stop, progress, is_serving])
                beat: Any = dist.all_reduce(news, group=self._pulse, async_op=True)
                beat.wait(_SILENCE_WHILE_LOADING if self.is_loading else SILENCE)
                stopping, self.progress, self.is_serving = news.tolist()
                if stopping and not (self.rank or has_asked):
                    has_asked = True
                    os.kill(os.getpid(), signal.SIGUSR2)
                time.sleep(_PULSE_SECONDS)
