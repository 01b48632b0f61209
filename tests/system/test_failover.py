"""Real processes die, freeze and drain under streams of the real 135M model."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx
import pytest

from processes import SMALL, TWINPOOL, is_gone, serving, wait_for
from twinpool.bench.prompts import prompt

WORDS = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 60}
# The long one's KV crosses for several heartbeats, which are how a test learns of it.
SHORT, LONG = prompt(1000, 0, 0), prompt(4200, 0, 0)
EVERYTHING = {
    "model": SMALL,
    "max_tokens": 80,
    "n": 2,
    "seed": 1,
    "frequency_penalty": 0.7,
    "response_format": {"type": "json_schema", "json_schema": {"schema": WORDS}},
    "stream": True,
}


@pytest.fixture(scope="module")
def module_server():
    options = "--max-context", 1024, "--no-prefix-cache", "--draft-tokens", 2
    with serving(SMALL, "--draft-model", SMALL, *options) as server:
        yield server


@pytest.fixture
def server(module_server):
    wait_for(lambda: len(module_server.http.get("/workers").json()) == 2)
    yield module_server
    module_server.wait_until_idle()
    assert "Traceback" not in (output := module_server.process.output()), output


def stream(server, path, choices, stop=None, text=SHORT):
    body, headers = EVERYTHING | {"prompt": text, "stop": stop}, {"X-Twinpool-Path": path}
    with server.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                choices += event.get("choices") or [event]
    return [
        "".join(c["text"] + (c["finish_reason"] or "") for c in choices if c["index"] == index)
        for index in range(2)
    ]


@cache
def undisturbed(server, prompt=SHORT):
    """A stop string from late in the first sample, and the texts with it."""
    text = stream(server, "local", [], None, prompt)[0]
    stop = text[-40:-15]
    texts = stream(server, "local", [], stop, prompt)
    assert texts[0] == f"{text[:-40]}stop"
    server.wait_until_idle()
    return stop, texts


def disturbed(server, phase, harm):
    text = LONG if phase == "transfer" else SHORT
    (stop, expected), choices = undisturbed(server, text), []
    sent = server.metric("bridge_bytes_total", kind="kv")
    path, has_come = {
        "prefill": ("draft", lambda: server.metric("kv_blocks_in_use", pool="prefill")),
        "transfer": ("split", lambda: server.metric("bridge_bytes_total", kind="kv") > sent + 1e6),
        "drafting": ("draft", lambda: len(choices) > 8),
        "decode": ("split", lambda: len(choices) > 8),
    }[phase]
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream, server, path, choices, stop, text)
        wait_for(has_come)
        assert not any(choice["finish_reason"] for choice in choices), "the harm comes too late"
        harm()
        assert streaming.result() == expected


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("phase", ["prefill", "transfer", "drafting", "decode"])
@pytest.mark.parametrize("pool", ["prefill", "decode"])
def test_a_stream_goes_on_unchanged_when_a_worker_dies_or_freezes(server, pool, phase, fate):
    victim, before = server.worker(pool), server.metric("failovers_total")

    def harm():
        os.kill(victim["pid"], fate)
        deadline = 1 if fate == signal.SIGKILL else 5
        wait_for(lambda: (server.worker(pool) or {}).get("id") != victim["id"], deadline)

    try:
        disturbed(server, phase, harm)
    finally:
        if not is_gone(victim["pid"]):
            os.kill(victim["pid"], signal.SIGCONT)
    was_needed = {"transfer": pool, "decode": "decode"}.get(phase, "prefill") == pool
    assert (server.metric("failovers_total") > before) == was_needed


def test_a_drained_worker_hands_its_sequences_over_and_is_replaced(server):
    victim, before = server.worker("decode"), server.metric("failovers_total")

    def drain():
        os.kill(victim["pid"], signal.SIGTERM)
        wait_for(lambda: is_gone(victim["pid"]))

    disturbed(server, "decode", drain)
    assert server.metric("failovers_total") == before
    wait_for(lambda: server.worker("decode"))


def test_status_shows_workers_links_and_reasons(server):
    def status(*options):
        command = [*TWINPOOL, "status", "--url", server.url, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    reply = server.http.post("/v1/completions", json={"model": SMALL, "prompt": "Hi"})
    wait_for(lambda: server.http.get("/status").json()["links"][0]["bytes_per_second"])
    state, shown = json.loads(status("--json")), status()
    assert [worker["pool"] for worker in state["workers"]] == ["prefill", "decode"]
    assert all(word in shown for word in (state["workers"][0]["id"], "Mbit/s", "accepted"))
    assert reply.headers["X-Twinpool-Reason"] in shown


@pytest.mark.parametrize(("limit", "finishes"), [("60s", True), ("100ms", False)])
def test_sigterm_lets_streams_finish_within_a_deadline(limit, finishes):
    body = {
        "model": SMALL,
        "prompt": "1, 2,",
        "max_tokens": 300,
        "ignore_eos": True,
        "stream": True,
    }
    with (
        serving(SMALL, "--max-context", 512, "--drain-time", limit) as server,
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        server.process.terminate()
        text = reply.read().decode()
        assert ('"length"' in text, "shutting_down" in text) == (finishes, not finishes)
        assert server.process.wait(20) == 0
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/health", trust_env=False)
