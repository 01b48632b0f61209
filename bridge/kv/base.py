"""What a KV transport provides: a buffer that the sender fills, and a way to read it from afar.

The receiver pulls, so no peer ever writes to another's memory, however late it acts.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# A chunk is small enough that copying it delays no step for long, nor any message behind it.
HOST_SLOT_BYTES = 2 << 20


class Pulled(Protocol):
    """A memoryview, or bytes on a GPU."""

    def tobytes(self) -> bytes: ...


Pull = Callable[[], Pulled | None]  # Asked until it gives the bytes. It never waits for the peer.
Buffer = Any  # An array of bytes, or a `kvcache.portable.DeviceBuffer`. Links only slice it.


class TransportError(Exception):
    """The message says why, in a few words."""


class OutOfReach(TransportError):
    """The transport works, but not with this peer. That is no fault."""


class Staging(Protocol):
    """The sender's buffer for one peer."""

    @property
    def memory(self) -> Buffer: ...

    @property
    def handle(self) -> bytes:
        """By which that peer attaches to it."""
        ...

    def close(self) -> None: ...


class Reader(Protocol):
    """The receiver's end."""

    def pull(self, start: int, end: int, /) -> Pull:
        """The bytes stay as they are until the sender has been told that they were read."""
        ...

    def close(self) -> None: ...


class KvTransport(Protocol):
    """These and a pull may raise TransportError."""

    name: str
    was_named: bool  # By the user, who then expects every peer to take it.
    slot_bytes: int  # The most in one chunk.

    def stage(self, contents: NDArray[np.uint8]) -> Staging: ...
    def attach(self, handle: bytes, size: int) -> Reader: ...
