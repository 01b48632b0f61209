"""Running one worker process, on its own or as a child of `serve`."""

import dataclasses
import logging
import os
import signal
import sys
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, TextIO

import msgspec
import psutil
from msgspec.structs import replace

from ..bridge.links import check_address
from ..bridge.messages.base import PoolName
from ..decode.role import DECODE
from ..prefill.role import PREFILL
from ..worker.budget import Budget, check_limit
from ..worker.dialer import RouterDialer, TurnedAway
from ..worker.free_role import either_pool
from ..worker.loading import LoadSettings
from ..worker.machine.addresses import Addresses
from ..worker.machine.cgroups import cpu_quota, is_main_process, memory_limit
from ..worker.machine.devices import Gpus, assign, check_group, for_ranks, gpus
from ..worker.machine.health import HealthFile
from ..worker.machine.host import Share, free_memory, usable_cores
from ..worker.machine.lending import paired
from ..worker.pool import Pool
from ..worker.ranks.meeting import GroupSettings, meet
from ..worker.ranks.survey import RankSettings
from ..worker.shell import WorkerSettings, run_worker
from .failure import StartError, one_line_failures
from .option_groups import BridgeOptions, CacheOptions, WorkerOptions
from .ranks import GroupSpec, dismissing, exit_with_parent, form, is_under_torchrun, ranks_here

if TYPE_CHECKING:
    from ..engine.executors.ranks.group import Group

log = logging.getLogger(__name__)

_POOLS = {pool.command: pool for pool in (PREFILL, DECODE, either_pool(PREFILL, DECODE))}
_LONGEST_NAME = 64
# The options that all the commands of a group must agree on.
_ALIKE = "pipeline_parallel", "tensor_parallel", "context_parallel", "kv_precision", "block_size"
_CHANGED_UNDER_SERVE = "the model's files changed after twinpool started, so restart twinpool"
_CHANGED_OR_ANOTHER_COPY = (
    "if the model's files changed after the router started, restart the router and its workers, "
    "and otherwise give both the same files"
)


def run_one(
    command: str,
    own: WorkerOptions,
    joining: BridgeOptions,
    caches: CacheOptions,
    require_gpu: bool,
    share_json: str | None,
) -> None:
    pool = _POOLS[command]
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
                _devices(pool, own, require_gpu, are_assigned=bool(share_json)),
                "context" if own.context_parallel > 1 else "tensor",
                LoadSettings(precision, own.block_size, caches.settings(), kv_precision),
                joining.drain_time,
                HealthFile(Path(own.health_file) if own.health_file else None),
                caches.kv_transport,
                own.worker_model,
            )
            if share_json:
                share = msgspec.json.decode(share_json, type=Share)
                logging.getLogger("twinpool").setLevel(logging.WARNING)
                Thread(target=exit_with_parent, args=[share.folder], daemon=True).start()
            else:
                share = _own_share(pool.name, own, settings)
            group = None
            check_limit(pool, share.memory_limit, len(settings.devices))
            if own.ranks > 1:
                group, share = _form(command, own, settings, share, errors)
            with dismissing(group):
                try:
                    run_worker(pool, settings, share, group)
                except TurnedAway as reason:
                    cure = _CHANGED_UNDER_SERVE if share_json else _CHANGED_OR_ANOTHER_COPY
                    text = f"the router turned this worker away: {reason}; {cure}"
                    raise StartError(text) from None
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except SystemExit as stop:
        os._exit(1 if stop.code else 0)  # Finalising would wait for a step, or free its buffers.


def _form(
    command: str, own: WorkerOptions, settings: WorkerSettings, share: Share, errors: TextIO
) -> "tuple[Group, Share]":
    here, meeting = len(settings.devices), None
    rank = RankSettings(
        Budget.of(share, own.memory, settings.host_ranks), settings.loading.precision
    )
    if own.group:
        check_address(own.router, settings.keys)
        options = {f"--{name.replace('_', '-')}": str(getattr(own, name)) for name in _ALIKE}
        options["--model"] = str(own.worker_model)[: _LONGEST_NAME * 2]
        limit = share.memory_limit.size if share.memory_limit else psutil.virtual_memory().total
        shape = own.ranks, here, {"the pool": command} | options
        named = GroupSettings(own.group, own.group_address, *shape, own.memory or limit // here)
        dialer = RouterDialer(command, own.router, settings.keys, settings.health)
        meeting = meet(named, dialer, settings.addresses)
    spec = GroupSpec(own.ranks, own.pipeline_parallel, settings.parallel, rank)
    return form(spec, settings.devices, share, errors, settings.health, meeting)


def _devices(pool: Pool, own: WorkerOptions, require_gpu: bool, are_assigned: bool) -> list[str]:
    if own.context_parallel > 1 and pool is not PREFILL:
        raise StartError("only a prefill worker can be context-parallel; use --tensor-parallel")
    if own.lend_folder and pool.has_free_role:
        raise StartError("--lend-folder pairs a prefill worker with a decode worker; leave it out")
    if own.group_address and not own.group:
        raise StartError("--group-address is for the ranks of a --group; give that too")
    if own.group and (own.ranks == 1 or is_under_torchrun() or len(own.group) > _LONGEST_NAME):
        raise StartError(
            f"--group takes a name of up to {_LONGEST_NAME} characters, for a worker with "
            "--pipeline-parallel or --tensor-parallel, and without torchrun"
        )
    here = min(own.ranks, len(own.device.split(","))) if own.group else ranks_here(own.ranks)
    if len(devices := for_ranks(own.device, here, None)) != here:
        raise StartError(
            "a worker has one device for each rank; add --tensor-parallel or --pipeline-parallel"
        )
    if not are_assigned:  # `serve` has already assigned its workers' devices.
        found = Gpus() if own.device == "cpu" else gpus()
        if is_under_torchrun():  # Each rank chooses for itself, and all must agree.
            in_order = sorted(found.free.items(), key=lambda gpu: (len(gpu[0]), gpu[0]))
            found = dataclasses.replace(found, free=dict(in_order))
        devices = assign([(pool.name, each) for each in devices], found, require_gpu)
        check_group(devices, max(1, here * own.pipeline_parallel // own.ranks))
    return devices


def _own_share(name: PoolName, own: WorkerOptions, settings: WorkerSettings) -> Share:
    """The share of the machine for a worker that `serve` did not start."""
    cores, limit, ranks = len(usable_cores()), memory_limit(), settings.host_ranks
    if (threads := own.threads or cores) > (quota := cpu_quota()):
        log.warning(
            "The CPU limit is %g cores and --threads is %d, so steps will stall; %s.",
            quota,
            threads,
            "lower --threads" if quota >= 1 else "raise the limit to 1",
        )
    if limit and is_main_process():  # Whoever set the limit has divided the machine's memory.
        workers, limit = ranks, replace(limit, taken=0)
    elif own.group:  # It was brought in for its memory.
        workers = ranks
    else:  # A worker of the other pool may be starting here too.
        workers = ranks + 1
        if limit and settings.memory is None:
            limit = replace(limit, neighbours=(None,))
    share = Share([-1] * threads, free_memory(), workers, "--memory", memory_limit=limit)
    folder = own.lend_folder
    return paired(share, name, Path(folder).expanduser(), cores) if folder else share
