"""Starting, stopping and dying."""

import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack

import openai
import pytest

import tiny
from processes import SMALL, TWINPOOL, Server, free_port, is_gone, running, serving, wait_for
from twinpool.checkpoint.files import find


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_file_outlives_serve(target, tmp_path_factory, stop):
    scratch = tmp_path_factory.mktemp("t")
    with serving(target.name, env=os.environ | {"TMPDIR": str(scratch)}) as server:
        pids = [server.worker(pool)["pid"] for pool in ("prefill", "decode")]
        server.process.send_signal(stop)
        wait_for(lambda: all(map(is_gone, [server.process.pid, *pids])), seconds=10)
        assert "Traceback" not in server.process.output(), server.process.output()
        assert not list(scratch.glob("twinpool-*"))


def test_a_small_decode_pool_drafts_and_auto_follows(tmp_path, drafter):
    target = find(str(tiny.save_model(tmp_path, intermediate_size=8000)))
    options = "--draft-model", drafter.name, "--max-context", 64, "--decode-memory", "3MiB"
    with serving(target.name, *options) as server:
        body = {"model": target.name, "prompt": "Hi"}
        assert server.http.post("/v1/completions", json=body).headers["X-Twinpool-Path"] == "draft"
        with pytest.raises(openai.InternalServerError, match="decode worker that holds the model"):
            server.complete("Hi", "split")
        assert server.metric("requests_refused_total", reason="no_worker") == 1


def test_workers_may_start_first_and_follow_a_router_that_restarts(target):
    bridge, port = f"tcp://127.0.0.1:{free_port()}", free_port()
    with ExitStack() as stack:
        for pool in "decode", "prefill":
            stack.enter_context(running(pool, "--router", bridge, "--threads", 1))
        for context in 256, 256, 128:
            options = (
                "--bridge",
                bridge,
                "--port",
                port,
                "--path",
                "split",
                "--max-context",
                context,
            )
            with running("router", target.name, *options) as process:
                server = Server(process, port)
                server.wait_until_healthy()
                assert server.complete("Hi" * 40, "split").usage.completion_tokens == 16
                assert server.worker("decode")["context"] == context


def test_a_worker_with_other_weights_is_turned_away(target, tmp_path):
    folder = shutil.copytree(target.folder, tmp_path / "model")
    bridge, port = f"tcp://127.0.0.1:{free_port()}", free_port()
    with running("router", folder, "--bridge", bridge, "--port", port) as process:
        wait_for(lambda: Server(process, port).status() == 503)
        tiny.save_model(folder, seed=5)
        with running("prefill", "--router", bridge) as worker:
            assert worker.wait(60) == 1
            assert "differs from the router's in weights" in worker.output()


def test_serve_says_to_restart_when_the_models_files_have_changed(target, tmp_path):
    folder = shutil.copytree(target.folder, tmp_path / "model")
    with serving(folder) as server:
        tiny.save_model(folder, seed=5)
        os.kill(server.worker("decode")["pid"], signal.SIGKILL)
        wait_for(
            lambda: "files changed after twinpool started, so restart" in server.process.output()
        )


@pytest.mark.parametrize("is_packed", [False, True])
def test_too_little_address_space_is_one_line(tmp_path, monkeypatch, is_packed):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path))
    if is_packed:
        tiny.backend(find(SMALL))
    limited = ["sh", "-c", 'ulimit -v 1200000; exec "$@"', "sh", *TWINPOOL]
    with running("serve", SMALL, "--port", 0, command=limited) as process:
        assert process.wait(120) == 1
        assert process.output().splitlines() == [
            "twinpool: there is too little memory under `ulimit -v 1200000`; raise that"
        ]


def test_what_fits_only_the_prefill_pool_is_refused_on_split_with_the_limit():
    with serving(SMALL, "--path", "split", "--decode-memory", "260MiB") as server:
        context = server.worker("decode")["context"]
        assert context < server.worker("prefill")["context"]
        assert server.openai.models.list().data[0].max_model_len == context
        with pytest.raises(openai.BadRequestError, match=f"context length is {context} tokens"):
            server.complete("1, 2", "split", max_tokens=context - 1)
        for path in "local", "auto":
            assert server.complete(
                "1, 2", path, max_tokens=context - 1, stop=",", temperature=0
            ).choices


