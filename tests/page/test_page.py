"""The status page in Chromium, on a desktop and on a phone. The last test ends the server."""

import os
import re
import signal

import psutil
import pytest
from playwright.sync_api import expect

from processes import Server, free_port, running, wait_for

BOTH = "desktop", "phone"
LONG = "".join(f"Line {number}.\n\n" for number in range(60))
REFUSAL = {"error": {"message": "The queue is full.", "code": "overloaded"}}


def places(tab):
    return [tab.button(name).bounding_box() for name in ("Send", "Stop", "Clear")]


def is_red(locator):
    colour = locator.evaluate("node => getComputedStyle(node).color")
    red, green, blue = map(int, re.findall(r"\d+", colour))
    return red > 2 * max(green, blue)


def with_status(tab, server, **fields):
    status = server.http.get("/status").json() | fields
    tab.page.route("**/status", lambda route: route.fulfill(json=status))


def test_acceptance_is_drawn_with_the_learning_drafters_state(tab, server):
    recent = server.http.get("/status/recent").json() | {"acceptance": []}
    tab.page.route("**/status/recent", lambda route: route.fulfill(json=recent))
    with_status(tab, server, learning={"drafter_version": 2, "trainer": "paused"})
    expect(tab.page.locator("#learning")).to_have_text("drafter version 2 · trainer paused")

    def picture():
        return tab.page.locator("#acceptance").evaluate("canvas => canvas.toDataURL()")

    empty = picture()
    recent["acceptance"] += ["model", 2, -90, 10, 8], ["suffix", 0, -30, 10, 5]
    wait_for(lambda: picture() != empty, 10)


# Layout.


def test_a_full_chat_keeps_the_answer_its_error_and_the_buttons_in_view_and_in_place(tab, server):
    tab.script()
    tab.send("A long question.\n" * 60)
    before = places(tab)
    tab.write(f"{LONG}```\n{'wide ' * 200}\n```\n{'w' * 500}\n\nThe end.")
    expect(tab.page.get_by_text("The end.")).to_be_in_viewport(ratio=1)
    expect(tab.button("Stop")).to_be_in_viewport(ratio=1)
    assert tab.page.evaluate("document.body.scrollWidth") <= tab.page.viewport_size["width"]
    tab.box.fill("The next question.\n" * 30)
    with_status(tab, server, workers=[], state="no_worker")
    expect(tab.state).to_contain_text("waiting for a worker")
    assert places(tab) == [pytest.approx(place, abs=1) for place in before]

    tab.emit({"error": {"message": "Its worker was lost."}})
    expect(tab.notice).to_contain_text("Its worker was lost.")
    for shown in tab.notice, tab.answer.get_by_text("Its worker was lost."):
        expect(shown).to_be_in_viewport(ratio=0.9)
        assert is_red(shown)
    assert places(tab) == [pytest.approx(place, abs=1) for place in before]


def test_a_reader_who_scrolled_up_stays_there_and_still_sees_an_error(tab):
    tab.script()
    tab.send("Why?")
    tab.write(LONG)
    tab.page.get_by_text("Line 0.").scroll_into_view_if_needed()
    tab.write("More.")
    tab.page.evaluate("script.close()")
    expect(tab.notice).to_contain_text("The connection to the server was lost.")
    expect(tab.notice).to_be_in_viewport()
    expect(tab.page.get_by_text("Line 0.")).to_be_in_viewport()


# History.


def test_a_double_tap_on_stop_keeps_the_chat_and_the_stopped_answer(tab, screen):
    tab.script()
    tab.send("Count.")
    tab.write("One, two")
    expect(tab.rendered).to_have_text("One, two")
    stop = tab.button("Stop").bounding_box()
    press = tab.page.touchscreen.tap if screen == "phone" else tab.page.mouse.click
    for _ in range(2):
        press(stop["x"] + stop["width"] / 2, stop["y"] + stop["height"] / 2)
        expect(tab.answer).to_contain_text("Stopped.")
    expect(tab.answer).to_contain_text("started on split: asked for")
    tab.exchange("Go on.", "three")
    assert tab.last_sent == ["Count.", "One, two", "Go on."]

    tab.button("Clear").click()
    expect(tab.answer).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.rendered).to_have_text("three")
    tab.exchange("More.", "four")
    assert tab.last_sent == ["Count.", "One, two", "Go on.", "three", "More."]
    tab.button("Clear").click()
    tab.send("Anew.")
    assert tab.last_sent == ["Anew."]


