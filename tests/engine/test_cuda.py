"""The cuda back end without a card: in Triton's interpreter, on fake tensors, and compiled."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from cluster import Cluster
from twinpool.bridge.messages import Sampling
from twinpool.checkpoint.files import find
from twinpool.engine import loader
from twinpool.engine.backends.base import SamplingParams
from twinpool.engine.loader import Storage, storage_for
from twinpool.engine.sampling import Sampler
from twinpool.kernels.native import cpu
from twinpool.kvcache.layout import KvFormat
from twinpool.worker import loading

pytest.importorskip("triton", reason="Triton runs only on Linux")
from twinpool.kernels import gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The interpreter takes a while over each head of each layer."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return find(str(tiny.save_model(tmp_path_factory.mktemp("small"), **sizes)))


def test_the_device_ranks_as_the_cpu_does():
    logits = 3 * np.random.default_rng(0).normal(size=5000).astype(np.float32)
    cuts = (0, 1, 0), (40, 1, 0), (0, 0.8, 0), (50, 0.9, 0.02), (1, 1, 0), (0, 0, 0)
    sampling_params = [
        SamplingParams(heat, *cut, seed) for seed, cut in enumerate(cuts) for heat in (0.7, 2)
    ]
    sampling_params += (
        SamplingParams(0, 0, 1, 0),
        *(SamplingParams(1, 0, 1, 0, seed) for seed in range(30)),
    )
    fields = np.zeros((len(sampling_params), gpu.SAMPLING_FIELDS), np.uint32)
    for row, params in zip(fields, sampling_params, strict=True):
        row.view(np.float32)[:3] = params.temperature, params.top_p, params.min_p
        row[3:] = params.top_k, params.key % 2**32, params.key >> 32
    scores = gpu.score(
        torch.tensor(logits).repeat(len(sampling_params), 1), torch.tensor(fields.view(np.int32))
    )
    for row, params in zip(scores, sampling_params, strict=True):
        tokens, expected = zip(*Sampler(len(logits)).rank(logits, params), strict=True)
        assert row.topk(len(tokens)).indices.tolist() == list(tokens)
        assert row.isfinite().sum() == len(tokens) or len(tokens) == 8
        np.testing.assert_allclose(row[list(tokens)], expected, atol=1e-4)


@pytest.mark.parametrize("path", ["split", "draft", "attention", "local"])
def test_it_gives_the_references_tokens_on_every_path(small, monkeypatch, path):
    samplings = [Sampling(0.8, 30, seed=1), Sampling(logprobs=1, presence_penalty=1)]

    def run():
        cluster = Cluster(small, small, precision="float32", draft_tokens=2)
        answers = [cluster.submit(tiny.random_tokens(9), 5, path, each) for each in samplings]
        cluster.settle()
        return [answer.tokens for answer in answers]

    expected = run()
    monkeypatch.setattr(loading, "storage_for", lambda *_: Storage("cuda", "float32", 64))
    assert run() == expected


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_experts_give_the_same_tokens_whole_and_by_layer(tmp_path, monkeypatch, precision):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings = {"family": "qwen3_moe", "moe_intermediate_size": 40, "norm_topk_prob": True}
    model = find(
        str(tiny.save_model(tmp_path, num_experts=3, num_experts_per_tok=2, **sizes | settings))
    )
    prompt = tiny.random_tokens(5)
    monkeypatch.setattr(loading, "storage_for", lambda *_: Storage("cuda", precision, 64))
    monkeypatch.setattr(Storage, "kv_format", lambda *_: KvFormat("float32", 1, 1, 48))
    cluster = Cluster(model, precision="float32", ffn_workers=[3])
    for path in "local", "attention":
        answer = cluster.generate(prompt, 3, path, Sampling(logprobs=0))
        logits = torch.tensor(tiny.expected_logits(model, prompt + answer.tokens)[4:-1])
        expected = logits.log_softmax(-1)[range(3), answer.tokens]
        np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=0.05)
    assert cluster.workers["prefill"].target.backend.expert_rows.sum() == 2 * 2 * 3


def test_plain_decoding_runs_a_step_ahead_with_the_same_tokens(small, monkeypatch):
    request = tiny.random_tokens(26), 12, "local", Sampling(1, seed=3)
    expected = Cluster(small, precision="float32").generate(*request).tokens
    monkeypatch.setattr(loading, "storage_for", lambda *_: Storage("cuda", "float32", 32))
    cluster = Cluster(small, precision="float32")
    assert cluster.generate(*request).tokens == expected
    assert cluster.workers["prefill"].target.backend.steps_ahead >= 6


def test_kernels_that_differ_from_the_reference_are_not_used(target, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path))
    pack, (best, *others) = loader.pack, cpu.instruction_sets()

    def spoiled(source, weight, isa):
        packed = pack(source, weight, isa)
        return -packed if isa in broken and "input_layernorm" in weight.parts[0][0] else packed

    monkeypatch.setattr(loader, "pack", spoiled)
    broken = [best, *others]
    assert storage_for(target, tiny.processor(), "int8", None) == Storage("torch", "bfloat16")
    assert f"The {best} kernels are not used on cpu: their logits differ" in caplog.text
    broken = [best]
    assert storage_for(target, tiny.processor(), "int8", None).kernels == [*others, "torch"][0]


def test_steps_stay_on_the_gpu_and_their_kernels_compile(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", ROOT / "tests/support/ahead_of_time.py", "80", "89", "90"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0 and "_attend 89" in ran.stdout, ran.stderr[-3000:]


@pytest.mark.parametrize(("command", "said"), [("check", "agrees"), ("speed", "of the arithmetic")])
def test_the_commands_for_a_gpu_need_nothing_but_torch_and_triton(tmp_path, command, said):
    """-S leaves out the install of twinpool, and these modules shadow what it depends on."""
    for name in "msgspec", "xxhash", "zmq", "tokenizers", "safetensors", "transformers", "rich":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    paths = {"PYTHONPATH": f"{tmp_path}:{Path(torch.__file__).parents[1]}:{ROOT}/tests/support"}
    script = str(ROOT / "scripts/benchmarks/gpu.py")
    code = f"import interpreter, runpy; runpy.run_path({script!r}, run_name='__main__')"
    words = [sys.executable, "-S", "-P", "-c", code, command, "--device", "cpu"]
    ran = subprocess.run(words, env=os.environ | paths, capture_output=True, text=True)
    assert ran.returncode == 0 and said in ran.stdout, ran.stdout + ran.stderr[-3000:]
