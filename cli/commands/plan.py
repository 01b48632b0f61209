"""`twinpool plan`: its options, and the question that they make."""

# Defaults such as "2s" are text, so that --help shows their units. typer parses them.
# pyright: reportAssignmentType=false

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...bridge.messages.base import KvTransportName
from .. import options as o
from ..failure import StartError
from ..options import count, duration, file, option
from .bench import check_outputs, check_traffic

if TYPE_CHECKING:
    from ...planner.hardware.catalogue import Device
    from ...planner.question import Question, Rank, Traffic
    from ...planner.search import SearchResult, Track

_CHIPS = 256  # Of each device, where none is named.
_PROMPT_TOKENS, _OUTPUT_TOKENS = 1024, 256
_MOST_TRACED = 5000  # Requests.
_BURST = 100  # Pools are sized for a trace's peak rate, over this many consecutive requests.


def _parse_bandwidth(text: str) -> float:
    """In bytes a second."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KkMGT])(bit|b|B)(/s|ps)?\s*", str(text))
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a speed, such as 1Gbit/s or 50GB/s")
    return float(match[1]) * 1000 ** " KMGT".index(match[2].upper()) / (1 if match[3] == "B" else 8)


def _speed(help: str) -> dict[str, Any]:
    return option(help, parser=_parse_bandwidth, metavar="SPEED")


def _tokens(part: str, default: int) -> dict[str, Any]:
    return count(f"The length of each {part}. Default: {default}.", 1, 1_000_000)


@dataclass(frozen=True)
class TrafficOptions:
    prompt_tokens: Annotated[int | None, _tokens("prompt", _PROMPT_TOKENS)] = None
    output_tokens: Annotated[int | None, _tokens("answer", _OUTPUT_TOKENS)] = None
    rate: Annotated[float | None, option("Requests a second. Default: all it can serve.")] = None
    concurrency: Annotated[
        int | None, count("Users, each with one request open.", 1, 1_000_000)
    ] = None
    trace: Annotated[Path | None, file("A trace, as `bench` takes it.")] = None
    requests: Annotated[
        int | None, count("Predict a `bench` run of this many requests.", 1, _MOST_TRACED)
    ] = None

    def traffic(self) -> "Traffic":
        from ...bench.load import at_concurrency, at_rate
        from ...planner.question import Traffic

        sizes = self.prompt_tokens or self.output_tokens or self.requests
        check_traffic(self.concurrency, self.rate, self.trace, sizes)
        if self.rate is not None and not 1e-6 <= self.rate <= 1e7:
            raise StartError(f"--rate takes a number above 0, and not {self.rate:g}")
        if self.trace:
            return _traced(self.trace)
        lengths = self.prompt_tokens or _PROMPT_TOKENS, self.output_tokens or _OUTPUT_TOKENS
        workload = None
        if self.requests and self.rate:
            workload = at_rate(self.rate, self.requests, *lengths, seed=0)
        elif self.requests and self.concurrency:
            workload = at_concurrency(self.concurrency, self.requests, *lengths)
        elif self.requests:
            raise StartError("--requests needs --rate or --concurrency")
        return Traffic(*lengths, self.rate, self.concurrency, workload)


@dataclass(frozen=True)
class PlanOptions:
    draft_model: Annotated[
        str | None, option("The draft model, or none. Default: the preset's.", metavar="MODEL")
    ] = None
    acceptance: Annotated[
        float, option("The chance that a draft token is accepted.", min=0, max=1)
    ] = 0.7
    ttft_limit: Annotated[float, duration("The longest wait for a first token.")] = "2s"
    tbt_limit: Annotated[float, duration("The longest gap in an answer.")] = "100ms"
    catalogue: Annotated[Path | None, file("A CSV of devices. Default: ours.")] = None
    device: Annotated[
        list[str] | None,
        option(
            "A device that the plan may use, such as H100:8 or 'this machine'. Repeat it for more. "
            f"Default: {_CHIPS} of each in the catalogue.",
            metavar="NAME[:COUNT]",
        ),
    ] = None
    link: Annotated[float, _speed("The network between the two pools.")] = "100Gbit/s"
    round_trip: Annotated[float, duration("The round trip of that network.")] = "0.5ms"
    chip_link: Annotated[
        float, _speed("Between one worker's chips, if the catalogue has no figure.")
    ] = "400GB/s"
    chip_latency: Annotated[float, duration("The latency of one hop between those chips.")] = "2us"
    step_overhead: Annotated[float, duration("Scheduling and sampling, in each step.")] = "1ms"
    precision: Annotated[
        Literal["bfloat16", "int8", "int6", "int4", "fp8", "fp4"],
        option("The format of the weights."),
    ] = "int8"
    kv_precision: Annotated[o.KvPrecisionChoice, option("As for serve.")] = "auto"
    kv_transport: Annotated[KvTransportName, option("As for a worker.")] = "auto"
    rank: Annotated[
        Literal["cost", "kw", "chip", "total"] | None,
        option("Rank by goodput per this unit. Default: the first that every device has."),
    ] = None

    def question(self, model: str, traffic: "Traffic") -> "Question":
        from ...costs.remote import Link
        from ...planner.hardware.catalogue import BUILT_IN, on_offer, read_catalogue
        from ...planner.models import model_named
        from ...planner.question import Question
        from .this_machine import this_machine

        catalogue = read_catalogue(self.catalogue or BUILT_IN)
        offer = on_offer(catalogue, self.device or [], _CHIPS, partial(this_machine, catalogue))
        target = model_named(model)
        if traffic.longest > target.config.context:
            raise StartError(
                f"{model} has a context of {target.config.context} tokens; shorten the requests"
            )
        default_drafter = o.DEFAULT_DRAFTER if model == o.DEFAULT_MODEL else "none"
        drafter = self.draft_model or target.drafter or default_drafter
        with_kv = partial(replace, kv_precision=None if self.kv_precision == "auto" else "int8")
        return Question(
            with_kv(target),
            None if drafter in ("none", "ngram") else with_kv(model_named(drafter)),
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
            self.kv_transport,
        )


@o.command("plan_")  # Its variables have a prefix, since `serve` has the same names.
def plan(
    load: TrafficOptions,
    given: PlanOptions,
    model: Annotated[
        str | None,
        typer.Argument(help="A model as for serve, a config.json, or a preset: llama-3.1-70b."),
    ] = None,
    measure: Annotated[
        str | None, option("Take the times from this running deployment.", metavar="URL")
    ] = None,
    api_key: o.ClientKey = None,
    as_json: Annotated[bool, option("Print JSON.", flag="json")] = False,
    plot: Annotated[Path | None, file("Draw each path's frontier: .png, .svg, .pdf.")] = None,
) -> None:
    """Predict which hardware, path and pool sizes would serve a model best."""
    from ...bench.results.plot import check_format
    from ...bench.terminal import progress_bar
    from ...planner import search
    from ...planner.output import report, table

    if plot and measure:
        raise StartError("a measured deployment has no frontier; leave out --plot")
    if plot:
        check_format(plot)
        check_outputs(None, plot)
    with progress_bar() as progress:
        traffic = load.traffic()
        if measure:
            answer = _measured(given, model, traffic, measure, api_key, progress.track)
        else:
            question = given.question(model or o.DEFAULT_MODEL, traffic)
            answer = search.answer(question, progress.track)
    if as_json:
        print(json.dumps(report.as_json(answer), indent=1))
    else:
        table.show(answer)
    if plot:
        table.draw(answer, plot)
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
    from ...bench.client import connect, get
    from ...planner.measured import answer_measured

    with connect(url, key) as client:
        status = get(client, "/status?steps=true")
    if not isinstance(status, dict) or "tuning" not in status:
        raise StartError(f"{url} is not a twinpool router; give --measure the address of one")
    if not (traffic.rate or traffic.users):
        traffic = replace(traffic, users=1)
    question = replace(given, draft_model="none").question(model or status["checkpoint"], traffic)
    return answer_measured(question, status, track)


def _traced(trace: Path) -> "Traffic":
    from ...bench.load import from_trace
    from ...bench.prompts import TokenEstimator
    from ...planner.question import Traffic

    def length(prompt: str | int) -> int:
        return prompt if isinstance(prompt, int) else TokenEstimator().tokens(len(prompt))

    workload = from_trace(trace)
    if len(workload.requests) > _MOST_TRACED:
        raise StartError(
            f"{trace} has more than {_MOST_TRACED} requests; plan for its busiest part"
        )
    requests = [replace(each, prompt=length(each.prompt)) for each in workload.requests]
    prompt, output = mean(int(r.prompt) for r in requests), mean(r.output_tokens for r in requests)
    gap = min(len(requests), _BURST) - 1
    seconds = min(b.arrival - a.arrival for a, b in zip(requests, requests[gap:], strict=False))
    rate, users = None, None
    if seconds > 1:
        rate = gap / seconds
    elif len(requests) > _BURST:  # A whole burst came within a second.
        rate = max(gap, len(requests) / max(1, requests[-1].arrival))
    else:  # The whole trace did.
        users = len(requests)
    workload = replace(workload, requests=requests)
    return Traffic(math.ceil(prompt), math.ceil(output), rate, users, workload)


def _rank(chosen: "Rank | None", offer: "Iterable[Device]") -> "Rank":
    missing = {
        "cost": [device.name for device in offer if not device.price],
        "kw": [device.name for device in offer if not device.watts],
    }
    if chosen and missing.get(chosen):
        column = "price_per_hour" if chosen == "cost" else "watts"
        raise StartError(
            f"--rank {chosen} needs {column} for {missing[chosen][0]}; add it to the catalogue"
        )
    return chosen or ("cost" if not missing["cost"] else "kw" if not missing["kw"] else "chip")