def test_a_message_that_gets_no_answer_goes_back_into_the_box(tab):
    held = []
    tab.page.route("**/chat/completions", lambda route: held.append(route))
    tab.send("  <b>First</b>\nline")
    tab.box.fill("Typed since.")
    wait_for(lambda: tab.page.title() and held)
    held[0].fulfill(status=429, json=REFUSAL)
    expect(tab.notice).to_contain_text("The queue is full.")
    expect(tab.box).to_have_value("  <b>First</b>\nline\n\nTyped since.")
    expect(tab.answer).to_have_count(0)

    tab.script()
    tab.send("Stopped early.")
    tab.button("Stop").click()
    expect(tab.box).to_have_value("Stopped early.")
    tab.button("Send").click()
    assert tab.last_sent == ["Stopped early."]


def test_a_chat_goes_on_past_the_context_limit_and_says_what_it_left_out(tab):
    tab.add_to_requests(ignore_eos=True)
    tab.send("Fill the context.")
    expect(tab.answer).to_contain_text("Cut short at the context limit.")
    expect(tab.notice).to_contain_text("context of 256 tokens")

    tab.send("x" * 300)
    expect(tab.notice).to_contain_text("maximum context length is 256")
    expect(tab.box).to_have_value("x" * 300)
    expect(tab.page.locator(".forgotten")).to_have_count(0)

    tab.add_to_requests(response_format=saying("Fine."))
    tab.send("And now? " * 20)
    expect(tab.rendered).to_contain_text("Fine.")
    expect(tab.notice).to_contain_text("no longer sees the oldest turn")
    expect(tab.page.locator(".forgotten .user")).to_have_text("Fill the context.")


def saying(text):
    return {"type": "json_schema", "json_schema": {"schema": {"const": text}}}


# Controls.


def test_the_box_takes_several_lines_and_the_path_menu_has_a_visible_label(tab, screen):
    tab.script()
    tab.box.press_sequentially("*a*")
    tab.box.press("Enter" if screen == "phone" else "Shift+Enter")
    tab.box.press_sequentially("b")
    tab.button("Send").click() if screen == "phone" else tab.box.press("Enter")
    assert tab.last_sent == ["*a*\nb"]
    assert tab.page.locator(".user").inner_text() == "*a*\nb"
    expect(tab.page.get_by_text("Path", exact=True)).to_be_in_viewport(ratio=1)
    expect(tab.page.get_by_label("Path")).to_have_value("auto")


def test_a_wrong_key_is_an_error_beside_the_field(open_tab, server, screen):
    tab = open_tab(server.url, screen, key=None)
    error, field = tab.page.locator("#login").get_by_role("alert"), tab.page.get_by_label("API key")
    expect(field).to_be_focused()
    expect(error).to_be_empty()
    tab.log_in("sécret")
    expect(error).to_contain_text("Wrong API key")
    expect(error).to_be_in_viewport(ratio=1)
    assert is_red(error)
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(field).to_have_value("sécret")
    tab.log_in("secret")
    expect(tab.header).to_contain_text("serving")


# Markdown.

