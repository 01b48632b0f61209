"""The life of a rank that does not lead, and what the leader tells it apart from a model."""

import gc
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from msgspec import Struct

from ....kernels.native import cpu
from .backend import BackendCall, GroupBackend
from .cache import KvCommand
from .group import SILENCE, Group
from .loading import LoadModel
from .stage import Arrival, StageStep, expect

Answer = Callable[[bytes], bytes]


class Question(Struct, tag=True):
    """Before a model is loaded. Every rank answers it."""

    data: bytes


class Stop(Struct, tag=True):
    reason: str  # Empty if the worker has drained.


def ask(group: Group, question: bytes, answer: Answer) -> list[bytes]:
    """Every rank's answer, the leader's first. They all let go of any model before it."""
    _forget_model(group)  # First here, so that no KV moves once a follower has none.
    with group.together():
        group.steps.tell(Question(question))
    own = answer(question)
    with group.together():
        return group.gathered(own)


def dismiss(group: Group, reason: str) -> None:
    """The leader is about to exit. It waits only briefly for a rank that is frozen."""

    def tell() -> None:
        with suppress(RuntimeError):  # One is gone already.
            group.steps.tell(Stop(reason))
            dist.barrier(group.steps.group)

    group.is_ending = True
    (telling := Thread(target=tell, name="dismiss", daemon=True)).start()
    telling.join(SILENCE.total_seconds())


def follow(group: Group, team: cpu.Team, answer: Answer, stop: Callable[[str], None]) -> NoReturn:
    # It holds no more than the leader has steps in flight.
    commands: SimpleQueue[Question | LoadModel | BackendCall | Arrival] = SimpleQueue()
    backend: Any = None

    def listen() -> None:
        kinds = Question | LoadModel | BackendCall | StageStep | Stop
        with group.together():
            while not isinstance(command := group.steps.listen(kinds), Stop):
                commands.put(expect(command, group) if isinstance(command, StageStep) else command)
        group.is_ending = True
        with suppress(RuntimeError):
            farewell: Any = dist.barrier(group.steps.group, async_op=True)
            farewell.wait(SILENCE)
        stop(command.reason)

    def move_kv() -> None:
        with group.together():
            while command := group.kv.listen(KvCommand):
                group.caches[command.cache].obey(command)

    for work in listen, move_kv:
        Thread(target=work, name=work.__name__, daemon=True).start()
    while True:
        with group.together():
            match command := commands.get():
                case Arrival():
                    backend.run_stage(command)
                case BackendCall():
                    backend.obey(command)
                case Question():
                    backend = None
                    _forget_model(group)
                    group.gathered(answer(command.data))
                case LoadModel():
                    backend = GroupBackend(command, command.checkpoint(), group, team)


def _forget_model(group: Group) -> None:
    with group.kv.turn():
        group.is_loading, group.caches, group.backend = True, [], None
    gc.collect()  # A back end and its operations refer to each other.
    torch.cuda.empty_cache()
