"""What a lost worker, a cached prefix and a thin link cost or save.

python scripts/benchmarks/elastic.py [pause] [second_turn] [network] [--rounds 2]

Linux only. `network` needs root and iproute2; it keeps to network namespaces of its own.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import httpx

from harness.questions import CHARACTERS_PER_TOKEN, QUESTIONS, Json
from harness.trials import compare, run
from twinpool.bench.client import served_model, timed_chat
from twinpool.bench.launch import running, serving
from twinpool.bench.prompts import prompt
from twinpool.bench.stream import TimedAnswer
from twinpool.cli.options import DEFAULT_DRAFTER, DEFAULT_MODEL
from twinpool.worker.machine.host import usable_cores

INSIDE = "ELASTIC_BENCHMARK_HAS_ITS_OWN_NETWORK"
TURN_CHARACTERS = 10_100  # About 2,000 tokens.
SUBNET = "10.77.0"


def chat(
    client: httpx.Client,
    texts: list[str],
    tokens: int,
    path: str = "auto",
    midway: Callable[[], object] = lambda: None,
    **fields: object,
) -> TimedAnswer:
    """`texts` are the turns so far. `midway` is called when the fifth chunk arrives."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    body = {"model": served_model(client), "messages": messages, "max_tokens": tokens}
    body |= {"temperature": 0} | fields
    chunks = count(1)
    return timed_chat(client, body, path, lambda *_: midway() if next(chunks) == 5 else None)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


def pause(rounds: int) -> None:
    """On the small model, so that rebuilding the KV, which is included, is a small part."""
    with serving(DEFAULT_DRAFTER, "--max-context", 512, "--no-prefix-cache") as client:
        expected = chat(client, QUESTIONS[:1], 64).text
        for fate in signal.SIGKILL, signal.SIGSTOP:
            for pool, path in ("decode", "split"), ("prefill", "local"):
                gaps = []
                for _ in range(rounds):
                    wait_until(lambda: len(client.get("/workers").json()) == 2)
                    pid = next(w["pid"] for w in client.get("/workers").json() if w["pool"] == pool)
                    answer = chat(client, QUESTIONS[:1], 64, path, partial(os.kill, pid, fate))
                    if fate == signal.SIGSTOP:
                        os.kill(pid, signal.SIGCONT)
                    verdict = "" if answer.text == expected else " (WRONG)"
                    gaps.append(f"{max(answer.gaps):.2f} s{verdict}")
                print(f"{fate.name} of the {pool} worker: pauses of {', '.join(gaps)}", flush=True)


def second_turn(rounds: int) -> None:
    first = [prompt(TURN_CHARACTERS, 0, 0) + "\nSummarise this."]
    with tempfile.TemporaryDirectory() as folder:
        options = DEFAULT_MODEL, "--max-context", 2560, "--disk-cache", folder
        with serving(*options) as client:
            answer = chat(client, first, 48)
            cold, usage = answer.chunks[0], answer.report["usage"]
            print(f"first turn: {usage['prompt_tokens']} tokens, TTFT {cold:.2f} s")
            questions = "Now say it in five words.", "Which part matters most?"
            turns = [[*first, answer.text, question] for question in questions]
            answers = {"memory": chat(client, turns[0], 24)}
        with serving(*options) as client:
            answers["disk, after a restart"] = chat(client, turns[1], 24)
            for turn, (tier, answer) in zip(turns, answers.items(), strict=True):
                same = answer.text == chat(client, turn, 24, cache_salt=tier).text
                ttft, usage = answer.chunks[0], answer.report["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                print(
                    f"from {tier}: {cached} of {usage['prompt_tokens']} cached, TTFT "
                    f"{ttft:.2f} s ({cold / ttft:.0f}x), {'the same' if same else 'OTHER'} tokens",
                    flush=True,
                )


