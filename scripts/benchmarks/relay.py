"""A TCP relay on loopback that delays what it carries, as a longer link would."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread

NEAR, FAR = "127.0.0.1", "127.0.0.2"


@contextmanager
def delayed(port: int, round_trip: float, tap: Callable[[bytes], object] = len) -> Iterator[None]:
    """What dials FAR at this port reaches NEAR at the same port, late."""

    def accept() -> None:
        with suppress(OSError):
            while True:
                caller, _ = listener.accept()
                callee = socket.create_connection((NEAR, port))
                _carry(caller, callee, round_trip / 2, tap)
                _carry(callee, caller, round_trip / 2, tap)

    with socket.create_server((FAR, port)) as listener:
        Thread(target=accept, daemon=True).start()
        yield


def _carry(
    source: socket.socket, sink: socket.socket, delay: float, tap: Callable[[bytes], object]
) -> None:
    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                tap(data)
                under_way.put((time.monotonic() + delay, data))

    def write() -> None:
        with suppress(OSError):
            while True:
                due, data = under_way.get()
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)

    for half in read, write:
        Thread(target=half, daemon=True).start()
