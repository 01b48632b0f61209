"""Options that several commands take together, and the settings that they become."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from . import options as o
from .failure import StartError

if TYPE_CHECKING:
    from ..bridge.secret import Keys
    from ..server.router import RouterSettings
    from ..worker.loading import TierSettings

_DISK_CACHE_SIZE = cast(int, "16GiB")  # As --help shows it; typer parses it.


@dataclass(frozen=True)
class BridgeOptions:
    bridge_secret: o.BridgeSecret = None
    bridge_secret_file: o.BridgeSecretFile = None
    drain_time: o.DrainTime = 30

    def keys(self) -> "Keys | None":
        from ..bridge.secret import SHORTEST_SECRET, Keys
        from ..checkpoint.files import read_text

        secret, file = self.bridge_secret, self.bridge_secret_file
        if not (secret or file):
            return None
        try:
            secret = (secret or read_text(Path(file or "").expanduser())).strip()
        except (OSError, UnicodeError) as error:
            raise StartError(f"cannot read the bridge secret in {file} ({error})") from None
        if len(secret) < SHORTEST_SECRET:
            raise StartError(
                f"the bridge secret has fewer than {SHORTEST_SECRET} characters; "
                "make one with `openssl rand -hex 32`"
            )
        return Keys.derive(secret)


@dataclass(frozen=True)
class CacheOptions:
    host_cache: o.HostCache = None
    disk_cache: o.DiskCache = None
    disk_cache_size: o.DiskCacheSize = _DISK_CACHE_SIZE

    def settings(self) -> "TierSettings":
        from ..worker.loading import TierSettings

        folder = Path(self.disk_cache).expanduser() if self.disk_cache else None
        return TierSettings(self.host_cache, folder, self.disk_cache_size)


@dataclass(frozen=True)
class RouterOptions:
    """What `serve` and `router` share."""

    model: o.Model = None
    draft_model: o.DraftModel = None
    path: o.Path = "auto"
    host: o.Host = "127.0.0.1"
    port: o.Port = 8000
    api_key: o.ApiKey = None
    served_model_name: o.ServedModelName = None
    chat_template: o.ChatTemplate = None
    cors_origins: o.CorsOrigins = ""
    no_prefix_cache: o.NoPrefixCache = False
    precision: o.Precision = "auto"
    max_context: o.MaxContext = None
    max_queue_time: o.MaxQueueTime = 600
    tbt_target: o.TbtTarget = None
    ttft_limit: o.TtftLimit = 5
    tbt_limit: o.TbtLimit = 0.5
    no_overlap: o.NoOverlap = False
    draft_tokens: o.DraftTokens = None
    draft_branches: o.DraftBranches = None
    micro_batches: o.MicroBatches = None
    trace: o.Trace = None
    quiet: o.Quiet = False

    def settings(self, joining: BridgeOptions) -> "RouterSettings":
        from ..bridge.messages import Tuning
        from ..server.monitoring.metrics import LatencyLimits
        from ..server.router import RouterSettings

        model = self.model or o.DEFAULT_MODEL
        default_drafter = o.DEFAULT_DRAFTER if model == o.DEFAULT_MODEL else "ngram"
        return RouterSettings(
            model=model,
            draft_model=self.draft_model or default_drafter,
            path=None if self.path == "auto" else self.path,
            precision=None if self.precision == "auto" else self.precision,
            max_context=self.max_context,
            max_queue_seconds=self.max_queue_time,
            api_key=self.api_key,
            served_name=self.served_model_name or model,
            chat_template=self.chat_template,
            cors_origins=[each.rstrip("/") for each in self.cors_origins.replace(",", " ").split()],
            prefix_cache=not self.no_prefix_cache,
            tuning=Tuning(
                tbt_target=self.tbt_target,
                overlap=not self.no_overlap,
                draft_tokens=self.draft_tokens,
                draft_branches=self.draft_branches,
                micro_batches=self.micro_batches,
            ),
            trace=self.trace,
            quiet=self.quiet,
            limits=LatencyLimits(self.ttft_limit, self.tbt_limit),
            keys=joining.keys(),
            drain_seconds=joining.drain_time,
        )
