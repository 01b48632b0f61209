"""Finding the other ranks of a named group, through the router."""

import logging
import secrets
import socket
import time
from dataclasses import dataclass

import psutil

from ...bridge.links import LinkError
from ...bridge.messages.base import HEARTBEAT_SECONDS, LOOPBACK
from ...bridge.messages.membership import GroupFormed, GroupIncomplete, Hello, JoinGroup, Welcome
from ..dialer import RouterDialer, TurnedAway
from ..machine.addresses import Addresses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupSettings:
    name: str
    address: str | None  # With none, its ranks stay on loopback.
    size: int
    ranks: int  # That this command starts.
    options: dict[str, str]  # That every command must have alike.
    memory: int  # Of each of those ranks, as far as is known.


@dataclass(frozen=True)
class Meeting:
    formed: GroupFormed
    interface: str
    listener: socket.socket  # For the group's store. It is bound to the one address.


def meet(own: GroupSettings, dialer: RouterDialer, addresses: Addresses) -> Meeting:
    """Returns once every rank has been started."""
    host, interface = _own_address(own.address or LOOPBACK)
    listener = socket.socket()
    listener.bind((host, 0))
    dialer.ask(Hello(), Welcome)  # Until the router has started, its name may not resolve.
    machine = f"{socket.gethostname()} {addresses.host_facing_router()}"
    shape = own.size, own.ranks, own.options
    port, member, missing = listener.getsockname()[1], secrets.token_hex(8), 0
    request = JoinGroup(own.name, member, *shape, machine, own.memory, host, port)
    try:
        while isinstance(
            reply := dialer.ask(request, GroupFormed, GroupIncomplete), GroupIncomplete
        ):
            if reply.missing not in (0, missing):
                missing = reply.missing
                log.info("Waiting for %d more of the %d ranks of %s.", missing, own.size, own.name)
            dialer.health.say(False, time.monotonic())
            time.sleep(HEARTBEAT_SECONDS)
    except TurnedAway as reason:
        raise LinkError(str(reason)) from None
    assert isinstance(reply, GroupFormed)
    return Meeting(reply, interface, listener)


def _own_address(name: str) -> tuple[str, str]:
    """As numbers, and the network interface that has it."""
    interfaces = {
        each.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for each in [each for each in addresses if each.family == socket.AF_INET][:1]  # As gloo.
    }
    try:
        host = socket.gethostbyname(name)
        return host, interfaces[host]
    except (OSError, UnicodeError, KeyError):
        raise LinkError(
            f"no network interface here has {name} as its first address; give --group-address one "
            f"of {', '.join(interfaces)}"
        ) from None
