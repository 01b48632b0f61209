"""The options that commands share. Each is also an environment variable: TWINPOOL_API_KEY."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BRIDGE = "tcp://127.0.0.1:8100"


PathChoice = Literal["auto", "split", "draft", "local"]
PrecisionChoice = Literal["int8", "bfloat16", "float32"]
DeviceChoice = Literal["auto", "cpu"]


def option(name: str, help: str, **settings: Any) -> Any:
    variable = f"TWINPOOL_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, show_envvar=False, **settings)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b?)\s*", str(text).lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 4GiB or 500MB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def parse_duration(text: str) -> float:
    """In seconds."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|)\s*", str(text).lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a duration, such as 100ms or 2s")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def parse_address(text: str) -> str:
    try:
        parts = urlsplit(text)
        if (parts.scheme == "tcp" and parts.hostname and parts.port) or text.startswith("ipc://"):
            return text
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not an address, such as {DEFAULT_BRIDGE}")


def _memory(name: str, whose: str) -> Any:
    help = f"Budget of {whose}, such as 4GiB. Default: from free memory."
    return option(name, help, parser=parse_size, metavar="SIZE")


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
Precision = Annotated[PrecisionChoice, option("precision", "int8 runs on the tuned kernels.")]
MaxContext = Annotated[
    int | None,
    option("max-context", "Tokens of prompt and answer. Default: the most that fit.", min=2),
]
Bridge = Annotated[
    str, option("bridge", "Where workers join.", parser=parse_address, metavar="tcp://HOST:PORT")
]

PrefillWorkers = Annotated[int, option("prefill-workers", "Workers in the pool.", min=1, max=64)]
DecodeWorkers = Annotated[int, option("decode-workers", "Workers in the pool.", min=0, max=64)]
PrefillDevice = Annotated[DeviceChoice, option("prefill-device", "What the pool computes on.")]
DecodeDevice = Annotated[DeviceChoice, option("decode-device", "What the pool computes on.")]
PrefillMemory = Annotated[int | None, _memory("prefill-memory", "each prefill worker")]
DecodeMemory = Annotated[int | None, _memory("decode-memory", "each decode worker")]

Router = Annotated[
    str, option("router", "The router's --bridge.", parser=parse_address, metavar="tcp://HOST:PORT")
]
Device = Annotated[DeviceChoice, option("device", "What this worker computes on.")]
Memory = Annotated[int | None, _memory("memory", "this worker")]
Threads = Annotated[
    int | None, option("threads", "Default: one for each usable core.", min=1, max=1024)
]
BridgePort = Annotated[
    int | None,
    option("bridge-port", "The port that other workers dial. Default: any.", min=1, max=65535),
]
Advertise = Annotated[
    str | None,
    option("advertise", "The host that other workers dial. Default: ours.", metavar="HOST"),
]
# How `serve` tells its own workers their share of the machine. Not public.
Share = Annotated[str | None, typer.Option("--share", hidden=True)]
