"""One worker's KV links: which transport each peer gets, and the chunks on their way. No clock.

sender                                  receiver
KvOffer(transport, handle)          ->  attaches to the sender's buffer
KvChunk(where in the buffer) ...    ->  pulls each, checks it and stores it
                                    <-  KvPulled: its slot may be filled again
                                    <-  KvDeclined: the sender offers its next transport

First the buffer crosses twice as a trial: to set the link up, and to time it. With no transport
left, chunks carry their own bytes over ZeroMQ. Each direction has its own buffer.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash
from msgspec.structs import replace

from ..messages.kv import KvChunk, KvDeclined, KvOffer, KvPulled, KvTrial
from ..throughput import Throughput
from ..transport import Transport
from .base import Buffer, KvTransport, OutOfReach, Pull, Reader, Staging, TransportError

log = logging.getLogger(__name__)

SLOTS, INLINE_BYTES = 4, 1 << 20
PULL_SECONDS = 3.5

_TRIAL_BYTES = 2 << 20  # Of each slot, at most.
_NO_DATA = memoryview(b"")

KvMessage = KvOffer | KvTrial | KvChunk | KvPulled | KvDeclined


@dataclass
class _Outlet:
    transport: KvTransport
    staging: Staging
    untried: Sequence[KvTransport]
    trial: list[tuple[int, int]]  # Each slot's checksum and size, until KV has been put there.
    sent: int = 0  # Chunks. They take the slots in turn.
    pulled: int = 0
    moved_at: float = 0.0
    throughput: Throughput = field(default_factory=Throughput)

    @property
    def is_proven(self) -> bool:
        return self.pulled >= SLOTS

    @property
    def start(self) -> int:
        """Of the next chunk's slot."""
        return self.sent % SLOTS * self.transport.slot_bytes

    @property
    def slot(self) -> Buffer:
        return self.staging.memory[self.start :][: self.transport.slot_bytes]

    def fill(self, size: int, now: float) -> tuple[int, int]:
        """Count so many bytes of the next slot as sent. Returns where they are."""
        start, self.moved_at = self.start, now if self.sent == self.pulled else self.moved_at
        self.sent += 1
        if self.is_proven:
            self.throughput.sent(self.sent, size, now)
        return start, start + size


@dataclass
class _Inlet:
    reader: Reader
    size: int
    pulls: deque[tuple[KvChunk | KvTrial, Pull]] = field(default_factory=deque)
    moved_at: float = 0.0


