"""Workers that join over TCP, as from other machines. Everything here stays on loopback."""

import os
import re
import subprocess
from contextlib import ExitStack

import pytest

import tiny
from processes import TWINPOOL, Server, free_port, running, serving, wait_for

SECRET = "correct horse battery staple"


def knowing(secret):
    return {"env": os.environ | {"TWINPOOL_BRIDGE_SECRET": secret}}


@pytest.fixture
def server(target):
    bridge = f"tcp://127.0.0.1:{free_port()}"
    with serving(
        target.name, "--bridge", bridge, "--decode-workers", 0, **knowing(SECRET)
    ) as server:
        server.bridge = bridge
        yield server


def test_the_printed_command_adds_workers_that_then_share_the_load(server, tmp_path):
    (command,) = wait_for(lambda: re.findall("twinpool (decode .*)", server.process.output()))
    assert SECRET not in server.process.output()
    (tmp_path / "secret").write_text(f"{SECRET}\r\n", "utf-16")  # As PowerShell saves it.
    with (
        running(*command.split(), "--threads", 1, **knowing(SECRET)),
        running(*command.split(), "--threads", 1, "--bridge-secret-file", tmp_path / "secret"),
    ):
        wait_for(lambda: len(server.http.get("/workers").json()) == 3)
        prompts = [f"{i} " * 20 for i in range(40)]
        texts = [
            [c.text for c in server.complete(prompts, path, temperature=0, max_tokens=40).choices]
            for path in ("split", "local")
        ]
        assert texts[0] == texts[1]

        def all_have_worked():
            # A worker that measured itself in a slow moment is chosen only once the other is busy.
            server.complete(prompts * 3, "split", temperature=0, max_tokens=120)
            return all(w["tokens_in_cache"] for w in server.http.get("/workers").json())

        wait_for(all_have_worked)


def test_a_worker_with_the_wrong_secret_or_none_is_turned_away_and_says_why(server):
    with ExitStack() as stack:
        workers = [
            stack.enter_context(running("decode", "--router", server.bridge, **knowing(secret)))
            for secret in (SECRET.upper(), "")
        ]
        for worker in workers:
            assert worker.wait(60) == 1
            assert "TWINPOOL_BRIDGE_SECRET is not the same" in worker.output()
    assert not server.worker("decode")


def test_a_pair_that_cannot_reach_each_other_is_named_and_routed_around(server):
    wrong = "--bridge-host", "127.0.0.1", "--advertise", "127.0.0.2"
    with running("decode", "--router", server.bridge, *wrong, **knowing(SECRET)):
        decode = wait_for(lambda: server.worker("decode"))
        assert server.complete("Hi", max_tokens=8).usage.completion_tokens == 8
        wait_for(lambda: not server.http.get("/status").json()["links"][0]["reachable"])
        shown = subprocess.run(
            [*TWINPOOL, "status", "--url", server.url], capture_output=True, text=True
        )
        assert f"cannot reach {decode['id']} at tcp://127.0.0.2" in shown.stdout
        assert server.complete("Hi").timings["path"] == "local"


def test_no_address_beyond_loopback_is_used_without_a_secret():
    for command in ("router", "--bridge"), ("decode", "--router"):
        with running(
            *command, f"tcp://0.0.0.0:{free_port()}", env=os.environ | {"TWINPOOL_PORT": "0"}
        ) as process:
            assert process.wait(60) == 1
            assert "set TWINPOOL_BRIDGE_SECRET" in process.output()


def test_the_last_worker_finishes_its_requests_before_it_stops(target):
    bridge, port = f"tcp://127.0.0.1:{free_port()}", free_port()
    with (
        running("router", target.name, "--bridge", bridge, "--port", port) as router,
        running("prefill", "--router", bridge, "--threads", 1) as worker,
    ):
        server = Server(router, port)
        server.wait_until_healthy()
        chunks = server.complete("Hi", n=100, max_tokens=250, stream=True)
        next(chunks)
        worker.terminate()
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in chunks) == 100
        assert worker.wait(20) == 0


def test_generation_config_gives_the_defaults(tmp_path):
    folder = tiny.save_model(tmp_path)
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 99}')
    with serving(folder) as server:
        texts = [
            server.complete("Hi", extra_body={"top_k": k}).choices[0].text for k in (None, None, 0)
        ]
        assert texts[0] == texts[1] != texts[2]


def test_a_second_turn_is_cached_in_memory_and_on_disk_after_a_restart(target, tmp_path):
    def turn(server, prompt, **extra):
        reply = server.complete(prompt, temperature=0, max_tokens=20, extra_body=extra)
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    with serving(target.name, "--disk-cache", tmp_path) as server:
        text, cached = turn(server, "abc" * 50)
        assert (cached, turn(server, "abc" * 50)) == (0, (text, 149))
        assert turn(server, "abc" * 50, cache_salt="another tenant") == (text, 0)
        server.process.terminate()
        server.process.wait(20)
    with serving(target.name, "--disk-cache", tmp_path) as server:
        assert turn(server, "abc" * 50) == (text, 128)
