"""The `twinpool` command. Each subcommand imports only what it runs, to start quickly."""

import logging
import signal
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from . import options as o
from .bench import bench
from .chat import chat
from .failure import one_line_failures

if TYPE_CHECKING:
    from ..bridge.messages import PoolName
    from ..server.router import RouterSettings

app = typer.Typer(
    help="An OpenAI-compatible server that reads prompts in one pool and writes tokens in another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, and so prompts.
)


@dataclass(frozen=True)
class RouterOptions:
    """What `serve` and `router` share."""

    model: o.Model = None
    draft_model: o.DraftModel = None
    path: o.Path = "auto"
    host: o.Host = "127.0.0.1"
    port: o.Port = 8000
    api_key: o.ApiKey = None
    served_model_name: o.ServedModelName = None
    chat_template: o.ChatTemplate = None
    cors_origins: o.CorsOrigins = ""
    no_prefix_cache: o.NoPrefixCache = False
    precision: o.Precision = "int8"
    max_context: o.MaxContext = None
    tbt_target: o.TbtTarget = None
    no_overlap: o.NoOverlap = False
    draft_tokens: o.DraftTokens = None
    draft_branches: o.DraftBranches = None
    micro_batches: o.MicroBatches = None
    trace: o.Trace = None
    quiet: o.Quiet = False

    def settings(self) -> "RouterSettings":
        from ..bridge.messages import Tuning
        from ..server.router import RouterSettings

        model = self.model or o.DEFAULT_MODEL
        usual_drafter = o.DEFAULT_DRAFTER if model == o.DEFAULT_MODEL else "ngram"
        return RouterSettings(
            model=model,
            draft_model=self.draft_model or usual_drafter,
            path=None if self.path == "auto" else self.path,
            precision=self.precision,
            max_context=self.max_context,
            api_key=self.api_key,
            served_name=self.served_model_name or model,
            chat_template=self.chat_template,
            cors_origins=[each.rstrip("/") for each in self.cors_origins.replace(",", " ").split()],
            prefix_cache=not self.no_prefix_cache,
            tuning=Tuning(
                tbt_target=self.tbt_target,
                overlap=not self.no_overlap,
                draft_tokens=self.draft_tokens,
                draft_branches=self.draft_branches,
                micro_batches=self.micro_batches,
            ),
            trace=self.trace,
            quiet=self.quiet,
        )


@app.command()
@o.spread(RouterOptions)
def serve(
    shared: RouterOptions,
    prefill_workers: o.PrefillWorkers = 1,
    prefill_device: o.PrefillDevice = "auto",
    prefill_memory: o.PrefillMemory = None,
    decode_workers: o.DecodeWorkers = 1,
    decode_device: o.DecodeDevice = "auto",
    decode_memory: o.DecodeMemory = None,
    no_lend: o.NoLend = False,
) -> None:
    """Run the router and both pools on this machine."""
    from .children import PoolSettings
    from .running import run_all

    pools = [
        PoolSettings("prefill", prefill_workers, prefill_device, prefill_memory),
        PoolSettings("decode", decode_workers, decode_device, decode_memory),
    ]
    with one_line_failures():
        run_all(shared.settings(), shared.host, shared.port, pools, lend=not no_lend)


@app.command()
@o.spread(RouterOptions)
def router(shared: RouterOptions, bridge: o.Bridge = o.DEFAULT_BRIDGE) -> None:
    """Run the router alone. Workers join it at --bridge."""
    from .running import run_router

    with one_line_failures():
        run_router(shared.settings(), shared.host, shared.port, bridge)


def _add_worker_command(pool: "PoolName") -> None:
    @app.command(pool, help=f"Run one {pool} worker. It learns the models from the router.")
    def command(
        router: o.Router = o.DEFAULT_BRIDGE,
        device: o.Device = "auto",
        memory: o.Memory = None,
        threads: o.Threads = None,
        bridge_port: o.BridgePort = None,
        bridge_host: o.BridgeHost = None,
        advertise: o.Advertise = None,
        share: o.Share = None,
    ) -> None:
        from ..worker.addresses import Addresses
        from .workers import run_one

        run_one(
            pool, Addresses(router, bridge_port, advertise, bridge_host), memory, threads, share
        )


_add_worker_command("prefill")
_add_worker_command("decode")
app.command()(chat)
app.command()(bench)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("twinpool").setLevel(logging.INFO)
    # Leave by the way of `finally`, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app(prog_name="twinpool")
