"""One ordered conversation with a peer, as a state machine without I/O.

ZeroMQ bounds its queues in messages, not bytes, and loses frames in silence when it reconnects.
So every frame says how many bytes came before it, which shows a loss, and how many its sender has
received, which bounds what is under way and shows a peer that has stopped reading.
"""

import struct
from functools import reduce
from operator import or_

import msgspec

from .messages.base import PROTOCOL_VERSION, Message
from .messages.names import EVERY_MESSAGE
from .throughput import LEAST_TIMED_BYTES, Throughput

MAX_FRAME_BYTES = 8 << 20  # A prompt of a million tokens fits.
BULK_WINDOW_BYTES = 4 << 20  # KV waits for room here: enough to fill a fast link.
WINDOW_BYTES = 64 << 20  # A peer that is this far behind is lost.
ACK_BYTES = LEAST_TIMED_BYTES  # So that a frame which times the link is confirmed at once.
ACK_SECONDS = 0.5
SILENCE_SECONDS = 3.5

# Version, bytes sent before, bytes received. It never changes, so that any two versions can tell
# that they differ. With nothing after it, it is an acknowledgement.
_HEADER = struct.Struct("<HQQ")
RESET = _HEADER.pack(PROTOCOL_VERSION, 2**64 - 1, 0)  # No channel accepts this.

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(reduce(or_, EVERY_MESSAGE))


class Broken(Exception):
    """The conversation cannot go on."""


class WrongVersion(Broken):
    pass


class NoHandshake(Broken):
    pass


class Channel:
    def __init__(self) -> None:
        self._sent = self._confirmed = 0
        self._received = self._acknowledged = 0
        self._waiting_since = 0.0  # For the peer to confirm something.
        self._owing_since = 0.0  # An acknowledgement to the peer.
        self._throughput = Throughput()

    @property
    def bandwidth(self) -> float | None:
        return self._throughput.rate

    @property
    def has_room(self) -> bool:
        return self._sent - self._confirmed < BULK_WINDOW_BYTES

    def seal(self, message: Message, now: float) -> bytearray:
        frame = bytearray(self._header())
        _encoder.encode_into(message, frame, _HEADER.size)
        if len(frame) > MAX_FRAME_BYTES:
            raise Broken(f"a message of {len(frame)} bytes is too large")
        if self._sent - self._confirmed + len(frame) > WINDOW_BYTES:
            raise Broken("it does not read what it is sent")
        if self._sent == self._confirmed:
            self._waiting_since = now
        self._sent += len(frame)
        self._throughput.sent(self._sent, len(frame), now)
        return frame

    def open(self, frame: memoryview, now: float) -> Message | None:
        if len(frame) < _HEADER.size:
            raise Broken("it sent a malformed frame")
        version, offset, confirmed = _HEADER.unpack_from(frame)
        if version != PROTOCOL_VERSION:
            raise WrongVersion(f"it speaks protocol version {version}, not {PROTOCOL_VERSION}")
        if offset != self._received or not self._confirmed <= confirmed <= self._sent:
            raise Broken("the connection was interrupted")
        if confirmed > self._confirmed:
            self._confirmed, self._waiting_since = confirmed, now
            self._throughput.confirmed(confirmed, now)
        if len(frame) == _HEADER.size:
            return None
        if self._received == self._acknowledged:
            self._owing_since = now
        self._received += len(frame)
        try:
            return _decoder.decode(frame[_HEADER.size :])
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise Broken("it sent a malformed message") from None

    def acknowledgement(self, now: float) -> bytes | None:
        """A frame to send, if one is due."""
        owed = self._received - self._acknowledged
        if owed >= ACK_BYTES or (owed and now - self._owing_since >= ACK_SECONDS):
            return self._header()
        return None

    def probe(self) -> bytes:
        """A frame that says nothing new, and can be sent at any time."""
        return self._header()

    def check_alive(self, now: float) -> None:
        if self._sent > self._confirmed and now - self._waiting_since > SILENCE_SECONDS:
            raise Broken(f"it did not answer for {SILENCE_SECONDS:g} seconds")

    def _header(self) -> bytes:
        self._acknowledged = self._received
        return _HEADER.pack(PROTOCOL_VERSION, self._sent, self._received)
