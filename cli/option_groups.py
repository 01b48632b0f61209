"""Options that several commands take together, and the settings that they become."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from . import options as o
from .failure import StartError
from .options import address, count, duration, file, option, size

if TYPE_CHECKING:
    from ..bridge.secret import Keys
    from ..server.learning.trainer_process import TrainerSettings
    from ..server.models.base import ModelSettings
    from ..server.router import RouterSettings
    from ..worker.tiers import TierSettings
    from .config_file import ModelEntry

_DISK_CACHE_SIZE = cast(int, "16GiB")  # As --help shows it; typer parses it.


@dataclass(frozen=True)
class BridgeOptions:
    bridge_secret: Annotated[
        str | None, option("Encrypts the bridge. Prefer the variable, or a file.")
    ] = None
    bridge_secret_file: Annotated[str | None, file("A file that holds the secret.")] = None
    drain_time: Annotated[float, duration("How long open requests get after SIGTERM.")] = 30

    def keys(self) -> "Keys | None":
        from ..bridge.secret import SHORTEST_SECRET, Keys
        from ..checkpoint.config import read_text

        secret, name = self.bridge_secret, self.bridge_secret_file
        if not (secret or name):
            return None
        try:
            secret = (secret or read_text(Path(name or "").expanduser())).strip()
        except (OSError, UnicodeError) as error:
            raise StartError(f"cannot read the bridge secret in {name} ({error})") from None
        if len(secret) < SHORTEST_SECRET:
            raise StartError(
                f"the bridge secret has fewer than {SHORTEST_SECRET} characters; "
                "make one with `openssl rand -hex 32`"
            )
        return Keys.derive(secret)


@dataclass(frozen=True)
class CacheOptions:
    host_cache: Annotated[
        int | None,
        size(
            "Each worker's host memory for evicted KV, which its ranks divide. Default: up to "
            "1GiB, or none if you set a memory budget and no disk cache."
        ),
    ] = None
    disk_cache: Annotated[
        str | None, option("Keep KV in this folder, across restarts.", metavar="FOLDER")
    ] = None
    disk_cache_size: Annotated[int, size("The size limit of --disk-cache.")] = _DISK_CACHE_SIZE
    kv_transport: Annotated[
        o.KvTransportChoice,
        option("What carries KV. auto: shm within a machine, else zmq. nixl is not encrypted."),
    ] = "auto"

    def settings(self) -> "TierSettings":
        from ..worker.tiers import TierSettings

        folder = Path(self.disk_cache).expanduser() if self.disk_cache else None
        return TierSettings(self.host_cache, folder, self.disk_cache_size)


@dataclass(frozen=True)
class PoolOptions:
    """A worker's own options, which `serve` takes for each pool: --memory, --decode-memory."""

    device: Annotated[
        str,
        option(
            "auto, cpu, mps or cuda:N. A list has a worker, or a rank, on each.",
            parser=o.parse_devices,
            metavar="DEVICES",
        ),
    ] = "auto"
    memory: Annotated[
        int | None, size("A worker's budget, such as 4GiB. Default: from free memory.")
    ] = None
    precision: Annotated[o.PrecisionChoice, option("auto is the router's --precision.")] = "auto"
    kv_precision: Annotated[o.KvPrecisionChoice, option("auto is the router's --kv-precision.")] = (
        "auto"
    )
    block_size: Annotated[
        int | None,
        option(
            "Tokens in a block of KV. Default: 32 on a CPU, 64 on a GPU.",
            parser=o.parse_block_size,
            metavar="N",
        ),
    ] = None
    tensor_parallel: Annotated[int, count("Ranks in a worker that divide each layer.", 1, 64)] = 1
    pipeline_parallel: Annotated[
        int, count("Stages in a worker, which each hold some of the layers.", 1, 64)
    ] = 1

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


@dataclass(frozen=True)
class PrefillPoolOptions(PoolOptions):
    context_parallel: Annotated[
        int, count("Ranks in a prefill worker, which divide each prompt.", 1, 64)
    ] = 1

    @property
    def ranks(self) -> int:
        if self.context_parallel > 1 and super().ranks > 1:
            other = "tensor" if self.tensor_parallel > 1 else "pipeline"
            raise StartError(
                f"a worker is {other}-parallel or context-parallel; leave one of them at 1"
            )
        return super().ranks * self.context_parallel