def shell(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


@contextmanager
def machines() -> Iterator[dict[str, str]]:
    """A namespace for each pool, on a switch in ours. Yields the prefix of a command for each."""
    shell("ip link set lo up", "ip link add switch type bridge", "ip link set switch up")
    shell(f"ip address add {SUBNET}.1/24 dev switch")
    names = {pool: f"twinpool-{pool}-{os.getpid()}" for pool in ("prefill", "decode")}
    with ExitStack() as stack:
        for host, (pool, name) in enumerate(names.items(), 2):
            shell(f"ip netns add {name}")
            stack.callback(shell, f"ip netns delete {name}")
            shell(
                f"ip link add {pool} type veth peer name wire netns {name}",
                f"ip link set {pool} master switch up",
                f"ip -n {name} address add {SUBNET}.{host}/24 dev wire",
                f"ip -n {name} link set wire up",
            )
        yield {pool: f"ip netns exec {name}" for pool, name in names.items()}


def seconds_for(client: httpx.Client, path: str, taken: set[str], turn: int) -> float:
    """A short question with a long answer, then a long one with a short answer."""
    document = prompt(int(300 * CHARACTERS_PER_TOKEN), 1, turn) + "\nSummarise this."
    started = time.perf_counter()
    for text, tokens in (QUESTIONS[turn % len(QUESTIONS)], 96), (document, 32):
        report = chat(
            client, [text], tokens, path, ignore_eos=True, cache_salt=f"{path} {turn}"
        ).report
        taken.add(report["timings"]["path"])
    return time.perf_counter() - started


def network(rounds: int) -> None:
    if INSIDE not in os.environ:
        command = ["unshare", "--net", sys.executable, __file__, "network", "--rounds", str(rounds)]
        subprocess.run(command, env=os.environ | {INSIDE: "1", "HF_HUB_OFFLINE": "1"}, check=True)
        return
    os.environ["TWINPOOL_BRIDGE_SECRET"], bridge = secrets.token_hex(32), f"tcp://{SUBNET}.1:8100"
    with machines() as within:
        for rate in "1gbit", "100mbit":
            for pool, prefix in within.items():
                limit = f"root tbf rate {rate} burst 128k latency 20ms"
                shell(f"tc qdisc replace dev {pool} {limit}")
                shell(f"{prefix} tc qdisc replace dev wire {limit}")
            with ExitStack() as stack:
                for core, (pool, prefix) in zip(usable_cores(), within.items(), strict=False):
                    pinned = f"{prefix} taskset -c {core}".split()
                    own = "--router", bridge, "--kv-transport", "zmq"  # `shm` would skip the link.
                    stack.enter_context(running(pool, *own, within=pinned))
                options = "--bridge", bridge, "--max-context", 1024
                client = stack.enter_context(serving(*options, command="router"))
                measure_link(client, rate, rounds, f"{within['decode']} ip link set wire")


def measure_link(client: httpx.Client, rate: str, rounds: int, wire: str) -> None:
    def link() -> Json:
        return next(iter(client.get("/status").json()["links"]), {})

    wait_until(lambda: link().get("bytes_per_second"))
    taken: set[str] = set()
    trials = {p: partial(seconds_for, client, p, set()) for p in ("split", "draft", "local")}
    compare(f"{rate}, seconds", rounds, auto=partial(seconds_for, client, "auto", taken), **trials)
    print(f"auto took {sorted(taken)}; link {8e-6 * link()['bytes_per_second']:.0f} Mbit/s")

    expected = chat(client, QUESTIONS[:1], 48, "split").text
    answer = chat(
        client, QUESTIONS[:1], 48, "split", partial(shell, f"{wire} down"), cache_salt="again"
    )
    shell(f"{wire} up")
    healed = time.perf_counter()
    wait_until(lambda: link().get("round_trip_seconds") and link()["reachable"])
    print(
        f"cut link: {'the same' if answer.text == expected else 'OTHER'} tokens after a pause of "
        f"{max(answer.gaps):.1f} s; back {time.perf_counter() - healed:.1f} s after healing, "
        f"on {chat(client, QUESTIONS[:1], 8, 'split').report['timings']['path']}",
        flush=True,
    )


if __name__ == "__main__":
    run(pause, second_turn, network)
