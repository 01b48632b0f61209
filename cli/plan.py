"""`twinpool plan`: its options, and the question that they make."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from .bench import check_outputs
from .failure import StartError, one_line_failures
from .options import DEFAULT_DRAFTER, DEFAULT_MODEL, ClientKey, option, parse_duration, spread

if TYPE_CHECKING:
    from ..planner.catalogue import Device
    from ..planner.question import Question, Rank, Traffic
    from ..planner.search import SearchResult, Track

_CHIPS = 256  # Of each device, where none is named.
_PROMPT_TOKENS, _OUTPUT_TOKENS = 1024, 256
_MOST_TRACED = 5000  # Requests.
_BURST = 100  # Pools are sized for the rate at which so many came, at the most.


def _parse_bandwidth(text: str) -> float:
    """In bytes a second."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KkMGT])(bit|b|B)(/s|ps)?\s*", str(text))
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a speed, such as 1Gbit/s or 50GB/s")
    return float(match[1]) * 1000 ** " KMGT".index(match[2].upper()) / (1 if match[3] == "B" else 8)


def _own(name: str, help: str, **settings: Any) -> Any:
    """Its variable begins with TWINPOOL_PLAN_, since `serve` has options of the same names."""
    return option(name, help, f"plan-{name}", **settings)


def _time(name: str, help: str) -> Any:
    return _own(name, help, parser=parse_duration, metavar="TIME")


def _speed(name: str, help: str) -> Any:
    return _own(name, help, parser=_parse_bandwidth, metavar="SPEED")


def _tokens(name: str, usual: int) -> Any:
    return _own(name, f"Of each request. Default: {usual}.", min=1, max=1_000_000)


Model = Annotated[
    str | None,
    typer.Argument(help="A hub name, a folder, a config.json, or a preset such as llama-3.1-70b."),
]


@dataclass(frozen=True)
class TrafficOptions:
    prompt_tokens: Annotated[int | None, _tokens("prompt-tokens", _PROMPT_TOKENS)] = None
    output_tokens: Annotated[int | None, _tokens("output-tokens", _OUTPUT_TOKENS)] = None
    rate: Annotated[
        float | None, _own("rate", "Requests a second. Default: all that can be served.")
    ] = None
    concurrency: Annotated[
        int | None, _own("concurrency", "Requests kept open.", min=1, max=1_000_000)
    ] = None
    trace: Annotated[
        Path | None, _own("trace", "A trace, as `bench` takes it.", metavar="FILE")
    ] = None
    requests: Annotated[
        int | None,
        _own("requests", "Predict a run of `bench` with so many.", min=1, max=_MOST_TRACED),
    ] = None

    def traffic(self) -> "Traffic":
        from ..bench.load import at_concurrency, at_rate
        from ..planner.question import Traffic

        if sum(each is not None for each in (self.rate, self.concurrency, self.trace)) > 1:
            raise StartError("give only one of --concurrency, --rate and --trace")
        if self.rate is not None and not 1e-6 <= self.rate <= 1e7:
            raise StartError(f"--rate takes a number above 0, and not {self.rate:g}")
        if self.trace:
            if self.prompt_tokens or self.output_tokens or self.requests:
                raise StartError(
                    "a trace lists its own requests: leave out --requests and the lengths"
                )
            return _traced(self.trace)
        lengths = self.prompt_tokens or _PROMPT_TOKENS, self.output_tokens or _OUTPUT_TOKENS
        load = None
        if self.requests and self.rate:
            load = at_rate(self.rate, self.requests, *lengths, seed=0)
        elif self.requests and self.concurrency:
            load = at_concurrency(self.concurrency, self.requests, *lengths)
        elif self.requests:
            raise StartError("--requests needs --rate or --concurrency")
        return Traffic(*lengths, self.rate, self.concurrency, load)


@dataclass(frozen=True)
class PlanOptions:
    draft_model: Annotated[
        str | None,
        _own("draft-model", "As MODEL, or none. Default: the preset's.", metavar="MODEL"),
    ] = None
    acceptance: Annotated[
        float, _own("acceptance", "The chance that a draft token holds.", min=0, max=1)
    ] = 0.7
    ttft_limit: Annotated[float, _time("ttft-limit", "The longest wait for a first token.")] = cast(
        float, "2s"
    )
    tbt_limit: Annotated[float, _time("tbt-limit", "The longest gap in an answer.")] = cast(
        float, "100ms"
    )
    catalogue: Annotated[
        Path | None, _own("catalogue", "A CSV of devices. Default: ours.", metavar="FILE")
    ] = None
    device: Annotated[
        list[str] | None,
        _own(
            "device",
            f"On offer: 1, or COUNT. Repeat it. Default: {_CHIPS} of each.",
            metavar="NAME[:COUNT]",
        ),
    ] = None
    link: Annotated[float, _speed("link", "Between the pools' workers.")] = cast(float, "100Gbit/s")
    round_trip: Annotated[float, _time("round-trip", "Of that link.")] = cast(float, "0.5ms")
    chip_link: Annotated[
        float, _speed("chip-link", "Within a worker, if the catalogue has none.")
    ] = cast(float, "400GB/s")
    chip_latency: Annotated[float, _time("chip-latency", "Of one hop on that.")] = cast(
        float, "2us"
    )
    step_overhead: Annotated[float, _time("step-overhead", "Planning and sampling.")] = cast(
        float, "1ms"
    )
    precision: Annotated[
        Literal["bfloat16", "int8", "fp8", "fp4"], _own("precision", "Of the weights.")
    ] = "int8"
    rank: Annotated[
        Literal["cost", "kw", "chip", "total"] | None,
        _own("rank", "Goodput for each of these. Default: the first that every device has."),
    ] = None

    def question(self, model: str, traffic: "Traffic") -> "Question":
        from ..costs.remote import Link
        from ..planner.catalogue import BUILT_IN, on_offer, read_catalogue
        from ..planner.models import model_named
        from ..planner.question import Question

        offer = on_offer(read_catalogue(self.catalogue or BUILT_IN), self.device or [], _CHIPS)
        target = model_named(model)
        if traffic.longest > target.config.context:
            raise StartError(
                f"{model} has a context of {target.config.context} tokens; shorten the requests"
            )
        drafter = (
            self.draft_model
            or target.drafter
            or (DEFAULT_DRAFTER if model == DEFAULT_MODEL else "none")
        )
        return Question(
            target,
            None if drafter in ("none", "ngram") else model_named(drafter),
            self.acceptance,
            traffic,
            self.ttft_limit,
            self.tbt_limit,
            offer,
            Link(self.link, self.round_trip),
            Link(self.chip_link, 2 * self.chip_latency),
            self.step_overhead,
            self.precision,
            _rank(self.rank, offer),
        )


