"""The compose services at work, watched by a real Prometheus and a real browser. In this order."""

import json
import math
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from statistics import mean

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from processes import SMALL, client, free_port, running, wait_for
from twinpool.bench.client import timed_chat

DEPLOY = Path(__file__).parents[2] / "deploy"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def query(stack, need, tmp_path_factory):
    program, folder = need(shutil.which("prometheus"), "prometheus"), tmp_path_factory.mktemp("p")
    shutil.copy(DEPLOY / "prometheus/alerts.yaml", folder)
    (folder / "config").write_text(stack.here((DEPLOY / "prometheus/prometheus.yml").read_text()))
    address = f"127.0.0.1:{free_port()}"
    prometheus = client(f"http://{address}")

    def ask(expression):
        with suppress(httpx.TransportError, json.JSONDecodeError):
            reply = prometheus.get("/api/v1/query", params={"query": expression})
            values = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
            return [value for value in values if math.isfinite(value)]

    options = "--config.file=config", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with running(*options, command=[program], cwd=folder):
        wait_for(lambda: ask('up{job="twinpool"}') == [1])
        yield ask


def test_prometheus_reports_the_ttft_that_the_client_measured(stack, query):
    def ttft(number):
        messages = [{"role": "user", "content": f"{number}. " + "Name a colour. " * 40}]
        body = {"model": SMALL, "messages": messages, "max_tokens": 4, "temperature": 0}
        return timed_chat(stack.server.http, body, "split").ttft

    measured = mean(map(ttft, range(5)))
    wait_for(lambda: query("sum(twinpool_time_to_first_token_seconds_count)") == [5])
    (reported,) = query("sum(twinpool_time_to_first_token_seconds_sum) / 5")
    assert 0.8 * measured < reported <= measured
    (phases,) = query('sum(twinpool_request_phase_seconds_sum{phase=~"queue|prefill"}) / 5')
    assert phases == pytest.approx(reported, abs=0.002)


def test_the_demo_fills_every_panel_and_promtool_accepts_the_metrics(stack, query):
    panels = json.loads((DEPLOY / "grafana/dashboards/twinpool.json").read_text())["panels"]
    asked = [
        t["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
        for p in panels
        for t in p.get("targets", [])
    ]
    demo = stack.start("demo")
    try:
        wait_for(lambda: len(query(asked[0])) == 4, 120)  # Every path has been taken.
        wait_for(lambda: all(map(query, asked)), 120)
        for name in (
            "worker_bridge_wait_seconds",
            "output_tokens",
            "prompt_tokens_cached",
            "requests_within_limits",
        ):
            wait_for(lambda name=name: query(f"sum(twinpool_{name}_total) > 0"))
    finally:
        demo.kill()
    page = stack.server.http.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    others = "".join(
        path.read_text()
        for path in [DEPLOY / "prometheus/alerts.yaml", *DEPLOY.glob("kubernetes/**/*.yaml")]
    )
    assert all(name in page for name in re.findall(r"twinpool_\w+", others))
    documented = (DEPLOY.parent / "docs/monitoring.md").read_text()
    assert [
        name for name in re.findall(r"# TYPE twinpool_(\w+)", page) if f"`{name}`" not in documented
    ] == []


def test_the_page_chats_charts_and_sees_a_worker_leave(stack, need):
    chromium, server, faults = need(shutil.which("chromium"), "chromium"), stack.server, []
    quiet = "--disable-background-networking", "--disable-component-update", "--disable-quic"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda r: r.url.startswith((server.url, "data:")) or faults.append(r.url)
        )
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.locator("main")).to_be_hidden()
        page.keyboard.type("secret\n")
        expect(page.locator(".worker")).to_have_count(2)

        def drawn():
            return page.evaluate("[...document.querySelectorAll('canvas')].map(c => c.toDataURL())")

        # The model's words are ours to choose here, and as long as a test can wait for.
        schema = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP * 3}}}
        page.route(
            "**/chat/completions",
            lambda route: route.continue_(
                post_data=route.request.post_data_json | {"response_format": schema}
            ),
        )
        before = drawn()
        page.keyboard.type(f"{MARKUP}\n")
        expect(page.locator(".answer")).to_contain_text("drafts accepted")
        expect(page.locator(".answer")).to_contain_text(MARKUP * 3)
        assert page.locator("#transcript img").count() == 0
        assert page.locator(".answer mark").count()
        wait_for(lambda: all(old != new for old, new in zip(before, drawn(), strict=True)))

        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

        victim = server.worker("decode")
        assert victim["id"] in server.http.get("/metrics").text
        os.kill(victim["pid"], 9)
        expect(page.locator("#decode")).to_have_text("No worker")
    assert victim["id"] not in server.http.get("/metrics").text
    assert faults == []
    wait_for(lambda: not stack.is_healthy("decode"))