class KvLinks:
    def __init__(
        self,
        bridge: Transport,
        transports: Sequence[KvTransport],  # In the order of preference.
        deliver: Callable[[str, KvChunk, float], None],  # One that was lost comes with no data.
    ) -> None:
        self._bridge, self._transports, self._deliver = bridge, transports, deliver
        self._outlets: dict[str, _Outlet | None] = {}  # None is ZeroMQ.
        self._inlets: dict[str, _Inlet] = {}
        self._offered: dict[str, str] = {}  # The transport that each peer last offered us.

    @property
    def is_pulling(self) -> bool:
        return any(inlet.pulls for inlet in self._inlets.values())

    def transport_to(self, peer: str) -> tuple[str | None, float | None]:
        """Its name once that is settled, and the bytes a second that it has reached."""
        if outlet := self._outlets.get(peer):
            return outlet.transport.name if outlet.is_proven else None, outlet.throughput.rate
        return "zmq" if peer in self._outlets else None, self._bridge.bandwidth(peer)

    def open(self, peer: str, now: float) -> None:
        """Find a transport for KV to a peer that we have a link with. Idempotent."""
        if peer not in self._outlets:
            self._offer(peer, self._transports, now)

    def buffer(self, peer: str, now: float) -> Buffer | None:
        """Where to put the next chunk, if the link has room for one."""
        if not self._bridge.has_room(peer):
            return None
        self.open(peer, now)
        if not (outlet := self._outlets[peer]):
            return np.empty(INLINE_BYTES, np.uint8)
        if outlet.is_proven and outlet.sent - outlet.pulled < SLOTS:
            return outlet.slot
        return None

    def send(self, peer: str, chunk: KvChunk, now: float) -> None:
        """Its data is the beginning of the last `buffer`."""
        if outlet := self._outlets[peer]:
            chunk = replace(chunk, data=_NO_DATA, staged=outlet.fill(chunk.data.nbytes, now))
        self._bridge.send(peer, chunk, now)

    def give_up(self, peer: str, error: TransportError, now: float) -> None:
        """The last `buffer` could not be filled."""
        if outlet := self._outlets[peer]:
            self._fall_back(peer, outlet, str(error), True, now)

    def hear(self, peer: str, message: KvMessage, now: float) -> None:
        outlet = self._outlets.get(peer)
        if isinstance(message, KvPulled | KvDeclined) and not (
            outlet and outlet.transport.name == message.transport
        ):
            return  # It answers an offer that we have given up.
        try:
            match message:
                case KvOffer(name, handle):
                    self._offered[peer] = name
                    self._attach(peer, name, handle, now)
                case KvChunk(staged=None):
                    self._deliver(peer, message, now)
                case KvChunk(staged=(start, end)) | KvTrial(staged=(start, end)):
                    self._pull(peer, message, start, end, now)
                case KvPulled() if outlet and outlet.pulled < outlet.sent:
                    outlet.pulled, outlet.moved_at = outlet.pulled + 1, now
                    outlet.throughput.confirmed(outlet.pulled, now)
                    if outlet.pulled == SLOTS:
                        self._send_trial(peer, outlet, now)
                case KvDeclined(_, reason, is_fault) if outlet:
                    self._fall_back(peer, outlet, reason, is_fault, now)
        except TransportError as error:
            self._decline(peer, error, now)

    def pump(self, now: float) -> None:
        for peer, outlet in list(self._outlets.items()):
            if outlet and outlet.pulled < outlet.sent and now - outlet.moved_at > 2 * PULL_SECONDS:
                self._fall_back(peer, outlet, "the receiver does not pull", True, now)
        for peer, inlet in list(self._inlets.items()):
            try:
                self._collect(peer, inlet, now)
            except TransportError as error:
                self._decline(peer, error, now)

    def lose(self, peer: str) -> None:
        self._offered.pop(peer, None)
        if outlet := self._outlets.pop(peer, None):
            outlet.staging.close()
        if inlet := self._inlets.pop(peer, None):
            inlet.reader.close()

    def clear(self) -> None:
        for peer in [*self._outlets, *self._offered]:
            self.lose(peer)

    def _offer(self, peer: str, transports: Sequence[KvTransport], now: float) -> None:
        self._outlets[peer] = None
        if not transports:
            return
        transport, *untried = transports
        slots = np.zeros((SLOTS, transport.slot_bytes // 4), np.uint32)
        pattern = slots[:, : _TRIAL_BYTES // 4]
        pattern[:] = np.arange(pattern.size, dtype=np.uint32).reshape(pattern.shape)
        try:
            staging = transport.stage(slots.ravel().view(np.uint8))
        except TransportError as error:
            _announce(peer, transport, str(error), is_fault=True)
            self._offer(peer, untried, now)
            return
        trial = [(xxhash.xxh3_64_intdigest(each.data), each.nbytes) for each in pattern]
        outlet = self._outlets[peer] = _Outlet(transport, staging, untried, trial)
        self._bridge.send(peer, KvOffer(transport.name, staging.handle), now)
        self._send_trial(peer, outlet, now)

    def _send_trial(self, peer: str, outlet: _Outlet, now: float) -> None:
        for digest, size in outlet.trial:
            self._bridge.send(peer, KvTrial(digest, outlet.fill(size, now)), now)

    def _fall_back(
        self, peer: str, outlet: _Outlet, reason: str, is_fault: bool, now: float
    ) -> None:
        outlet.staging.close()
        _announce(peer, outlet.transport, reason, is_fault)
        self._offer(peer, outlet.untried, now)

    def _attach(self, peer: str, name: str, handle: bytes, now: float) -> None:
        self._close_inlet(peer, now)
        if not (transport := next((each for each in self._transports if each.name == name), None)):
            raise OutOfReach("the receiver does not have it; see its --kv-transport")
        size = SLOTS * transport.slot_bytes
        self._inlets[peer] = _Inlet(transport.attach(handle, size), size)

    def _pull(self, peer: str, chunk: KvChunk | KvTrial, start: int, end: int, now: float) -> None:
        if not (inlet := self._inlets.get(peer)):  # It left before the sender heard us decline.
            self._report_lost(peer, chunk, now)
            return
        inlet.moved_at = inlet.moved_at if inlet.pulls else now
        inlet.pulls.append((chunk, lambda: None))  # So that it is reported, should this fail.
        if len(inlet.pulls) > SLOTS or not start < end <= inlet.size:
            raise TransportError("a chunk lay outside its buffer")
        inlet.pulls[-1] = chunk, inlet.reader.pull(start, end)
        self._collect(peer, inlet, now)

    def _collect(self, peer: str, inlet: _Inlet, now: float) -> None:
        while inlet.pulls and (data := inlet.pulls[0][1]()) is not None:
            chunk, _ = inlet.pulls.popleft()
            if isinstance(chunk, KvChunk):
                self._deliver(peer, replace(chunk, data=data), now)
            elif xxhash.xxh3_64_intdigest(data.tobytes()) != chunk.checksum:
                raise TransportError("its trial came back damaged")
            self._bridge.send(peer, KvPulled(self._offered[peer]), now)
            inlet.moved_at = now
        if inlet.pulls and now - inlet.moved_at > PULL_SECONDS:
            raise TransportError(f"a chunk took over {PULL_SECONDS:g} seconds")

    def _decline(self, peer: str, error: TransportError, now: float) -> None:
        is_fault = not isinstance(error, OutOfReach)
        self._bridge.send(peer, KvDeclined(self._offered[peer], str(error)[:300], is_fault), now)
        self._close_inlet(peer, now)

    def _close_inlet(self, peer: str, now: float) -> None:
        if inlet := self._inlets.pop(peer, None):
            inlet.reader.close()
            for chunk, _ in inlet.pulls:
                self._report_lost(peer, chunk, now)

    def _report_lost(self, peer: str, chunk: KvChunk | KvTrial, now: float) -> None:
        if isinstance(chunk, KvChunk):
            self._deliver(peer, chunk, now)


def _announce(peer: str, transport: KvTransport, reason: str, is_fault: bool) -> None:
    level = logging.WARNING if is_fault or transport.was_named else logging.INFO
    log.log(level, "KV for %r does not go by %s, and falls back: %s.", peer, transport.name, reason)
