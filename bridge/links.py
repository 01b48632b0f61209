"""The thin layer that owns a process's sockets. One thread uses it, and nothing here blocks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import parse_monitor_message

from .channel import MAX_FRAME_BYTES, RESET, Broken, Channel, NoHandshake
from .messages.attempts import Peer
from .messages.base import Message
from .messages.kv import KvChunk
from .messages.names import KINDS
from .secret import VARIABLE, Keys, stays_on_this_machine

# Frames taken from one socket in a call, so that a busy peer cannot keep us from other work.
_BURST = 64
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # Arithmetic on enums is slow.
_AT_ONCE, _MORE_AT_ONCE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class LinkError(Exception):
    """An address cannot be used. The message is one line that says what to change."""


@dataclass
class _Connection:
    socket: zmq.Socket[bytes]
    route: bytes | None  # The peer's routing id, if it dialled us.
    monitor: zmq.Socket[bytes] | None = None  # Watches our handshake, until that succeeds.
    channel: Channel = field(default_factory=Channel)


class Links:
    """Sending to a peer that was dropped or lost does nothing: its loss is reported once."""

    def __init__(self, identity: str, keys: Keys | None = None) -> None:
        self.identity = identity
        self._keys = keys
        self._authenticator: ThreadAuthenticator | None = None
        self.sent_bytes: Counter[str] = Counter()
        # Told of each message: whether we sent it, and its size in bytes.
        self.observe: Callable[[Message, bool, int], None] = lambda *_: None
        self.poller = zmq.Poller()
        self._context = zmq.Context()
        self._dials = count()
        self._listener: zmq.Socket[bytes] | None = None
        self._links: dict[str, _Connection] = {}
        self._losses: list[tuple[str, Broken]] = []

    def listen(self, address: str) -> str:
        """Returns the address as bound, with its port if that was left to the system."""
        check_address(address, self._keys)
        self._listener = self._socket(zmq.ROUTER)
        self._listener.setsockopt(zmq.ROUTER_MANDATORY, True)  # A send then shows a dead peer.
        if self._keys and address.startswith("tcp://"):
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=self._keys)
            self._keys.secure_listener(self._listener)
        try:
            self._listener.bind(address.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            reason = zmq.strerror(error.errno or 0)
            raise LinkError(f"cannot listen on {address} ({reason}); choose another") from None
        return self._listener.getsockopt_string(zmq.LAST_ENDPOINT)

    def dial(self, peer: Peer) -> None:
        if peer.id in self._links:
            return
        socket = self._socket(zmq.DEALER)
        # A listener ignores a routing id that it still knows, so each dial has a later one.
        socket.setsockopt_string(zmq.ROUTING_ID, f"{self.identity}/{next(self._dials):012}")
        monitor = socket.get_monitor_socket(_HANDSHAKES, f"inproc://monitor-{next(self._dials)}")
        self._links[peer.id] = _Connection(socket, None, monitor)
        try:
            check_address(peer.address, self._keys)
            if self._keys and peer.address.startswith("tcp://"):
                self._keys.secure_caller(socket)
            socket.connect(peer.address)
        except LinkError as error:
            self._lose(peer.id, Broken(str(error)))
        except (zmq.ZMQError, ValueError):
            self._lose(peer.id, Broken(f"{peer.address} is not an address"))

    def send(self, peer: str, message: Message, now: float) -> None:
        if not (link := self._links.get(peer)):
            return
        try:
            frame = link.channel.seal(message, now)
        except Broken as reason:
            self._lose(peer, reason)
            return
        self._write(peer, frame)
        self.observe(message, True, size := _size(message, len(frame)))
        if kind := KINDS.get(type(message)):
            self.sent_bytes[kind] += size

    def has_room(self, peer: str) -> bool:
        return peer in self._links and self._links[peer].channel.has_room

    def bandwidth(self, peer: str) -> float | None:
        return self._links[peer].channel.bandwidth if peer in self._links else None

    def probe(self, peer: str) -> None:
        """If a peer that dialled us has been killed, its loss is reported next."""
        if link := self._links.get(peer):
            self._write(peer, link.channel.probe())

    def drop(self, peer: str) -> None:
        link = self._links.pop(peer, None)
        if link and link.route is None:
            _stop_monitoring(link)
            self.poller.unregister(link.socket)
            link.socket.close()

    def receive(self, now: float) -> Iterator[tuple[str, Message | Broken]]:
        """What has arrived, and the peers that were lost. Call it at least twice a second."""
        yield from self._lost()
        if listener := self._listener:
            for route, *frames in _arrived(listener):
                if (peer := self._peer_of(listener, route.bytes)) is not None:
                    yield from self._lost()  # A lost connection, before its successor's messages.
                    yield from self._open(peer, frames, now)
        for peer, link in list(self._links.items()):
            if link.route is None:
                for frames in _arrived(link.socket):
                    yield from self._open(peer, frames, now)
        for peer, link in list(self._links.items()):
            try:
                _check_handshake(link)
                link.channel.check_alive(now)
            except Broken as reason:
                self._lose(peer, reason)
            else:
                if frame := link.channel.acknowledgement(now):
                    self._write(peer, frame)
        yield from self._lost()

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        for link in self._links.values():
            _stop_monitoring(link)
        self._context.destroy(linger=100)  # Milliseconds, for a last message to leave.

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, 0)  # Channels bound this in bytes.
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self.poller.register(socket, zmq.POLLIN)
        return socket

    def _peer_of(self, listener: zmq.Socket[bytes], route: bytes) -> str | None:
        """The peer behind a routing id; None if another connection with it has precedence.

        That is its latest. If each has dialled the other, it is the one of the greater identity.
        """
        peer = route.rpartition(b"/")[0].decode(errors="replace")
        link = self._links.get(peer)
        if link and (peer > self.identity if link.route is None else link.route < route):
            self._lose(peer, Broken("the connection was interrupted"))
        link = self._links.setdefault(peer, _Connection(listener, route))
        if link.route is None:
            self.probe(peer)  # Ours may be long dead, which only a frame on it shows.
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
            self.observe(message, False, _size(message, len(frames[0])))
            yield peer, message

    def _lose(self, peer: str, reason: Broken) -> None:
        with suppress(zmq.ZMQError):
            _transmit(self._links[peer], RESET)
        self.drop(peer)
        self._losses.append((peer, reason))

    def _write(self, peer: str, frame: bytes | bytearray) -> None:
        try:
            _transmit(self._links[peer], frame)
        except zmq.Again:
            pass  # A frame that cannot leave is never confirmed, and the channel reports that.
        except zmq.ZMQError:
            self._lose(peer, Broken("its connection closed"))


def check_address(address: str, keys: Keys | None) -> None:
    if not (keys or stays_on_this_machine(address)):
        raise LinkError(
            f"{address} is beyond loopback, so the bridge must be encrypted; set {VARIABLE} to "
            "the same secret on every machine, such as the output of `openssl rand -hex 32`"
        )


def _size(message: Message, frame_bytes: int) -> int:
    staged = isinstance(message, KvChunk) and message.staged
    return frame_bytes + (len(range(*staged)) if staged else 0)


def _transmit(link: _Connection, frame: bytes | bytearray) -> None:
    if link.route is not None:
        link.socket.send(link.route, _MORE_AT_ONCE)
    link.socket.send(frame, _AT_ONCE, copy=False)


def _check_handshake(link: _Connection) -> None:
    if link.monitor and is_readable(link.monitor):
        event = parse_monitor_message(link.monitor.recv_multipart())["event"]
        _stop_monitoring(link)
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise NoHandshake(
                f"the handshake failed, most likely because {VARIABLE} is not the same on both "
                "sides, or is set on only one"
            )


def _stop_monitoring(link: _Connection) -> None:
    if link.monitor:
        link.socket.disable_monitor()
        link.monitor.close(linger=0)
        link.monitor = None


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
