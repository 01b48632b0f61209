"""The KV transports that a worker's --kv-transport allows. ZeroMQ is always the last resort."""

import logging

from ..messages.base import KvTransportName
from .base import KvTransport, TransportError
from .nixl import Nixl
from .shm import SharedMemory

log = logging.getLogger(__name__)


def transports_for(name: KvTransportName, on_loopback: bool) -> list[KvTransport]:
    """In the order of preference. NIXL does not encrypt, so it is used only where it is named."""
    if name == "zmq":
        return []
    if name != "nixl":
        return [SharedMemory(was_named=name == "shm")]
    try:
        nixl = Nixl(on_loopback)
    except TransportError as error:
        log.warning("KV does not go by nixl, and falls back: %s.", error)
        return [SharedMemory()]
    log.warning("KV that goes by nixl is not encrypted, so keep it on a private network.")
    return [nixl, SharedMemory()]
