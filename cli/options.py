"""The options that commands share. Each is also an environment variable: TWINPOOL_API_KEY."""

import inspect
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BRIDGE = "tcp://127.0.0.1:8100"
DEFAULT_URL = "http://127.0.0.1:8000"

PathChoice = Literal["auto", "split", "draft", "attention", "local"]
PrecisionChoice = Literal["auto", "int8", "bfloat16", "float32"]


def option(name: str, help: str, variable: str = "", **settings: Any) -> Any:
    variable = f"TWINPOOL_{(variable or name).upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, show_envvar=False, **settings)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a group of options as a dataclass. typer sees each of its fields."""
    given = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in given.items() if is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    parameters = [p for name in given for p in fields.get(name, {name: given[name]}).values()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b?)\s*", str(text).lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 4GiB or 500MB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def parse_duration(text: str) -> float:
    """In seconds."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(us|µs|ms|s|)\s*", str(text).lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a duration, such as 100ms or 2s")
    return float(match[1]) / {"us": 1e6, "µs": 1e6, "ms": 1e3}.get(match[2], 1)


def _parse_step_time(text: str) -> float:
    if (seconds := parse_duration(text)) > 10:
        raise typer.BadParameter(f"{text} is {seconds:g} seconds; write milliseconds as 100ms")
    return seconds


def parse_address(text: str) -> str:
    try:
        parts = urlsplit(text)
        if (parts.scheme == "tcp" and parts.hostname and parts.port) or text.startswith("ipc://"):
            return text
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not an address, such as {DEFAULT_BRIDGE}")


def parse_devices(text: str) -> str:
    """Normalises a list: `CUDA cpu` becomes `cuda:0,cpu`."""
    devices = [{"cuda": "cuda:0"}.get(d, d) for d in str(text).lower().replace(",", " ").split()]
    if not devices or not all(re.fullmatch("auto|cpu|mps|cuda:[0-9]+", d) for d in devices):
        raise typer.BadParameter(f"{text!r} is not auto, cpu, mps or cuda:N, or a list of those")
    return ",".join(devices)


def _parse_block_size(text: str) -> int:
    if str(text) not in ("32", "64", "128", "256"):
        raise typer.BadParameter(f"{text!r} is not 32, 64, 128 or 256")
    return int(text)


def _parse_threads(text: str) -> int:
    from ..worker.host import usable_cores

    if not (match := re.fullmatch(r"\s*([1-9][0-9]{0,2})\s*(%?)\s*", str(text))):
        raise typer.BadParameter(f"{text!r} is not a count, such as 4, or a share, such as 50%")
    return max(1, len(usable_cores()) * int(match[1]) // 100) if match[2] else int(match[1])


def duration(name: str, help: str, variable: str = "", metavar: str = "TIME") -> Any:
    return option(name, help, variable, parser=parse_duration, metavar=metavar)


def _size(name: str, help: str) -> Any:
    return option(name, help, parser=parse_size, metavar="SIZE")


def _address(name: str, help: str) -> Any:
    return option(name, help, parser=parse_address, metavar="tcp://HOST:PORT")


def _devices(pool: str) -> Any:
    help = "auto, cpu, mps or cuda:N. A list has a worker, or a rank, on each."
    return option(f"{pool}-device", help, parser=parse_devices, metavar="DEVICES")


def _block_size(name: str) -> Any:
    help = "Tokens in a block of KV. Default: 32 on a CPU, 64 on a GPU."
    return option(name, help, parser=_parse_block_size, metavar="N")


def _ranks(name: str, what: str) -> Any:
    return option(name, f"Ranks in a worker, which divide {what}.", min=1, max=64, metavar="N")


def _memory(name: str, whose: str) -> Any:
    return _size(name, f"Budget of {whose}, such as 4GiB. Default: from free memory.")


Model = Annotated[
    str | None,
    typer.Argument(
        envvar="TWINPOOL_MODEL",
        show_envvar=False,
        help=f"A hub name or a folder. Default: {DEFAULT_MODEL}.",
    ),
]
DraftModel = Annotated[
    str | None,
    option(
        "draft-model",
        "A small model with the same vocabulary, ngram or none. "
        "Default: SmolLM2-135M-Instruct for the default model, else ngram.",
        metavar="MODEL",
    ),
]
Path = Annotated[PathChoice, option("path", "The path of requests that do not name one.")]
Host = Annotated[str, option("host", "The address that HTTP listens on.")]
Port = Annotated[int, option("port", "The port that HTTP listens on.", min=0, max=65535)]
ApiKey = Annotated[str | None, option("api-key", "Require this bearer token.")]
ServedModelName = Annotated[
    str | None,
    option("served-model-name", "What clients call the model. Default: MODEL.", metavar="NAME"),
]
ChatTemplate = Annotated[
    str | None,
    option("chat-template", "A Jinja template, in place of the model's.", metavar="FILE"),
]
CorsOrigins = Annotated[
    str,
    option(
        "cors-origins",
        "Web pages that may call the API, with commas between, or *.",
        metavar="ORIGINS",
        show_default=False,
    ),
]
NoPrefixCache = Annotated[bool, option("no-prefix-cache", "Let no request use another's KV.")]
Quiet = Annotated[bool, option("quiet", "Log no line for each request.")]
Url = Annotated[str, option("url", "The server.")]
ClientKey = Annotated[str | None, option("api-key", "The server's bearer token.")]
Precision = Annotated[
    PrecisionChoice, option("precision", "auto is int8 on a CPU, bfloat16 on a GPU.")
]
MaxContext = Annotated[
    int | None,
    option("max-context", "Tokens of prompt and answer. Default: the most that fit.", min=2),
]
Bridge = Annotated[str, _address("bridge", "Where workers join.")]

ServeBridge = Annotated[str | None, _address("bridge", "Let workers of other machines join here.")]
ServeBridgePort = Annotated[
    int | None,
    option("bridge-port", "With --bridge: the first decode worker's port.", min=1, max=65000),
]
BridgeSecret = Annotated[
    str | None, option("bridge-secret", "Encrypts the bridge. Prefer the variable, or a file.")
]
BridgeSecretFile = Annotated[
    str | None, option("bridge-secret-file", "A file that holds the secret.", metavar="FILE")
]
DrainTime = Annotated[float, duration("drain-time", "For open requests, after SIGTERM.")]
HostCache = Annotated[
    int | None,
    _size(
        "host-cache",
        "Each worker's memory for evicted KV. Default: up to 1GiB, or none beside a given budget.",
    ),
]
DiskCache = Annotated[
    str | None, option("disk-cache", "Keep KV in this folder, across restarts.", metavar="FOLDER")
]
DiskCacheSize = Annotated[int, _size("disk-cache-size", "The folder's limit.")]

TbtTarget = Annotated[
    float | None,
    option(
        "tbt-target",
        "The longest that a decode step is planned to take, such as 80ms. "
        "Default: 100ms, or a little over a plain step if that is longer.",
        parser=_parse_step_time,
        metavar="TIME",
    ),
]
MaxQueueTime = Annotated[
    float, duration("max-queue-time", "A request that would wait longer behind others gets 429.")
]
TtftLimit = Annotated[
    float, duration("ttft-limit", "For goodput: the longest wait for a first token.")
]
TbtLimit = Annotated[float, duration("tbt-limit", "For goodput: the longest gap in an answer.")]
NoOverlap = Annotated[bool, option("no-overlap", "Let the pools take turns, in lock-step.")]
NoLend = Annotated[bool, option("no-lend", "Keep each pool to its own cores.")]
LendFolder = Annotated[
    str | None,
    option(
        "lend-folder",
        "Lend idle cores to a worker of the other pool that names this folder too.",
        metavar="FOLDER",
    ),
]
RequireGpu = Annotated[bool, option("require-gpu", "Stop if the device auto finds no GPU.")]
DraftTokens = Annotated[
    int | None, option("draft-tokens", "Pin the length of drafts.", min=0, max=16)
]
DraftBranches = Annotated[
    int | None,
    option("draft-branches", "Pin the corrections that are drafted ahead for.", min=0, max=16),
]
MicroBatches = Annotated[
    int | None, option("micro-batches", "Pin the groups that take turns.", min=1, max=64)
]
Trace = Annotated[
    str | None, option("trace", "Write a Perfetto timeline of the workers.", metavar="FILE")
]

PrefillWorkers = Annotated[
    int | None, option("prefill-workers", "Default: one for each device.", min=1, max=64)
]
DecodeWorkers = Annotated[
    int | None, option("decode-workers", "Default: one for each device.", min=0, max=64)
]
PrefillDevice = Annotated[str, _devices("prefill")]
DecodeDevice = Annotated[str, _devices("decode")]
PrefillPrecision = Annotated[PrecisionChoice, option("prefill-precision", "Default: --precision.")]
DecodePrecision = Annotated[PrecisionChoice, option("decode-precision", "Default: --precision.")]
PrefillBlockSize = Annotated[int | None, _block_size("prefill-block-size")]
DecodeBlockSize = Annotated[int | None, _block_size("decode-block-size")]
PrefillMemory = Annotated[int | None, _memory("prefill-memory", "each prefill worker")]
DecodeMemory = Annotated[int | None, _memory("decode-memory", "each decode worker")]

PrefillTensorParallel = Annotated[int, _ranks("prefill-tensor-parallel", "the model")]
DecodeTensorParallel = Annotated[int, _ranks("decode-tensor-parallel", "the model")]
PrefillContextParallel = Annotated[int, _ranks("prefill-context-parallel", "each prompt")]
TensorParallel = Annotated[int, _ranks("tensor-parallel", "the model")]
ContextParallel = Annotated[int, _ranks("context-parallel", "each prompt; for prefill")]

Router = Annotated[str, _address("router", "The router's --bridge.")]
Device = Annotated[
    str,
    option(
        "device",
        "auto, cpu, mps or cuda:N; a list, for ranks.",
        parser=parse_devices,
        metavar="DEVICE",
    ),
]
WorkerPrecision = Annotated[PrecisionChoice, option("precision", "Default: the router's.")]
BlockSize = Annotated[int | None, _block_size("block-size")]
Memory = Annotated[int | None, _memory("memory", "this worker")]
Threads = Annotated[
    int | None,
    option(
        "threads",
        "A count, or a share of the usable cores, such as 50%. Default: all.",
        parser=_parse_threads,
        metavar="N",
    ),
]
HealthFile = Annotated[
    str | None, option("health-file", "Keep `joined` or `waiting` in this file.", metavar="FILE")
]
BridgePort = Annotated[
    int | None,
    option("bridge-port", "The port that other workers dial. Default: any.", min=1, max=65535),
]
BridgeHost = Annotated[
    str | None,
    option("bridge-host", "The address to listen on. Default: the advertised one.", metavar="HOST"),
]
Advertise = Annotated[
    str | None,
    option("advertise", "The host that other workers dial. Default: ours.", metavar="HOST"),
]
# How `serve` tells its own workers their share of the machine. Not public.
Share = Annotated[str | None, typer.Option("--share", hidden=True)]
