"""twinpool against itself: what overlap, drafts, KV streaming and scale gain or cost.

python scripts/benchmarks/ratios.py [NAME ...] [--rounds 3]

The settings under comparison take turns, and a ratio is the median of each round's. `scale` and
`link` run once. Linux only.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import httpx
import psutil
import typer
from safetensors.torch import load_file, save_file

from relay import FAR, NEAR, delayed
from timeline import read_trace
from twinpool.bench.client import metric
from twinpool.bench.launch import free_port, running, serving
from twinpool.bench.prompts import prompt
from twinpool.checkpoint.files import find
from twinpool.cli.options import DEFAULT_DRAFTER, DEFAULT_MODEL
from twinpool.worker.host import usable_cores

CHATS = [
    "Explain how vaccines teach the immune system, in a few paragraphs.",
    "Write a JavaScript function that removes duplicates from an array, and explain it.",
    "Plan a three-day walking trip in the hills, with a packing list.",
    "Write a letter to a friend describing your first week in a new city.",
    "A train covers 210 km in 3 hours. Work out step by step how long 490 km takes.",
    "What are the differences between a planet, a moon and a comet? Give examples.",
    "Tell a fable about a crow who wanted to swim.",
    "How does a bill become law in a parliament? Describe each stage.",
]
SMALL = "--no-prefix-cache", "--max-context", 2304  # So that several servers fit in memory.
CHARACTERS_PER_TOKEN = 4.3

Trial = Callable[[int], float]  # From a round's number to a figure.


def ask(client: httpx.Client, text: str, tokens: int, path: str) -> dict[str, int]:
    messages = [{"role": "user", "content": text}]
    body = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0}
    reply = client.post("/v1/chat/completions", json=body, headers={"X-Twinpool-Path": path})
    return reply.raise_for_status().json()["usage"]


def gained(client: httpx.Client, name: str, action: Callable[[], object]) -> float:
    before = metric(client.get("/metrics").text, f"twinpool_{name}")
    action()
    return metric(client.get("/metrics").text, f"twinpool_{name}") - before


def one_chat(client: httpx.Client, path: str, turn: int) -> float:
    """Tokens/s after the first, over three chats."""
    texts = [CHATS[(3 * turn + i) % len(CHATS)] for i in range(3)]
    name = "time_per_output_token_seconds_sum"
    return 3 / gained(client, name, lambda: [ask(client, text, 96, path) for text in texts])


def many_chats(client: httpx.Client, path: str, count: int, tokens: int) -> float:
    """Tokens/s in all, prompts included."""
    started = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        texts = (CHATS * count)[:count]
        usages = list(pool.map(lambda text: ask(client, text, tokens, path), texts))
    return sum(usage["completion_tokens"] for usage in usages) / (time.perf_counter() - started)


def compare(title: str, rounds: int, **trials: Trial) -> None:
    """Each trial's figure, and its ratio to the first's."""
    figures = []
    for turn in range(rounds):
        way = -1 if turn % 2 else 1  # So that drift favours none.
        figures.append([trial(turn) for trial in list(trials.values())[::way]][::way])
    cells = [
        f"{name} {median(row[i] for row in figures):.1f} "
        f"({median(row[i] / row[0] for row in figures):.3f}x)"
        for i, name in enumerate(trials)
    ]
    print(f"{title}: {', '.join(cells)}", flush=True)


def overlap(rounds: int, cores: tuple[str, ...] = ("--no-lend",)) -> None:
    with serving(*SMALL, *cores, "--no-overlap") as off, serving(*SMALL, *cores) as on:
        compare(
            "one chat on draft, tokens/s",
            rounds,
            lock_step=partial(one_chat, off, "draft"),
            overlap=partial(one_chat, on, "draft"),
        )


def overlap_with_lending(rounds: int) -> None:
    overlap(rounds, cores=())


def paths(rounds: int) -> None:
    with serving(*SMALL) as client:
        names = "local", "split", "draft"
        compare("one chat, tokens/s", rounds, **{p: partial(one_chat, client, p) for p in names})
        batch = {path: lambda _, path=path: many_chats(client, path, 8, 64) for path in names}
        compare("8 chats, tokens/s", rounds, **batch)


def wrong_drafter(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        drafter = find(DEFAULT_DRAFTER)
        weights = load_file(drafter.weight_files()[0])
        weights["model.norm.weight"] *= -1  # Its best guess is now the least likely token.
        save_file(weights, f"{folder}/model.safetensors")
        for file in drafter.folder.glob("*.json"):
            shutil.copy(file, folder)
        # A model drafter has n-grams beside it, so they are the fair baseline.
        with (
            serving(*SMALL, "--draft-model", "ngram") as plain,
            serving(*SMALL, "--draft-model", folder) as wrong,
        ):
            compare(
                "one chat, tokens/s",
                rounds,
                ngram=partial(one_chat, plain, "split"),
                wrong_on_split=partial(one_chat, wrong, "split"),
                wrong_on_draft=partial(one_chat, wrong, "draft"),
            )


def streaming(rounds: int) -> None:
    texts = [prompt(int(200 * CHARACTERS_PER_TOKEN), 0, turn) for turn in range(8 * rounds)]

    def milliseconds(path: str, turn: int) -> float:
        name = "time_to_first_token_seconds_sum"
        return 1000 * gained(client, name, lambda: ask(client, texts[turn], 2, path))

    with serving(*SMALL, "--draft-model", "none") as client:
        trials = {path: partial(milliseconds, path) for path in ("local", "split")}
        compare("TTFT of about 200 tokens, ms", len(texts), **trials)


def scale(rounds: int) -> None:
    def resident() -> float:
        workers = [psutil.Process(worker["pid"]) for worker in client.get("/workers").json()]
        return sum(p.memory_full_info().pss for p in [*workers, workers[0].parent()] if p) / 2**20

    def at_context(tokens: int) -> None:
        text = prompt(int(tokens * CHARACTERS_PER_TOKEN), 0, 0)
        started, usage = time.perf_counter(), {}
        name = "time_per_output_token_seconds_sum"
        each = gained(client, name, lambda: usage.update(ask(client, text, 32, "split")))
        reading = time.perf_counter() - started - each * (usage["completion_tokens"] - 1)
        print(
            f"context {usage['prompt_tokens']}: {1000 * reading / usage['prompt_tokens']:.1f} ms "
            f"a prompt token, {1000 * each:.1f} ms an output token, {resident():.0f} MiB resident"
        )

    with serving(*SMALL, "--draft-model", "none") as client:
        for tokens in 200, 2000:
            at_context(tokens)
        for count in 8, 80:
            rate = many_chats(client, "split", count, 16)
            print(f"{count} requests: {rate:.1f} tokens/s, {resident():.0f} MiB resident")


@contextmanager
def across_a_link(
    round_trip: float, *options: object, workers: Sequence[object] = ()
) -> Iterator[httpx.Client]:
    """A deployment with one core in each pool, and a delay between them."""
    bridge, port, everywhere = (
        f"tcp://127.0.0.1:{free_port()}",
        free_port(),
        os.sched_getaffinity(0),
    )
    far = "--bridge-port", port, "--bridge-host", NEAR, "--advertise", FAR
    with ExitStack() as stack:
        stack.enter_context(delayed(port, round_trip))
        for core, worker in zip(usable_cores(), (("prefill",), ("decode", *far)), strict=False):
            os.sched_setaffinity(0, [core])
            stack.enter_context(running(*worker, *workers, "--router", bridge))
        os.sched_setaffinity(0, everywhere)
        router = "--bridge", bridge, *options
        yield stack.enter_context(serving(*router, command="router"))


def link(rounds: int) -> None:
    for options in (), ("--draft-tokens", 2), ("--draft-tokens", 2, "--no-overlap"):
        with tempfile.NamedTemporaryFile() as trace:
            with across_a_link(
                0.005, *SMALL, "--path", "draft", "--trace", trace.name, *options
            ) as client:
                rate = many_chats(client, "draft", 8, 96)
            events = read_trace(Path(trace.name))
        prompts = [event for event in events if event["name"] == "prompt"]
        steps = [
            e for e in events if e["name"] in ("verify", "decode") and e["ts"] > prompts[-1]["ts"]
        ]
        drafted = sum(step["args"]["sequences with drafts"] for step in steps)
        turns = sum(step["args"]["sequences"] for step in steps)
        span = steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"]
        busy = sum(step["dur"] for step in steps) / span
        verifying = sum(step["dur"] for step in steps if step["name"] == "verify") / span
        print(
            f"8 chats over 5 ms, {json.dumps(options)}: {rate:.1f} tokens/s; after the prompts the "
            f"verifier is busy {busy:.0%} of the time, and verifies drafts {verifying:.0%}; "
            f"{drafted / turns:.0%} of turns had a draft",
            flush=True,
        )


def choose(*every: Callable[[int], None]) -> None:
    """Run those that the command line names, or all."""
    known = {comparison.__name__: comparison for comparison in every}

    def main(names: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 3) -> None:
        if unknown := set(names or ()) - known.keys():
            raise typer.BadParameter(f"no {', '.join(unknown)}; choose from {', '.join(known)}")
        for name in names or known:
            print(f"{name}:", flush=True)
            known[name](rounds)

    typer.run(main)


if __name__ == "__main__":
    choose(overlap, overlap_with_lending, paths, wrong_drafter, streaming, scale, link)
