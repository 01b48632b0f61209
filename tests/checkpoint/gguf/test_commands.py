"""A GGUF, wherever a command takes a model."""

import json
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType
from typer.testing import CliRunner

import tiny
from processes import serving
from tiny_gguf import convert
from twinpool.checkpoint.files import find
from twinpool.checkpoint.store import label, store_folder
from twinpool.cli.main import app
from twinpool.planner.hardware.catalogue import Device
from twinpool.planner.hardware.machines import weight_bytes
from twinpool.planner.models import model_named


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    return find(str(tiny.save_model(tmp_path_factory.mktemp("original"), **sizes)))


@pytest.fixture(scope="module")
def parts(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    fields = {"general.file_type": LlamaFileType.MOSTLY_Q4_K_M.value}
    convert(original, folder / "llama-Q4_K_M.gguf", Type.Q4_K, fields, parts=2)
    return sorted(folder.iterdir())


def run(*words):
    ran = CliRunner().invoke(app, list(map(str, words)))
    assert ran.exit_code == 0, ran.output or ran.exception
    return ran.stdout


def test_a_split_file_with_a_gguf_drafter_gives_one_answer_on_every_path(original, parts, tmp_path):
    drafter = convert(original, tmp_path / "sha256-0123abcd", Type.Q8_0)
    options = "--draft-model", drafter.name, "--served-model-name", "m"
    with serving(parts[1], *options, cwd=tmp_path) as server:
        assert server.worker("decode")["quantization"] == "Q4_K_M"
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
        replies = [
            server.openai.chat.completions.create(
                **body, max_tokens=12, extra_headers={"X-Twinpool-Path": path}
            )
            for path in ("split", "draft", "attention", "local")
        ]
    assert len({reply.choices[0].message.content for reply in replies}) == 1
    assert replies[0].usage.prompt_tokens == len("_user\nHi__assistant\n")


def test_a_plan_counts_the_bits_that_the_file_has(original, parts, tmp_path, monkeypatch):
    monkeypatch.chdir(parts[0].parent)
    model, cpu = model_named(parts[0].name), Device("cpu", 1, 1, {}, back_end="cpu")
    size = sum(part.stat().st_size for part in parts)
    assert weight_bytes(model, cpu, "int8") * model.parameters == pytest.approx(size, rel=0.05)
    assert weight_bytes(model, replace(cpu, back_end="cuda"), "int8") == weight_bytes(
        model, cpu, "int8"
    )
    assert weight_bytes(model_named(original.name), cpu, "int8") > 1

    catalogue = tmp_path / "devices.csv"
    catalogue.write_text("device,memory_gb,bandwidth_tb_s,bf16_pflops\ncard,80,3,1\n")
    short = "--prompt-tokens", 32, "--output-tokens", 8, "--catalogue", catalogue, "--json"
    assert parts[0].name in json.dumps(json.loads(run("plan", parts[0].name, *short)))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    store_folder().mkdir()
    return store_folder()


def test_the_cache_lists_a_file_and_removes_it_by_any_part(parts, cache):
    tiny.backend(find(str(parts[1])))
    assert f"{parts[0]}\n{'':12}int8; from that file" in run("cache", "list")
    run("cache", "remove", parts[1])
    assert not list(cache.glob("*.int8-v1"))


def test_the_cache_removes_one_quant_of_a_repository_or_all(cache):
    names = ["org/x:Q4_K_M", "org/x:Q6_K", "org/x:Q8_0", "org/xy:Q8_0"]
    for number, name in enumerate(names):
        (path := cache / f"{number:032}.int8-v1").touch()
        label(path, name)
    for removed, left in ("org/x:q4_k_m", names[1:]), ("org/x", names[3:]):
        run("cache", "remove", removed)
        assert [name for name in names if name in run("cache", "list")] == left
