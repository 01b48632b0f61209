"""Workers under their containers' limits."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from containers import DEFAULT, QUICK, THROUGH_TRANSFORMERS, docker, inspect
from processes import SMALL, wait_for
from twinpool.cli.options import parse_size

MIB = 2**20
POOLS = "prefill", "decode"


@pytest.fixture(scope="module")
def module_stack(projects):
    return projects("limits")


@pytest.fixture
def stack(module_stack):
    usual = dict(module_stack.settings)
    yield module_stack
    module_stack.remove()
    module_stack.settings = usual


def last_words(stack, pool, *options):
    """Of a worker that is to stop by itself."""
    name = f"{stack.name}-refused"
    stack.compose("run", "-d", "--name", name, "--no-deps", pool, "twinpool", pool, *options)
    try:
        assert docker("wait", name, timeout=200) == "1", docker("logs", name)
        lines = docker("logs", name).splitlines()
        (line,) = (each for each in lines if not re.search("Waiting for| INFO ", each))
    finally:
        docker("rm", "--force", name)
    return line


def wanted_limit(line):
    return parse_size(re.search(r"needs one of (\S+)", line)[1])


def assert_none_was_killed(stack):
    states = [inspect(each) for each in stack.containers(*POOLS)]
    assert {(each["RestartCount"], each["State"]["OOMKilled"]) for each in states} == {(0, False)}


def fill_caches(stack, tokens, prompts):
    """With prompts that share nothing, all at once, some of them under a grammar."""
    model = stack.openai.models.list().data[0].id

    def ask(number):
        body = {"model": model, "prompt": [100 + number] * tokens, "max_tokens": 8, "logprobs": 5}
        if number % 2:
            body["response_format"] = {"type": "json_object"}
        path = {"X-Twinpool-Path": "split"}
        return stack.http.post("/v1/completions", json=body, headers=path).status_code

    with ThreadPoolExecutor(prompts) as pool:
        assert set(pool.map(ask, range(prompts))) == {200}


@pytest.mark.parametrize(
    ("model", "precision", "context"),
    [
        (SMALL, "int8", 1024),
        (SMALL, "float32", 1024),
        (SMALL, "bfloat16", 256),
        (THROUGH_TRANSFORMERS, "float32", 256),
        (DEFAULT, "int8", 256),
    ],
)
def test_the_limit_that_a_refusal_names_is_enough_from_an_empty_volume(
    stack, model, precision, context
):
    stack.settings |= {"MODEL": model, "DRAFT_MODEL": "ngram", "MAX_CONTEXT": context}
    stack.settings |= {"TEST_PRECISION": precision, "PREFILL_MEMORY_LIMIT": "600m"}
    stack.compose("run", "--rm", "secret")
    stack.compose("up", "-d", "--no-deps", "router")
    enough = wanted_limit(last_words(stack, "prefill"))

    stack.settings["PREFILL_MEMORY_LIMIT"] = enough - 49 * MIB  # Just past its margin.
    assert wanted_limit(last_words(stack, "prefill")) == enough

    stack.settings |= {"PREFILL_MEMORY_LIMIT": enough, "DECODE_MEMORY_LIMIT": enough}
    stack.up()
    fill_caches(stack, context - 10, prompts=4)
    assert_none_was_killed(stack)


def test_the_limit_that_a_fallback_names_is_enough_to_pack_the_drafter_too(stack):
    stack.settings |= {"MAX_CONTEXT": 256, "DECODE_MEMORY_LIMIT": "2800m"}
    stack.compose("run", "--rm", "secret")
    stack.compose("up", "-d", "--no-deps", "router", "decode")
    said = wait_for(lambda: re.search("Holding only the model: .*", stack.log("decode")), 200)
    stack.remove()
    stack.settings["DECODE_MEMORY_LIMIT"] = wanted_limit(said[0])
    stack.compose("run", "--rm", "secret")
    stack.compose("up", "-d", "--no-deps", "router", "decode")
    wait_for(lambda: stack.workers("decode"), 400)
    assert re.findall(r"Packing \S+ to (\w+)\.", stack.log("decode")) == ["int6", "int8"]
    assert inspect(stack.container("decode"))["RestartCount"] == 0


def test_a_limit_too_small_for_torch_is_named_before_the_kernel_acts(stack):
    stack.settings["DECODE_MEMORY_LIMIT"] = "150m"
    stack.compose("run", "--rm", "secret")
    assert "the memory limit is 150MiB" in last_words(stack, "decode")


def test_a_budget_must_leave_room_under_the_limit(stack):
    stack.settings |= QUICK | {"DECODE_MEMORY_LIMIT": "1g", "DECODE_MEMORY": "1GiB"}
    stack.compose("run", "--rm", "secret")
    stack.compose("up", "-d", "--no-deps", "router")
    assert last_words(stack, "decode").endswith("raise the limit, or lower --memory")


def test_serve_divides_one_limit_among_its_processes(stack):
    def serve(limit):
        stack.settings |= QUICK | {"DRAFT_MODEL": "ngram", "TEST_ROUTER_LIMIT": limit}
        words = "run", "-d", "--service-ports", "--no-deps", "router"
        return stack.compose(*words, "twinpool", "serve", "--host", "0.0.0.0").split()[-1]

    stack.compose("run", "--rm", "secret")
    refused = serve("1g")
    assert docker("wait", refused, timeout=200) == "1"
    assert "the prefill pool needs" in docker("logs", refused)  # It needs more than decode.
    enough = wanted_limit(docker("logs", refused))
    docker("rm", refused)
    container = serve(enough)
    try:
        stack.wait_for_workers(2)
        fill_caches(stack, 1000, prompts=4)
        assert "killed" not in docker("logs", container)
    finally:
        docker("rm", "--force", container)


def test_threads_keep_to_a_cpu_limit_and_less_than_a_core_is_announced(stack):
    stack.settings |= QUICK | {"PREFILL_CPU_LIMIT": 1, "DECODE_CPU_LIMIT": 0.5}
    stack.settings |= {"PREFILL_THREADS": "100%", "DECODE_THREADS": "100%"}
    stack.up()
    assert stack.chat("split", tokens=100) == stack.chat("local", tokens=100)
    wait_for(lambda: [w["cores"] for w in stack.workers()] == [1, 1])
    assert not any("borrowing" in worker["speeds"] for worker in stack.workers())
    assert "CPU limit" not in stack.log("prefill")
    assert "The CPU limit is 0.5 cores" in stack.log("decode")
    assert "Lost" not in stack.log()
