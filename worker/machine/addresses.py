"""Where a worker listens for other workers, and what it tells them to dial."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from ...bridge.links import LinkError, Links

_VIRTUAL = "docker", "br-", "veth", "virbr", "tun", "utun", "wg", "tailscale"  # Interfaces.


def dialled(bound: str) -> str:
    """An address that others can dial, for one that may be bound to every interface."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    hosts = [
        each.address
        for name, addresses in sorted(
            psutil.net_if_addrs().items(), key=lambda each: each[0].startswith(_VIRTUAL)
        )
        for each in addresses
        if name in up and each.family == socket.AF_INET and not each.address.startswith("127.")
    ]
    return bound.replace("//0.0.0.0:", f"//{hosts[0] if hosts else '127.0.0.1'}:")


@dataclass(frozen=True)
class Addresses:
    router: str
    port: int | None = None
    advertise: str | None = None
    bind: str | None = None

    def listen(self, links: Links) -> str:
        """Listen on one address, unless told otherwise. Returns the address to dial."""
        if self.router.startswith("ipc://") and not (self.port or self.advertise or self.bind):
            folder = Path(self.router.removeprefix("ipc://")).parent
            return links.listen(f"ipc://{folder / links.identity}")
        host = self.bind or self._advertised_if_ours() or self.host_facing_router()
        bound = links.listen(f"tcp://{host}:{self.port or '*'}")
        reachable = self.host_facing_router() if host == "0.0.0.0" else host
        return f"tcp://{self.advertise or reachable}:{urlsplit(bound).port}"

    def _advertised_if_ours(self) -> str | None:
        """It may be a gateway's instead, which forwards to us."""
        with suppress(OSError, UnicodeError), socket.socket() as probe:
            if self.advertise:
                probe.bind((self.advertise, 0))
                return probe.getsockname()[0]
        return None

    def host_facing_router(self) -> str:
        if self.router.startswith("ipc://"):
            return "127.0.0.1"
        router = urlsplit(self.router)
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((router.hostname, router.port))  # Picks a route and sends nothing.
                return probe.getsockname()[0]
        except OSError as error:
            raise LinkError(f"no route to {self.router} ({error}); check --router") from None
