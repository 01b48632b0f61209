"""The thin layer that owns a process's sockets. One thread uses it, and nothing here blocks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import zmq

from .channel import MAX_FRAME_BYTES, RESET, Broken, Channel
from .messages import DRAFT_MESSAGES, KV_MESSAGES, Message, Peer

# Frames taken from one socket in a call, so that a busy peer cannot keep us from other work.
_BURST = 64
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # Arithmetic on enums is slow.


class LinkError(Exception):
    """An address cannot be used. The message is one line that says what to change."""


class Post(Protocol):
    """What the state machines need of the links."""

    def dial(self, peer: Peer) -> None: ...
    def send(self, peer: str, message: Message, now: float) -> None: ...
    def has_room(self, peer: str) -> bool: ...
    def drop(self, peer: str) -> None: ...


@dataclass
class _Link:
    socket: zmq.Socket[bytes]
    route: bytes | None  # The peer's routing id, if it dialled us.
    channel: Channel = field(default_factory=Channel)


class Links:
    """Sending to a peer that was dropped or lost does nothing: its loss is reported once."""

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.sent_bytes: Counter[str] = Counter()
        # Told of each message: whether we sent it, and its size in bytes.
        self.observe: Callable[[Message, bool, int], None] = lambda *_: None
        self.poller = zmq.Poller()
        self._context = zmq.Context()
        self._calls = count()
        self._listener: zmq.Socket[bytes] | None = None
        self._links: dict[str, _Link] = {}
        self._losses: list[tuple[str, Broken]] = []

    def listen(self, address: str) -> str:
        """Returns the address as bound, with its port if that was left to the system."""
        self._listener = self._socket(zmq.ROUTER)
        try:
            self._listener.bind(address)
        except zmq.ZMQError as error:
            reason = zmq.strerror(error.errno or 0)
            raise LinkError(f"cannot listen on {address} ({reason}); choose another") from None
        return self._listener.getsockopt_string(zmq.LAST_ENDPOINT)

    def dial(self, peer: Peer) -> None:
        if peer.id in self._links:
            return
        socket = self._socket(zmq.DEALER)
        # A listener ignores a routing id that it still knows, so each call has a later one.
        socket.setsockopt_string(zmq.ROUTING_ID, f"{self.identity}/{next(self._calls):012}")
        self._links[peer.id] = _Link(socket, None)
        try:
            socket.connect(peer.address)
        except zmq.ZMQError:
            self._lose(peer.id, Broken(f"{peer.address} is not an address"))

    def send(self, peer: str, message: Message, now: float) -> None:
        if not (link := self._links.get(peer)):
            return
        try:
            frame = link.channel.seal(message, now)
        except Broken as reason:
            self._lose(peer, reason)
            return
        self._write(link, frame)
        self.observe(message, True, len(frame))
        if isinstance(message, KV_MESSAGES):
            self.sent_bytes["kv"] += len(frame)
        elif isinstance(message, DRAFT_MESSAGES):
            self.sent_bytes["draft"] += len(frame)

    def has_room(self, peer: str) -> bool:
        return peer in self._links and self._links[peer].channel.has_room

    def drop(self, peer: str) -> None:
        link = self._links.pop(peer, None)
        if link and link.route is None:
            self.poller.unregister(link.socket)
            link.socket.close()

    def receive(self, now: float) -> Iterator[tuple[str, Message | Broken]]:
        """What has arrived, and the peers that were lost. Call it at least twice a second."""
        if listener := self._listener:
            for route, *frames in _arrived(listener):
                if (peer := self._caller(listener, route.bytes)) is not None:
                    yield from self._lost()  # An old call's end, before a new one's messages.
                    yield from self._open(peer, frames, now)
        for peer, link in list(self._links.items()):
            if link.route is None:
                for frames in _arrived(link.socket):
                    yield from self._open(peer, frames, now)
        for peer, link in list(self._links.items()):
            if frame := link.channel.acknowledgement(now):
                self._write(link, frame)
            try:
                link.channel.check_alive(now)
            except Broken as reason:
                self._lose(peer, reason)
        yield from self._lost()

    def close(self) -> None:
        self._context.destroy(linger=100)  # Milliseconds, for a last message to leave.

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, 0)  # Channels bound this in bytes.
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self.poller.register(socket, zmq.POLLIN)
        return socket

    def _caller(self, listener: zmq.Socket[bytes], route: bytes) -> str | None:
        """The peer behind a routing id; none if that is a call which the peer has given up."""
        peer = route.rpartition(b"/")[0].decode(errors="replace")
        link = self._links.get(peer)
        if link and link.route is not None and link.route < route:
            self._lose(peer, Broken("the connection was interrupted"))
        link = self._links.setdefault(peer, _Link(listener, route))
        return peer if link.route == route else None

    def _lost(self) -> Iterator[tuple[str, Broken]]:
        while self._losses:
            yield self._losses.pop(0)

    def _open(
        self, peer: str, frames: list[zmq.Frame], now: float
    ) -> Iterator[tuple[str, Message]]:
        if not (link := self._links.get(peer)):
            return
        try:
            if len(frames) != 1:
                raise Broken("it sent a malformed frame")
            message = link.channel.open(frames[0].buffer, now)
        except Broken as reason:
            self._lose(peer, reason)
            return
        if message is not None:
            self.observe(message, False, len(frames[0]))
            yield peer, message

    def _lose(self, peer: str, reason: Broken) -> None:
        self._write(self._links[peer], RESET)
        self.drop(peer)
        self._losses.append((peer, reason))

    def _write(self, link: _Link, frame: bytes | bytearray) -> None:
        # A frame that cannot leave is never confirmed, and the channel reports that.
        with suppress(zmq.Again):
            if link.route is not None:
                link.socket.send(link.route, zmq.SNDMORE | zmq.DONTWAIT)
            link.socket.send(frame, zmq.DONTWAIT, copy=False)


def is_readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.getsockopt(_EVENTS)) & _POLLIN)


def _arrived(socket: zmq.Socket[bytes]) -> Iterator[list[zmq.Frame]]:
    for _ in range(_BURST):
        if socket.closed or not is_readable(socket):
            return
        frames = [socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        yield frames
