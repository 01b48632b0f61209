"""`make check-gpu`, rehearsed on the CPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).parents[2] / "scripts/gpu"


def test_it_goes_on_after_a_failure_and_reports_every_check(tmp_path):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    (tmp_path / "cpu/qwen2").mkdir(parents=True)  # A checkpoint to reuse, with nothing in it.
    names = (
        "paths",
        "transport-nixl",
        "family-qwen2",
        "speed-bfloat16",
        "kernels",
        "transformers",
        "vllm",
    )
    names += "beside-cpu/split", "precision-kv-int8/split", "transport-zmq/transport"
    names += ("family-mixtral/split",)
    options = "--device", "cpu", "--folder", tmp_path, "--report", tmp_path / "report.md"
    ran = subprocess.run([sys.executable, SCRIPTS / "check.py", *names, *options])

    report = (tmp_path / "report.md").read_text()
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", report, re.DOTALL | re.MULTILINE))
    assert re.search(r"Finished in \d+ s. Failed: family-qwen2/start\.\n", report), report
    assert ran.returncode == 1
    assert "has no config.json" in sections["family-qwen2"].partition("server's log")[2]
    for name, last in {
        "paths": "killed-worker | pass",
        "transport-nixl": "transport | pass",
        "transport-zmq": "transport | pass",
        "family-mixtral": "split | pass",
        "beside-cpu": "split | pass",
        "precision-kv-int8": "split | pass",
        "speed-bfloat16": "chat-attention | pass",
        "kernels": "table | pass",
        "transformers": "prompt | pass",
        "vllm": "start | skip",
    }.items():
        assert last in sections[name]


def test_its_judge_refuses_a_wrong_token_or_logprob_or_a_missed_penalty(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(SCRIPTS)])  # Last, since it has a kernels.py.
    from checks.checkpoints import Checkpoints
    from checks.reference import MARGINS, Answer, Reference
    from checks.report import Failed
    from checks.scales import TINY

    checkpoints = Checkpoints(tmp_path, TINY, torch.device("cpu"))
    prompt, model = checkpoints.vocabulary.prompt(600, seed=0), checkpoints.load("llama").float()
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=16)[0, 600:].tolist()
    request, judge = {"prompt": prompt}, Reference(checkpoints, "llama", MARGINS["bfloat16"]).judge

    judge([Answer(request, tokens)])
    for wrong in (
        Answer(request, [*tokens[:-1], 0]),
        Answer(request, tokens, {600: {tokens[0]: 0.0}}),
        Answer(request | {"repetition_penalty": 1.5}, tokens),
    ):
        with pytest.raises(Failed, match="transformers disagrees"):
            judge([wrong])


def test_its_report_says_when_it_took_over_eight_minutes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(SCRIPTS)])
    from checks.report import Report

    report = Report(file := tmp_path / "report.md", {})
    assert "over the 480 s" not in file.read_text()
    report._started -= 500
    report.finish()
    assert "over the 480 s" in file.read_text()
