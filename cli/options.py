"""How options are declared and parsed. Each is also an environment variable: TWINPOOL_API_KEY."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

import typer

from .failure import one_line_failures

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BRIDGE = "tcp://127.0.0.1:8100"
DEFAULT_URL = "http://127.0.0.1:8000"

PathChoice = Literal["auto", "split", "draft", "attention", "local"]
PrecisionChoice = Literal["auto", "int4", "int6", "int8", "bfloat16", "float32"]
ToolCallParserChoice = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "default", "gemma4",
    "glm45", "glm47", "granite", "hermes", "llama3_json", "mistral", "openai", "phi4_mini_json",
    "qwen3_coder",
]  # fmt: skip
ModelImplChoice = Literal["auto", "transformers"]
KvTransportChoice = Literal["auto", "zmq", "shm", "nixl"]
KvPrecisionChoice = Literal["auto", "int8"]


Command = Callable[..., None]
T = TypeVar("T")


def default_drafter(model: str) -> str:
    return DEFAULT_DRAFTER if model == DEFAULT_MODEL else "ngram"


def option(help: str, **settings: Any) -> dict[str, Any]:
    """Annotates a parameter of a `command`. `settings` are typer's, or `flag` for another name."""
    return {"help": help, "show_envvar": False, **settings}


def command(variable_prefix: str = "") -> Callable[[Command], Command]:
    """Gives each `option` a flag and a variable, from the name of its parameter.

    A parameter may be a dataclass of options. `Annotated[Group, "decode_"]` prefixes their names.
    """

    def expanded(name: str, declared: Parameter) -> tuple[list[Parameter], Callable[..., Any]]:
        """The parameters that typer sees for this one, and how their values make its own."""
        kind, extra = get_args(declared.annotation) or (declared.annotation, "")
        if isinstance(kind, type) and is_dataclass(kind):
            fields = signature(kind).parameters
            flat = [expanded(extra + field, each)[0][0] for field, each in fields.items()]
            return flat, lambda values: kind(*(values[each.name] for each in flat))
        if isinstance(extra, dict):
            flag = (settings := dict(extra)).pop("flag", name)
            settings.setdefault("envvar", f"TWINPOOL_{variable_prefix}{flag}".upper())
            settings.setdefault("metavar", _metavar(kind))
            extra = typer.Option(f"--{flag.replace('_', '-')}", **settings)
        flat = [declared.replace(name=name, annotation=Annotated[kind, extra])]
        return flat, lambda values: values[name]

    def decorate(function: Command) -> Command:
        parts = [expanded(*each) for each in signature(function).parameters.items()]

        def run(**values: Any) -> None:
            with one_line_failures():
                function(*(value_of(values) for _, value_of in parts))

        parameters = [each for flat, _ in parts for each in flat]
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = Signature(parameters)
        return run

    return decorate


def group_of(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass of options, with its defaults for those that `values` lacks."""
    names = (name for name in signature(kind).parameters if prefix + name in values)
    return kind(**{name: values[prefix + name] for name in names})


def _metavar(kind: Any) -> str | None:
    """What --help shows for a value of this type."""
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_args(kind):  # It may be None, or a list.
        return _metavar(get_args(kind)[0])
    return {bool: None, int: "N", float: "NUMBER"}.get(kind, "TEXT")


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


def parse_step_time(text: str) -> float:
    if (seconds := parse_duration(text)) > 10:
        raise typer.BadParameter(f"{text} is {seconds:g} seconds; write milliseconds as 100ms")
    return seconds


def parse_address(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        if (parts.scheme == "tcp" and parts.hostname and parts.port) or text.startswith("ipc://"):
            return text
    raise typer.BadParameter(f"{text!r} is not an address, such as {DEFAULT_BRIDGE}")


def parse_devices(text: str) -> str:
    """Normalises a list: `CUDA cpu` becomes `cuda:0,cpu`."""
    devices = [{"cuda": "cuda:0"}.get(d, d) for d in str(text).lower().replace(",", " ").split()]
    if not devices or not all(re.fullmatch("auto|cpu|mps|cuda:[0-9]+", d) for d in devices):
        raise typer.BadParameter(f"{text!r} is not auto, cpu, mps or cuda:N, or a list of those")
    return ",".join(devices)


def parse_device(text: str) -> str:
    if not re.fullmatch("cpu|mps|cuda(:[0-9]+)?", str(text).strip().lower()):
        raise typer.BadParameter(f"{text!r} is not cpu, mps or cuda:N")
    return parse_devices(text)


def parse_block_size(text: str) -> int:
    if str(text) not in ("32", "64", "128", "256"):
        raise typer.BadParameter(f"{text!r} is not 32, 64, 128 or 256")
    return int(text)


def parse_threads(text: str) -> int:
    from ..worker.machine.host import usable_cores

    if not (match := re.fullmatch(r"\s*([1-9][0-9]{0,2})\s*(%?)\s*", str(text))):
        raise typer.BadParameter(f"{text!r} is not a count, such as 4, or a share, such as 50%")
    return max(1, len(usable_cores()) * int(match[1]) // 100) if match[2] else int(match[1])


def duration(help: str) -> dict[str, Any]:
    return option(help, parser=parse_duration, metavar="TIME")


def size(help: str) -> dict[str, Any]:
    return option(help, parser=parse_size, metavar="SIZE")


def address(help: str) -> dict[str, Any]:
    return option(help, parser=parse_address, metavar="tcp://HOST:PORT")


def file(help: str, **settings: Any) -> dict[str, Any]:
    return option(help, metavar="FILE", **settings)


def count(help: str, least: int = 1, most: int | None = None) -> dict[str, Any]:
    return option(help, min=least, max=most)


Url = Annotated[str, option("The server.", envvar="TWINPOOL_URL", metavar="URL")]
ClientKey = Annotated[str | None, option("The server's bearer token.", envvar="TWINPOOL_API_KEY")]
