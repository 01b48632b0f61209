"""What --learn-drafter gains, and what its trainer costs a request. It takes about 45 minutes.

python scripts/benchmarks/learning.py [--minutes 30] [--chats FILE]

Two servers start from an empty cache, and one learns. That one answers questions about most of
Python's standard library, in bursts with idle time between. Questions about the other modules, and
general chats, are only for measuring. Each has a salt of its own, so that nothing is learned from
it and it has no drafts from past answers, except in the very last trial.
"""

import importlib
import os
import random
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import quantiles
from typing import Any

import httpx
import psutil
import typer

from harness.questions import QUESTIONS
from harness.trials import report, take_turns
from twinpool.bench.client import get, timed_chat
from twinpool.bench.launch import serving
from twinpool.bench.stream import TimedAnswer
from twinpool.cli.options import DEFAULT_MODEL

MODULES = """
    argparse array ast asyncio base64 bisect calendar cmath codecs collections configparser
    contextlib copy csv dataclasses datetime decimal difflib enum filecmp fnmatch fractions
    functools gc getpass glob gzip hashlib heapq hmac html inspect io ipaddress itertools json
    locale logging lzma math mimetypes operator os pathlib platform pprint queue random re sched
    secrets shlex shutil signal socket sqlite3 statistics string struct subprocess sys tarfile
    tempfile textwrap threading time timeit traceback types typing unicodedata uuid warnings
    weakref zipfile zlib
""".split()  # noqa: SIM905
UNSEEN = MODULES[2::5]
SEEN = [module for module in MODULES if module not in UNSEEN]
# For one question each. With UNSEEN, their answers are still too few for a round of training.
MORE_UNSEEN = """
    abc atexit binascii bz2 contextvars dis doctest fileinput ftplib getopt gettext linecache mmap
    multiprocessing pickle selectors shelve smtplib tokenize unittest
""".split()  # noqa: SIM905
FORMS = (
    "What does {module}.{name} do in Python?",
    "Show me how to use {module}.{name}, with an example.",
    "When should I use {module}.{name}, and what are its pitfalls?",
    "Explain {name} from Python's {module} module to a beginner.",
    "Write a short Python program that uses {module}.{name}.",
    "What arguments does {module}.{name} take, and what does it return?",
)
TOKENS, AT_ONCE, BURSTS = 128, 24, 3
SERVING_SHARE = 0.47  # Of the time. The trainer takes about as long over the answers.

Figures = dict[str, float]


def questions(modules: list[str], seed: int = 0) -> Iterator[str]:
    chance = random.Random(seed)
    while module := importlib.import_module(chance.choice(modules)):
        public = (name for name in getattr(module, "__all__", dir(module)) if name[0] != "_")
        name = chance.choice([name for name in public if callable(getattr(module, name, None))])
        yield chance.choice(FORMS).format(module=module.__name__, name=name)


def ask(client: httpx.Client, text: str, salt: str = "", tokens: int = TOKENS) -> TimedAnswer:
    body = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": text}]}
    return timed_chat(client, body | {"temperature": 0, "max_tokens": tokens, "cache_salt": salt})


def speed(client: httpx.Client, texts: list[str], is_salted: bool = True) -> Figures:
    answers = [ask(client, text, secrets.token_hex(8) * is_salted) for text in texts]
    tokens = sum(answer.output_tokens - 1 for answer in answers)
    accepted = sum(answer.report["timings"]["draft_tokens_accepted"] for answer in answers)
    seconds = sum(sum(answer.gaps) for answer in answers)
    return {"tokens": tokens, "steps": tokens - accepted, "tokens/s": tokens / seconds}


def tokens_a_step(rounds: list[Figures]) -> float:
    """Over all their questions, since one round's few say little."""
    return sum(each["tokens"] for each in rounds) / sum(each["steps"] for each in rounds)


def compare(title: str, rounds: int, trials: dict[str, Callable[[int], Figures]]) -> None:
    results = take_turns(rounds, trials)
    for figure in next(iter(results.values()))[0]:
        report(f"{title}, {figure}", {k: [each[figure] for each in v] for k, v in results.items()})


def learning_state(client: httpx.Client) -> dict[str, Any]:
    return get(client, "/status")["learning"]


