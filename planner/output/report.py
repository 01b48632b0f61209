"""An answer as JSON, and as the sentence and commands that both forms share."""

import shlex
from dataclasses import asdict
from math import ceil, inf, sqrt
from typing import Any

from ...engine.backends.storage import SPARE_TOKENS
from ...worker.budget import USABLE
from ..hardware.machines import MEMORY_SHARE, Machine, Stage
from ..layout import Layout
from ..question import Question
from ..search import SearchResult
from ..simulation.prediction import Prediction
from ..transports import kv_bandwidth, kv_transport
from .shortfall import load_in_words
from .wording import counted, duration, number

VERSION = 1  # Raised when a field goes or changes its meaning, not when one is added.

_WITH_WORKSPACE, _LEAST_BUDGET = 1.33, 1 << 30  # A budget also holds a step's buffers.

UNITS = {
    "chip": "for each chip",
    "kw": "for each kW",
    "cost": "for each unit of money an hour",
    "total": "in all",
}

Json = dict[str, Any]


def as_json(answer: SearchResult) -> Json:
    question, traffic = answer.question, answer.question.traffic
    frontiers = {
        path: [
            {
                "tokens_per_second_per_user": each.rating.speed,
                "tokens_per_second_per_unit": each.score,
                "batch": each.rating.batch,
                "pools": pools_in_words(each.layout),
            }
            for each in candidates
        ]
        for path, candidates in answer.frontiers.items()
    }
    return {
        "version": VERSION,
        "predicted": True,
        "model": question.model.name,
        "draft_model": question.drafter and question.drafter.name,
        "acceptance": question.acceptance,
        "traffic": {
            "prompt_tokens": traffic.prompt,
            "output_tokens": traffic.output,
            "rate": traffic.rate,
            "concurrency": traffic.users,
        },
        "limits": {"ttft": question.ttft_limit, "tbt": question.tbt_limit},
        "link": {
            "bytes_per_second": question.link.bandwidth,
            "round_trip": question.link.round_trip,
        },
        "rank": question.rank,
        "recommendation": recommendation(answer),
        "shortfall": answer.shortfall,
        "notes": notes(answer),
        "plans": [figures(question, plan) for plan in answer.plans],
        "frontiers": frontiers,
    }


def figures(question: Question, plan: Prediction) -> Json:
    layout = plan.layout
    kilowatts, price, tokens = layout.uses("kw"), layout.uses("cost"), plan.throughput
    pools = {
        name: {
            "device": machine.device.name,
            "workers": workers,
            "chips_per_worker": machine.chips,
            "parallel": _parallel(machine) if machine.chips > 1 else None,
            "precision": machine.precision,
            "kv_tokens": machine.kv_tokens,
            "holds_experts": machine.holds not in ("attention", "drafter"),
            "stages": [
                {
                    "device": stage.device.name,
                    "chips": machine.width,
                    "precision": stage.precision,
                    "layers": round(stage.share * question.model.config.layers),
                }
                for stage in machine.stages
            ],
        }
        for name, (machine, workers) in zip(("prefill", "decode"), layout.pools, strict=False)
    }
    return {
        "path": layout.path,
        **({"decode": None} | pools),
        "kv_transport": kv_transport(question, layout),
        "kv_bytes_per_second": kv_bandwidth(question, layout) if layout.moves_kv else None,
        "draft_tokens": layout.draft,
        "micro_batches": layout.micro_batches,
        "requests_per_second": plan.rate,
        "users": plan.users,
        "ttft": {"p50": plan.ttft, "p99": plan.ttft_p99},
        "tbt": {"p50": plan.tbt, "p99": plan.tbt_p99},
        "tokens_per_second_per_user": plan.speed,
        "tokens_per_second": tokens,
        "goodput": plan.goodput,
        "within_limits": plan.within_limits,
        "missed": [asdict(miss) for miss in plan.missed],
        "overloaded": plan.is_overloaded,
        "tokens_per_second_per_chip": tokens / (layout.uses("chip") or 1),
        "tokens_per_second_per_kw": kilowatts and tokens / kilowatts,
        "cost_per_million_tokens": price and price / 3600 / tokens * 1e6,
        "bottleneck": plan.bottleneck,
        "commands": commands(question, plan),
    }


