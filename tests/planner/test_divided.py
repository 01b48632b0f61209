"""Plans for a model that fits in no one device, on the built-in catalogue."""

import json
import shlex

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from twinpool.cli.main import app
from twinpool.planner.output.report import poisson_peak

ONE_USER = "--concurrency 1 --output-tokens 16 --draft-model none --ttft-limit 200s --tbt-limit 5s"


def plans(line):
    ran = CliRunner().invoke(app, ["plan", *line.split(), *ONE_USER.split(), "--json"])
    assert ran.exit_code == 0, ran.output or ran.exception
    found, commands = json.loads(ran.stdout)["plans"], typer.main.get_command(app).commands
    for command in (c for plan in found for c in plan["commands"] if c.startswith("twinpool")):
        _, name, *options = shlex.split(command, comments=True)
        commands[name].make_context(name, options)
    return {plan["path"]: plan for plan in found}


def test_unlike_cards_each_get_no_more_layers_than_they_hold():
    plan = plans("qwen3-32b --device 5090 --device 3060")["local"]
    small, large = (stage["layers"] for stage in plan["prefill"]["stages"])
    assert small + large == 64 and 0.5 * small < 12 and 0.5 * large < 32  # GB, at 0.5 a layer.
    assert plan["tbt"]["p50"] > 0.5e9 * (small / 0.36e12 + large / 1.792e12)
    assert all("--pipeline-parallel 2 --group" in line for line in plan["commands"][2:])
    assert "--max-context" in plan["commands"][1]


def test_like_cards_of_an_unlike_pipeline_share_one_command():
    commands = plans("qwen3-32b --device 3060:2 --device 4090")["local"]["commands"]
    devices = [line.partition("--device ")[2].split()[0] for line in commands[2:]]
    assert sorted(devices) == ["cuda:0", "cuda:0,cuda:1"]


def test_a_command_names_its_memory_only_where_the_default_would_not_do():
    (small,), (large,) = (
        plans(f"{model} --device 5800X:1 --prompt-tokens 32 {more}")["local"]["commands"]
        for model, more in (("llama-3.2-1b", ""), ("qwen3-32b", "--precision int6"))
    )
    assert "memory" not in small and "--prefill-memory" in large


def test_the_memory_that_a_command_names_holds_long_prompts_and_many_users():
    def mebibytes(traffic):
        words = f"plan llama-3.1-8b --device 5800X:1 --draft-model none {traffic} --json".split()
        ran = CliRunner().invoke(app, [*words, "--ttft-limit", "20000s", "--tbt-limit", "50s"])
        (command,) = json.loads(ran.stdout)["plans"][0]["commands"]
        return int(command.partition("--prefill-memory ")[2].partition("MiB")[0] or 0)

    # The weights take 7,900 MiB, and a token an eighth of one.
    assert mebibytes("--prompt-tokens 64000 --output-tokens 16 --concurrency 2") > 7900 + 16_000
    assert mebibytes("--prompt-tokens 4000 --output-tokens 16 --concurrency 36") > 7900 + 18_000
    assert not mebibytes("--prompt-tokens 2000 --output-tokens 16 --rate 0.001")


@pytest.mark.parametrize("mean", [0.001, 0.2, 0.5, 3, 40])
def test_the_peak_that_memory_is_named_for_is_seldom_passed(mean):
    counts = np.random.default_rng(0).poisson(mean, 10_000)
    assert np.quantile(counts, 0.99) <= poisson_peak(mean) <= counts.max() + 1


def test_three_cpus_hold_in_int8_what_two_cannot():
    pool = plans("llama-3.1-70b --device 5800X:3 --prompt-tokens 32")["local"]
    assert (pool["prefill"]["parallel"], pool["prefill"]["precision"]) == ("pipeline", "int8")
    assert len(pool["prefill"]["stages"]) == 3


def test_a_small_card_attends_while_several_cpus_hold_the_experts():
    plan = plans("mixtral-8x7b --device 3060 --device 5800X:2")["attention"]
    assert "3060" in plan["prefill"]["device"] and not plan["prefill"]["holds_experts"]
    assert plan["decode"]["workers"] * plan["decode"]["chips_per_worker"] == 2  # For 46 GB.
    assert all("--memory" in line for line in plan["commands"] if line.startswith("twinpool dec"))


@pytest.mark.parametrize(
    ("line", "transport", "gigabytes"),
    [
        ("--device H100:2", "shm", 3.7),
        ("--device H100:64", "shm", 3.7),
        ("--device H100:2 --link 10Gbit/s", "zmq", 1.0),
        ("--device 5800X:2 --kv-transport shm", "zmq", 1.0),
        ("--device H100 --device 4090", "zmq", 1.0),
        ("--device H100 --device 4090 --kv-transport nixl", "nixl", 3.0),
        ("--device H100 --device 4090 --kv-transport nixl --link 1Gbit/s", "nixl", 0.125),
    ],
)
def test_kv_moves_at_the_rate_of_the_transport_that_the_workers_would_have(
    line, transport, gigabytes
):
    found = plans(f"llama-3.1-8b {line} --prompt-tokens 1000")
    plan = found.get("split") or found["auto"]
    assert (plan["kv_transport"], plan["kv_bytes_per_second"]) == (transport, gigabytes * 1e9)
    assert ("--kv-transport" in plan["commands"][-1]) == (transport == "nixl")
    assert found["local"]["kv_transport"] is None


def test_more_cards_than_a_machine_has_are_sized_and_simulated_on_zeromq():
    def plan(more):
        words = "plan llama-3.1-8b --device H100:48 --draft-model none --rate 600 --json"
        lengths = "--prompt-tokens 256 --output-tokens 16 --tbt-limit 1s --requests 200"
        ran = CliRunner().invoke(app, f"{words} {lengths} {more}".split())
        (found,) = (each for each in json.loads(ran.stdout)["plans"] if each["path"] == "auto")
        return found | {"commands": None}

    assert plan("") == plan("--kv-transport zmq")
