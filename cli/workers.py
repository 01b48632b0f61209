"""Running one worker process, on its own or as a child of `serve`."""

import dataclasses
import logging
import os
import signal
import sys
from pathlib import Path
from threading import Thread

import msgspec
from msgspec.structs import replace

from ..bridge.messages import PoolName
from ..decode.role import DECODE
from ..prefill.role import PREFILL
from ..worker.budget import check_limit
from ..worker.loading import LoadSettings
from ..worker.machine.addresses import Addresses
from ..worker.machine.cgroups import cpu_quota, is_main_process, memory_limit
from ..worker.machine.devices import Gpus, assign, check_group, for_ranks, gpus
from ..worker.machine.health import HealthFile
from ..worker.machine.host import Share, free_memory, usable_cores
from ..worker.machine.lending import paired
from ..worker.shell import TurnedAway, WorkerSettings, run_worker
from .failure import StartError, one_line_failures
from .option_groups import BridgeOptions, CacheOptions, WorkerOptions
from .ranks import exit_with_parent, form, is_under_torchrun, ranks_here

log = logging.getLogger(__name__)

_CHANGED_UNDER_SERVE = "the model's files changed after twinpool started, so restart twinpool"
_CHANGED_OR_ANOTHER_COPY = (
    "if the model's files changed after the router started, restart the router and its workers, "
    "and otherwise give both the same files"
)


def run_one(
    name: PoolName,
    own: WorkerOptions,
    joining: BridgeOptions,
    caches: CacheOptions,
    require_gpu: bool,
    share_json: str | None,
) -> None:
    if memory_limit():  # Xet's buffers can take gigabytes. The hub reads this on import.
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
    try:
        # Under `serve`, errors go to the parent on stdout, and it prints only one worker's.
        with one_line_failures(errors := sys.stdout if share_json else sys.stderr):
            precision = None if own.precision == "auto" else own.precision
            kv_precision = None if own.kv_precision == "auto" else own.kv_precision
            settings = WorkerSettings(
                Addresses(own.router, own.bridge_port, own.advertise, own.bridge_host),
                joining.keys(),
                own.memory,
                _devices(name, own, require_gpu, are_assigned=bool(share_json)),
                "context" if own.context_parallel > 1 else "tensor",
                LoadSettings(precision, own.block_size, caches.settings(), kv_precision),
                joining.drain_time,
                HealthFile(Path(own.health_file) if own.health_file else None),
            )
            if share_json:
                share = msgspec.json.decode(share_json, type=Share)
                logging.getLogger("twinpool").setLevel(logging.WARNING)
                Thread(target=exit_with_parent, args=[share.folder], daemon=True).start()
            else:
                share = _own_share(name, settings, own.threads, own.lend_folder)
            pool, group = PREFILL if name == "prefill" else DECODE, None
            check_limit(pool, share.memory_limit, len(settings.devices))
            if own.ranks > 1:
                group, share = form(settings.devices, share, errors)
            try:
                run_worker(pool, settings, share, group)
            except TurnedAway as reason:
                cure = _CHANGED_UNDER_SERVE if share_json else _CHANGED_OR_ANOTHER_COPY
                raise StartError(f"the router turned this worker away: {reason}; {cure}") from None
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except SystemExit as stop:
        os._exit(1 if stop.code else 0)  # Finalising would wait for a step, or free its buffers.


def _devices(
    pool: PoolName, own: WorkerOptions, require_gpu: bool, are_assigned: bool
) -> list[str]:
    if own.context_parallel > 1 and pool == "decode":
        raise StartError("only a prefill worker can be context-parallel; use --tensor-parallel")
    here = ranks_here(own.ranks)
    if len(devices := for_ranks(own.device, here, None)) != here:
        raise StartError("a worker has one device for each rank; add --tensor-parallel")
    if not are_assigned:  # `serve` has already assigned its workers' devices.
        found = Gpus() if own.device == "cpu" else gpus()
        if is_under_torchrun():  # Each rank chooses for itself, and all must agree.
            in_order = sorted(found.free.items(), key=lambda gpu: (len(gpu[0]), gpu[0]))
            found = dataclasses.replace(found, free=dict(in_order))
        devices = assign([(pool, each) for each in devices], found, require_gpu)
        check_group(devices)
    return devices


def _own_share(
    name: PoolName, settings: WorkerSettings, threads: int | None, lend_folder: str | None
) -> Share:
    """The share of the machine for a worker that `serve` did not start."""
    cores, limit, ranks = len(usable_cores()), memory_limit(), len(settings.devices)
    if (threads := threads or cores) > (quota := cpu_quota()):
        log.warning(
            "The CPU limit is %g cores and --threads is %d, so steps will stall; %s.",
            quota,
            threads,
            "lower --threads" if quota >= 1 else "raise the limit to 1",
        )
    if limit and is_main_process():  # Whoever set the limit has divided the machine's memory.
        workers, limit = ranks, replace(limit, taken=0)
    else:  # A worker of the other pool may be starting here too.
        workers = ranks + 1
        if limit and settings.memory is None:
            limit = replace(limit, neighbours=(None,))
    share = Share([-1] * threads, free_memory(), workers, "--memory", memory_limit=limit)
    return paired(share, name, Path(lend_folder).expanduser(), cores) if lend_folder else share
