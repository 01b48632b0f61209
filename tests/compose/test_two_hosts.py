"""The files for two hosts, as two projects that reach each other only through published ports."""

from functools import partial

from containers import QUICK, docker
from processes import wait_for


def test_a_second_host_decodes_for_the_first(projects, host):
    first = projects("first", "compose.two-hosts.yaml", BRIDGE_ADDRESS=host, **QUICK)
    first.up()
    alone = first.chat("local", tokens=500)
    assert first.workers("decode") == []

    addresses = dict.fromkeys(["ROUTER_HOST", "THIS_HOST", "BRIDGE_ADDRESS"], host)
    second = projects("second", "compose.second-host.yaml", BRIDGE_SECRET="wrong" * 4, **addresses)
    second.compose("up", "-d")
    wait_for(lambda: "TWINPOOL_BRIDGE_SECRET is not the same" in second.log("decode"))

    second.settings["BRIDGE_SECRET"] = first.compose("exec", "router", "cat", "/secret/bridge")
    second.up()
    assert [worker["address"] for worker in first.workers("decode")] == [f"tcp://{host}:8101"]
    for path in "split", "draft", "attention":
        assert alone.startswith(first.chat(path))

    decode = second.container("decode")

    def stop(streaming):
        docker("stop", decode)
        assert not streaming.done(), "it was stopped too late"

    assert first.chat_through(stop, "split", 500) == alone
    for project in second, first:  # The next test publishes the same ports.
        project.remove()


def test_two_hosts_are_one_pipeline_that_forms_again_when_a_rank_is_lost(projects, host):
    settings = dict.fromkeys(["ROUTER_HOST", "THIS_HOST", "BRIDGE_ADDRESS"], host)
    settings |= {"BRIDGE_SECRET": "shared" * 4, "PREFILL_THREADS": 1}
    first = projects("first", "compose.pipeline.yaml", **settings | QUICK)
    second = projects("second", "compose.pipeline.yaml", PREFILL_MEMORY="256MiB", **settings)
    second.compose("up", "-d", "prefill")
    first.up()
    second.up("prefill")
    assert all("neither encrypted" in each.log("prefill") for each in (first, second))
    ((small, large),) = (worker["stages"] for worker in first.workers())
    assert small["memory_bytes"] <= 256 << 20 < large["memory_bytes"]

    alone = first.chat("local", tokens=300)
    restart = partial(docker, "restart", "--time", 0, second.container("prefill"))
    assert first.chat_through(lambda _: restart(), "local", 300) == alone
