"""Free roles against fixed divisions of eight H100s, in simulated time. No GPU is involved.

python scripts/benchmarks/roles.py [--model qwen3-32b] [--rates 9,11,13] [--kv-rate GB/s]

The real router and workers run on the planner's model of the card. Traffic swings every two
minutes between long prompts and long answers. Simulated workers keep no prefix cache, so no
sequence migrates. KV moves at the rate of `shm`, unless --kv-rate gives another.
"""

import logging
import random
from dataclasses import replace
from itertools import accumulate, count, takewhile

import typer

from twinpool.bench.load import Workload
from twinpool.bench.trace import Request
from twinpool.cli.commands.plan import PlanOptions
from twinpool.planner.hardware.machines import machine_of
from twinpool.planner.layout import Layout
from twinpool.planner.question import Question, Traffic
from twinpool.planner.simulation.cluster import Simulation
from twinpool.planner.simulation.prediction import summary

WORKERS, PHASE_SECONDS, PHASES, STRIDE = 8, 120, 4, 16
LONG_PROMPTS, LONG_ANSWERS = (4000, 50), (200, 1000)
# The planner's defaults.
H100 = PlanOptions(
    draft_model="none",
    device=[f"H100:{WORKERS}"],
    ttft_limit=2,
    tbt_limit=0.1,
    link=12.5e9,
    round_trip=5e-4,
    chip_link=4e11,
    chip_latency=2e-6,
    step_overhead=1e-3,
)


def traffic(rate: float, *shapes: tuple[int, int]) -> Workload:
    chance = random.Random(0)
    times = accumulate(chance.expovariate(rate) for _ in count())
    arrivals = takewhile(lambda at: at < PHASES * PHASE_SECONDS, times)
    requests = [Request(at, *shapes[int(at / PHASE_SECONDS) % len(shapes)]) for at in arrivals]
    return Workload(requests, rate=rate)


def simulated(question: Question, layout: Layout, load: Workload) -> str:
    simulation = Simulation(question, layout, STRIDE)
    result = summary(question, layout, simulation.run(load), PHASES * PHASE_SECONDS)
    requests, changes = result.rate * result.within_limits, simulation.role_changes
    when = f", {len(changes)} changes of role, the last at {changes[-1]:.0f} s" if changes else ""
    return f"{requests:5.2f} requests/s, {result.goodput:5.0f} tokens/s{when}"


def main(model: str = "qwen3-32b", rates: str = "9,11,13", kv_rate: float = 0) -> None:
    logging.disable(logging.WARNING)
    question = H100.question(model, Traffic(*LONG_PROMPTS))
    question = replace(question, measured_kv_bandwidth=1e9 * kv_rate)
    (device,) = question.offer
    prefill, decode = (machine_of(question, device, 1, p, "target") for p in ("prefill", "decode"))
    assert prefill and decode, f"{model} does not fit an H100"
    free = Layout("auto", prefill, prefill, 0, None, WORKERS // 2, WORKERS // 2, free_roles=True)
    layouts = {"free roles": free, "local": Layout("local", prefill, None, 0, None, WORKERS)}
    for size in range(WORKERS // 2, WORKERS):  # Fewer prefill workers fall further behind.
        layouts[f"{size} + {WORKERS - size}"] = Layout(
            "auto", prefill, decode, 0, None, size, WORKERS - size
        )
    print("simulated goodput, with TTFT within 2 s and every gap within 100 ms")
    for rate in map(float, rates.split(",")):
        print(f"{rate:g} requests/s:")
        swinging = traffic(rate, LONG_PROMPTS, LONG_ANSWERS)
        for name, layout in layouts.items():
            print(f"  {name:10}", simulated(question, layout, swinging), flush=True)
        for shape in LONG_PROMPTS, LONG_ANSWERS:
            print(f"  free roles, only {shape}:", simulated(question, free, traffic(rate, shape)))


if __name__ == "__main__":
    typer.run(main)
