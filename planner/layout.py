"""A deployment that could be started, and how long its rounds take."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from ..costs.model import StepLoad
from ..costs.remote import RemoteFfnRound
from .hardware.catalogue import Device
from .hardware.machines import Machine, Prefill, Timing
from .question import Question, Rank

# `auto` stands for identical chips in both pools, with the router choosing.
Route = Literal["local", "split", "auto", "draft", "attention"]


@dataclass(frozen=True)
class Layout:
    path: Route
    prefill: Machine
    decode: Machine | None
    draft: int = 0  # Tokens.
    micro_batches: int | None = 1  # None leaves it to the engine.
    prefill_workers: int = 1
    decode_workers: int = 0
    tbt_target: float | None = None
    free_roles: bool = False  # Then the router decides how many are in each pool.

    @property
    def moves_kv(self) -> bool:
        return self.path in ("split", "auto")

    @property
    def pools(self) -> list[tuple[Machine, int]]:
        decode = [(self.decode, self.decode_workers)] if self.decode else []
        return [(self.prefill, self.prefill_workers), *decode]

    @property
    def decoding_pool(self) -> tuple[Machine, int]:
        """The workers that hold a request's KV while it is answered."""
        return self.pools[self.moves_kv]

    def uses(self, rank: Rank) -> float | None:
        """Chips, kW, or money an hour. None if the catalogue lacks a figure."""
        total = 0.0
        for machine, workers in self.pools:
            for device, chips in machine.devices.items():
                if (each := per_chip(device, rank)) is None:
                    return None
                total += each * chips * workers
        return 1.0 if rank == "total" else total


def lone_prefill(question: Question, layout: Layout) -> Prefill:
    """Where the prefill worker has no experts, each chunk crosses the link in every layer."""
    prefill, prompt = layout.prefill, question.traffic.prompt
    alone = prefill.lone_prefill(prompt)
    if prefill.holds != "attention" or not layout.decode:
        return alone
    each = remote_ffn_round(question, prefill.timing, layout.decode.timing, alone.mean_chunk)
    seconds = ceil(prompt / alone.mean_chunk.rows) * each.seconds(1)
    return replace(alone, seconds=seconds, busy=seconds)


def per_chip(device: Device, rank: Rank) -> float | None:
    return {"kw": device.watts and device.watts / 1000, "cost": device.price}.get(rank, 1.0)


def remote_ffn_round(
    question: Question, here: Timing, there: Timing, load: StepLoad
) -> RemoteFfnRound:
    config = question.model.config
    attention, ffn = here.attention.seconds(load), there.ffn.seconds(load)
    layer_bytes = load.rows * config.ffn_row_bytes
    return RemoteFfnRound.over(question.link, attention, ffn, config.layers, layer_bytes)
