import json
import shlex

import pytest
import typer
from typer.testing import CliRunner

from processes import serving
from twinpool.cli.main import app
from twinpool.engine.models import build_model
from twinpool.engine.quantization.recipe import Recipe
from twinpool.planner.models import PRESETS

CATALOGUE = """device,memory_gb,bandwidth_tb_s,bf16_pflops,watts,price_per_hour
[red]RTX big,80,3,1,700,2
sram,4,100,0.05,200,9
"""
SHORT = "--prompt-tokens", 256, "--output-tokens", 32


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "devices.csv").write_text(CATALOGUE)

    def run(*words, status=0):
        ran = CliRunner().invoke(
            app, ["plan", *map(str, words), "--catalogue", str(tmp_path / "devices.csv")]
        )
        assert ran.exit_code == status, ran.output or ran.exception
        return json.loads(ran.stdout) if "--json" in words else ran.output

    return run


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("llama-3.1-8b", 8.03, 7.5),
        ("llama-3.1-405b", 405.9, 404),
        ("mixtral-8x7b", 46.7, 12.8),
        ("qwen3-235b-a22b", 235, 21.6),
    ],
)
def test_presets_have_the_sizes_that_their_names_say(name, billions, active):
    model = PRESETS[name]
    assert (model.parameters / 1e9, model.active_parameters / 1e9) == pytest.approx(
        (billions, active), rel=0.01
    )
    counted = {
        weight.parts: weight.rows * weight.columns for weight in build_model(model.config).weights()
    }
    assert model.parameters == pytest.approx(sum(counted.values()), rel=0.001)


def test_one_pool_wins_on_throughput_and_two_where_gaps_must_be_short(plan):
    offer = (
        "llama-3.1-8b",
        *SHORT,
        "--device",
        "big:2",
        "--device",
        "sram:4",
        "--draft-model",
        "none",
        "--json",
    )
    loose = plan(*offer)
    assert loose == plan(*offer) and loose["predicted"] and loose["rank"] == "cost"
    best = loose["plans"][0]
    assert (best["path"], best["prefill"]["device"]) == ("local", "[red]RTX big")
    assert best["cost_per_million_tokens"] == pytest.approx(
        4 / 3600 / best["tokens_per_second"] * 1e6
    )
    assert best["tokens_per_second_per_kw"] == pytest.approx(best["tokens_per_second"] / 1.4)
    tight = plan(
        *offer,
        "--tbt-limit",
        "2ms",
        "--step-overhead",
        "10us",
        "--link",
        "400GB/s",
        "--round-trip",
        "10us",
        "--rank",
        "total",
    )
    assert (tight["plans"][0]["path"], tight["plans"][0]["decode"]["device"]) == ("split", "sram")


def test_it_sizes_pools_for_a_rate_and_prints_commands_that_parse(plan, tmp_path):
    words = "llama-3.1-8b", *SHORT, "--device", "big:64", "--rate", 300
    plans = plan(*words, "--json")["plans"]
    assert {each["path"] for each in plans} == {"local", "auto", "split", "draft", "attention"}
    assert 2 < plans[0]["prefill"]["workers"] < 16 and plans[0][
        "tokens_per_second"
    ] == pytest.approx(9600)
    commands = typer.main.get_command(app).commands
    for line in (
        line for each in plans for line in each["commands"] if line.startswith("twinpool")
    ):
        _, name, *options = shlex.split(line, comments=True)
        commands[name].make_context(name, options)
    shown = plan("llama-3.1-8b", *SHORT, "--device", "big", "--plot", tmp_path / "frontier.png")
    assert (
        "Use 1 x [red]RTX big" in shown
        and "These are predictions" in shown
        and "twinpool serve" in shown
    )
    assert (tmp_path / "frontier.png").read_bytes()[1:4] == b"PNG"