@dataclass(frozen=True)
class WorkerOptions(PrefillPoolOptions):
    """For a worker that is started by hand."""

    router: Annotated[str, address("The router's --bridge.")] = o.DEFAULT_BRIDGE
    worker_model: Annotated[
        str | None,
        option(
            "Which of the router's models it serves. Default: the first.",
            flag="model",
            envvar="TWINPOOL_WORKER_MODEL",
            metavar="NAME",
        ),
    ] = None
    threads: Annotated[
        int | None,
        option(
            "A count, or a share of the usable cores, such as 50%. Default: all.",
            parser=o.parse_threads,
            metavar="N",
        ),
    ] = None
    lend_folder: Annotated[
        str | None,
        option("Lend idle cores to a worker of the other pool that names it.", metavar="FOLDER"),
    ] = None
    bridge_port: Annotated[
        int | None, count("The port that other workers dial. Default: any.", 1, 65535)
    ] = None
    bridge_host: Annotated[
        str | None, option("The address to listen on. Default: the advertised one.", metavar="HOST")
    ] = None
    advertise: Annotated[
        str | None, option("The host that other workers dial. Default: ours.", metavar="HOST")
    ] = None
    group: Annotated[
        str | None,
        option(
            "Start one rank for each device, and find the worker's others by this name.",
            metavar="NAME",
        ),
    ] = None
    group_address: Annotated[
        str | None,
        option(
            "This machine's address on a private network, for a --group that spans machines. "
            "Traffic between ranks is not encrypted.",
            metavar="HOST",
        ),
    ] = None
    health_file: Annotated[str | None, file("Keep `joined` or `waiting` in this file.")] = None


