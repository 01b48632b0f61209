"""The files for two hosts, as two projects that reach each other only through published ports."""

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