def test_a_model_that_fits_nowhere_gets_the_reason_and_a_plan_with_more_chips(plan):
    words = "llama-3.1-405b", *SHORT, "--device", "big", "--concurrency", 2, "--json"
    answer = plan(*words, status=1)
    assert "fits nowhere" in answer["shortfall"] and answer["traffic"]["concurrency"] == 2
    assert answer["plans"][0]["prefill"]["chips_per_worker"] == 6  # 418 GB, at 72 on each.


def test_a_config_and_a_trace_are_enough(plan, target, tmp_path):
    lines = [
        {"arrival": 0, "prompt": "Why?", "output_tokens": 9},
        {"arrival": 2, "prompt_tokens": 99, "output_tokens": 1},
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    answer = plan(target.folder / "config.json", "--trace", tmp_path / "trace.jsonl", "--json")
    assert answer["plans"][0]["tokens_per_second"] == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["llama-9"], "not a preset"),
        (["llama-3.1-8b", "--device", "tpu"], "not in the catalogue"),
        (["llama-3.1-8b", "--rate", "nan"], "--rate takes"),
        (["llama-3.1-8b", "--prompt-tokens", 200_000], "shorten the requests"),
        (["llama-3.1-8b", "--plot", "x.doc"], "cannot draw"),
    ],
)
def test_bad_input_gets_one_line(plan, words, said):
    assert said in (output := plan(*words, status=1)) and output.count("\n") == 1


def test_it_takes_its_times_from_a_running_deployment(plan, target, drafter):
    with serving(
        target.folder, "--draft-model", drafter.folder, "--draft-tokens", 2, "--no-lend"
    ) as server:
        server.complete("Once", "split", max_tokens=200, temperature=0)
        server.wait_until_idle()
        answer = plan(
            "--measure", server.url, "--prompt-tokens", 8, "--output-tokens", 99, "--json"
        )
        decode = server.worker("decode")
    assert {each["path"] for each in answer["plans"]} == {"local", "split", "draft", "attention"}
    assert answer["acceptance"] == decode["draft_tokens_accepted"] / decode["draft_tokens_tested"]
    (split,) = (each for each in answer["plans"] if each["path"] == "split")
    assert split["tbt"]["p50"] > decode["step_seconds"] and split["draft_tokens"] == 2


def test_a_draft_model_takes_the_memory_of_int6(plan):
    offer = "--device", "big:2", "--draft-model", "llama-3.2-1b", "--precision", "int8", "--json"
    plans = plan("llama-3.1-8b", *SHORT, *offer, "--tbt-limit", "1s")["plans"]
    both = next(each for each in plans if each["decode"] and each["path"] in ("auto", "split"))
    # A token takes 128 KiB, and 32 more in the draft model, which the engine packs as int6.
    taken = (both["prefill"]["kv_tokens"] * 128 - both["decode"]["kv_tokens"] * 160) * 1024
    recipe = Recipe(PRESETS["llama-3.2-1b"].config, "int6")
    assert taken == pytest.approx(recipe.bits(recipe.model.weights()) / 8, rel=0.005)


def test_fewer_bits_of_weights_and_of_kv_leave_room_for_more_tokens(plan):
    def best(*words):
        offer = "--device", "big:1", "--draft-model", "none", "--json"
        return plan("llama-3.1-8b", *SHORT, *offer, *words)["plans"][0]

    wide, int4, int8_kv = best(), best("--precision", "int4"), best("--kv-precision", "int8")
    room = wide["prefill"]["kv_tokens"]
    # A token takes 128 KiB, and Llama 3.1 8B is 8.28 GB in int8 and 4.76 in int4.
    assert (int4["prefill"]["kv_tokens"] - room) * 2**17 == pytest.approx(3.52e9, rel=0.01)
    assert int8_kv["prefill"]["kv_tokens"] / room == pytest.approx(256 / 132, rel=0.001)
    assert "--prefill-precision int4" in int4["commands"][0]
    assert "--kv-precision int8" in int8_kv["commands"][0]