RENDERED = {
    "# Title\ntext\nmore\n\n---": "<h3>Title</h3><p>text\nmore</p><hr>",
    "*a* **b** ***c*** ~~d~~ `*e*`": (
        "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del> "
        "<code>*e*</code></p>"
    ),
    "**a *b*** ``c`d``": "<p><strong>a <em>b</em></strong> <code>c`d</code></p>",
    r"snake_case_name, 2 * 3 * 4, 2*3*4, \*a\*": "<p>snake_case_name, 2 * 3 * 4, 2*3*4, *a*</p>",
    "x**2 + y**2, a*b*c, __init__.py": "<p>x**2 + y**2, a*b*c, __init__.py</p>",
    "**A**daptive _b_ **注意。**文字": (
        "<p><strong>A</strong>daptive <em>b</em> <strong>注意。</strong>文字</p>"
    ),
    r"\(a\,b\) $\hat{y}_{i} + x_{j}$": r"<p>\(a\,b\) $\hat{y}_{i} + x_{j}$</p>",
    "$5 *or* $6, **$A**/**$B**": (
        "<p>$5 <em>or</em> $6, <strong>$A</strong>/<strong>$B</strong></p>"
    ),
    "\\[\na \\\\\n- b\n\\]\n*c*": "<p>\\[\na \\\\\n- b\n\\]</p><p><em>c</em></p>",
    "```\n    ```\na\n```": "<pre><code>    ```\na</code></pre>",
    "1. a\n   ```\n   b\n   ```\n2. c": (
        '<ol start="1"><li><p>a</p><pre><code>b</code></pre></li><li><p>c</p></li></ol>'
    ),
    "http://a.invalid。文字": '<p><a href="http://a.invalid">http://a.invalid</a>。文字</p>',
    "3. a\n   - b\n\n4. c\n\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "```py\n# a\n\n  <b>\n```\nc": "<pre><code># a\n\n  &lt;b&gt;</code></pre><p>c</p>",
    "a\n| b | c |\n|---|--:|\n| `d \\|` | *e*<br>f |": (
        "<p>a</p><table><thead><tr><th>b</th><th>c</th></tr></thead>"
        "<tbody><tr><td><code>d |</code></td><td><em>e</em><br>f</td></tr></tbody></table>"
    ),
    "[*a*](https://a.invalid/b_(c)) (http://d.invalid).": (
        '<p><a href="https://a.invalid/b_(c)"><em>a</em></a> '
        '(<a href="http://d.invalid">http://d.invalid</a>).</p>'
    ),
    "**half `done [a](http": "<p>**half `done [a](http</p>",
    "```\nhalf": "<pre><code>half</code></pre>",
}
RENDER = """async ([text, step]) => {
  const view = new (await import("./page/markdown.js")).MarkdownView();
  for (let at = 0; at < text.length; at += step) {
    view.add(text.slice(at, at + step));
    view.render();
  }
  return view.node.innerHTML.replace(/ (class|title|target|rel)="[^"]*"/g, "");
}"""


def test_markdown_is_rendered_the_same_however_it_is_streamed(tab):
    assert {text: tab.page.evaluate(RENDER, [text, 1000]) for text in RENDERED} == RENDERED
    assert tab.page.evaluate(RENDER, ["\n\n".join(RENDERED), 1]) == "".join(RENDERED.values())

    tab.script()
    tab.send("Hi")
    tab.write("Let me *see*.", "reasoning_content")
    tab.write("- **bo")
    tab.write("ld** te", accepted_draft=True)
    tab.write("xt")
    expect(tab.rendered.locator("li strong")).to_have_text("bold")
    expect(tab.rendered.locator("mark")).to_have_text(["ld", "te"])
    expect(tab.answer.locator(".thought em")).to_have_text("see")


