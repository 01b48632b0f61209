"""Real processes: each KV transport, a migration, and a worker that changes its role under load."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import tiny
from processes import SMALL, TWINPOOL, Server, is_gone, running, serving, wait_for
from twinpool.bench.launch import free_port

PROMPT = tiny.random_tokens(600)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.mark.parametrize("transport", ["auto", "zmq", *["nixl"] * (sys.platform == "linux")])
def test_a_chat_is_handed_over_and_then_migrates_on_each_transport(model, transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    asked = {"max_tokens": 3000, "temperature": 1, "seed": 1}

    def link():
        return server.http.get("/status").json()["links"][0]

    with serving(model, "--kv-transport", transport, "--no-prefix-cache") as server:
        expected = server.complete(PROMPT, "local", **asked).choices[0].text
        wait_for(lambda: link()["kv_transport"] and link()["kv_bytes_per_second"])
        assert link()["kv_transport"] == transport.replace("auto", "shm")
        victim, said = server.worker("decode")["pid"], []
        for chunk in server.complete(PROMPT, "split", stream=True, **asked):
            said.append(chunk.choices[0].text)
            if len(said) == 5:
                os.kill(victim, signal.SIGTERM)
        sockets = psutil.Process(server.worker("prefill")["pid"]).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} <= {"127.0.0.1"}
        assert "".join(said) == expected
        assert server.metric("migrations_total") and not server.metric("failovers_total")
        wait_for(lambda: is_gone(victim))
        output = server.process.output()
        assert "falls back" not in output and ("not encrypted" in output) == (transport == "nixl")


def test_a_worker_changes_its_role_under_load_and_no_token_changes():
    port, bridge = free_port(), f"tcp://127.0.0.1:{free_port()}"
    options = SMALL, "--draft-model", "none", "--max-context", 128, "--quiet"
    with ExitStack() as stack, ThreadPoolExecutor(96) as pool:
        router = stack.enter_context(
            running("router", *options, "--bridge", bridge, "--port", port)
        )
        for _ in range(3):
            stack.enter_context(running("worker", "--router", bridge, "--threads", 1))
        (server := Server(router, port)).wait_until_healthy()

        def pools():
            return sorted(worker["pool"] for worker in server.http.get("/workers").json())

        def ask(seed):
            reply = server.complete([9, 8], "split", max_tokens=24, temperature=1, seed=seed % 4)
            return reply.choices[0].text

        def keep_asking(seed):
            texts = {ask(seed)}
            while not server.metric("role_changes_total") and time.monotonic() < deadline:
                texts.add(ask(seed))
            return texts | {ask(seed)}

        wait_for(lambda: pools() == ["decode", "prefill", "prefill"])
        expected = [{ask(seed)} for seed in range(4)]
        deadline = time.monotonic() + 120
        assert [*pool.map(keep_asking, range(96))] == expected * 24
        assert pools() == ["decode", "decode", "prefill"] and not server.metric("failovers_total")
        shown = subprocess.check_output([*TWINPOOL, "status", "--url", server.url], text=True)
        assert "requests a second" in router.output() and "free role" in shown
