"""An embedder and several models on one server, each against what it does alone.

python scripts/benchmarks/application.py [embedding] [beside] [idle] [--rounds 3]
"""

import secrets
import tempfile
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from statistics import quantiles
from threading import Event

import httpx
import numpy as np

from harness.questions import QUESTIONS
from harness.trials import compare, run
from twinpool.bench.client import timed_chat
from twinpool.bench.launch import serving
from twinpool.bench.stream import TimedAnswer
from twinpool.cli.options import DEFAULT_DRAFTER, DEFAULT_MODEL

EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
OPTIONS = "--max-context", 1024
CONFIG = f"""
[[models]]
model = "{DEFAULT_MODEL}"

[[models]]
model = "{DEFAULT_DRAFTER}"

[[models]]
model = "{EMBEDDERS[0]}"
task = "embed"
"""


def passages() -> list[str]:
    """A thousand, of 20 to 120 words, from Python's own documentation."""
    words, lengths = (
        " ".join(topics.values()).split(),
        np.random.default_rng(0).integers(20, 120, 1000),
    )
    return [" ".join(words[50 * at :][:length]) for at, length in enumerate(lengths)]


def embed(client: httpx.Client, texts: list[str]) -> np.ndarray:
    body = {"input": texts, "truncate": True, "encoding_format": "base64"}
    data = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.array([np.frombuffer(b64decode(each["embedding"]), "<f4") for each in data])


def chat(client: httpx.Client, turn: int) -> TimedAnswer:
    body = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 256, "ignore_eos": True}
    messages = [{"role": "user", "content": QUESTIONS[turn % len(QUESTIONS)]}]
    return timed_chat(client, body | {"messages": messages, "cache_salt": secrets.token_hex(8)})


def embedding(rounds: int) -> None:
    """Through HTTP in int8, against sentence-transformers in this process in float32."""
    from sentence_transformers import SentenceTransformer

    def rate(action: partial[np.ndarray], _: int) -> float:
        time.sleep(0.5)  # Until torch's threads have stopped spinning.
        started = time.perf_counter()
        return len(action()) / (time.perf_counter() - started)

    for name in EMBEDDERS:
        with serving(DEFAULT_DRAFTER, *OPTIONS, "--embedding-model", name) as client:
            ours = partial(embed, client, passages())
            theirs = partial(SentenceTransformer(name, device="cpu").encode, passages())
            print(f"{name}: the least cosine is {(ours() * theirs()).sum(1).min():.5f}")
            compare("passages/s", rounds, theirs=partial(rate, theirs), ours=partial(rate, ours))


def beside(rounds: int) -> None:
    """A chat while another client embeds without a pause."""
    texts, rates = passages()[:20], list[float]()

    def keep_embedding(client: httpx.Client, done: Event) -> None:
        started, count = time.perf_counter(), 0
        while not done.is_set():
            count += len(embed(client, texts))
        rates.append(count / (time.perf_counter() - started))

    def p99_gap(client: httpx.Client, embeds: bool, turn: int) -> float:
        with ThreadPoolExecutor() as pool:
            done = Event()
            loads = [pool.submit(keep_embedding, client, done) for _ in range(2 * embeds)]
            gaps = chat(client, turn).gaps
            done.set()
        for load in loads:
            load.result()
        return 1000 * quantiles(gaps, n=100, method="inclusive")[-1]

    with serving(*OPTIONS, "--embedding-model", EMBEDDERS[0]) as client:
        chat(client, 0)
        states = {"alone": False, "beside": True, "alone again": False}
        compare(
            "p99 gap in ms", rounds, **{k: partial(p99_gap, client, v) for k, v in states.items()}
        )
    print(f"Meanwhile it embedded {2 * np.median(rates):.0f} passages/s.")


def idle(rounds: int) -> None:
    """A chat beside another chat model and an embedder that idle."""

    def rate(client: httpx.Client, turn: int) -> float:
        answer = chat(client, turn)
        return (answer.output_tokens - 1) / sum(answer.gaps)

    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        print(CONFIG, file=file, flush=True)
        with serving(*OPTIONS) as own, serving(*OPTIONS, "--config", file.name) as shared:
            servers = {"its own": own, "shared": shared, "its own again": own}
            chat(own, 0), chat(shared, 0)
            compare("tokens/s", rounds, **{k: partial(rate, v) for k, v in servers.items()})


if __name__ == "__main__":
    run(embedding, beside, idle)
