"""The compose file's own services, run as processes on loopback, with no container engine."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from processes import SMALL, Server, free_port, running, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"


def is_compose(program):
    """Debian's docker-compose is version 1, which cannot read these files."""
    if not shutil.which(program[0]):
        return False
    ran = subprocess.run([*program, "version", "--short"], capture_output=True, text=True)
    return ran.returncode == 0 and not ran.stdout.startswith("1.")


@pytest.fixture(scope="session")
def compose(need):
    found = next(filter(is_compose, (["docker-compose"], ["docker", "compose"])), None)
    program = need(found, "docker-compose", "micromamba install -c conda-forge")

    def resolve(*overrides, env_file=os.devnull):
        files = [word for name in ("compose.yaml", *overrides) for word in ("-f", DEPLOY / name)]
        command = [*program, *files, "--env-file", env_file, "--profile", "demo", "config"]
        ran = subprocess.run(
            [*command, "--format", "json"],
            capture_output=True,
            text=True,
            env={k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "DOCKER_CONFIG")},
        )
        assert (ran.returncode, ran.stderr) == (0, "")
        return json.loads(ran.stdout)["services"]

    return resolve


class Stack:
    def __init__(self, services, folder, exits):
        self.services, self._folder, self._exits = services, folder, exits
        self._port, self._bridge = free_port(), free_port()

    def here(self, text, name=""):
        """What containers, volumes and their network would provide."""
        for theirs, ours in {
            "$$": "$",
            "0.0.0.0": "127.0.0.1",
            "router:": "127.0.0.1:",
            "8000": self._port,
            "8100": self._bridge,
            "/tmp/": "\0/" + name + "-",
            "/secret/": "\0/",
            "/cores": "\0/cores",
        }.items():
            text = text.replace(theirs, str(ours))
        return text.replace("\0", str(self._folder))

    def _launch(self, name, words):
        given = self.services[name].get("environment", {}).items()
        environment = os.environ | {k: self.here(v, name) for k, v in given if v is not None}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        command = [self.here(word, name) for word in words]
        return running(command=command, env=environment, cwd=self._folder)

    def start(self, name):
        return self._exits.enter_context(self._launch(name, self.services[name]["command"]))

    def is_healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        with self._launch(name, ["sh", "-c", *words] if kind == "CMD-SHELL" else words) as check:
            return check.wait(30) == 0


@pytest.fixture(scope="module")
def stack(compose, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    settings = f"MODEL={SMALL}\nDRAFT_MODEL={SMALL}\nMAX_CONTEXT=1024\nAPI_KEY=secret\n"
    (folder / "env").write_text((DEPLOY / ".env.example").read_text() + settings, newline="\r\n")
    with ExitStack() as exits:
        stack = Stack(compose(env_file=folder / "env"), folder, exits)
        assert stack.start("secret").wait(30) == 0
        secret = (folder / "bridge").read_text()
        assert stack.start("secret").wait(30) == 0 and (folder / "bridge").read_text() == secret
        stack.processes = {name: stack.start(name) for name in ("prefill", "decode")}
        assert not any(map(stack.is_healthy, ["router", "prefill", "decode"]))
        stack.server = Server(stack.start("router"), stack._port)
        stack.server.http.headers["Authorization"] = "Bearer secret"
        stack.server.wait_until_healthy()
        wait_for(lambda: all(map(stack.is_healthy, ["router", "prefill", "decode"])), 300)
        yield stack
