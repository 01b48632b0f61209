"""Activations on the wire: little-endian float32 rows as they lie in memory, and a checksum.

A ticket is used once. So an answer that is late, repeated or damaged can be dropped, and can never
be taken for another.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from .messages.ffn import FfnReply, FfnRequest

Rows = NDArray[np.float32]


def request(ticket: int, layer: int, groups: list[tuple[int, int]], rows: Rows) -> FfnRequest:
    data = rows.data.cast("B")
    return FfnRequest(ticket, layer, groups, _checksum(data, ticket, layer, groups), data)


def reply(ticket: int, seconds: float, waited: float, rows: Rows | None) -> FfnReply:
    """A reply with no rows refuses the request."""
    data = memoryview(b"") if rows is None else rows.data.cast("B")
    return FfnReply(ticket, seconds, waited, _checksum(data, ticket), data)


def rows_of(message: FfnRequest | FfnReply, count: int, hidden_size: int) -> Rows | None:
    """A view of the frame's rows. None if its size or its checksum is wrong."""
    metadata = (message.layer, message.groups) if isinstance(message, FfnRequest) else ()
    if message.data.nbytes != 4 * count * hidden_size:
        return None
    if message.checksum != _checksum(message.data, message.ticket, *metadata):
        return None
    return np.ndarray((count, hidden_size), np.float32, message.data)


def _checksum(data: memoryview, *metadata: object) -> int:
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(repr(metadata).encode()))
