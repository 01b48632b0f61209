"""The `twinpool` command. Each subcommand imports only what it runs, to start quickly."""

import logging
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from . import options as o
from .bench import bench
from .chat import chat
from .failure import StartError, one_line_failures
from .groups import BridgeOptions, CacheOptions, RouterOptions
from .plan import plan
from .status import status

if TYPE_CHECKING:
    from ..bridge.messages import PoolName

app = typer.Typer(
    help="An OpenAI-compatible server that reads prompts in one pool and writes tokens in another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, and so prompts.
)


@app.command()
@o.with_option_groups
def serve(
    shared: RouterOptions,
    joining: BridgeOptions,
    caches: CacheOptions,
    prefill_workers: o.PrefillWorkers = None,
    prefill_device: o.PrefillDevice = "auto",
    prefill_memory: o.PrefillMemory = None,
    prefill_precision: o.PrefillPrecision = "auto",
    prefill_block_size: o.PrefillBlockSize = None,
    decode_workers: o.DecodeWorkers = None,
    decode_device: o.DecodeDevice = "auto",
    decode_memory: o.DecodeMemory = None,
    decode_precision: o.DecodePrecision = "auto",
    decode_block_size: o.DecodeBlockSize = None,
    prefill_tensor_parallel: o.PrefillTensorParallel = 1,
    prefill_context_parallel: o.PrefillContextParallel = 1,
    decode_tensor_parallel: o.DecodeTensorParallel = 1,
    no_lend: o.NoLend = False,
    require_gpu: o.RequireGpu = False,
    bridge: o.ServeBridge = None,
    bridge_port: o.ServeBridgePort = None,
) -> None:
    """Run the router and both pools on this machine."""
    from ..worker.devices import for_ranks
    from .children import LocalWorkers, PoolSettings, assign_devices
    from .running import run_all

    prefill = {
        "memory": prefill_memory,
        "precision": prefill_precision,
        "block_size": prefill_block_size,
        "tensor_parallel": prefill_tensor_parallel,
        "context_parallel": prefill_context_parallel,
    }
    decode = {
        "memory": decode_memory,
        "precision": decode_precision,
        "block_size": decode_block_size,
        "tensor_parallel": decode_tensor_parallel,
    }
    options = asdict(joining) | asdict(caches) | {"precision": shared.precision}
    with one_line_failures():
        prefill_ranks = _ranks("prefill", prefill_tensor_parallel, prefill_context_parallel)
        decode_devices = for_ranks(decode_device, decode_tensor_parallel, decode_workers)
        if decode_workers == 0:
            decode_devices = []
        prefill_devices = for_ranks(prefill_device, prefill_ranks, prefill_workers)
        pools = [
            PoolSettings("prefill", prefill_devices, prefill_ranks, prefill),
            PoolSettings("decode", decode_devices, decode_tensor_parallel, decode, bridge_port),
        ]
        pools, gpu_memory = assign_devices(pools, shared.precision, require_gpu)
        local = LocalWorkers(pools, gpu_memory, not no_lend, options)
        run_all(shared.settings(joining), shared.host, shared.port, bridge, local)


def _ranks(pool: "PoolName", tensor: int, context: int) -> int:
    if context > 1 and pool == "decode":
        raise StartError("only a prefill worker can be context-parallel; use --tensor-parallel")
    if context > 1 and tensor > 1:
        raise StartError("a worker is tensor-parallel or context-parallel; leave one of them at 1")
    return tensor * context


@app.command()
@o.with_option_groups
def router(
    shared: RouterOptions, joining: BridgeOptions, bridge: o.Bridge = o.DEFAULT_BRIDGE
) -> None:
    """Run the router alone. Workers join it at --bridge."""
    from .running import run_router

    with one_line_failures():
        run_router(shared.settings(joining), shared.host, shared.port, bridge)


def _add_worker_command(pool: "PoolName") -> None:
    @app.command(pool, help=f"Run one {pool} worker. It learns the models from the router.")
    @o.with_option_groups
    def command(
        joining: BridgeOptions,
        caches: CacheOptions,
        router: o.Router = o.DEFAULT_BRIDGE,
        device: o.Device = "auto",
        memory: o.Memory = None,
        precision: o.WorkerPrecision = "auto",
        block_size: o.BlockSize = None,
        threads: o.Threads = None,
        lend_folder: o.LendFolder = None,
        require_gpu: o.RequireGpu = False,
        tensor_parallel: o.TensorParallel = 1,
        context_parallel: o.ContextParallel = 1,
        bridge_port: o.BridgePort = None,
        bridge_host: o.BridgeHost = None,
        advertise: o.Advertise = None,
        health_file: o.HealthFile = None,
        share: o.Share = None,
    ) -> None:
        from ..worker.cgroups import memory_limit

        if memory_limit():  # Xet's buffers can take gigabytes. The hub reads this on import.
            os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
        from ..worker.addresses import Addresses
        from ..worker.devices import assign, check_group, for_ranks, gpus
        from ..worker.health import HealthFile
        from ..worker.loading import Choices
        from ..worker.shell import WorkerSettings
        from .ranks import is_under_torchrun, ranks_here
        from .workers import run_one

        addresses = Addresses(router, bridge_port, advertise, bridge_host)
        with one_line_failures():
            keys = joining.keys()
            ranks = _ranks(pool, tensor_parallel, context_parallel)
            here = ranks_here(ranks)
            if len(devices := for_ranks(device, here, None)) != here:
                raise StartError("a worker has one device for each rank; add --tensor-parallel")
            if not share:  # `serve` has already assigned its workers' devices.
                found = [] if device == "cpu" else gpus()
                if is_under_torchrun():  # Each rank chooses for itself, and all must agree.
                    found = sorted(found, key=lambda name: (len(name), name))
                devices = assign([(pool, each) for each in devices], found, require_gpu)
                check_group(devices)
        parallel = "context" if context_parallel > 1 else "tensor"
        choices = Choices(None if precision == "auto" else precision, block_size, caches.settings())
        health = HealthFile(Path(health_file) if health_file else None)
        settings = WorkerSettings(
            addresses, keys, memory, devices, ranks, parallel, choices, joining.drain_time, health
        )
        run_one(pool, settings, threads, lend_folder, share)


_add_worker_command("prefill")
_add_worker_command("decode")
app.command()(chat)
app.command()(status)
app.command()(bench)
app.command()(plan)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("twinpool").setLevel(logging.INFO)
    # Exit through the `finally` blocks, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app(prog_name="twinpool")
