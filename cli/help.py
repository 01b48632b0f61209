"""A command's --help: its options in panels, each with its text below it, at full width."""

from fnmatch import fnmatch
from typing import Any

_PROCESS = "log-format", "quiet", "trace", "drain-time", "health-file"
_CACHES = "kv-precision", "kv-transport", "no-prefix-cache", "host-cache", "disk-cache*"
_SERVER = {
    "Model": (
        "served-model-name",
        "chat-template",
        "tool-call-parser",
        "model-impl",
        "precision",
        "max-context",
    ),
    "More models": ("config", "embedding-model", "rerank-model"),
    "Drafts": ("draft-model", "learn-*"),
    "HTTP": ("host", "port", "api-key", "cors-origins", "clamp-max-tokens"),
    "Routing and latency": ("path", "max-queue-time", "tbt-*", "ttft-*"),
    "Workers of several ranks": ("*-parallel",),
    "Prefill pool": ("prefill-*",),
    "Decode pool": ("decode-*",),
    "Both pools": ("no-lend", "require-gpu"),
    "KV caches": _CACHES,
    "Other machines": ("bridge*",),
    "Logs and stopping": _PROCESS,
    "Experiments": ("no-overlap", "draft-tokens", "draft-branches", "micro-batches"),
}
_WORKER = {
    "Joining": ("router", "model", "advertise", "bridge*"),
    "Device": ("device", "require-gpu", "memory", "precision", "threads", "lend-*"),
    "A worker of several ranks": ("*-parallel", "group*"),
    "KV caches": ("block-size", *_CACHES),
    "Logs and stopping": _PROCESS,
}
_BENCH = {
    "Server": ("model", "api-key", "path", "route", "timeout"),
    "Load": ("concurrency", "rate", "trace", "requests", "*-tokens", "temperature", "seed"),
    "Results": ("*-limit", "json", "plot"),
}
_PLAN = {
    "Model": ("draft-model", "acceptance", "*precision"),
    "Load": ("*-tokens", "rate", "concurrency", "trace", "requests"),
    "Limits": ("*-limit",),
    "Hardware": (
        "device",
        "catalogue",
        "link",
        "round-trip",
        "kv-transport",
        "chip-*",
        "step-overhead",
    ),
    "A running deployment": ("measure", "api-key"),
    "Results": ("rank", "json", "plot"),
}
# For each command: the title of each panel, and patterns for the options in it.
_PANELS: dict[str, dict[str, tuple[str, ...]]] = {
    "serve": _SERVER,
    "router": _SERVER,
    "prefill": _WORKER,
    "decode": _WORKER,
    "worker": _WORKER,
    "bench": _BENCH,
    "plan": _PLAN,
}
_WIDEST = 100


def show_help(command: Any, ctx: Any) -> None:
    """The arguments are click's, whose classes typer does not export."""
    from rich.console import Console, Group
    from rich.padding import Padding
    from rich.panel import Panel
    from rich.text import Text

    panels = _PANELS.get(command.name, {})
    rows: dict[str, list[Any]] = {t: [] for t in ("Commands", "Arguments", *panels, "Options")}

    def add(title: str, name: str, metavar: str, text: str) -> None:
        heading = Text.assemble((name, "bold cyan"), " ", (metavar, "yellow"))
        rows[title] += heading, Padding(Text(text), (0, 0, 0, 4))

    usage, example = f"Usage: {ctx.command_path}", ""
    for name, each in getattr(command, "commands", {}).items():
        add("Commands", name, "", each.help)
    for each in command.params:
        if each.hidden:
            continue
        text = f"{each.help}{_default(each)}"
        if each.param_type_name == "argument":
            add("Arguments", name := each.name.upper(), "", text)
            usage += f" {name}" if each.required else f" [{name}]"
            continue
        name = each.opts[0].removeprefix("--")
        if each.envvar == f"TWINPOOL_{name.upper().replace('-', '_')}":
            example = f"--{name} is {each.envvar}"
        elif each.envvar:
            text += f" Its variable is {each.envvar}."
        titles = (t for t, patterns in panels.items() if any(fnmatch(name, p) for p in patterns))
        add(next(titles, "Options"), f"--{name}", each.metavar or "", text)
    usage += " COMMAND [--help]" if rows["Commands"] else " [OPTIONS]"

    console = Console(width=min(Console().width, _WIDEST))
    console.print(Text(usage, "bold"), Text(f"\n{command.help}\n"), sep="\n")
    for title, lines in rows.items():
        if lines:
            console.print(Panel(Group(*lines), title=title, title_align="left", border_style="dim"))
    if example:
        console.print(Text(f"Each option is also a variable: {example}."))


def _default(parameter: Any) -> str:
    value = parameter.default
    if value is None or value is False or value == "":
        return ""
    is_seconds = parameter.metavar == "TIME" and not isinstance(value, str)
    return f" Default: {value}{'s' * is_seconds}."