def test_a_hostile_answer_runs_nothing_and_loads_nothing(tab, server):
    bait = f"{server.url}/bait"
    markup = [
        f"<img src={bait} onerror=alert(1)>",
        f'<script src="{bait}"></script><iframe src="{bait}"></iframe>',
        f'<link rel="prefetch" href="{bait}"><meta http-equiv="refresh" content="0;{bait}">',
        f"<style>@import '{bait}';</style><svg onload=alert(1)><br onclick=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](\x01javascript:alert(1))",
        "[d](data:text/html,x) ![e](data:image/png;base64,AAAA) [f](/bait) [g](file:///bait)",
    ]
    tab.script()
    tab.exchange(markup[0], "\n\n".join([*markup, f'![h]({bait}) [i]({bait}"onclick="alert(1))']))
    for text in markup:
        expect(tab.rendered).to_contain_text(text)
    nodes = tab.page.locator(".turn *")
    assert set(nodes.evaluate_all("all => all.map(n => n.localName)")) == {"div", "p", "a", "small"}
    names = nodes.evaluate_all("all => all.flatMap(node => node.getAttributeNames())")
    assert set(names) == {"class", "href", "title", "target", "rel"}
    links = tab.rendered.locator("a").evaluate_all("all => all.map(a => [a.protocol, a.rel])")
    assert {tuple(link) for link in links} == {("http:", "noopener noreferrer")}
    tab.rendered.get_by_role("link", name="h", exact=True).hover()
    with tab.page.expect_request("**/status/recent"):  # By the next poll, a load would have begun.
        pass
    own = re.compile(rf"{server.url}/(page/\w+\.(js|css)|status|status/recent)?")
    assert [url for url in tab.requests if not own.fullmatch(url)] == []
    assert server.http.get("/").headers["X-DNS-Prefetch-Control"] == "off"


def test_a_long_run_of_delimiters_keeps_its_text_and_nests_within_bounds(open_tab, server):
    tab = open_tab(server.url, "desktop")
    render = """async (text) => {
      const view = new (await import("./page/markdown.js")).MarkdownView();
      view.add(text);
      view.render();
      const isDeep = view.node.querySelector("* ".repeat(64)) !== null;
      return { isDeep, hasText: view.node.textContent.includes("kept") };
    }"""
    runs = ["[", "[a](", "[a]((b)", "`a``", "*a ", "> ", "- ", "|", "a|\n", "\\(", "\\[", "$a "]
    for opening, closing in [*((run, "") for run in runs), ("*a _b ", " c_ d*")]:
        shown = tab.page.evaluate(render, f"{opening * 10_000}kept{closing * 10_000}")
        assert shown == {"isDeep": False, "hasText": True}, opening


def test_a_growing_answer_does_not_render_its_finished_blocks_again(tab):
    tab.script()
    tab.send("Hi")
    tab.write(LONG)
    first = tab.rendered.get_by_text("Line 0.").element_handle()
    tab.write("The end.")
    expect(tab.rendered).to_contain_text("The end.")
    assert first.evaluate("node => node.isConnected")


# The server's states.


def test_a_server_that_is_starting_says_so(open_tab, model):
    port = free_port()
    with running("serve", model, "--port", port) as process:
        server, parent = Server(process, port), psutil.Process(process.pid)
        wait_for(lambda: len(parent.children()) == 2)
        parent.children()[0].suspend()
        try:
            wait_for(server.status)
            for screen in BOTH:
                tab = open_tab(server.url, screen, key=None)
                expect(tab.header).to_contain_text("starting")
                expect(tab.state).to_contain_text("The server is starting.")
                tab.send("Too early.")
                expect(tab.notice).to_contain_text("still starting")
                expect(tab.box).to_have_value("Too early.")
        finally:
            for child in parent.children():
                child.kill()


def test_an_idle_page_shows_a_draining_server_as_shutting_down(tab, server):
    with_status(tab, server, state="draining", healthy=False)
    expect(tab.header).to_contain_text("shutting down")
    expect(tab.state).to_contain_text("takes no new messages")


def test_a_fault_in_drawing_is_reported_and_is_not_shown_as_an_outage(tab, server):
    with tab.page.expect_event("pageerror"):
        with_status(tab, server, links=None)
    expect(tab.header).to_contain_text("serving")
    with_status(tab, server, state="no_worker")
    expect(tab.header).to_contain_text("waiting for workers")
    tab.faults.clear()


