"""The life of one stack, with the 135M model. In this order."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from containers import QUICK, ROOT, docker, inspect
from processes import SMALL, wait_for

PATHS = "split", "draft", "attention", "local", "auto"
LONG = 500  # Tokens, which outlast any docker command.


@pytest.fixture(scope="module")
def stack(projects, hub):
    project = projects("one", **QUICK)
    hub.downloads.clear()
    project.up()
    return project


@pytest.fixture(scope="module")
def story(stack):
    return stack.chat("local", tokens=LONG)


def query(stack, expression):
    url = f"{stack.prometheus}/api/v1/query"
    reply = httpx.get(url, params={"query": expression}, trust_env=False).json()
    return [v for each in reply["data"]["result"] if math.isfinite(v := float(each["value"][1]))]


def test_a_first_start_downloads_and_packs_once(stack, hub):
    assert hub.downloads[SMALL, "model.safetensors"] == 1
    packed = re.findall(r"Packing \S+ to (\w+)\.", stack.log())
    assert "int8" in packed and len(packed) == len(set(packed))
    assert [inspect(each)["RestartCount"] for each in stack.containers()] == [0] * 5


@pytest.mark.parametrize("service", ["router", "prefill", "decode", "prometheus"])
def test_the_root_is_read_only(stack, service):
    mounts = stack.compose("exec", service, "cat", "/proc/mounts").splitlines()
    (options,) = (words[3] for words in map(str.split, mounts) if words[1] == "/")
    assert "ro" in options.split(",")


def test_every_path_gives_the_same_answer(stack):
    (answer,) = {stack.chat(path) for path in PATHS}
    assert len(answer.split()) > 10
    assert all(
        w["id"] in stack.compose("exec", "router", "twinpool", "status") for w in stack.workers()
    )


def test_kv_crosses_between_containers_through_shared_memory(stack):
    def links():
        return json.loads(stack.compose("exec", "router", "twinpool", "status", "--json"))["links"]

    wait_for(lambda: links()[0]["kv_transport"])
    assert links()[0]["kv_transport"] == "shm"


def test_each_worker_borrows_the_cores_of_the_other(stack):
    for path in "local", "split":
        stack.chat(path, tokens=100)
    wait_for(lambda: ["borrowing" in w["speeds"] for w in stack.workers()] == [True, True], 5)


def test_prometheus_scrapes_the_router_and_the_demo_fills_every_panel(stack):
    wait_for(lambda: query(stack, "up") == [1])
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/twinpool.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
    asked = [
        target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
        for target in targets
    ]
    before = sum(query(stack, "twinpool_requests_total"))
    stack.compose("--profile", "demo", "up", "-d")
    try:
        wait_for(lambda: sum(query(stack, "twinpool_requests_total")) >= before + 12, 300)
        wait_for(lambda: all(query(stack, expression) for expression in asked), 200)
        assert stack.log("demo") == ""
    finally:
        stack.compose("rm", "--stop", "--force", "demo")


@pytest.mark.parametrize("fate", ["kill", "pause", "disconnect"])
@pytest.mark.parametrize(("pool", "path"), [("decode", "split"), ("prefill", "draft")])
def test_a_stream_goes_on_unchanged_when_its_worker_is_lost(stack, story, pool, path, fate):
    stack.wait_for_workers(2)
    victim, network = stack.container(pool), f"{stack.name}_default"
    harm, cure = {
        "kill": (["kill"], ["start"]),
        "pause": (["pause"], ["unpause"]),
        "disconnect": (["network", "disconnect", network], ["network", "connect", network]),
    }[fate]

    def lose(streaming):
        docker(*harm, victim)
        assert not streaming.done(), "the harm came too late"

    try:
        assert stack.chat_through(lose, path, LONG) == story
        assert stack.workers(pool) == []
    finally:
        docker(*cure, victim)
    stack.wait_for_workers(2)
    assert story.startswith(stack.chat("split"))
    assert "Traceback" not in stack.log()


def test_each_of_three_decode_workers_can_serve(stack, story):
    stack.wait_until_healthy("prefill", "decode")
    stack.up("--scale", "decode=3")
    stack.wait_for_workers(4)
    with ThreadPoolExecutor(6) as pool:
        assert all(map(story.startswith, pool.map(stack.chat, ["split"] * 6)))
    everyone = set(stack.containers("decode"))
    for one in everyone:
        docker("pause", *everyone - {one})
        wait_for(lambda: len(stack.workers("decode")) == 1)
        assert story.startswith(stack.chat("split"))
        docker("unpause", *everyone - {one})
        stack.wait_for_workers(4)
    stack.wait_until_healthy("decode")
    stack.up("--scale", "decode=1")
    stack.wait_for_workers(2)


def test_an_alert_fires_while_the_router_is_down_and_the_workers_then_rejoin(stack, story):
    def starts():
        return [
            inspect(each)["State"]["StartedAt"] for each in stack.containers("prefill", "decode")
        ]

    firing, before = 'ALERTS{alertname="TwinpoolRouterDown", alertstate="firing"}', starts()
    assert query(stack, firing) == []
    docker("stop", router := stack.container("router"))
    wait_for(lambda: query(stack, firing), 150)
    docker("start", router)
    stack.wait_for_workers(2)
    assert story.startswith(stack.chat("split")) and starts() == before
    wait_for(lambda: query(stack, "up") == [1])


def test_down_lets_an_open_stream_finish(stack, story):
    def takes_requests():
        with suppress(httpx.TransportError):
            return stack.http.get("/health").is_success

    def down(streaming):
        with ThreadPoolExecutor(1) as pool:
            stopping = pool.submit(stack.compose, "down")
            wait_for(lambda: not takes_requests())
            assert not streaming.done(), "it was stopped too late"
            stopping.result()

    assert stack.chat_through(down, "split", LONG) == story
    assert stack.containers() == []


def test_a_second_start_needs_no_hub_and_packs_nothing(stack, story):
    stack.settings["HF_HUB_OFFLINE"] = 1
    stack.up()
    assert story.startswith(stack.chat("split"))
    assert "Packing" not in stack.log()
