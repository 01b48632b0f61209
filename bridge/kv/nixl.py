"""KV through NIXL, which reads a peer's memory by RDMA where it can, and else over TCP.

Each end has an agent of its own, so all that a link has goes with it. Addresses cross as plain
numbers, because NIXL's own way to serialise them is pickle. Its bindings are used without its
`nixl_agent`, whose progress thread takes a whole core while idle.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .base import HOST_SLOT_BYTES, Pull, TransportError

_IDLE_MICROSECONDS = 100_000  # That the progress thread sleeps, unless the network wakes it.


class _Handle(msgspec.Struct):
    agent: bytes  # NIXL's metadata.
    address: int


@contextmanager
def _transport_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no base of their own.
        raise TransportError(str(error) or type(error).__name__) from None


class Nixl:
    name, was_named, slot_bytes = "nixl", True, HOST_SLOT_BYTES

    def __init__(self, on_loopback: bool) -> None:
        if on_loopback:  # Or UCX listens on every interface.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        for variable in "NIXL_LOG_LEVEL", "UCX_LOG_LEVEL":  # We report their errors ourselves.
            os.environ.setdefault(variable, "FATAL")
        try:
            self._nixl: Any = import_module("nixl")
        except ImportError as error:
            raise TransportError(f"{error}; install twinpool[nixl]") from None
        # The first agent takes long to make, and shows that NIXL works.
        self.stage(np.zeros(1, np.uint8)).close()

    def stage(self, contents: NDArray[np.uint8]) -> "_End":
        with _transport_errors():
            return _End(self._nixl, contents.copy())

    def attach(self, handle: bytes, size: int) -> "_Reader":
        with _transport_errors():
            return _Reader(self._nixl, size, msgspec.msgpack.decode(handle, type=_Handle))


class _End:
    def __init__(self, nixl: Any, memory: NDArray[np.uint8]) -> None:
        self.memory = memory
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self._nixl, self._agent = nixl, nixl.nixlAgent(f"twinpool-{secrets.token_hex(8)}", config)
        self._agent.createBackend("UCX", {})
        whole = [(memory.ctypes.data, memory.size, 0, "")]
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, whole), [])
        own = _Handle(self._agent.getLocalMD(), self.memory.ctypes.data)
        self.handle = msgspec.msgpack.encode(own)

    def close(self) -> None:
        del self._agent  # Before the memory that it may still be reading or writing.


class _Reader(_End):
    def __init__(self, nixl: Any, size: int, sender: _Handle) -> None:
        super().__init__(nixl, np.empty(size, np.uint8))
        self._sender, self._address = self._agent.loadRemoteMD(sender.agent), sender.address
        self._requests: set[int] = set()

    def pull(self, start: int, end: int) -> Pull:
        nixl = self._nixl
        with _transport_errors():
            here, there = (
                nixl.nixlXferDList(nixl.DRAM_SEG, [(address + start, end - start, 0)])
                for address in (self.memory.ctypes.data, self._address)
            )
            request = self._agent.createXferReq(nixl.NIXL_READ, here, there, self._sender, b"", [])
            self._requests.add(request)
            self._agent.postXferReq(request, b"")

        def arrived() -> memoryview | None:
            with _transport_errors():
                if self._agent.getXferStatus(request) == nixl.NIXL_IN_PROG:
                    return None
                self._requests.remove(request)
                self._agent.releaseXferReq(request)
                return self.memory[start:end].data

        return arrived

    def close(self) -> None:
        for request in self._requests:
            with suppress(Exception):
                self._agent.releaseXferReq(request)
        super().close()
