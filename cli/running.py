"""Running the router process, with or without workers of its own."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn

from ..server import middleware
from ..server.app import create_app
from ..server.connection import Connection
from ..server.models.generative import GenerativeModel
from ..server.router import Router, RouterSettings
from ..server.routing.placement import NEEDS
from ..server.routing.shards import held_share
from .announcement import announcement, how_to_join
from .children import WorkerProcess, start_failure, start_workers
from .failure import StartError
from .logs import announce
from .shares import LocalWorkers
from .systemd import notify_ready

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_IDLE_SECONDS = 75  # Longer than clients keep a connection, so that it is they who close it.
_SWITCH_SECONDS = 0.0002  # How long a thread that parses a large request can hold the GIL.
_LONGEST_SOCKET_FOLDER = 60  # A Unix socket's whole path must fit about a hundred bytes.


def run_router(settings: RouterSettings, host: str, port: int, bridge: str) -> None:
    http = _listen(host, port)
    router = Router(settings, bridge)
    _serve(router, http, _watch(router, _url(http), [], accepts_others=True))


def run_all(
    settings: RouterSettings,
    host: str,
    port: int,
    bridge: str | None,
    first_port: int | None,
    local: list[LocalWorkers],
) -> None:
    http = _listen(host, port)
    parent = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER else None
    with tempfile.TemporaryDirectory(prefix="twinpool-", dir=parent) as folder:
        workers = sum(pool.workers for each in local for pool in each.pools)
        router = Router(settings, bridge or f"ipc://{folder}/router", workers)
        with start_workers(
            local, router.models, router.bridge, first_port, Path(folder)
        ) as children:
            _serve(router, http, _watch(router, _url(http), children, accepts_others=bool(bridge)))


def _listen(host: str, port: int) -> socket.socket:
    """Before anything slow, so that a busy port is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartError(
            f"cannot listen on {host}:{port} ({reason}); choose another --port or --host"
        ) from None


def _allow_many_connections() -> None:
    """The usual limit of 1,024 files is fewer than the streams that we can hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _serve(router: Router, http: socket.socket, watcher: Coroutine[Any, Any, None]) -> None:
    class RouterServer(uvicorn.Server):
        deadline = 0.0  # For open requests, once we are to stop.

        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            tasks = asyncio.gather(router.run(), watcher)
            tasks.add_done_callback(lambda _: setattr(self, "should_exit", True))
            try:
                await super().serve(sockets)
            finally:
                tasks.cancel()
                with suppress(asyncio.CancelledError):
                    await tasks

        def handle_exit(self, sig: int, frame: object) -> None:
            """uvicorn's own would raise the signal again, in mid-cleanup."""
            drains = sig == signal.SIGTERM and not self.should_exit
            self.deadline = time.monotonic() + (router.settings.drain_seconds if drains else 0)
            self.should_exit = True

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for server in self.servers:
                server.close()
            router.is_closing = True
            while router.open_requests and time.monotonic() < self.deadline:
                await asyncio.sleep(_WATCH_SECONDS)
            router.turn_all_away()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(router),
        http=Connection,
        ws="none",
        log_config=None,  # Its records go to our handler.
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=2,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    if router.settings.quiet:
        middleware.log.setLevel(logging.WARNING)
    sys.setswitchinterval(_SWITCH_SECONDS)
    _allow_many_connections()
    gc.freeze()  # A full collection stops every stream, so keep it off what was imported.
    RouterServer(config).run([http])


async def _watch(
    router: Router, url: str, children: list[WorkerProcess], accepts_others: bool
) -> None:
    """Waits for `serve`'s workers to join, announces the server, and then keeps them alive."""

    def joined() -> set[int]:
        return {worker.info.pid for worker in router.workers}

    while not (router.started and all(child.process.pid in joined() for child in children)):
        if reason := await start_failure(children, joined):
            raise StartError(reason)
        await asyncio.sleep(_WATCH_SECONDS)
    if accepts_others:
        announce("Waiting for workers. " * (not children) + how_to_join(router))
    for model in () if accepts_others else router.generative:
        if not model.can_serve:
            label = f"{model.settings.served_name}: " if len(router.models) > 1 else ""
            raise StartError(label + _shortfall(model))
    notify_ready()
    announced = False
    while True:
        if router.healthy and not announced:
            announced = True
            announce(
                announcement(router, url), url=url, model=router.models[0].settings.served_name
            )
        for child in children:
            child.supervise(joined(), time.monotonic())
        await asyncio.sleep(_WATCH_SECONDS)


def _shortfall(model: GenerativeModel) -> str:
    path = model.settings.path or "split"  # Any other deployment can serve `local`.
    if not all(worker.info.holds_experts for worker in model.registry.pool("prefill")):
        return (
            "the prefill pool has no room for the feed-forward weights, and the decode pool "
            f"holds {held_share(model.registry.pool('decode')):.0%} of them; "
            "raise --decode-memory, --decode-workers or --prefill-memory"
        )
    return (
        f"the {path} path needs {NEEDS[path]}; "
        "change --path, --draft-model, --decode-workers, --decode-memory or the ranks"
    )


def _url(http: socket.socket) -> str:
    host, port = http.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host) or str(host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
