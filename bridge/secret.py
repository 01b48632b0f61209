"""One shared secret becomes the CURVE keys of every link that may leave the machine."""

import hashlib
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85

SHORTEST_SECRET = 16
VARIABLE = "TWINPOOL_BRIDGE_SECRET"


@dataclass(frozen=True)
class Keys:
    listener: bytes = field(repr=False)
    caller: bytes = field(repr=False)

    @classmethod
    def derive(cls, secret: str) -> "Keys":
        # Slow on purpose: a recorded handshake lets anyone test guesses at leisure.
        stretched = hashlib.pbkdf2_hmac(
            "sha512", secret.encode(errors="surrogateescape"), b"twinpool bridge 1", 100_000
        )
        return cls(z85.encode(stretched[:32]), z85.encode(stretched[32:]))

    def secure_listener(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_server = True
        socket.curve_secretkey = self.listener

    def secure_caller(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_serverkey = zmq.curve_public(self.listener)
        socket.curve_publickey = zmq.curve_public(self.caller)
        socket.curve_secretkey = self.caller

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's authenticator asks this. Without one, CURVE lets any caller's key in."""
        return key == zmq.curve_public(self.caller)


def stays_on_this_machine(address: str) -> bool:
    if address.startswith("ipc://"):
        return True
    try:
        host = urlsplit(address).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
