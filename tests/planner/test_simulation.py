"""The simulation against closed forms, on a machine whose times are round numbers."""

from dataclasses import replace

import numpy as np
import pytest

from twinpool.bench.load import at_concurrency, at_rate
from twinpool.cli.commands.plan import PlanOptions
from twinpool.costs.model import Roofline
from twinpool.costs.remote import Link, tokens_per_round
from twinpool.engine.scheduler import Limits
from twinpool.planner.hardware.catalogue import Device
from twinpool.planner.hardware.machines import Machine, Stage, Timing
from twinpool.planner.layout import Layout
from twinpool.planner.question import Traffic
from twinpool.planner.simulation.cluster import Simulation
from twinpool.planner.simulation.prediction import predict

READ, ROW = 0.01, 0.001
LINK = Link(1e9, 0.002)


def machine(holds="target", read=READ, row=ROW, chunk=240, kv_tokens=100_000, drafting=None):
    timing = Timing(Roofline(read, row, 1e-15, 1e-15, ffn_share=0.5))
    return Machine(
        Device("toy", 0, 0, {}),
        1,
        "int8",
        holds,
        timing,
        drafting,
        kv_tokens,
        Limits(64, 256, chunk),
    )


def step(rows):
    return (READ**4 + (ROW * rows) ** 4) ** 0.25


PREFILL = step(168) + step(32)  # Of 200 tokens. A chunk is 16 steps, to the nearest 24 rows.


def question(load, **changes):
    request = load.requests[0]
    traffic = Traffic(request.prompt, request.output_tokens, load.rate, load.concurrency, load)
    options = PlanOptions(
        ttft_limit=9,
        tbt_limit=9,
        link=1,
        round_trip=1,
        chip_link=1,
        chip_latency=1,
        step_overhead=1,
    )
    return replace(options.question("llama-3.1-8b", traffic), link=LINK, **changes)


def alone(layout, output=50, **changes):
    return predict(question(at_concurrency(1, 3, 200, output), **changes), layout, 0, 1)


def test_a_lone_request_takes_its_prompt_and_then_a_step_for_each_token():
    result = alone(Layout("local", machine(), None))
    assert result.ttft == pytest.approx(PREFILL) and result.tbt == pytest.approx(step(1))
    assert result.throughput == pytest.approx(50 / (PREFILL + 49 * step(1)))


def test_on_split_its_first_gap_holds_the_transfer():
    result = alone(Layout("split", machine(), machine(read=0.002, row=1e-9), decode_workers=1))
    # The KV of 160 tokens has left while the second chunk was computed.
    moving = (200 - 160) * (2 * 32 * 8 * 128 * 2) / LINK.bandwidth + LINK.round_trip / 2
    assert result.ttft == pytest.approx(LINK.round_trip + PREFILL)  # Room is reserved first.
    assert result.tbt == pytest.approx(0.002)
    assert result.tbt_p99 == pytest.approx(moving + 0.002)


def test_on_attention_each_layer_crosses_the_link():
    result = alone(
        Layout("attention", machine(), machine("ffn", READ / 10, ROW / 10), decode_workers=1)
    )
    crossing = 32 * (LINK.round_trip + 2 * 4 * 4096 / LINK.bandwidth)
    assert result.tbt == pytest.approx(0.55 * step(1) + crossing)


def pipeline(whole):
    halves = (Stage(whole.device, "int8", 0.5, whole.timing),) * 2
    return replace(whole, chips=2, stages=halves, limits=replace(whole.limits, prompt_steps=3))


def test_two_equal_stages_nearly_halve_a_long_prefill_and_one_chat_is_no_faster():
    asked = question(at_concurrency(1, 2, 2000, 20))
    one, two = (
        predict(asked, Layout("local", each, None, micro_batches=None), 0, 1)
        for each in (machine(), pipeline(machine()))
    )
    assert 1.5 < one.ttft / two.ttft < 2 and two.tbt == pytest.approx(one.tbt)


def test_two_equal_stages_both_work_on_many_chats():
    whole, asked = machine(read=ROW), question(at_concurrency(16, 16, 4, 100))
    one, two = (
        predict(asked, Layout("local", each, None, micro_batches=None), 0, 16)
        for each in (whole, pipeline(whole))
    )
    assert 1.7 < two.throughput / one.throughput <= 2


def test_without_experts_a_prompt_crosses_the_link_too():
    result = alone(Layout("attention", machine("attention"), machine("ffn"), decode_workers=1))
    crossing = 32 * (2 * LINK.round_trip + 200 * 2 * 4 * 4096 / LINK.bandwidth)
    assert result.ttft == pytest.approx(PREFILL + crossing, rel=0.02)


@pytest.mark.parametrize("busy", [0.3, 0.7])
def test_a_single_queue_waits_as_pollaczek_and_khinchine_say(busy):
    service = step(48)
    load = at_rate(busy / service, 6000, 48, 1, seed=1)
    calls = Simulation(question(load), Layout("local", machine(chunk=48), None)).run(load)
    # A step's rows may be shared between prompts, which changes their order and not the work.
    finishes, free_at = [], 0.0
    for request in load.requests:
        finishes.append(free_at := max(free_at, request.arrival) + service)
    assert max(call.first_at for call in calls) == pytest.approx(finishes[-1], rel=1e-3)
    one_at_a_time = replace(machine(chunk=48), limits=Limits(1, 1, 48))
    calls = Simulation(question(load), Layout("local", one_at_a_time, None)).run(load)
    np.testing.assert_allclose([call.first_at for call in calls], finishes)
    waited = np.mean([call.first_at - call.sent - service for call in calls])
    assert waited == pytest.approx(busy * service / (2 * (1 - busy)), rel=0.12)


@pytest.mark.parametrize(("acceptance", "draft"), [(0.0, 3), (0.5, 2), (0.8, 4)])
@pytest.mark.parametrize("stride", [1, 16])
def test_a_round_gives_the_expected_tokens_for_its_acceptance(acceptance, draft, stride):
    expected = (1 - acceptance ** (draft + 1)) / (1 - acceptance)
    assert tokens_per_round(acceptance, draft) == pytest.approx(expected)
    load, drafting = at_concurrency(1, 1, 10, 9000), Timing(Roofline(1e-3, 1e-9, 0, 0))
    layout = Layout("local", machine(drafting=drafting), None, draft)
    (call,) = Simulation(question(load, acceptance=acceptance), layout, stride).run(load)
    assert 8999 / sum(count for _, count in call.gaps) == pytest.approx(expected, rel=0.03)
    assert call.gaps[6][0] == pytest.approx(step(draft + 1) + draft * 1e-3)


@pytest.mark.parametrize("path", ["local", "split", "auto", "draft", "attention"])
def test_every_request_ends_even_where_blocks_run_out(path):
    small, load = machine(kv_tokens=900), at_concurrency(6, 18, 100, 300)
    decode = {"local": None, "draft": machine("drafter"), "attention": machine("ffn")}.get(
        path, small
    )
    layout = Layout(path, small, decode, 2 * (path == "draft"), 2, 1, int(bool(decode)))
    assert [call.tokens for call in Simulation(question(load), layout).run(load)] == [300] * 18