def burst(client: httpx.Client, texts: Iterator[str], seconds: float) -> int:
    """Returns the tokens that it answered."""
    end, asked = time.monotonic() + seconds, list(islice(texts, 5000))

    def answer(text: str) -> int:
        return ask(client, text).output_tokens if time.monotonic() < end else 0

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return sum(pool.map(answer, asked))


def disturbance(client: httpx.Client, rounds: int) -> None:
    """Requests that find the trainer at work, against those that find it stopped by us."""
    trainer = psutil.Process(learning_state(client)["trainer_pid"])

    def trial(is_running: bool, turn: int) -> Figures:
        while learning_state(client)["trainer"] == "paused":
            time.sleep(0.1)
        if not is_running:
            trainer.suspend()
        before = trainer.cpu_times().user
        time.sleep(1)
        assert (trainer.cpu_times().user - before > 0.5) == is_running, "it has too little work"
        answer = ask(client, QUESTIONS[turn % len(QUESTIONS)], secrets.token_hex(8), 48)
        p99 = quantiles(answer.gaps, n=100, method="inclusive")[-1]
        return {"TTFT in ms": 1000 * (answer.ttft or 0), "p99 gap in ms": 1000 * p99}

    states = {"stopped": False, "running": True, "stopped again": False}
    compare("the trainer", rounds, {name: partial(trial, x) for name, x in states.items()})


def learn(client: httpx.Client, minutes: float, sample: list[str], rounds: int) -> None:
    """Prints the curve. The time that measuring takes does not count."""
    traffic, answered, spent = questions(SEEN), 0, 0.0
    for number in range(BURSTS + 1):
        if number:
            started, end = time.monotonic() - spent, 60 * minutes * number / BURSTS
            answered += burst(client, traffic, SERVING_SHARE * (end - spent))
            while learning_state(client)["trainer"] == "waiting" and number == 1:
                time.sleep(1)
            time.sleep(10)
            if number == BURSTS:
                measuring = time.monotonic()
                disturbance(client, rounds)
                # The trainer ran for under 2 s in each round.
                started += time.monotonic() - measuring - 2 * rounds
            while (
                time.monotonic() - started < end and learning_state(client)["trainer"] != "waiting"
            ):
                time.sleep(1)
            time.sleep(10)  # Workers pack the last version.
            spent = time.monotonic() - started
        version, figures = learning_state(client)["drafter_version"], speed(client, sample)
        reached = f"{spent / 60:.1f} minutes, {answered} tokens, version {version}"
        print(f"{reached}: {tokens_a_step([figures]):.2f} tokens a step", flush=True)


def speeds(title: str, rounds: int, texts: list[str], **servers: tuple[httpx.Client, bool]) -> None:
    """Each server comes with whether its requests are salted. The rounds divide the texts."""

    def trial(client: httpx.Client, is_salted: bool, turn: int) -> Figures:
        return speed(client, texts[turn::rounds], is_salted)

    results = take_turns(rounds, {name: partial(trial, *each) for name, each in servers.items()})
    report(f"{title}, tokens a step", {name: [tokens_a_step(x)] for name, x in results.items()})
    report(f"{title}, tokens/s", {k: [each["tokens/s"] for each in v] for k, v in results.items()})


def main(minutes: float = 30, rounds: int = 7, chats: Path | None = None) -> None:
    general = chats.read_text().splitlines() if chats else QUESTIONS
    unseen = list(islice(questions(UNSEEN), 8 * rounds))
    one_each = [next(questions([module], seed)) for seed, module in enumerate(UNSEEN + MORE_UNSEEN)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TWINPOOL_CACHE"] = cache
        options = "--max-context", 1024
        with serving(*options) as plain, serving(*options, "--learn-drafter") as learning:
            learn(learning, minutes - 0.5, unseen[:8], rounds)
            # It may have work left, and would take it up while the other server is measured.
            psutil.Process(learning_state(learning)["trainer_pid"]).kill()
            time.sleep(15)  # The next one starts, and finds no examples.
            base, learned = (plain, True), (learning, True)
            speeds("general chats", rounds, 3 * general, base=base, learned=learned)
            speeds("unseen modules", rounds, unseen, base=base, learned=learned)
            # Unsalted, a question is remembered, so no module may be named twice.
            speeds("with past answers too", rounds, one_each, base=base, learned=(learning, False))


if __name__ == "__main__":
    typer.run(main)
