"""What a plan must serve, and with what. Times are in seconds, and sizes in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ..bench.load import Workload
from ..bridge.messages.base import KvTransportName
from ..costs.remote import Link
from .hardware.catalogue import Device
from .models import PlannedModel

PlannedPrecision = Literal["bfloat16", "int8", "int6", "int4", "fp8", "fp4"]
Rank = Literal["chip", "kw", "cost", "total"]


@dataclass(frozen=True)
class Traffic:
    """With neither `rate` nor `users`, as much as the devices can serve."""

    prompt: int  # Tokens; a trace's mean.
    output: int
    rate: float | None = None  # Requests a second.
    users: int | None = None
    load: Workload | None = None  # The very requests, as `bench` would send them.

    @property
    def is_given(self) -> bool:
        return bool(self.rate or self.users)

    @property
    def context(self) -> int:
        """While it decodes, on average."""
        return self.prompt + self.output // 2

    @property
    def longest(self) -> int:
        lengths = (int(r.prompt) + r.output_tokens for r in self.load.requests) if self.load else ()
        return max(lengths, default=self.prompt + self.output)


@dataclass(frozen=True)
class Question:
    model: PlannedModel
    drafter: PlannedModel | None
    acceptance: float  # Of a draft token, if those before it hold.
    traffic: Traffic
    ttft_limit: float
    tbt_limit: float  # On every gap.
    offer: Mapping[Device, int]
    link: Link  # Between a worker of each pool.
    chip_link: Link  # Within a worker, where the catalogue is silent.
    step_overhead: float  # The engine's own, between two steps.
    precision: PlannedPrecision
    rank: Rank
    kv_transport: KvTransportName = "auto"
    measured_kv_bandwidth: float | None = None  # Of the transport that a deployment has.

    @property
    def unit(self) -> Rank:
        """Every plan that serves given traffic has the same total, so the fewest chips win."""
        return "chip" if self.rank == "total" and self.traffic.is_given else self.rank