@spread
def plan(
    traffic: TrafficOptions,
    given: PlanOptions,
    model: Model = None,
    measure: Annotated[
        str | None, _own("measure", "Take the times from this running deployment.", metavar="URL")
    ] = None,
    api_key: ClientKey = None,
    as_json: Annotated[bool, _own("json", "Print JSON.")] = False,
    plot: Annotated[
        Path | None, _own("plot", "Draw each path's frontier: .png, .svg, .pdf.", metavar="FILE")
    ] = None,
) -> None:
    """Predict which hardware, path and pool sizes would serve a model best."""
    from ..bench.errors import BenchError
    from ..bench.plot import check_format
    from ..planner import report, search, table
    from ..planner.errors import PlanError

    with one_line_failures():
        try:
            if plot and measure:
                raise StartError("a measured deployment has no frontier; leave out --plot")
            if plot:
                check_format(plot)
                check_outputs(None, plot)
            with _progress() as track:
                if measure:
                    answer = _measured(given, model, traffic.traffic(), measure, api_key, track)
                else:
                    answer = search.answer(
                        given.question(model or DEFAULT_MODEL, traffic.traffic()), track
                    )
            if as_json:
                print(json.dumps(report.as_json(answer), indent=1))
            else:
                table.show(answer)
            if plot:
                table.draw(answer, plot)
        except (BenchError, PlanError) as error:
            raise StartError(str(error)) from None
    if answer.shortfall:
        raise typer.Exit(1)


def _measured(
    given: PlanOptions,
    model: str | None,
    traffic: "Traffic",
    url: str,
    key: str | None,
    track: "Track",
) -> "SearchResult":
    from ..bench.client import connect, get
    from ..planner.measured import answer_measured

    with connect(url, key) as client:
        status = get(client, "/status?steps=true")
    if not isinstance(status, dict) or "tuning" not in status:
        raise StartError(f"{url} is not a twinpool router; give --measure the address of one")
    if not (traffic.rate or traffic.users):
        traffic = replace(traffic, users=1)
    question = replace(given, draft_model="none").question(model or status["checkpoint"], traffic)
    return answer_measured(question, status, track)


def _traced(file: Path) -> "Traffic":
    from ..bench.load import from_trace
    from ..bench.prompts import Scale
    from ..planner.question import Traffic

    def length(prompt: str | int) -> int:
        return prompt if isinstance(prompt, int) else Scale().tokens(len(prompt))

    load = from_trace(file)
    if len(load.requests) > _MOST_TRACED:
        raise StartError(f"{file} has more than {_MOST_TRACED} requests; plan for its busiest part")
    requests = [replace(each, prompt=length(each.prompt)) for each in load.requests]
    prompt, output = mean(int(r.prompt) for r in requests), mean(r.output_tokens for r in requests)
    gap = min(len(requests), _BURST) - 1
    seconds = min(b.arrival - a.arrival for a, b in zip(requests, requests[gap:], strict=False))
    pace = (gap / seconds, None) if seconds > 1 else (None, gap + 1)
    if len(requests) > _BURST and seconds <= 1:
        pace = max(gap, len(requests) / max(1, requests[-1].arrival)), None
    return Traffic(math.ceil(prompt), math.ceil(output), *pace, replace(load, requests=requests))


def _rank(chosen: "Rank | None", offer: "Iterable[Device]") -> "Rank":
    lacking = {
        "cost": [device.name for device in offer if not device.price],
        "kw": [device.name for device in offer if not device.watts],
    }
    if chosen and lacking.get(chosen):
        column = "price_per_hour" if chosen == "cost" else "watts"
        raise StartError(
            f"--rank {chosen} needs {column} for {lacking[chosen][0]}; add it to the catalogue"
        )
    return chosen or ("cost" if not lacking["cost"] else "kw" if not lacking["kw"] else "chip")


@contextmanager
def _progress() -> Iterator["Track"]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        yield lambda items, name: progress.track(items, description=name)
