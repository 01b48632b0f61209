"""Free roles against every fixed division of eight H100s, in simulated time. No GPU is involved.

python scripts/benchmarks/roles.py [--model qwen3-32b] [--rates 10,11,12]

The real router and workers run on the planner's model of the card. Traffic swings every two
minutes between long prompts and long answers. Simulated workers keep no prefix cache, so no
sequence migrates.
"""

import logging
import random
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
    device=["H100"],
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


def main(model: str = "qwen3-32b", rates: str = "10,11,12") -> None:
    logging.disable(logging.WARNING)
    question = H100.question(model, Traffic(*LONG_PROMPTS))
    (device,) = question.offer
    prefill, decode = (machine_of(question, device, 1, p, "target") for p in ("prefill", "decode"))
    assert prefill and decode, f"{model} does not fit an H100"
    free = Layout("auto", prefill, prefill, 0, None, WORKERS // 2, WORKERS // 2, free_roles=True)
    layouts = {"free roles": free, "local": Layout("local", prefill, None, 0, None, WORKERS)}
    for size in range(1, WORKERS):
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
