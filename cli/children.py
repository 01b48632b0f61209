"""The worker processes that `serve` starts and keeps alive."""

import asyncio
import dataclasses
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from ..bridge.messages.base import PoolName
from ..server.models.base import ServedModel
from ..worker.budget import named_limit
from ..worker.machine.addresses import dialled
from ..worker.machine.host import Share
from . import logs
from .failure import PREFIX, describe_exit
from .option_groups import WorkerOptions
from .shares import LocalWorkers, place

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0  # Seconds before a restart; each is twice the last.
_SETTLED_SECONDS = 2.0  # A worker that has served this long is not failing at start-up.
_FROZEN_SECONDS = 10.0  # A worker that the router dropped has this long to rejoin, or is killed.
_STOP_SECONDS = 7.0  # How long a stopping worker may go on writing to the disk cache.
_STRAGGLER_SECONDS = 5.0  # Workers that fail to start for one cause do so within this time.
# These variables are meant for workers that are started by hand.
_NOT_INHERITED = {f"TWINPOOL_{field.name.upper()}" for field in dataclasses.fields(WorkerOptions)}


class WorkerProcess:
    """Restarted, with exponential backoff, whenever it exits or hangs."""

    def __init__(
        self, pool: PoolName, share: Share, options: dict[str, object], label: str
    ) -> None:
        self._label = label  # It goes before a reason.
        self._pool, self._share, self._options = pool, share, options
        self._delay = 0.0
        self._start()

    def exit_reason(self) -> str:
        """The line that it printed as it failed, or else its exit status."""
        line = self.process.communicate()[0].strip().removeprefix(PREFIX)
        ending = f"the {self._pool} worker {describe_exit(self.process.returncode)}"
        return self._label + (line or ending)

    def supervise(self, joined: Collection[int], now: float) -> None:
        """`joined` are the process ids of the router's workers."""
        if self._start_at is not None:
            if now >= self._start_at:
                self._start()
        elif self.process.poll() is not None:
            self._free_cores()
            self._delay = min(_LONGEST_DELAY, max(_FIRST_DELAY, 2 * self._delay))
            self._start_at = now + self._delay
            text = "Starting a worker again in %g s: %s."
            log.warning(text, self._delay, self.exit_reason(), extra={"error": "worker_lost"})
        elif self.process.pid in joined:
            self._joined_at, self._seen_at = self._joined_at or now, now
            if now - self._joined_at > _SETTLED_SECONDS:
                self._delay = 0.0
        elif self._joined_at:
            self._free_cores()
            if now - self._seen_at > _FROZEN_SECONDS:
                self.process.kill()

    def _start(self) -> None:
        self._start_at: float | None = None
        self._joined_at = self._seen_at = 0.0
        environment = {name: os.environ[name] for name in os.environ.keys() - _NOT_INHERITED}
        # Not as arguments, which would show the secret to every user of the machine.
        environment |= {
            f"TWINPOOL_{name.upper()}": str(value)
            for name, value in self._options.items()
            if value is not None
        }
        share = msgspec.json.encode(self._share).decode()
        self.process = subprocess.Popen(
            # -P keeps the working folder off sys.path, where any kernels/ would hide a library's.
            [sys.executable, "-P", "-m", "twinpool.cli", self._pool, "--share", share],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            pass_fds=logs.descriptors(),
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )

    def _free_cores(self) -> None:
        if self._share.busy_file:
            with suppress(OSError), open(self._share.busy_file, "r+b") as flags:
                os.pwrite(flags.fileno(), bytes(self._share.flag_count), self._share.index)


async def start_failure(
    children: list[WorkerProcess], joined: Callable[[], Collection[int]]
) -> str | None:
    """Why start-up failed, or None. It waits briefly for the workers that are still starting.

    Pools may need different memory limits, and only the largest is enough for all. Otherwise the
    reason is the first worker's, so that it is the same from one start to the next.
    """
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while failed := [child for child in children if child.process.poll() is not None]:
        reason = max((child.exit_reason() for child in failed), key=named_limit)
        awaited = children if named_limit(reason) else children[: children.index(failed[0])]
        is_settled = all(child in failed or child.process.pid in joined() for child in awaited)
        if is_settled or time.monotonic() > deadline:
            return reason
        await asyncio.sleep(0.05)
    return None


@contextmanager
def start_workers(
    every: list[LocalWorkers],
    models: Sequence[ServedModel],
    bridge: str,
    first_port: int | None,
    folder: Path,
) -> Iterator[list[WorkerProcess]]:
    busy_file, ports = folder / "busy", count(first_port or 0)
    busy_file.write_bytes(bytes(sum(len(local.ranks) for local in every)))
    children: list[WorkerProcess] = []
    try:
        for worker in place(every, models, str(busy_file)):
            is_dialled = first_port and worker.pool.name == "decode" and "tcp:" in bridge
            own = {
                "router": bridge.replace("//0.0.0.0:", "//127.0.0.1:"),
                "device": ",".join(worker.devices),
                "bridge_port": next(ports) if is_dialled else None,
            }
            if "//0.0.0.0:" in bridge:
                own |= {"bridge_host": "0.0.0.0", "advertise": urlsplit(dialled(bridge)).hostname}
            options = {**worker.options, **dataclasses.asdict(worker.pool.options), **own}
            share = replace(worker.share, folder=str(folder))
            label = f"{options['worker_model']}: " if len(every) > 1 else ""
            children.append(WorkerProcess(worker.pool.name, share, options, label))
        yield children
    finally:
        has_disk_cache = any(local.options.get("disk_cache") for local in every)
        _stop([child.process for child in children], gently=has_disk_cache)


def _stop(processes: list[subprocess.Popen[str]], gently: bool) -> None:
    deadline = time.monotonic() + (_STOP_SECONDS if gently else 0)
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
