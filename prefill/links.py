"""A prefill worker's links to the decode workers: whether each works, and how fast. No I/O."""

from collections import deque
from dataclasses import dataclass, field, replace

from ..bridge.kv.links import KvLinks
from ..bridge.messages.attempts import Peer, Ping, Pong
from ..bridge.messages.membership import LinkState
from ..bridge.transport import Transport

_PING_SECONDS = 1.0
# Large messages measure a link as they cross. One that carries none gets ballast.
_BALLAST_SECONDS = 60.0
_BALLAST = [bytes(512 << 10)] * 4


@dataclass
class _PeerLink:
    peer: Peer
    reachable: bool = True
    round_trips: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    ping_at: float = 0.0
    ballast_at: float = 0.0
    bandwidth: float | None = None


class LinkMonitor:
    def __init__(self, transport: Transport, kv_links: KvLinks) -> None:
        self._transport, self._kv_links = transport, kv_links
        self._known: dict[str, _PeerLink] = {}

    def ffn_workers(self) -> list[Peer]:
        return [n.peer for n in self._known.values() if n.reachable and n.peer.shards[1]]

    def meet(self, peers: list[Peer]) -> None:
        self._known = {
            peer.id: replace(self._known.get(peer.id) or _PeerLink(peer), peer=peer)
            for peer in peers
        }

    def hear(self, peer: str, pong: Pong, now: float) -> None:
        if link := self._known.get(peer):
            link.reachable = True
            link.round_trips.append(max(0.0, now - pong.sent_at))
            if link.bandwidth:  # Not sooner, or its trial would slow the ballast.
                self._kv_links.open(peer, now)
            if now >= link.ballast_at and self._transport.has_room(peer):
                link.ballast_at = now + _BALLAST_SECONDS
                for padding in _BALLAST:
                    self._transport.send(peer, Ping(None, padding), now)

    def lose(self, peer: str) -> None:
        if link := self._known.get(peer):
            link.reachable, link.ballast_at = False, 0.0

    def tick(self, now: float) -> None:
        for id, link in self._known.items():
            if (bandwidth := self._transport.bandwidth(id)) and bandwidth != link.bandwidth:
                link.bandwidth, link.ballast_at = bandwidth, now + _BALLAST_SECONDS
            if now >= link.ping_at:
                link.ping_at = now + _PING_SECONDS
                self._transport.dial(link.peer)
                self._transport.send(id, Ping(now), now)

    def report(self) -> dict[str, LinkState]:
        """The quickest recent round trip, since the others waited behind KV."""
        return {
            id: LinkState(
                n.reachable,
                min(n.round_trips, default=None),
                n.bandwidth,
                *self._kv_links.transport_to(id),
            )
            for id, n in self._known.items()
        }
