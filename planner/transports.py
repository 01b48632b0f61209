"""The KV transport that a layout's workers would agree on, and how fast it is."""

from ..bridge.messages.base import KvTransportName
from .layout import Layout
from .question import Question

# Bytes a second between two workers, from "Moving KV" in docs/performance.md. Each end works on one
# thread, so a larger machine is little faster. ZeroMQ's is with a bridge secret.
_RATES: dict[KvTransportName, float] = {"shm": 3.7e9, "nixl": 3.0e9, "zmq": 1.0e9}
_CARDS_IN_A_MACHINE = 8


def kv_transport(question: Question, layout: Layout) -> KvTransportName | None:
    """None if no KV moves, or if twinpool has no back end for one of the pools."""
    first, *others = {device for machine, _ in layout.pools for device in machine.devices}
    if not (layout.moves_kv and all(device.back_end for device in (first, *others))):
        return None
    if question.kv_transport in ("zmq", "nixl"):
        return question.kv_transport
    cards = layout.uses("chip") if not others and first.back_end == "cuda" else None
    are_apart = question.link.bandwidth < _RATES["shm"]  # Or nobody would have given that link.
    return "shm" if cards and cards <= _CARDS_IN_A_MACHINE and not are_apart else "zmq"


def kv_bandwidth(question: Question, layout: Layout) -> float:
    link, name = question.link.bandwidth, kv_transport(question, layout)
    return question.measured_kv_bandwidth or (min(link, _RATES[name]) if name else link)