def test_a_proxy_with_no_server_behind_it_is_an_outage_and_the_page_recovers(tab):
    tab.page.route("**/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(tab.header).to_contain_text("not answering")
    expect(tab.page.locator("#monitor")).not_to_have_css("opacity", "1")
    tab.send("Hello?")
    expect(tab.notice).to_contain_text("The server is not answering (HTTP 502).")
    tab.page.unroute("**/*")
    expect(tab.header).to_contain_text("serving")
    expect(tab.state).to_be_empty()
    expect(tab.page.locator("#monitor")).to_have_css("opacity", "1")


def lose_under_requests(tabs, worker, path):
    """Frozen just before the requests arrive, the worker cannot finish them before it dies."""
    held = []
    for tab in tabs:
        tab.page.route("**/chat/completions", lambda route: held.append(route), times=1)
        tab.page.get_by_label("Path").select_option(path)
        tab.send("Hi")
    wait_for(lambda: tabs[0].page.title() and len(held) == len(tabs))
    os.kill(worker["pid"], signal.SIGSTOP)
    for route in held:
        route.fallback()
    for tab in tabs:
        expect(tab.answer).to_contain_text(re.compile(f"started on {path}|failover"))
    os.kill(worker["pid"], signal.SIGKILL)


def test_a_server_with_several_models_shows_the_chosen_one(server, open_tab):
    status = server.http.get("/status").json()
    models = [status, status | {"model": "<b>&e", "task": "embed", "context": 7}]
    down = status | {"model": "down", "healthy": False, "state": "no_worker"}
    tab = open_tab(server.url, "desktop")
    menu, recent = tab.page.get_by_label("Model"), server.http.get("/status/recent").json()
    expect(tab.box).to_be_visible(), expect(menu).to_be_hidden()

    def answer(route):
        shown = models[route.request.url.endswith("=%3Cb%3E%26e")] | {"models": [*models, down]}
        route.fulfill(json=recent if "/recent" in route.request.url else shown)

    tab.page.route(re.compile(r"/status"), answer)
    expect(menu.locator("option")).to_have_text(
        [status["model"], "<b>&e", "down (waiting for workers)"]
    )
    menu.select_option("<b>&e")
    expect(tab.header).to_have_text("<b>&e · serving · context 7")
    expect(tab.box).to_be_hidden()
    menu.select_option(status["model"])
    expect(tab.box).to_be_visible()


def test_a_real_server_fails_over_then_drains_then_dies(open_tab, server):
    tabs = [open_tab(server.url, screen) for screen in BOTH]
    for tab in tabs:
        tab.add_to_requests(response_format=saying("Hello there"))
    before = server.metric("requests_total", path="local", finish_reason="stop")
    lose_under_requests(tabs, server.worker("decode"), "split")
    why = "split lacks a worker; no decode worker holds the model"
    moved = f"resumed after a lost worker on split; {why}"
    for tab in tabs:
        expect(tab.answer).to_contain_text(f"1 failover · path local, not split: {moved}")
        tab.send("Again")
        expect(tab.answer).to_contain_text(f"path local, not split: {why}")
        expect(tab.answer).not_to_contain_text("0 of 0 drafts")
    assert server.metric("requests_total", path="local", finish_reason="stop") == before + 4
    wait_for(lambda: re.search(rf"path=local .* failovers=1 \({moved}\)", server.process.output()))

    lose_under_requests(tabs, server.worker("prefill"), "local")  # They wait for another.
    for tab in tabs:
        expect(tab.header).to_contain_text("waiting for workers")
    server.process.terminate()
    wait_for(lambda: server.http.get("/status").json()["state"] == "draining")
    # One tab has lost its idle connection, and a draining server refuses a new one.
    tabs[1].page.route("**/status", lambda route: route.abort("connectionrefused"))
    for tab in tabs:
        expect(tab.header).to_contain_text("shutting down")
        expect(tab.state).to_contain_text("It finishes open answers")

    server.process.kill()
    for tab in tabs:
        expect(tab.notice).to_contain_text("The connection to the server was lost.")
        expect(tab.header).to_contain_text("not answering")
        expect(tab.state).to_contain_text("The server is down")
        tab.button("Send").click()
        expect(tab.notice).to_have_text(
            "The server is not answering. Your message is back in the box."
        )
        expect(tab.box).to_have_value("Hi")
