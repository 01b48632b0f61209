"""Two chat models, an embedder and a reranker behind one router, as real processes."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from sentence_transformers import SentenceTransformer

import tiny
from cluster import Cluster
from pooled import TEXTS, save_embedder, save_reranker
from processes import TWINPOOL, free_port, running, serving, wait_for
from twinpool.checkpoint.files import find

PROMPTS = [tiny.random_tokens(5 + 7 * seed, seed) for seed in range(4)]
LENGTH = 150
CONFIG = """
bridge = "{bridge}"
quiet = true

[[models]]
model = "{a}"
served-model-name = "a"
aliases = ["first"]

[[models]]
model = "{b}"
served-model-name = "b"
max-context = 200

[[models]]
model = "{e}"
served-model-name = "e"
task = "embed"
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory, target):
    new = tmp_path_factory.mktemp
    other = tiny.save_model(new("b"), seed=5)
    return {
        "a": target.folder,
        "b": other,
        "e": save_embedder(new("e")),
        "r": save_reranker(new("r")),
    }


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    file, bridge = tmp_path_factory.mktemp("config") / "t.toml", f"tcp://127.0.0.1:{free_port()}"
    file.write_text(CONFIG.format(bridge=bridge, **folders))
    with serving("--config", file, "--rerank-model", folders["r"]) as server:
        server.bridge = bridge
        yield server
        assert "Traceback" not in server.process.output()


def workers(server, model):
    return [each for each in server.http.get("/workers").json() if each["model"] == model]


def tokens(server, model, prompt):
    extra = {"return_tokens_as_token_ids": True, "cache_salt": os.urandom(8).hex()}
    settings = {"max_tokens": LENGTH, "temperature": 0, "logprobs": 0, "extra_body": extra}
    reply = server.openai.completions.create(model=model, prompt=prompt, **settings)
    return [int(name.removeprefix("token_id:")) for name in reply.choices[0].logprobs.tokens]


def embedded(server, texts):
    return [each.embedding for each in server.openai.embeddings.create(model="e", input=texts).data]


def test_the_openai_sdk_embeds_reranks_and_answers(server, folders):
    expected = SentenceTransformer(str(folders["e"]), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embedded(server, TEXTS), expected, atol=0.1)
    body = {"model": str(folders["r"]), "query": "Sky?", "documents": TEXTS[:4], "top_n": 1}
    (best,) = server.openai.post("/rerank", body=body, cast_to=object)["results"]
    assert server.http.post("/v2/rerank", json=body).json()["results"] == [best]
    asked = [{"role": "user", "content": best["document"]["text"]}]
    reply = server.openai.chat.completions.create(model="first", messages=asked, max_tokens=3)
    assert (reply.model, reply.usage.completion_tokens) == ("first", 3)


def test_a_wrong_model_is_refused_with_the_right_ones(server):
    with pytest.raises(openai.NotFoundError, match="'a', 'b', 'e'"):
        tokens(server, "c", [1])
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        tokens(server, "e", [1])
    with pytest.raises(openai.BadRequestError, match="Ask for 'e'"):
        server.openai.embeddings.create(model="a", input="Hi")


def test_every_view_shows_each_model(server):
    listed = [(x.id, x.task, x.max_model_len) for x in server.openai.models.list().data[:3]]
    assert listed == [("a", "generate", 256), ("b", "generate", 200), ("e", "embed", 96)]
    before = [server.metric("prompt_tokens_total", model=name) for name in "abe"]
    tokens(server, "b", [1, 2]), embedded(server, ["Hi"])
    after = [server.metric("prompt_tokens_total", model=name) for name in "abe"]
    assert np.subtract(after, before).tolist() == [0, 2, 4]
    status = server.http.get("/status?model=b").json()
    assert (status["model"], len(status["workers"]), len(status["models"])) == ("b", 2, 4)
    shown = subprocess.check_output([*TWINPOOL, "status", "--url", server.url], text=True)
    assert all(f"{name}: serving" in shown for name in "abe")
    assert all(f"twinpool is serving {name} at" in server.process.output() for name in "abe")
    (embedder,), chatting = workers(server, "e"), workers(server, "a")[0]
    assert psutil.Process(embedder["pid"]).nice() >= psutil.Process(chatting["pid"]).nice() + 1


def test_a_worker_started_by_hand_names_its_model(server):
    with running("prefill", "--router", server.bridge, "--model", "c") as wrong:
        assert wrong.wait(60) == 1 and "serves only 'a', 'b'" in wrong.output()
    with running("decode", "--router", server.bridge, "--model", "e") as wrong:
        assert wrong.wait(60) == 1 and "twinpool prefill" in wrong.output()
    with running("decode", "--router", server.bridge, "--model", "b") as worker:
        wait_for(lambda: worker.pid in [each["pid"] for each in workers(server, "b")])
    wait_for(lambda: len(workers(server, "b")) == 2)


@pytest.mark.parametrize("victim", ["b", "e"])
def test_a_mixed_load_gets_what_each_gives_alone_while_one_is_killed(server, folders, victim):
    alone = {name: Cluster(find(str(folders[name]))) for name in "ab"}
    expected = {x: [alone[x].generate(p, LENGTH, "local").tokens for p in PROMPTS] for x in "ab"}
    vectors, pids = embedded(server, TEXTS), [each["pid"] for each in workers(server, victim)]
    for pid in pids:  # So that its requests are surely open when it dies.
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(9) as pool:
        answers = {name: [pool.submit(tokens, server, name, p) for p in PROMPTS] for name in "ab"}
        many = pool.submit(embedded, server, TEXTS * 40)
        assert answers["a"][0].result() == expected["a"][0]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert server.status() == 200
        assert {name: [each.result() for each in answers[name]] for name in "ab"} == expected
        assert many.result() == vectors * 40
    assert server.metric("workers_lost_total", model="a") == 0
    wait_for(lambda: len(workers(server, victim)) == len(pids))
