"""`twinpool bench`: its options, and the checks that are made before a request is sent."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from .failure import StartError, one_line_failures
from .options import PathChoice, duration, option

if TYPE_CHECKING:
    from ..bench.load import Workload

_PROMPT_TOKENS = 256
_OUTPUT_TOKENS = 128
_REQUESTS_AT_A_RATE = 32
_FEWEST_REQUESTS = 8
_REQUESTS_PER_USER = 4
_INTERRUPTED = 130


def _duration(name: str, help: str) -> Any:
    return duration(name, help, metavar="DURATION")


Url = Annotated[
    str,
    typer.Argument(
        envvar="TWINPOOL_URL", show_envvar=False, help="The server, with or without /v1."
    ),
]
Model = Annotated[str | None, option("model", "Default: the one that the server lists.")]
ApiKey = Annotated[str | None, option("api-key", "Send this bearer token.")]
AskedPath = Annotated[PathChoice | None, option("path", "Ask a twinpool server for this path.")]
Route = Annotated[
    Literal["chat", "completions"], option("route", "A model with no chat template needs the last.")
]
Concurrency = Annotated[
    str | None,
    option("concurrency", "Requests kept open, such as 1,2,8. Default: 1.", metavar="N,..."),
]
Rate = Annotated[
    str | None, option("rate", "Poisson arrivals a second, such as 0.5,1.", metavar="R,...")
]
# Not TWINPOOL_TRACE, which `serve` would overwrite with its timeline.
Trace = Annotated[
    Path | None, option("trace", "Replay this JSONL trace.", "bench-trace", metavar="FILE")
]
Requests = Annotated[
    int | None,
    option(
        "requests",
        f"At each level. Default: {_REQUESTS_PER_USER} for each user and {_FEWEST_REQUESTS} "
        f"at least, or {_REQUESTS_AT_A_RATE} at a rate.",
        min=1,
        max=1_000_000,
    ),
]
PromptTokens = Annotated[
    int | None,
    option("prompt-tokens", f"In each prompt. Default: {_PROMPT_TOKENS}.", min=1, max=10_000_000),
]
OutputTokens = Annotated[
    int | None,
    option("output-tokens", f"The most in each answer. Default: {_OUTPUT_TOKENS}.", min=1),
]
Temperature = Annotated[float, option("temperature", "Of every request.", min=0, max=2)]
Seed = Annotated[int, option("seed", "Picks the prompts and the arrival times.")]
TtftLimit = Annotated[
    float | None, _duration("ttft-limit", "For goodput: the longest wait for the first token.")
]
TbtLimit = Annotated[
    float | None, _duration("tbt-limit", "For goodput: the longest gap within an answer.")
]
Timeout = Annotated[float, _duration("timeout", "A request fails after a silence this long.")]
JsonFile = Annotated[
    Path | None, option("json", "Write the figures and every request here.", metavar="FILE")
]
PlotFile = Annotated[
    Path | None,
    option("plot", "Draw throughput against tokens/s per user: .png, .svg, .pdf.", metavar="FILE"),
]


def bench(
    url: Url,
    model: Model = None,
    api_key: ApiKey = None,
    path: AskedPath = None,
    route: Route = "chat",
    concurrency: Concurrency = None,
    rate: Rate = None,
    trace: Trace = None,
    requests: Requests = None,
    prompt_tokens: PromptTokens = None,
    output_tokens: OutputTokens = None,
    temperature: Temperature = 0,
    seed: Seed = 0,
    ttft_limit: TtftLimit = None,
    tbt_limit: TbtLimit = None,
    timeout: Timeout = 600,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure the latency and throughput of any OpenAI-compatible server."""
    from ..bench import plot, report, table
    from ..bench.endpoint import Endpoint, api_root
    from ..bench.summary import GoodputLimits
    from ..bench.sweep import sweep

    with one_line_failures():
        endpoint = Endpoint(api_root(url), model, api_key, path, route, temperature, timeout)
        lengths = prompt_tokens, output_tokens
        workloads = _workloads(concurrency, rate, trace, requests, *lengths, seed)
        check_outputs(trace, json_file, plot_file)
        if plot_file:
            plot.check_format(plot_file)
        results = sweep(endpoint, workloads, GoodputLimits(ttft_limit, tbt_limit), seed)
        if results.levels:
            table.show(results)
            if json_file:
                report.write(results, json_file)
            if plot_file:
                plot.draw(results, plot_file)
    if len(results.levels) < len(workloads):
        raise typer.Exit(_INTERRUPTED)
    if any(level.summary.failed for level in results.levels):
        raise typer.Exit(1)


def _workloads(
    concurrency: str | None,
    rate: str | None,
    trace: Path | None,
    requests: int | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    seed: int,
) -> "list[Workload]":
    from ..bench.load import at_concurrency, at_rate, from_trace

    if sum(choice is not None for choice in (concurrency, rate, trace)) > 1:
        raise StartError("give only one of --concurrency, --rate and --trace")
    if trace:
        if requests or prompt_tokens or output_tokens:
            raise StartError(
                "a trace lists its own requests: "
                "leave out --requests, --prompt-tokens and --output-tokens"
            )
        return [from_trace(trace)]
    lengths = prompt_tokens or _PROMPT_TOKENS, output_tokens or _OUTPUT_TOKENS
    if rate is not None:
        rates = _levels(rate, float, "--rate takes numbers above 0, such as 0.5,1")
        return [at_rate(each, requests or _REQUESTS_AT_A_RATE, *lengths, seed) for each in rates]
    advice = "--concurrency takes whole numbers above 0, such as 1,2,8"
    users = [1] if concurrency is None else _levels(concurrency, int, advice)
    if requests and requests < max(users):
        raise StartError(f"--requests {requests} is too few to keep {max(users)} open")
    return [
        at_concurrency(each, requests or max(_FEWEST_REQUESTS, _REQUESTS_PER_USER * each), *lengths)
        for each in users
    ]


def _levels(text: str, kind: type[float], advice: str) -> list[Any]:
    try:
        levels = [kind(part) for part in text.split(",")]
        if all(0 < level < math.inf for level in levels):
            return levels
    except ValueError:
        pass
    raise StartError(f"{advice}, not {text!r}")


def check_outputs(trace: Path | None, *outputs: Path | None) -> None:
    """Checks the output files before the run, so that a mistyped name does not waste it."""
    taken = {trace.resolve()} if trace else set()
    for file in filter(None, outputs):
        if file.resolve() in taken:
            raise StartError(f"{file} is named twice: give each of the files a name of its own")
        taken.add(file.resolve())
        if os.path.isdir(file):
            raise StartError(f"cannot write {file}: it is a folder")
        if not os.path.isdir(file.parent):
            raise StartError(f"cannot write {file}: there is no folder {file.parent}")
        if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
            raise StartError(f"cannot write {file}: permission denied")
