"""Giving an engine its lower tiers of KV: host memory, and a folder."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..checkpoint.config import ModelConfig
from ..engine.loop import Engine
from ..engine.offload import Offload
from ..kvcache.disk import Disk, SplittingDisk
from ..kvcache.events import KvEvents
from ..kvcache.layout import block_bytes
from ..kvcache.tiers import HostMemory, Tiers
from .budget import BudgetError


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int | None = 0  # None leaves it to what memory there is to spare.
    disk: Path | None = None
    disk_bytes: int = 0


def add_tiers(engine: Engine, host_bytes: int, settings: TierSettings, maker: str) -> None:
    """The KV groups divide the host's memory as they do the device's."""
    caches, pools = engine.backend.caches, engine.scheduler.kv.pools
    held = sum(pool.total * block_bytes(cache) for cache, pool in zip(caches, pools, strict=True))
    slots = [pool.total * host_bytes // held for pool in pools]
    if not (all(slots) or settings.disk):
        return
    tiers: list[Tiers] = []
    for group, (cache, pool, count) in enumerate(zip(caches, pools, slots, strict=True)):
        memory, events = np.empty((count, block_bytes(cache)), np.uint8), pool.index.events
        host = HostMemory(memory, events) if count else None
        disk = _disk(settings, maker, engine.config, group, events)
        tiers.append(Tiers(cache, pool, host, disk, time.monotonic))
    engine.offload = Offload(engine.scheduler, tiers)


def _disk(
    settings: TierSettings, maker: str, config: ModelConfig, group: int, events: KvEvents
) -> Disk | None:
    if not settings.disk:
        return None
    try:
        whole = Disk(settings.disk, settings.disk_bytes, maker, events)
        if len(config.kv_groups) == 1:
            return whole
        return SplittingDisk(whole, config.kv_groups[group].layers, config.layers, events)
    except OSError as error:
        message = f"cannot use {settings.disk} ({error.strerror}); give --disk-cache another folder"
        raise BudgetError(message) from None