@dataclass(frozen=True)
class RouterOptions:
    """What `serve` and `router` share."""

    model: Annotated[
        str | None,
        typer.Argument(
            envvar="TWINPOOL_MODEL",
            show_envvar=False,
            help=f"A hub name, a folder, a GGUF file, or a hub's GGUF as REPO:QUANT. "
            f"Default: {o.DEFAULT_MODEL}.",
        ),
    ] = None
    config: Annotated[str | None, file("Any of these options, and several models, in TOML.")] = None
    embedding_model: Annotated[
        str | None, option("Also serve this one, at /v1/embeddings.", metavar="MODEL")
    ] = None
    rerank_model: Annotated[
        str | None, option("Also serve this one, at /v1/rerank.", metavar="MODEL")
    ] = None
    draft_model: Annotated[
        str | None,
        option(
            "A small model with the same vocabulary, ngram (past text alone) or none. "
            "Default: SmolLM2-135M-Instruct for the default model, else ngram.",
            metavar="MODEL",
        ),
    ] = None
    learn_drafter: Annotated[
        bool, option("Train the draft model on the answers, while the pools are idle.")
    ] = False
    learn_device: Annotated[
        str | None,
        option(
            "Train it on this device, even while they are busy: cpu, mps or cuda:N.",
            parser=o.parse_device,
            metavar="DEVICE",
        ),
    ] = None
    path: Annotated[o.PathChoice, option("The path of requests that do not name one.")] = "auto"
    host: Annotated[str, option("The address that HTTP listens on.", metavar="HOST")] = "127.0.0.1"
    port: Annotated[int, count("The port that HTTP listens on.", 0, 65535)] = 8000
    api_key: Annotated[str | None, option("Require this bearer token.")] = None
    served_model_name: Annotated[
        str | None, option("What clients call the model. Default: MODEL.", metavar="NAME")
    ] = None
    chat_template: Annotated[str | None, file("A Jinja template, in place of the model's.")] = None
    tool_call_parser: Annotated[
        o.ToolCallParserChoice,
        option("The model's format of tool calls. auto: what its template shows.", metavar="NAME"),
    ] = "auto"
    cors_origins: Annotated[
        str,
        option("Web pages that may call the API, with commas between, or *.", metavar="ORIGINS"),
    ] = ""
    no_prefix_cache: Annotated[bool, option("Disable prefix caching.")] = False
    model_impl: Annotated[
        o.ModelImplChoice, option("transformers runs even a native family in its modules.")
    ] = "auto"
    precision: Annotated[
        o.PrecisionChoice, option("auto: int8 on CPUs or for a quantised model, else bfloat16.")
    ] = "auto"
    kv_precision: Annotated[
        o.KvPrecisionChoice, option("int8 halves the KV cache. auto keeps it in floats.")
    ] = "auto"
    max_context: Annotated[
        int | None, count("Tokens of prompt and answer. Default: the most that fit.", 2)
    ] = None
    clamp_max_tokens: Annotated[
        bool, option("Shorten an answer that might not fit the context, instead of a 400.")
    ] = False
    max_queue_time: Annotated[float, duration("A request that would queue longer gets 429.")] = 600
    tbt_target: Annotated[
        float | None,
        option(
            "The longest that a decode step is planned to take, such as 80ms. "
            "Default: 100ms, or a little over a plain step if that is longer.",
            parser=o.parse_step_time,
            metavar="TIME",
        ),
    ] = None
    ttft_limit: Annotated[float, duration("For goodput: the longest wait for a first token.")] = 5
    tbt_limit: Annotated[float, duration("For goodput: the longest gap in an answer.")] = 0.5
    no_overlap: Annotated[bool, option("Run the pools in lock-step, not at once.")] = False
    draft_tokens: Annotated[int | None, count("Pin the length of drafts.", 0, 16)] = None
    draft_branches: Annotated[
        int | None, count("Draft ahead for the N likeliest corrections to a draft.", 0, 16)
    ] = None
    micro_batches: Annotated[int | None, count("Pin the number of micro-batches.", 1, 64)] = None
    trace: Annotated[str | None, file("Write a Perfetto timeline of the workers.")] = None
    quiet: Annotated[bool, option("Log only requests with a warning or a 5xx error.")] = False

    def settings(self, joining: BridgeOptions, models: "list[ModelEntry]") -> "RouterSettings":
        from ..server.router import RouterSettings

        return RouterSettings(
            models=[o.group_of(RouterOptions, x.values)._model_settings(x) for x in models],
            api_key=self.api_key,
            cors_origins=[each.rstrip("/") for each in self.cors_origins.replace(",", " ").split()],
            trace=self.trace,
            quiet=self.quiet,
            keys=joining.keys(),
            drain_seconds=joining.drain_time,
        )

    def _model_settings(self, entry: "ModelEntry") -> "ModelSettings":
        from ..bridge.messages.membership import Tuning
        from ..server.models.base import ModelSettings
        from ..server.monitoring.metrics import LatencyLimits

        model = entry.values["model"]
        return ModelSettings(
            model=model,
            served_name=entry.names[0],
            aliases=entry.aliases,
            task=entry.task,
            in_transformers=self.model_impl == "transformers",
            draft_model=self.draft_model or o.default_drafter(model),
            path=None if self.path == "auto" else self.path,
            precision=None if self.precision == "auto" else self.precision,
            kv_precision=None if self.kv_precision == "auto" else self.kv_precision,
            max_context=self.max_context,
            clamps_max_tokens=self.clamp_max_tokens,
            max_queue_seconds=self.max_queue_time,
            chat_template=self.chat_template,
            tool_call_parser=None if self.tool_call_parser == "auto" else self.tool_call_parser,
            prefix_cache=not self.no_prefix_cache,
            tuning=Tuning(
                tbt_target=self.tbt_target,
                overlap=not self.no_overlap,
                draft_tokens=self.draft_tokens,
                draft_branches=self.draft_branches,
                micro_batches=self.micro_batches,
            ),
            limits=LatencyLimits(self.ttft_limit, self.tbt_limit),
            trainer=self._trainer(),
        )

    def _trainer(self) -> "TrainerSettings | None":
        from ..server.learning.trainer_process import TrainerSettings
        from .trainer import start

        if not self.learn_drafter:
            if self.learn_device:
                raise StartError("--learn-device is for --learn-drafter; give that too")
            return None
        return TrainerSettings(partial(start, self.learn_device or "cpu"), bool(self.learn_device))