def recommendation(answer: SearchResult) -> str:
    plan, question = answer.plans[0], answer.question
    layout = plan.layout
    how = {"local": "in one pool", "auto": "in both pools, with the router choosing the path"}
    way = how.get(layout.path, f"on the {layout.path} path")
    if plan.meets_limits:
        sentence = f"Use {pools_in_words(layout)}, {way}: "
        sentence += f"a predicted goodput of {number(plan.goodput)} tokens/s"
        if (uses := layout.uses(question.rank)) and uses != 1:
            sentence += f", or {number(plan.goodput / uses)} {UNITS[question.rank]}"
    else:
        gives = [f"{number(plan.throughput)} tokens/s in all"]
        gives += [f"{number(plan.speed)} tokens/s within each answer"] * bool(plan.speed)
        gives += [f"a median TTFT of {duration(plan.ttft)}"] * (not plan.is_overloaded)
        sentence = f"The nearest plan is {pools_in_words(layout)}, {way}. "
        listed = " and ".join(filter(None, (", ".join(gives[:-1]), gives[-1])))
        sentence += f"For {load_in_words(question, plan)} it gives a predicted {listed}"
    return sentence + (f"; the bottleneck is {plan.bottleneck}." if plan.bottleneck else ".")


def notes(answer: SearchResult) -> list[str]:
    said, question = list(answer.notes), answer.question
    machines = [machine for machine, _ in answer.plans[0].layout.pools]
    (decoder, workers), users = answer.plans[0].layout.decoding_pool, question.traffic.users or 0
    if (room := workers * decoder.room(question.traffic)) < users:
        said.append(
            f"KV memory holds {counted(room, 'request')} at once, so the other users queue."
        )
    said += [device.origin for device in question.offer if device.origin]
    if foreign := sorted(
        {m.device.name for m in machines if m.device.flops and not m.device.back_end}
    ):
        said.append(
            f"twinpool has no back end for {' or '.join(foreign)}: its command is a sketch."
        )
    said += [*filter(None, (_slow_transport(question, plan.layout) for plan in answer.plans))][:1]
    if machines[0].holds == "attention":
        said.append(
            "The prefill pool holds no feed-forward weights, so prompts cross the link too."
        )
    parts = [part for machine in machines for part in machine.stages or [machine]]
    if others := [m for m in parts if m.device.flops and m.precision != question.precision]:
        said.append(f"{others[0].device.name} runs this in {others[0].precision}.")
    if any(machine.precision in ("fp8", "fp4") for machine in machines):
        said.append(
            f"twinpool has no {question.precision} kernels, so its command is only a sketch."
        )
    return said


def _slow_transport(question: Question, layout: Layout) -> str | None:
    name, rate = kv_transport(question, layout), kv_bandwidth(question, layout)
    if not name or rate >= question.link.bandwidth:
        return None
    advice = "; on a private network, try --kv-transport nixl" * (name == "zmq")
    return f"KV would go by {name}, at {number(rate / 1e9)} GB/s, below the link's rate{advice}."


def pools_in_words(layout: Layout) -> str:
    def pool(machine: Machine, workers: int) -> str:
        groups = f" ({_parallel(machine)} groups of {machine.chips})" * (machine.chips > 1)
        if machine.stages:
            width = f", each a tensor group of {machine.width}" * (machine.width > 1)
            groups = f" (pipelines of {machine.depth} stages{width})"
        chips = (f"{workers * n} x {device.name}" for device, n in machine.devices.items())
        return " and ".join(chips) + groups

    return " with ".join(pool(*each) for each in layout.pools)


def _parallel(machine: Machine) -> str:
    return "pipeline" if machine.stages else "context" if machine.holds == "prompts" else "tensor"


def _spans_machines(machine: Machine) -> bool:
    """Like cards are taken to share a machine. A CPU or a Mac is a machine."""
    is_host = machine.device.back_end in ("cpu", "mps") and machine.holds != "prompts"
    return len(machine.devices) > 1 or (is_host and machine.chips > 1)


def poisson_peak(open_requests: float) -> int:
    """Three standard deviations over this mean, for arrivals at random."""
    return ceil(open_requests + 3 * sqrt(open_requests))


