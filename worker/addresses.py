"""Where a worker listens for other workers, and what it tells them to dial."""

import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ..bridge.links import LinkError, Links


@dataclass(frozen=True)
class Addresses:
    router: str
    port: int | None = None
    advertise: str | None = None

    def listen(self, links: Links) -> str:
        """Listen no more widely than the router's address implies. Returns the address to dial."""
        if self.router.startswith("ipc://") and not (self.port or self.advertise):
            folder = Path(self.router.removeprefix("ipc://")).parent
            return links.listen(f"ipc://{folder / links.identity}")
        host = self._host_facing_router()
        # An advertised name may be a gateway's, which we cannot bind.
        bound = links.listen(f"tcp://{host}:{self.port or '*'}")
        return f"tcp://{self.advertise or host}:{urlsplit(bound).port}"

    def _host_facing_router(self) -> str:
        if self.router.startswith("ipc://"):
            return "127.0.0.1"
        router = urlsplit(self.router)
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((router.hostname, router.port))  # Picks a route and sends nothing.
                return probe.getsockname()[0]
        except OSError as error:
            raise LinkError(f"no route to {self.router} ({error}); check --router") from None
