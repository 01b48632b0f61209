"""`--learn-drafter` and `twinpool learn` as real processes, on tiny models."""

import os
import signal
import stat
import subprocess

import psutil
import pytest

from cluster import Cluster
from processes import TWINPOOL, is_gone, running, serving, wait_for
from taught import pupil_of, regret
from twinpool.checkpoint.files import find

TEXTS = [f"Why {number}?" for number in range(100)]


@pytest.fixture(scope="module")
def pupil(target, tmp_path_factory):
    return pupil_of(target, tmp_path_factory.mktemp("pupil"))


def test_a_server_learns_while_idle_and_keeps_what_it_learned(target, pupil, tmp_path):
    def learning():
        return server.http.get("/status").json()["learning"]

    def versions():
        return {worker["drafter_version"] for worker in server.http.get("/workers").json()}

    def answers(texts, tokens=100, **settings):
        return server.complete(texts, seed=1, max_tokens=tokens, **settings).choices

    options = target.name, "--draft-model", pupil.name, "--learn-drafter", "--quiet"
    environment = os.environ | {"TWINPOOL_CACHE": str(tmp_path)}
    with serving(*options, env=environment) as server:
        (salted,) = answers("Secret", logprobs=1, extra_body={"cache_salt": "mine"})
        assert not server.metric("training_example_tokens_total")
        assert answers("Secret", logprobs=1) == [salted]
        assert answers("Secret")[0].logprobs is None

        first = wait_for(lambda: learning()["trainer_pid"])
        with server.complete("Secret", seed=1, max_tokens=100, stream=True) as stream:
            text = next(stream).choices[0].text
            os.kill(first, signal.SIGKILL)
            assert text + "".join(chunk.choices[0].text for chunk in stream) == salted.text
        wait_for(lambda: learning()["trainer_pid"] not in (None, first))
        trainer = psutil.Process(learning()["trainer_pid"])
        with server.complete(
            TEXTS, seed=1, max_tokens=100, stream=True, extra_body={"cache_salt": ""}
        ) as stream:
            next(stream)
            wait_for(lambda: trainer.status() == psutil.STATUS_STOPPED)
            assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == len(TEXTS)

        wait_for(
            lambda: server.metric("training_rounds_total") and learning()["trainer"] == "waiting"
        )
        latest = learning()["drafter_version"]
        assert latest, server.process.output()
        wait_for(lambda: versions() == {latest})
        assert answers("Secret", logprobs=1, extra_body={"cache_salt": "new"}) == [salted]

        def has_drafted():  # A drafter that is not worth its time is seldom asked.
            answers("Once more", extra_body={"cache_salt": os.urandom(8).hex()})
            return server.metric("proposer_tokens_tested_total", version=str(latest))

        wait_for(has_drafted, 120)
        assert ["model", latest] in [
            each[:2] for each in server.http.get("/status/recent").json()["acceptance"]
        ]
        (store,) = tmp_path.glob("*.drafter-v1")
        names = {
            path.name for path in store.rglob("*") if path.is_file() and "int6" not in path.name
        }
        assert names - {"config.json", "generation_config.json"} == {
            "model.safetensors",
            "commit.json",
            "proven.json",
        }
        with server.complete(TEXTS, max_tokens=200, stream=True):
            wait_for(lambda: trainer.status() == psutil.STATUS_STOPPED)
            server.process.kill()
            wait_for(lambda: is_gone(trainer.pid))

    options += "--decode-workers", 0, "--no-prefix-cache", "--learn-device", "cpu"
    options += "--prefill-pipeline-parallel", 2
    with serving(*options, env=environment) as server:
        wait_for(lambda: versions() == {latest})
        assert answers("Secret", logprobs=1, extra_body={"cache_salt": "mine"}) == [salted]
        for _ in range(3):
            answers("Again", 200, extra_body={"cache_salt": "same"})
        server.wait_until_idle()
        assert server.metric("proposer_tokens_accepted_total", proposer="suffix") < 150
        answers("Unsalted")
        trainer = psutil.Process(wait_for(lambda: learning()["trainer_pid"]))
        answers("Beside the trainer")
        assert trainer.status() != psutil.STATUS_STOPPED
        server.process.terminate()
        assert server.process.wait() == 0
        wait_for(lambda: is_gone(trainer.pid))


def test_learn_resumes_and_writes_a_checkpoint_that_is_nearer_the_model(target, pupil, tmp_path):
    (prompts := tmp_path / "my prompts.txt").write_text("\n".join(TEXTS))
    out = tmp_path / "out"
    words = "learn", prompts, "--out", out, "--model", target.name, "--draft-model", pupil.name
    words += "--max-tokens", "64", "--temperature", "1"
    with running(*words) as first:
        wait_for(lambda: "Answering: 132 of 132" in first.output() or first.poll(), 120)
        first.terminate()
        assert first.wait() == 128 + signal.SIGTERM
    ran = subprocess.run([*TWINPOOL, *words], capture_output=True, text=True)
    assert ran.returncode == 0 and "Answering" not in ran.stderr, ran.stderr
    assert "held-out" in ran.stdout
    assert stat.S_IMODE(out.stat().st_mode) == 0o700 and not [*out.glob(".*")]

    assert regret(target, out) < 0.94 * regret(target, pupil.folder)
    assert Cluster(target, find(str(out))).generate([1, 2, 3], 40, "split").accepted > 10
