"""The real compose files on a real Docker engine, as projects that touch no other."""

import json
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import openai

from processes import SMALL, wait_for

ROOT = Path(__file__).parents[2]
DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
THROUGH_TRANSFORMERS = "openai-community/gpt2"
QUICK = {"MODEL": SMALL, "DRAFT_MODEL": SMALL, "MAX_CONTEXT": 1024}
STORY = [{"role": "user", "content": "Write a long story about a lighthouse."}]

_loopback = (f"127.0.15.{n}" for n in count(1))  # The files fix the ports, and not the address.


def docker(*words, check=True, **settings):
    """What it printed, on either stream."""
    ran = subprocess.run(
        ["docker", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **settings,
    )
    assert not (check and ran.returncode), ran.stdout[-6000:]
    return ran.stdout.strip()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


class Project:
    def __init__(self, name, folder, overrides, settings):
        self.name, address = f"twinpool-test-{name}", next(_loopback)
        files = ["compose.yaml", *overrides, ROOT / "tests/compose/compose.yaml"]
        self._env_file = folder / f"{name}.env"
        self.settings = {
            "COMPOSE_PROJECT_NAME": self.name,
            "COMPOSE_FILE": ":".join(map(str, files)),
            "API_ADDRESS": address,
            "DASHBOARD_ADDRESS": address,
            **settings,
        }
        self.prometheus = f"http://{address}:9090"
        self.http = httpx.Client(base_url=f"http://{address}:8000", timeout=300, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"http://{address}:8000/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def compose(self, *words, **settings):
        """With only our own settings: the shell's would outrank them."""
        self._env_file.write_text("".join(f"{k}={v}\n" for k, v in self.settings.items()))
        shell = {k: v for k, v in os.environ.items() if k.startswith(("PATH", "HOME", "DOCKER_"))}
        return docker(
            "compose",
            "--env-file",
            self._env_file,
            *words,
            cwd=ROOT / "deploy",
            env=shell,
            **settings,
        )

    def up(self, *words):
        self.compose("up", "-d", "--wait", "--wait-timeout", 500, *words)

    def remove(self):
        self.compose("--profile", "*", "down", "--volumes", "--timeout", 0)

    def containers(self, *services):
        return self.compose("ps", "--all", "--quiet", *services).split()

    def container(self, service):
        (only,) = self.containers(service)
        return only

    def log(self, *services):
        return self.compose("logs", "--no-log-prefix", *services)

    def workers(self, pool=""):
        with suppress(httpx.TransportError):
            return [w for w in self.http.get("/workers").json() if pool in ("", w["pool"])]
        return []

    def wait_for_workers(self, count):
        wait_for(lambda: len(self.workers()) == count, 120)

    def wait_until_healthy(self, *services):
        """Docker takes a paused container for unhealthy, until its next check."""
        own = self.containers(*services)
        wait_for(
            lambda: {inspect(each)["State"]["Health"]["Status"] for each in own} == {"healthy"}
        )

    def chat(self, path, messages=STORY, tokens=24, pieces=None):
        """A streamed answer of exactly so many tokens. `pieces` fills as it comes."""
        pieces = [] if pieces is None else pieces
        stream = self.openai.chat.completions.create(
            model=self.openai.models.list().data[0].id,
            messages=messages,
            temperature=0,
            max_tokens=tokens,
            stream=True,
            extra_headers={"X-Twinpool-Path": path},
            # A text that repeats itself or a past answer is drafted too fast to be interrupted.
            frequency_penalty=0.5,
            extra_body={"min_tokens": tokens, "cache_salt": secrets.token_hex(8)},
        )
        assert path in ("auto", stream.response.headers["X-Twinpool-Path"])
        for chunk in stream:
            pieces.append(chunk.choices[0].delta.content or "")
        assert chunk.choices[0].finish_reason == "length"
        return "".join(pieces)

    def chat_through(self, harm, path, tokens):
        """An answer that is under way when `harm` is done."""
        pieces = []
        with ThreadPoolExecutor(1) as pool:
            streaming = pool.submit(self.chat, path, STORY, tokens, pieces)
            wait_for(lambda: len(pieces) > 4 or streaming.done())
            harm(streaming)
            return streaming.result()
