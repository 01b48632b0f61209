"""Forming a worker's group: from children of our own, torchrun's ranks, or other commands'."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace as replace_field
from datetime import timedelta
from functools import partial
from itertools import accumulate, pairwise
from threading import Thread
from typing import TYPE_CHECKING, Literal, NoReturn, TextIO
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from ..bridge.messages.base import LOOPBACK
from ..bridge.secret import VARIABLE
from ..checkpoint.config import CheckpointError
from ..engine.loader import Processor
from ..worker.budget import BudgetError
from ..worker.machine.health import HealthFile
from ..worker.machine.host import Share
from ..worker.ranks.meeting import Meeting
from ..worker.ranks.survey import RankSettings, answer
from . import logs
from .failure import StartError, describe_exit, report

if TYPE_CHECKING:
    from ..engine.executors.ranks.group import Group

log = logging.getLogger(__name__)

_RENDEZVOUS = timedelta(minutes=10)  # The timeout for every rank to start.
_AFTER_MEETING = timedelta(minutes=2)  # They have all started by then.
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

Die = Callable[[str], NoReturn]


class GroupSpec(msgspec.Struct, frozen=True):
    """What all the ranks of one command have in common."""

    size: int
    stages: int
    parallel: Literal["tensor", "context"]
    settings: RankSettings


class _RankSpec(msgspec.Struct):
    group: GroupSpec
    rank: int
    device: str
    share: Share
    store: str  # Where the ranks meet, as torch.distributed names it.
    folder: str | None = None  # To remove at the end.


def ranks_here(ranks: int) -> int:
    """How many of a worker's ranks run on this machine."""
    if not is_under_torchrun():
        return ranks
    if (started := int(os.environ["WORLD_SIZE"])) != ranks:
        raise StartError(
            f"torchrun started {started} ranks; give --tensor-parallel, --pipeline-parallel or "
            "--context-parallel that"
        )
    return int(os.environ["LOCAL_WORLD_SIZE"])


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def form(
    group: GroupSpec,
    devices: list[str],
    share: Share,
    errors: TextIO,
    health: HealthFile,
    meeting: Meeting | None = None,
) -> "tuple[Group, Share]":
    """Starts this command's ranks. Returns only on the leader, with its part of `share`."""
    shares = _rank_shares(share, devices)
    die, listener = partial(_exit, stream=errors), None
    if is_under_torchrun():
        rank, local = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK"))
        own = _RankSpec(group, rank, devices[local], shares[local], "env://")
        if len(devices) < group.size and not local:
            _warn_of_open_traffic()
    else:
        if meeting:
            first, host, port = msgspec.structs.astuple(meeting.formed)
            store, folder, interface = f"tcp://{host}:{port}", None, meeting.interface
            with meeting.listener:
                listener = None if first else meeting.listener.detach()
            if host != LOOPBACK:
                _warn_of_open_traffic()
        else:
            folder = tempfile.mkdtemp(prefix="twinpool-ranks-", dir=share.folder)
            first, store, interface = 0, f"file://{folder}/store", _LOOPBACK_INTERFACE
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        own, *others = (
            _RankSpec(group, first + index, device, shares[index], store, folder)
            for index, device in enumerate(devices)
        )
        die = _start_children(others, folder, errors)
    if own.rank:
        log.info(
            "This is rank %d of %d. Rank 0 has the bridge and the disk cache.", own.rank, group.size
        )
        _follow(
            own, die, health, lambda reason: die(f"on rank 0, {reason}") if reason else os._exit(0)
        )
    return _init_group(own, die, listener), own.share


@contextmanager
def dismissing(group: "Group | None") -> Iterator[None]:
    """The ranks of other commands end with the leader, and say why as it does."""
    try:
        yield
    except (SystemExit, StartError, BudgetError, CheckpointError) as end:
        if group and not (isinstance(end, SystemExit) and end.code):
            from ..engine.executors.ranks.follower import dismiss

            dismiss(group, "" if isinstance(end, SystemExit) else str(end))
        raise


def _warn_of_open_traffic() -> None:
    log.warning(
        "%s does not cover the traffic between this worker's ranks. That holds prompts, and is "
        "neither encrypted nor authenticated, so keep it on a private network.",
        VARIABLE,
    )


