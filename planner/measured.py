"""A running deployment's own step times, link and acceptance, in place of a catalogue's."""

from dataclasses import replace
from typing import Any

from msgspec.structs import astuple

from ..bridge.messages.membership import Speed, Tuning
from ..costs.model import CostModel, Roofline, StepLoad
from ..costs.remote import Link, tokens_per_round
from ..engine.backends.base import steps_in_flight
from ..engine.slo import SloPolicy
from .errors import PlanError
from .hardware.catalogue import Device
from .hardware.fit import fitted
from .hardware.machines import Holds, Machine, Stage, Timing, limits_on
from .layout import Layout, Route
from .output.shortfall import shortfall_of
from .question import Question
from .search import SearchResult, Track
from .simulation.prediction import Prediction, predict

Json = dict[str, Any]

_MOST_USERS = 4096


def answer_measured(question: Question, status: Json, track: Track) -> SearchResult:
    """A plan for each path that the deployment serves, as it is set up."""
    prefills = [worker for worker in status["workers"] if worker["pool"] == "prefill"]
    decodes = [worker for worker in status["workers"] if worker["pool"] == "decode"]
    if not prefills:
        raise PlanError("the deployment has no prefill worker; start one, and measure again")
    if question.traffic.longest > (context := prefills[0]["context"]):
        raise PlanError(f"the deployment's context is {context} tokens; shorten the requests")
    if (question.traffic.users or 0) > _MOST_USERS:
        raise PlanError(f"a router takes {_MOST_USERS} requests at once; lower --concurrency")
    question, notes = _calibrated(question, status)
    has_experts = prefills[0].get("holds_experts", True)
    prefill = _machine(question, prefills[0], "target" if has_experts else "attention")
    tuning = Tuning(**status["tuning"])
    layouts = [Layout("local", prefill, None, prefill_workers=len(prefills))]
    holdings: dict[Route, Holds] = {"split": "target", "draft": "drafter", "attention": "ffn"}
    for path, holds in holdings.items():
        able = [worker for worker in decodes if path in worker["paths"]]
        if able and (path != "split" or question.traffic.longest <= able[0]["context"]):
            decode = _machine(question, able[0], holds)
            layouts.append(replace(layouts[0], path=path, decode=decode, decode_workers=len(able)))

    plans: list[Prediction] = []
    layouts = [layout for layout in layouts if layout.path in prefills[0]["paths"]]
    if not layouts:
        raise PlanError("the deployment serves no path for such requests; add a decode worker")
    for layout in track(layouts, description="Simulating"):
        draft = _draft_length(question, layout, tuning)
        layout = replace(
            layout, draft=draft, micro_batches=tuning.micro_batches, tbt_target=tuning.tbt_target
        )
        plans.append(predict(question, layout, question.traffic.rate or 0.0, 1))
    plans.sort(key=lambda plan: (-plan.goodput, -plan.throughput))
    shortfall = shortfall_of(question, plans[0])
    return SearchResult(replace(question, rank="total"), plans, {}, shortfall, notes)


def _calibrated(question: Question, status: Json) -> tuple[Question, list[str]]:
    notes, workers = list[str](), status["workers"]
    if all(each.get("kv_precision") == "int8" for each in workers if each["pool"] == "prefill"):
        question = replace(question, model=replace(question.model, kv_precision="int8"))
    if not any(worker["prompt_tokens"] for worker in workers):
        notes.append("The deployment has served nothing, so its times are those of trial steps.")
    if not all(each.get("holds_experts", True) for each in workers):
        notes.append("The prefill worker's speed includes its FFN workers, so times are too long.")
    if tested := sum(worker["draft_tokens_tested"] for worker in workers):
        accepted = sum(worker["draft_tokens_accepted"] for worker in workers)
        question = replace(question, acceptance=accepted / tested)
    if links := [
        link for link in status["links"] if link["bytes_per_second"] and link["round_trip_seconds"]
    ]:
        slowest = min(links, key=lambda link: link["bytes_per_second"])
        question = replace(
            question, link=Link(slowest["bytes_per_second"], slowest["round_trip_seconds"])
        )
    rates = filter(None, (link.get("kv_bytes_per_second") for link in status["links"]))
    return replace(question, measured_kv_bandwidth=min(rates, default=None)), notes


def _machine(question: Question, worker: Json, holds: Holds) -> Machine:
    depth = len(worker.get("stages", ()))

    def timing(name: str) -> Timing | None:
        if name not in worker["speeds"]:
            return None
        guess = Timing(Roofline(*astuple(Speed(**worker["speeds"][name]))), question.step_overhead)
        steps = [
            step for step in worker["steps"] if (step["kind"] == "draft") == (name == "drafter")
        ]
        if name != "drafter" and (depth or holds == "attention"):
            return guess  # Its traced steps are only a part of the work.
        if name != "drafter":
            steps = [s for s in steps if (s["cores"] > worker["cores"]) == (name == "borrowing")]
        return fitted(guess, steps)

    own = timing("own")
    assert own, "every worker has a speed"
    device = Device(f"{worker['pool']} {worker['device']}", worker["memory_bytes"], 0, {})
    on_gpu = all(each["device"].startswith("cuda") for each in worker.get("stages") or [worker])
    limits, chunk = limits_on(worker["pool"], on_gpu and holds != "attention")
    return Machine(
        device,
        worker["ranks"],
        worker["precision"],
        holds,
        own,
        timing("drafter"),
        worker["kv_tokens"],
        replace(limits, prompt_steps=steps_in_flight(depth or 1)),
        chunk,
        timing("borrowing"),
        tuple(Stage(device, worker["precision"], 1 / depth, own) for _ in range(depth)),
    )


def _draft_length(question: Question, layout: Layout, tuning: Tuning) -> int:
    """The one that is pinned, or else the best of those that the engine would allow."""
    target = layout.decode if layout.decode and layout.path == "split" else layout.prefill
    drafter = layout.decode if layout.decode and layout.path == "draft" else target
    drafting = drafter.drafting or (drafter.timing if drafter.holds == "drafter" else None)
    if not drafting or tuning.draft_tokens is not None:
        return (tuning.draft_tokens or 0) * bool(drafting)
    users, timing = question.traffic.users or 1, target.borrowing or target.timing
    budget = SloPolicy(CostModel(timing.roofline, 1), tuning).draft_budget(
        question.acceptance, drafting.roofline.read, users
    )

    def rate(draft: int) -> float:
        verifying = timing.seconds(StepLoad(users * (draft + 1)))
        seconds = verifying + draft * drafting.seconds(StepLoad(users))
        return tokens_per_round(question.acceptance, draft) / seconds

    return max(range(len(budget.prices.rows) + 1), key=rate)
