"""The `twinpool` command. Each subcommand imports only what it runs, to start quickly."""

import gc
import logging
import signal
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from . import logs
from . import options as o
from .commands import cache
from .commands.bench import bench
from .commands.chat import chat
from .commands.learn import learn
from .commands.plan import plan
from .commands.status import status
from .option_groups import (
    BridgeOptions,
    CacheOptions,
    PoolOptions,
    PrefillPoolOptions,
    RouterOptions,
    WorkerOptions,
)
from .parsing import Command, Group

app = typer.Typer(
    cls=Group,
    help="An OpenAI-compatible server that runs prefill in one pool and decode in another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, and so prompts.
)

_WORKERS_HELP = "Workers in this pool. Default: one for each device."

RequireGpu = Annotated[bool, o.option("Stop if the device auto finds no GPU.")]
LogFormat = Annotated[logs.LogFormat, o.option("With json, each line of output is one object.")]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"twinpool {version('twinpool')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


@app.command(cls=Command)
@o.command()
def serve(
    ctx: typer.Context,
    shared: RouterOptions,
    joining: BridgeOptions,
    caches: CacheOptions,
    prefill: Annotated[PrefillPoolOptions, "prefill_"],
    decode: Annotated[PoolOptions, "decode_"],
    prefill_workers: Annotated[int | None, o.count(_WORKERS_HELP, 1, 64)] = None,
    decode_workers: Annotated[int | None, o.count(_WORKERS_HELP, 0, 64)] = None,
    no_lend: Annotated[bool, o.option("Keep each pool to its own cores.")] = False,
    require_gpu: RequireGpu = False,
    bridge: Annotated[str | None, o.address("Let workers of other machines join here.")] = None,
    bridge_port: Annotated[
        int | None, o.count("With --bridge: the first decode worker's port.", 1, 65000)
    ] = None,
    log_format: LogFormat = "text",
) -> None:
    """Run the router and both pools on this machine."""
    logs.configure(log_format, "router")
    from .running import run_all
    from .shares import LocalWorkers, with_devices

    # The pools' options come with each model, since --config may give it others.
    models, for_all = ctx.obj, asdict(joining) | {"log_format": log_format}
    local = with_devices([LocalWorkers.of(x, for_all, not no_lend) for x in models], require_gpu)
    run_all(shared.settings(joining, models), shared.host, shared.port, bridge, bridge_port, local)


@app.command(cls=Command)
@o.command()
def router(
    ctx: typer.Context,
    shared: RouterOptions,
    joining: BridgeOptions,
    bridge: Annotated[str, o.address("Where workers join.")] = o.DEFAULT_BRIDGE,
    log_format: LogFormat = "text",
) -> None:
    """Run the router alone. Workers join it at --bridge."""
    logs.configure(log_format, "router")
    from .running import run_router

    run_router(shared.settings(joining, ctx.obj), shared.host, shared.port, bridge)


def _add_worker_command(name: str, summary: str) -> None:
    @app.command(name, cls=Command, help=summary)
    @o.command()
    def command(
        own: WorkerOptions,
        joining: BridgeOptions,
        caches: CacheOptions,
        require_gpu: RequireGpu = False,
        log_format: LogFormat = "text",
        # How `serve` tells its own workers their share of the machine. Not public.
        share: Annotated[str | None, typer.Option("--share", hidden=True)] = None,
    ) -> None:
        logs.configure(log_format, name)
        from .workers import run_one

        run_one(name, own, joining, caches, require_gpu, share)


_add_worker_command("prefill", "Run one prefill worker. It learns the models from the router.")
_add_worker_command("decode", "Run one decode worker. It learns the models from the router.")
_add_worker_command("worker", "Run one worker, in whichever pool the router finds short.")
app.command(cls=Command)(chat)
app.command(cls=Command)(status)
app.command(cls=Command)(bench)
app.command(cls=Command)(plan)
app.command(cls=Command)(learn)
app.add_typer(cache.app, name="cache")


def main() -> None:
    gc.set_threshold(20_000)  # With the usual 700, collections take a fifth of importing torch.
    logging.basicConfig(format="%(message)s")  # The servers' commands replace this.
    logging.getLogger("twinpool").setLevel(logging.INFO)
    # Exit through the `finally` blocks, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app(prog_name="twinpool")
