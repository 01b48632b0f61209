"""Keys, ids, logs, limits and clients that misbehave, against real processes with a tiny model."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPResponse
from pathlib import Path

import anthropic
import pytest

import templates
from processes import serving, wait_for

ORIGIN = "https://chat.example"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "private words"}], "max_tokens": 4}
CHAT = "/v1/chat/completions"
# The real command, with deadlines that a test can wait for.
HURRIED = """
from twinpool.server.api import body
from twinpool.server import connection
from twinpool.server import replies
body.MAX_BODY_SECONDS, connection.UNREAD_SECONDS, replies.KEEP_ALIVE_SECONDS = 2, 1, 0.1
from twinpool.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    model = templates.model_of("qwen", tmp_path_factory.mktemp("edge"))
    options = "--served-model-name", "m", "--api-key", "secret", "--cors-origins", ORIGIN
    with serving(model.name, *options, command=[sys.executable, "-P", "-c", HURRIED]) as server:
        server.http.headers["Authorization"] = "Bearer secret"
        yield server


@pytest.fixture
def server(module_server):
    yield module_server
    module_server.wait_until_idle()
    assert "Traceback" not in module_server.process.output()


def sent_by_hand(server, body, length=None):
    client = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    client.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return client


def test_the_key_guards_all_but_health_and_metrics(server):
    routes = [*server.http.get("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"]
    for key in b"", b"Bearer secre", b"Basic secret", b"Bearer \xff":
        replies = {r: server.http.get(r, headers={b"Authorization": key}) for r in routes}
        assert {r for r, reply in replies.items() if reply.status_code != 401} == {
            "/health",
            "/metrics",
        }


def test_anthropics_routes_take_its_header_and_give_its_errors(server):
    def client(key, base=""):
        return anthropic.Anthropic(base_url=server.url + base, api_key=key, max_retries=0).messages

    asked = {"model": "m", "messages": ASKED["messages"], "max_tokens": 2}
    assert client("secret", "/v1").create(**asked).usage.output_tokens
    for key, change, status, kind in [
        ("secre", {}, 401, "authentication_error"),
        ("secret", {"model": "other"}, 404, "not_found_error"),
        ("secret", {"max_tokens": -1}, 400, "invalid_request_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as raised:
            client(key).create(**asked | change)
        body = anthropic.types.ErrorResponse.model_validate(raised.value.body)
        assert (raised.value.status_code, body.error.type) == (status, kind)
        assert body.request_id == raised.value.request_id


def test_only_the_named_origins_are_let_in(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return server.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)


def test_a_request_has_an_id_and_one_line_in_the_log_without_its_text(server):
    reply = server.http.post(f"{CHAT}?private", json=ASKED, headers={"X-Request-Id": "mine-1"})
    assert reply.headers["X-Request-Id"] == "mine-1"
    odd = server.http.get("/private%0Aline", headers={"X-Request-Id": "private words"})
    ids = "mine-1", odd.headers["X-Request-Id"]  # A line is logged after its reply has left.
    wait_for(lambda: all(each in server.process.output() for each in ids))
    (line,) = [line for line in server.process.output().splitlines() if "mine-1" in line]
    assert all(word in line for word in (CHAT, "200", "path=split", "queue=", "transfer="))
    assert "private" not in server.process.output()


def test_a_replys_times_add_up_to_no_more_than_the_client_saw(server):
    body = ASKED | {"max_tokens": 200, "ignore_eos": True, "cache_salt": "so that KV moves"}
    reply = server.http.post(CHAT, json=body, headers={"X-Twinpool-Path": "split"})
    times = [reply.json()["timings"][f"{n}_ms"] for n in ("queue", "prefill", "transfer", "decode")]
    assert min(times) > 0
    assert sum(times) < 1000 * reply.elapsed.total_seconds() + 1


@pytest.mark.parametrize(
    ("route", "waiting", "end"),
    [
        (CHAT, ": keep-alive", "data: [DONE]"),
        ("/v1/messages", "event: ping", "event: message_stop"),
    ],
)
def test_a_stream_that_waits_is_kept_alive(server, route, waiting, end):
    pid = server.worker("prefill")["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        with server.http.stream(
            "POST", route, json=ASKED | {"stream": True}, headers={"X-Twinpool-Path": "split"}
        ) as reply:
            lines = reply.iter_lines()
            assert waiting in lines
            os.kill(pid, signal.SIGCONT)
            assert end in lines
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_client_that_stops_reading_is_dropped(server):
    before = server.metric("requests_total", finish_reason="abort")
    endless = {
        "n": 128,
        "max_tokens": 2000,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    with sent_by_hand(server, json.dumps(ASKED | endless | {"stream": True})):
        wait_for(lambda: server.metric("requests_total", finish_reason="abort") == before + 1)


def test_a_client_that_reads_slowly_gets_its_whole_reply(server):
    large = {"n": 16, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = b""
    with server.http.stream("POST", CHAT, json=ASKED | large) as reply:
        for piece in reply.iter_raw(1 << 18):
            body += piece
            time.sleep(0.08)  # Several deadlines in all.
    assert len(body) > 8 << 20 and len(json.loads(body)["choices"]) == 16


def test_a_body_that_never_comes_meets_a_deadline(server):
    with sent_by_hand(server, "{", length=100) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("piece", [10_000, 7], ids=["at once", "in pieces"])
def test_an_offer_of_http2_is_ignored(server, piece):
    body = json.dumps(ASKED)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    head += "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    sized = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    chunked = f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in sized, chunked, sized:
            for at in range(0, len(request), piece):
                client.sendall(request[at : at + piece].encode())
            (reply := HTTPResponse(client)).begin()
            assert (reply.status, json.load(reply)["usage"]["prompt_tokens"] > 0) == (200, True)


@pytest.mark.parametrize(
    ("encoding", "content", "status"),
    [
        ("GZIP", gzip.compress(json.dumps(ASKED).encode()), 200),
        ("gzip", gzip.compress(json.dumps(ASKED).encode())[:-12], 400),
        ("gzip", json.dumps(ASKED).encode(), 400),
        ("gzip", gzip.compress(b" " * 2**25), 413),
        ("zstd", b"", 415),
    ],
    ids=["whole", "cut", "plain", "bomb", "other"],
)
def test_a_compressed_body_is_read_or_named(server, encoding, content, status):
    reply = server.http.post(CHAT, content=content, headers={"Content-Encoding": encoding})
    assert reply.status_code == status


@pytest.mark.parametrize(
    "base", ["/", "//", "/v1//", "/v1/v1/", "/v1", f"{CHAT}/", "/v1/responses/"]
)
def test_any_base_url_reaches_the_routes(server, base):
    url = server.url + base
    assert server.http.post(f"{url}chat//completions/", json=ASKED).status_code == 200
    assert server.http.post(f"{url}tokenize", json={"prompt": "a"}).json()["count"] == 1
    assert server.http.get(f"{url}models/").json()["data"][0]["id"] == "m"
    assert server.http.get(f"{url}models", headers={"Authorization": ""}).status_code == 401


def test_a_models_name_keeps_its_slashes(server):
    assert server.http.get("/models/m").json()["id"] == "m"
    assert "'/a//b/'" in server.http.get("/models//a//b/").json()["error"]["message"]


def test_a_wrong_url_or_method_names_the_routes(server):
    for reply in server.http.post("/api/chat"), server.http.get(CHAT), server.http.get("/v1"):
        assert f"POST {CHAT}" in reply.json()["error"]["message"]
        assert "GET /v1/models" in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/", "/health", "/metrics", "/v1/models"])
def test_probes_may_use_head(server, route):
    reply = server.http.head(route)
    assert (reply.status_code, reply.content) == (200, b"")


def test_a_failed_requests_log_line_has_its_error_code(server):
    wrong_key = server.http.post(CHAT, json=ASKED, headers={"Authorization": ""})
    for reply in wrong_key, server.http.post(CHAT, json=ASKED | {"model": "other"}):
        line = rf"{reply.headers['X-Request-Id']} .* error={reply.json()['error']['code']}"
        wait_for(lambda line=line: re.search(line, server.process.output()))


def test_a_warning_never_carries_the_clients_text_into_a_header(server):
    odd = {"role": "assistant", "content": [{"type": "é\r\nSet-Cookie: a"}]}
    reply = server.http.post(CHAT, json=ASKED | {"messages": [odd, *ASKED["messages"]]})
    assert reply.headers["X-Twinpool-Warning"] == "Left out content of type unknown."


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def schema(body, **settings):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body} | settings}}


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"n": 129}, "invalid_value", "n"),
        ({"logprobs": True, "top_logprobs": 21}, "invalid_value", "top_logprobs"),
        ({"top_logprobs": 2}, "invalid_value", "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "invalid_value", "logit_bias has token"),
        ({"logit_bias": {"²": 1}}, "invalid_value", "logit_bias"),
        ({"stop_token_ids": [99999]}, "invalid_value", "stop_token_ids"),
        ({"min_tokens": 5}, "invalid_value", "min_tokens"),
        ({"model": None}, "missing_required_parameter", "model"),
        ({"messages": [{"role": "user"}]}, "invalid_value", "needs content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "unsupported_value",
            "image_url",
        ),
        ({"modalities": ["audio"]}, "unsupported_parameter", "modalities"),
        ({"tool_choice": "required"}, "invalid_value", "no function"),
        ({"tool_choice": {"function": {"name": "f"}}}, "invalid_value", "names 'f'"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "invalid_value", "tools.0.function.name"),
        ({"tools": [{"type": "x\r\nSet-Cookie: a"}]}, "invalid_value", "tools.0.type"),
        (schema({"type": "nonsense"}), "invalid_json_schema", "nonsense"),
        (schema({"uniqueItems": True}, strict=True), "invalid_json_schema", "uniqueItems"),
        (schema({"enum": ["x" * 600_000]}), "invalid_json_schema", "512 KiB"),
        (schema(nested(64)), None, "64 deep"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, change, code, named):
    reply = server.http.post(CHAT, json=ASKED | {"stream": True} | change)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [{"prompt": p} for p in ([], [[]], [5, 10**6], [5, "a"], [[True]], ["a"] * 1025, [-1], 5)]
    + [{"prompt": ["a"] * 9, "n": 128}, {"prompt": [10**6], "echo": True}],
)
def test_a_bad_prompt_is_refused(server, change):
    assert server.http.post("/v1/completions", json={"model": "m"} | change).status_code == 400


def test_the_largest_request_harms_nobody(server):
    body = {"model": "m", "prompt": ["a" * 300] * 8, "n": 128, "max_tokens": 2}
    body |= schema({"description": "x" * 200_000, "type": "string"})
    assert len(server.http.post("/v1/completions", json=body).json()["choices"]) == 1024


def test_generated_requests_find_no_server_error(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"body.model" = "m"\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += "-H", "Authorization: Bearer secret", "--checks", "not_a_server_error"
    command += "--seed", "1", "--max-examples", "40", "--phases", "coverage,fuzzing"
    command += "--suppress-health-check", "all", "--request-timeout", "120"
    before = server.metric("requests_total")
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-5000:]
    assert server.metric("requests_total") > before + 5  # Most are refused, but not all.