def _memory(
    machine: Machine, part: Machine | Stage, tokens: int, sharers: int, context: int
) -> str | None:
    """A budget for a CPU, if its default would not hold the weights and so many tokens' KV."""
    device, most = part.device, MEMORY_SHARE * part.device.memory
    tokens = min(machine.kv_tokens, tokens)
    kv_bytes = (most - part.weight_bytes) * tokens / max(1, machine.kv_tokens)
    needed = _WITH_WORKSPACE * (part.weight_bytes + kv_bytes)
    is_ample = needed < USABLE * device.memory / sharers and tokens <= context + SPARE_TOKENS
    if device.back_end != "cpu" or is_ample:
        return None
    return f"{int(min(most, max(needed, _LEAST_BUDGET))) >> 20}MiB"


def commands(question: Question, plan: Prediction) -> list[str]:
    layout, traffic = plan.layout, question.traffic
    if not layout.prefill.device.flops:
        return []  # It was measured, and is running.
    drafter = question.drafter.name if question.drafter and layout.draft else "none"
    shared = [question.model.name, "--path", layout.path, "--draft-model", drafter]
    shared += ["--kv-precision", kv] if (kv := question.model.kv_precision) else []
    context = question.model.config.context
    if any(machine.stages for machine, _ in layout.pools):  # Or speed could decide the KV's room.
        shared += ["--max-context", context := question.traffic.longest]
    shared += ["--draft-tokens", layout.draft] * bool(layout.draft)
    shared += ["--micro-batches", layout.micro_batches] * (layout.path in ("draft", "attention"))
    shared += [
        "--tbt-target",
        f"{1000 * (layout.tbt_target or 0):.3f}".rstrip("0").rstrip(".") + "ms",
    ]

    def line(*words: object) -> str:
        return shlex.join(["twinpool", *map(str, words)])

    def holding(
        machine: Machine, part: Machine | Stage, prefix: str = "", devices: str = ""
    ) -> list[object]:
        words = {"device": devices or part.device.back_end or "DEVICE", "precision": part.precision}
        within = "context" if machine.holds == "prompts" else "tensor"
        sizes = {"pipeline": machine.depth, within: machine.width}
        words |= {f"{kind}-parallel": str(size) for kind, size in sizes.items() if size > 1}
        # Unasked, a lone worker leaves half of its machine for one of the other pool.
        sharers = 1 if prefix or _spans_machines(machine) else 2
        workers = layout.prefill_workers if machine is layout.prefill else layout.decode_workers
        at_peak = poisson_peak(plan.users / workers)
        tokens = min(at_peak, traffic.users or inf, machine.limits.sequences) * traffic.longest
        if memory := _memory(machine, part, int(tokens), sharers, context):
            words["memory"] = memory
        return [word for name, value in words.items() for word in (f"--{prefix}{name}", value)]

    if not layout.decode and layout.prefill_workers == 1 and not _spans_machines(layout.prefill):
        own = holding(layout.prefill, layout.prefill, "prefill-")
        return [line("serve", *shared, *own, "--decode-workers", 0)]
    lines = ["export TWINPOOL_BRIDGE_SECRET=...  # the same on every machine"]
    lines.append(line("router", *shared, "--bridge", "tcp://0.0.0.0:8100"))
    for name, (machine, workers) in zip(("prefill", "decode"), layout.pools, strict=False):
        start = name, "--router", "tcp://ROUTER:8100"
        if question.kv_transport == kv_transport(question, layout):
            start += "--kv-transport", question.kv_transport
        if not _spans_machines(machine):
            own = holding(machine, machine)
            lines.append(f"{line(*start, *own)}  # {workers} of these")
            continue
        group = "--group", f"{name}-1", "--group-address", "OWN_ADDRESS"
        again = f"; {workers} such groups, each with its own name" * (workers > 1)
        for device, part in {each.device: each for each in machine.stages or [machine]}.items():
            chips, cards = machine.devices[device], ""
            where = f"{chips} of these, one on each {device.name}"
            if device.back_end == "cuda":
                cards = ",".join(f"cuda:{number}" for number in range(chips))
                where = f"on the machine with {chips} x {device.name}"
            own = holding(machine, part, devices=cards)
            lines.append(f"{line(*start, *own, *group)}  # {where}{again}")
    return lines
