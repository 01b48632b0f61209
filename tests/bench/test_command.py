import json
import socket
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from twinpool.cli.main import app


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def bench(server, folder):
    def run(options="", url=None, trace=None, status=0, env=None):
        if trace:
            lines = [json.dumps({"arrival": 0, "output_tokens": 6} | line) for line in trace]
            (folder / "trace.jsonl").write_text("\n".join(lines))
            options += " --trace trace.jsonl"
        arguments = ["bench", url or server.url, "--json", "out.json", *options.split()]
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        out = folder / "out.json"
        return result, json.loads(out.read_text()) if out.exists() else None

    return run


def test_a_sweep_has_a_level_for_each_concurrency(bench):
    result, report = bench("--concurrency 1,3 --requests 6 --output-tokens 10 --ttft-limit 500s")
    assert (report["version"], report["model"]) == (1, "mock")
    assert report["limits"] == {"ttft": 500, "tbt": None}
    assert [level["concurrency"] for level in report["levels"]] == [1, 3]
    for level in report["levels"]:
        assert level["summary"]["tokens_per_second"] == pytest.approx(60 / level["seconds"])
        assert level["summary"]["goodput"]["requests"] == 6
        counts = [(each["output_tokens"], len(each["gaps"])) for each in level["requests"]]
        assert counts == [(10, 4)] * 6
    assert "3 users" in result.stdout
    assert "(100%)" in result.stdout


def test_as_many_requests_are_open_as_there_are_users(bench, server):
    server.together = threading.Barrier(3)
    bench("--concurrency 3 --requests 9")
    assert server.most_open == 3


def test_arrivals_wait_for_no_answer_and_no_connection(bench, server):
    server.together = threading.Barrier(120)
    bench("--rate 5000 --requests 120 --output-tokens 6")
    assert server.most_open == 120


def test_prompts_have_the_length_asked_for_as_the_server_counts(bench):
    _, report = bench("--prompt-tokens 1000")
    assert report["levels"][0]["summary"]["prompt_tokens"]["mean"] == pytest.approx(1000, rel=0.08)


def test_one_seed_gives_the_same_prose_but_never_the_same_start(bench, server):
    def prompts(seed):
        bench(f"--requests 2 --seed {seed}")
        return [body["messages"][0]["content"].split(" ", 1) for body in server.bodies[-2:]]

    first, again, other = prompts(1), prompts(1), prompts(2)
    assert len({start for start, _ in first + again + other}) == 6
    assert [rest for _, rest in first] == [rest for _, rest in again]
    assert len({rest for _, rest in first + other}) == 4


def test_only_common_parameters_are_sent(bench, server):
    bench("--temperature 0.5 --seed 3", trace=[{"prompt": "Hello"}])
    assert server.bodies[-1] == {
        "model": "mock",
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 6,
        "temperature": 0.5,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_the_key_the_path_and_the_route_reach_the_server(bench, server):
    server.key = "hunter2"
    options = "--path draft --route completions"
    result, report = bench(options, url=f"{server.url}/v1/", env={"TWINPOOL_API_KEY": "hunter2"})
    assert {each["path"] for each in report["levels"][0]["requests"]} == {"draft"}
    assert "prompt" in server.bodies[-1]
    assert "hunter2" not in result.output + json.dumps(report)


def test_a_trace_is_sent_no_earlier_than_it_says_and_reported_by_label(bench):
    trace = [{"arrival": 7.05, "prompt_tokens": 300, "label": "[long]"}]
    result, report = bench(trace=[*trace, {"arrival": 7, "prompt": "Hi there", "label": "chat"}])
    level = report["levels"][0]
    chat, long = level["requests"]
    assert (chat["line"], chat["label"], chat["prompt_tokens"]) == (2, "chat", 13)
    assert long["sent"] > 0.048
    assert level["labels"]["chat"]["completed"] == 1
    assert "[long]" in result.stdout


def test_failures_are_counted_and_their_causes_shown(bench):
    trace = [{"prompt": text} for text in ["Hi", "refuse", "refuse", "break", "cut"]]
    result, report = bench("--tbt-limit 500", trace=trace, status=1)
    level = report["levels"][0]
    assert level["summary"]["failures"] == {
        "HTTP 429: too [many] requests": 2,
        "worker lost": 1,
        "the stream ended before the answer did": 1,
    }
    assert [each["good"] for each in level["requests"]] == [True] + [False] * 4
    assert "2 failed: HTTP 429: too [many] requests" in result.stdout
    assert "1/5" in result.stdout


def test_a_silent_server_fails_the_request(bench):
    result, _ = bench("--timeout 1s", trace=[{"prompt": "hang"}], status=1)
    assert "silent for longer than --timeout" in result.output


def test_chunks_are_counted_where_there_is_no_usage_and_the_table_says_so(bench, server):
    server.usage = False
    result, report = bench("--requests 1 --output-tokens 10")
    (record,) = report["levels"][0]["requests"]
    assert (record["output_tokens"], record["usage_reported"]) == (5, False)
    assert "no usage" in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--concurrency 1,two", "whole numbers above 0"),
        ("--concurrency 0", "whole numbers above 0"),
        ("--rate nan", "numbers above 0"),
        ("--rate 1 --concurrency 1", "only one of"),
        ("--concurrency 8 --requests 4", "too few to keep 8 open"),
        ("--trace absent.jsonl", "cannot read absent.jsonl: No such file"),
        ("--trace absent.jsonl --requests 3", "leave out --requests"),
        ("--plot absent/plot.png", "no folder absent"),
        ("--plot plot.txt", ".png"),
        ("--plot out.json", "named twice"),
        ("--api-key clé", "--api-key holds"),
        ("--model other", "HTTP 404: no such model"),
    ],
)
def test_bad_input_is_told_in_one_line(bench, options, cause):
    result, report = bench(options, status=1)
    (line,) = result.output.splitlines()
    assert line.startswith("twinpool: ")
    assert cause in line
    assert report is None


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("key", "secret", "HTTP 401: wrong key; check --api-key"),
        ("models", [], "lists no model"),
        ("models", ["a", "b"], "give --model, one of a, b"),
    ],
)
def test_a_model_that_cannot_be_found_is_explained(bench, server, setting, value, cause):
    setattr(server, setting, value)
    assert cause in bench(status=1)[0].stderr


def test_a_server_that_is_down_is_explained(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result, _ = bench(url=f"127.0.0.1:{unheard.getsockname()[1]}", status=1)
    assert "Connection refused" in result.stderr


def test_the_command_line_starts_without_what_a_benchmark_needs():
    loaded = "{'matplotlib', 'twinpool.bench'} & set(sys.modules)"
    code = f"import sys, twinpool.cli.main; sys.exit(bool({loaded}))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
