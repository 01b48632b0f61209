"""Reaching the router, before a worker has joined it."""

import logging
import secrets
import time
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from ..bridge.channel import Broken, NoHandshake, WrongVersion
from ..bridge.links import LinkError, Links
from ..bridge.messages.attempts import Peer
from ..bridge.messages.base import HEARTBEAT_SECONDS, Message
from ..bridge.messages.membership import Refused
from ..bridge.secret import Keys
from .machine.health import HealthFile
from .worker import ROUTER

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Message)

# A proxy with no router behind it yet also fails the handshake, so one failure proves nothing.
_FAILED_HANDSHAKES = 12


class TurnedAway(Exception):
    """The router will not have this worker. The message says why."""


@dataclass
class RouterDialer:
    """Makes links to the router, each under a new identity."""

    command: str  # That started this worker. Its identity begins with this.
    address: str
    keys: Keys | None
    health: HealthFile
    _complaint: str = ""

    def router(self) -> Links:
        links = Links(f"{self.command}-{secrets.token_hex(4)}", self.keys)
        links.dial(Peer(ROUTER, self.address))
        return links

    def ask(self, question: Message, *answers: type[T]) -> T:
        """However long the router takes to come."""
        failed_handshakes = 0
        while True:
            with closing(self.router()) as links:
                links.send(ROUTER, question, time.monotonic())
                while not (replies := list(links.receive(time.monotonic()))):
                    links.poller.poll(int(1000 * HEARTBEAT_SECONDS))
            _, reply = replies[0]
            if isinstance(reply, answers):
                return reply
            stop_if_refused(reply)
            failed_handshakes = failed_handshakes + 1 if isinstance(reply, NoHandshake) else 0
            if failed_handshakes == _FAILED_HANDSHAKES:
                raise LinkError(f"cannot join the router: {reply}")
            self.failed(reply, after_joining=False)

    def failed(self, reason: Message | Broken, after_joining: bool) -> None:
        if after_joining or str(reason) != self._complaint:
            what = "Lost" if after_joining else "Waiting for"
            log.warning("%s the router at %s: %s.", what, self.address, reason)
        self._complaint = str(reason)
        self.health.say(False, time.monotonic())
        if not after_joining:
            time.sleep(HEARTBEAT_SECONDS)


def stop_if_refused(reply: Message | Broken) -> None:
    if isinstance(reply, WrongVersion):
        raise LinkError(f"cannot join the router: {reply}; install the same twinpool on both")
    if isinstance(reply, Refused):
        raise (TurnedAway if reply.is_of_files else LinkError)(reply.reason)