def _start_children(specs: list[_RankSpec], folder: str | None, errors: TextIO) -> Die:
    children = [
        # Their standard input closes when we end, however that is.
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, msgspec.json.encode(spec).decode()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=logs.descriptors(),
        )
        for spec in specs
    ]

    def die(reason: str) -> NoReturn:
        for child in children:
            child.kill()  # One that is frozen would never see its input close.
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        _exit(reason, errors)

    def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
        die(f"rank {rank} {describe_exit(child.wait())}")

    for spec, child in zip(specs, children, strict=True):
        Thread(target=watch, args=[spec.rank, child], daemon=True).start()
    return die


def _rank_shares(share: Share, devices: list[str]) -> list[Share]:
    """Equal parts of the cores, except that a GPU's rank leaves all but one to a CPU's."""
    cores, on_cpu = len(share.own), devices.count("cpu")
    spare = max(1, cores - len(devices) + on_cpu) / max(1, on_cpu)
    parts = [spare if device == "cpu" else 1 for device in devices]
    edges = [int(cores * edge / sum(parts) + 1e-9) for edge in accumulate(parts, initial=0)]
    return [
        replace(share, own=share.own[first:end] or [share.own[index % cores]], borrowed=[])
        for index, (first, end) in enumerate(pairwise(edges))
    ]


def _init_group(spec: _RankSpec, die: Die, listener: int | None = None) -> "Group":
    """With a `listener`, this rank runs the store on it. torch's own would be on every address."""
    spec.share.move_in()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # It logs a C++ stack for each error.
    import torch
    import torch.distributed as dist
    from torch.distributed import TCPStore  # pyright: ignore[reportPrivateImportUsage]

    from ..engine.executors.ranks.group import Group, cause_of

    if spec.device.startswith("cuda"):
        torch.cuda.set_device(spec.device)
    size, address = spec.group.size, urlsplit(spec.store)
    try:
        if address.hostname and address.port:
            server = {"is_master": listener is not None, "master_listen_fd": listener}
            store = TCPStore(address.hostname, address.port, size, timeout=_AFTER_MEETING, **server)
            dist.init_process_group("gloo", None, _AFTER_MEETING, size, spec.rank, store)
        else:
            dist.init_process_group("gloo", spec.store, _RENDEZVOUS, size, spec.rank)
        return Group(spec.device, spec.group.stages, die)
    except RuntimeError as error:
        cause = cause_of(error)
        die(f"the ranks did not meet ({cause}); check that each can reach every port of the others")


def _follow(spec: _RankSpec, die: Die, health: HealthFile, stop: Callable[[str], None]) -> NoReturn:
    group = _init_group(spec, die)
    from ..engine.executors.ranks.follower import follow

    processor = Processor.with_threads(spec.share.seats, None, spec.device)
    processor = replace_field(processor, group=group, parallel=spec.group.parallel)
    arguments = group, processor.team, partial(answer, spec.group.settings, processor), stop
    # Python runs signal handlers only on this thread, so `follow`, which blocks, gets another.
    signal.signal(signal.SIGTERM, lambda *_: setattr(group, "wants_to_stop", True))
    Thread(target=follow, args=arguments, daemon=True).start()
    while True:
        health.say(group.is_serving, time.monotonic())
        time.sleep(0.1)


def _exit(reason: str, stream: TextIO) -> NoReturn:
    with suppress(OSError):
        report(reason, stream)
    os._exit(1)


def exit_with_parent(folder: str | None) -> NoReturn:
    """Our standard input is a pipe from the parent, which closes however the parent ends."""
    os.read(0, 1)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _run_child(spec: _RankSpec) -> NoReturn:
    def die(reason: str) -> NoReturn:
        """If the leader has exited, it gave the reason, and `watcher` ends us in silence."""
        watcher.join(0.5)
        _exit(reason, sys.stderr)

    logs.configure("json" if logs.is_json() else "text", f"rank-{spec.rank}")
    watcher = Thread(target=exit_with_parent, args=[spec.folder], daemon=True)
    watcher.start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # We end with our parent.
    _follow(spec, die, HealthFile(None), stop=lambda _: None)


if __name__ == "__main__":
    _run_child(msgspec.json.decode(sys.argv[1], type=_RankSpec))