def test_what_would_wait_too_long_gets_429():
    def start():
        body = {"model": SMALL, "prompt": "Once", "max_tokens": 2000, "stream": True}
        body |= {"ignore_eos": True, "priority": -1}
        return streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))

    with serving(SMALL, "--max-queue-time", "1s") as server, ExitStack() as streams:
        refused = next(reply for _ in range(90) if (reply := start()).status_code != 200)
        assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 1
        assert b"the limit is 1." in refused.read()
        assert server.metric("requests_refused_total", reason="overloaded") == 1


def test_options_come_from_the_environment_and_the_key_guards_the_api(target):
    environment = {"TWINPOOL_API_KEY": "secret", "TWINPOOL_MODEL": target.name}
    with serving(env=os.environ | environment) as server:
        assert server.complete("Hi").choices
        for route in "/v1/models", "/workers":
            assert server.http.get(route, headers={"Authorization": "Bearer no"}).status_code == 401
        assert "secret" not in server.process.output()


def test_model_impl_runs_a_native_family_in_transformers(target, find_in_process):
    find_in_process(target.name, in_transformers=True)  # So the server need not ask transformers.
    with serving(target.name, "--model-impl", "transformers") as server:
        worker = server.worker("decode")
        assert worker["precision"] == "int8" and "transformers" in worker["kernels"]
        assert server.complete("Hi", max_tokens=3).usage.completion_tokens == 3


def test_it_serves_without_the_calls_that_only_linux_has(target, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import mmap, os, psutil\n"
        "for module, name in [(os, 'sched_getaffinity'), (os, 'sched_setaffinity'),"
        " (mmap, 'MADV_HUGEPAGE')]:\n"
        "    vars(module).pop(name, None)\n"
        f"open({str(tmp_path)!r} + f'/{{os.getpid()}}', 'w').close()\n"
    )
    with serving(target.name, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        assert server.complete("Hi", "split").usage.completion_tokens == 16
        assert (tmp_path / str(server.worker("decode")["pid"])).exists()


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["./nowhere"], "name a folder or a hub model"),
        (["not a name"], "check the name"),
        (["{target}", "--draft-model", SMALL], "another vocabulary"),
        (["{target}", "--port", "{busy}"], "choose another --port"),
        (["{target}", "--prefill-memory", "1KiB", "--decode-memory", "1KiB"], "raise --prefill"),
        (["{target}", "--max-context", "999"], "lower --max-context"),
        (["{target}", "--decode-memory", "100TiB"], "lower --decode-memory"),
        (["{target}", "--trace", "/nowhere/trace.json"], "give --trace another file"),
        (["{target}", "--bridge", "tcp://0.0.0.0:{busy}"], "set TWINPOOL_BRIDGE_SECRET"),
        (["{target}", "--bridge-secret", "short"], "openssl rand"),
        (["{target}", "--bridge-secret-file", "/nowhere"], "cannot read the bridge secret"),
        (["{target}", "--disk-cache", "{target}/config.json"], "give --disk-cache another"),
        (["{target}", "--host-cache", "100TiB"], "lower it"),
        (["{target}", "--prefill-device", "cuda:99"], "choose the device cpu"),
        (["{target}", "--decode-block-size", "64"], "give no block size"),
        (["{target}", "--path", "draft"], "--draft-model"),
    ],
)
def test_a_start_that_cannot_work_stops_with_one_line(target, arguments, cure):
    tiny.backend(target)  # Packing would print its progress.
    with socket.create_server(("127.0.0.1", 0)) as busy:
        values = {"target": target.name, "busy": busy.getsockname()[1]}
        with running("serve", "--port", 0, *(a.format(**values) for a in arguments)) as process:
            assert process.wait(60) == 1
            (line,) = process.output().splitlines()
    assert line.startswith("twinpool: ")
    assert cure in line


def test_make_says_what_is_missing(request):
    command = ["make", "-C", request.config.rootpath, "prerequisites", "CXX=no-such-compiler"]
    with running(f"PYTHON={sys.executable}", command=command) as make:
        assert make.wait(60) != 0
        assert "needs a C++20 compiler" in make.output()
