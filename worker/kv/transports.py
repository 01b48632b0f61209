"""The KV transports that a worker's --kv-transport allows. ZeroMQ is always the last resort."""

import logging

from ...bridge.kv.base import KvTransport, TransportError
from ...bridge.kv.nixl import Nixl
from ...bridge.kv.shm import SharedMemory
from ...bridge.messages.base import KvTransportName

log = logging.getLogger(__name__)


def transports_for(name: KvTransportName, on_loopback: bool, card: str | None) -> list[KvTransport]:
    """In the order of preference. `card` is the one GPU that has all the worker's KV, if any."""
    if name == "zmq":
        return []
    transports: list[KvTransport] = [SharedMemory(was_named=name == "shm")]
    try:
        if name == "nixl":  # It does not encrypt, so it is used only where it is named.
            transports.insert(0, Nixl(on_loopback))
            log.warning("KV that goes by nixl is not encrypted, so keep it on a private network.")
        if name == "shm" and card:  # `auto` leaves it out until it has run on a card.
            from .cuda_ipc import CudaIpc

            transports.insert(0, CudaIpc(card))
    except TransportError as error:
        wanted = "nixl" if name == "nixl" else "cuda-ipc"
        log.warning("KV does not go by %s, and falls back: %s.", wanted, error)
    return transports
