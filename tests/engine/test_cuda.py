"""The cuda back end without a card: in Triton's interpreter, on fake tensors, and compiled."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from cluster import Cluster, TimedCluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.checkpoint.files import find
from twinpool.engine import loader
from twinpool.engine.backends.base import Slice, max_ffn_rows
from twinpool.engine.backends.trial import RandomWeights
from twinpool.engine.loader import Storage, storage_for
from twinpool.engine.loop import Engine
from twinpool.engine.models import build_model
from twinpool.engine.sequence import Kind, Sequence
from twinpool.kernels.native import cpu
from twinpool.worker import loading
from twinpool.worker.ranks import survey

pytest.importorskip("triton", reason="Triton runs only on Linux")
from twinpool.engine.backends.cuda.backend import CudaBackend
from twinpool.engine.backends.cuda.ops import GpuOps
from twinpool.engine.backends.cuda.paged import KernelAttention
from twinpool.kernels.gpu import attention, matmul, rowwise

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The interpreter takes a while over each head of each layer."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return find(str(tiny.save_model(tmp_path_factory.mktemp("small"), **sizes)))


def hold_as(monkeypatch, storage):
    for module in survey, loading:  # For the target, and for the drafter.
        monkeypatch.setattr(module, "storage_for", lambda *_: storage)


@pytest.fixture
def on_cuda(monkeypatch):
    """Clusters made after calling it have the cuda back end. Returns the steps that it launches."""

    def switch(block_tokens=64):
        launched, launch = [], CudaBackend._launch
        hold_as(monkeypatch, Storage("cuda", "float32", block_tokens))
        monkeypatch.setattr(
            CudaBackend, "_launch", lambda *given: launched.append(launch(*given)) or launched[-1]
        )
        return launched

    return switch


@pytest.mark.parametrize("path", ["split", "draft", "attention", "local"])
def test_it_gives_the_references_tokens_on_every_path(small, on_cuda, path):
    samplings = [Sampling(0.8, 30, seed=1), Sampling(logprobs=1, presence_penalty=1)]

    def run():
        cluster = Cluster(small, small, precision="float32", draft_tokens=2)
        answers = [cluster.submit(tiny.random_tokens(9), 5, path, each) for each in samplings]
        cluster.settle()
        return [answer.tokens for answer in answers]

    expected = run()
    launched = on_cuda()
    assert run() == expected and any(len(part.tokens) > 8 for s in launched for part in s.slices)


def test_processors_and_logprobs_need_no_logits_on_the_host(small, on_cuda):
    penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": -1.5}
    samplings = [
        Sampling(**penalties, logprobs=3),
        Sampling(0.9, 20, 0.9, logit_bias={7: 100.0, 9: 3.0}, min_tokens=4, stop_tokens=[7, 9999]),
        Sampling(1, grammar="start: /[a-f]{3}/", min_tokens=5, logprobs=0),
    ]

    def run():
        cluster, prompt = Cluster(small, precision="float32", draft_tokens=0), [5, 6, 7, 5]
        answers = [cluster.submit(prompt, 7, "local", each) for each in samplings]
        cluster.settle()
        return answers

    expected, launched = run(), on_cuda()
    for ours, theirs in zip(run(), expected, strict=True):
        assert ours.tokens == theirs.tokens and ours.tokens
        for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert (a.token, a.rank) == (b.token, b.rank)
            np.testing.assert_allclose(
                [(0, a.logprob), *a.top], [(0, b.logprob), *b.top], atol=1e-4
            )
    assert launched and all(all(step.sampled) for step in launched)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_experts_give_the_same_tokens_whole_and_by_layer(tmp_path, monkeypatch, precision):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings = {"family": "qwen3_moe", "moe_intermediate_size": 40, "norm_topk_prob": True}
    model = find(
        str(tiny.save_model(tmp_path, num_experts=3, num_experts_per_tok=2, **sizes | settings))
    )
    prompt = tiny.random_tokens(5)
    hold_as(monkeypatch, Storage("cuda", precision, 64))
    monkeypatch.setattr(Storage, "dtype", "float32")
    cluster = Cluster(model, precision="float32", ffn_workers=[3])
    for path in "local", "attention":
        answer = cluster.generate(prompt, 3, path, Sampling(logprobs=0))
        logits = torch.tensor(tiny.expected_logits(model, prompt + answer.tokens)[4:-1])
        expected = logits.log_softmax(-1)[range(3), answer.tokens]
        np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=0.05)
    backend = cluster.workers["prefill"].target.backend
    assert isinstance(backend, CudaBackend) and backend.expert_rows.sum() == 2 * 2 * 3


def test_plain_decoding_runs_a_step_ahead_across_the_end_of_a_block(small, on_cuda):
    request = tiny.random_tokens(28), 9, "local", Sampling(1, seed=3, frequency_penalty=-2)
    expected = Cluster(small, precision="float32").generate(*request).tokens
    launched, cluster = on_cuda(32), Cluster(small, precision="float32", draft_tokens=0)
    assert cluster.generate(*request).tokens == expected
    # All but the prompt's step, and the first after it.
    assert (len(launched), cluster.workers["prefill"].target.backend.steps_ahead) == (9, 7)


def test_no_step_is_launched_in_vain_when_drafts_and_requests_come_and_go(small, on_cuda):
    def run():
        cluster = Cluster(small, "ngram", precision="float32", draft_tokens=2)
        answers = [cluster.submit([1, 2, 3], 14, "local", Sampling(1, logit_bias={4: 9.0, 5: 9.0}))]
        cluster.run_until(lambda: len(answers[0].tokens) >= 3)
        answers.append(cluster.submit([8, 9], 4, "local", Sampling()))
        cluster.settle()
        return [answer.tokens for answer in answers], cluster.workers["prefill"].target.backend

    (expected, _), launched = run(), on_cuda()
    tokens, backend = run()
    assert tokens == expected and backend.steps_ahead
    assert any(part.outputs > 1 for step in launched for part in step.slices)
    assert len(launched) == backend.progress


@pytest.mark.parametrize("path", ["split", "draft"])
def test_a_draft_models_steps_are_launched_ahead_and_give_the_same_drafts(small, on_cuda, path):
    def run():
        cluster = Cluster(small, small, precision="float32", draft_tokens=4, overlap=False)
        tokens = cluster.generate([1, 2, 3], 16, path, Sampling(1, seed=2)).tokens
        return tokens, cluster

    (expected, _), launched = run(), on_cuda()
    tokens, cluster = run()
    verified = [part for step in launched for part in step.slices if part.outputs == 5]
    drafter = cluster.workers["decode"].models.drafter.backend
    assert tokens == expected and len(verified) >= 2
    # A draft's first step reads two tokens. Of the other three, only the first is not ahead.
    assert drafter.steps_ahead >= 2 * len(verified)
    engines = [engine for worker in cluster.workers.values() for engine in worker.models.engines]
    assert len(launched) == sum(engine.backend.progress for engine in engines)


@pytest.mark.parametrize("path", ["split", "draft"])
def test_the_suffix_index_drafts_for_the_draft_model(small, on_cuda, monkeypatch, path):
    monkeypatch.setattr("twinpool.engine.speculation.model_proposer.REACH", 99)  # Always ask it.
    request = [1, 2, 3], 24, path, Sampling(1, seed=2)
    expected = (
        Cluster(small, precision="float32").generate(*request[:2], "local", request[3]).tokens
    )
    on_cuda()
    cluster = TimedCluster(small, small, precision="float32")
    assert cluster.generate(*request, salt="").tokens == expected
    steps = cluster.record_drafter()
    assert cluster.generate(*request, salt="").tokens == expected
    assert any(advance.accepted for _, advances in steps for advance in advances)


@pytest.mark.parametrize(
    ("settings", "overlap"), [({}, True), ({"family": "mistral", "sliding_window": 4}, False)]
)
def test_a_step_that_was_launched_for_a_rejected_draft_changes_no_draft(
    tmp_path, small, on_cuda, monkeypatch, settings, overlap
):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    other = find(str(tiny.save_model(tmp_path, seed=1, **sizes, **settings)))
    sampling, picks, poll = Sampling(frequency_penalty=3), [], Engine.poll

    def watched(engine, now):
        advances = poll(engine, now)
        picks.extend(list(a.sequence.tokens) for a in advances if a.sequence.kind is Kind.DRAFT)
        return advances

    monkeypatch.setattr(Engine, "poll", watched)
    # Every draft is then expected to go on, so each leaves a step behind that nobody asks for.
    monkeypatch.setattr(Sequence, "goes_on", property(lambda sequence: sequence.max_draft > 0))
    launched = on_cuda()
    tuning = {"draft_tokens": 3, "draft_branches": 1, "overlap": overlap}
    cluster = Cluster(small, other, precision="float32", **tuning)
    cluster.generate([1, 2, 3], 14, "draft", sampling)
    engines = [engine for worker in cluster.workers.values() for engine in worker.models.engines]
    assert len(launched) > sum(engine.backend.progress for engine in engines)
    assert cluster.workers["decode"].models.drafter.backend.steps_ahead and len(picks) > 10
    for *before, pick in picks:
        logits = tiny.expected_logits(other, before)[-1]
        assert pick == np.argmax(logits - 3 * np.bincount(before[3:], minlength=len(logits)))


def test_no_tile_is_left_to_compile_on_the_attention_path(target, monkeypatch):
    """The middle layer of three has fewer bits."""
    tiles, config = set(), replace(target.config, layers=3, hidden_size=2048, intermediate_size=128)
    monkeypatch.setattr(rowwise, "launch", lambda *_, **__: None)
    monkeypatch.setattr(matmul, "launch", lambda *given, **_: tiles.add(given[-8:]))
    weights = build_model(config).shard_weights(range(2))
    ops = GpuOps(config, RandomWeights(), weights, torch.empty(0), "int4")
    ops.compile_ffn(range(2))
    compiled = set(tiles)
    for layer, count in product(range(2), range(1, max_ffn_rows(config) + 1)):
        ops.run_ffn(layer, [(0, count)], np.zeros((count, 2048), np.float32))
    assert tiles == compiled and len(tiles) > 4


def test_transformers_models_attend_with_our_kernel_unless_it_is_wrong(
    tmp_path, monkeypatch, caplog, find_in_process
):
    folder = tiny.save_model(tmp_path, **tiny.GEMMA2)
    model, tokens = find_in_process(str(folder), in_transformers=True), tiny.random_tokens(40)
    backend, calls, attend = tiny.backend(model, "float32"), [], attention.paged_attention
    backend.try_attention(partial(KernelAttention, model.config, backend.caches))
    monkeypatch.setattr(
        attention, "paged_attention", lambda *given: calls.append(1) or attend(*given)
    )
    logits = backend.run([Slice(0, tokens, 1, [[0, 1]] * 2), Slice(0, tokens[:9], 1, [[2]] * 2)])
    np.testing.assert_allclose(logits, tiny.expected_logits(model, tokens)[[39, 8]], atol=1e-3)
    assert len(calls) == model.config.layers

    monkeypatch.setattr(attention, "paged_attention", lambda *given: -attend(*given))
    backend = tiny.backend(model, "float32")
    backend.try_attention(partial(KernelAttention, model.config, backend.caches))
    assert "The cuda attention kernel is not used" in caplog.text
    np.testing.assert_allclose(
        backend.run([Slice(0, tokens, 1, [[0, 1]] * 2)]), logits[:1], atol=1e-3
    )


def test_kernels_that_differ_from_the_reference_are_not_used(target, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path))
    pack, (best, *others) = loader.pack, cpu.instruction_sets()

    def spoiled(source, recipe, weight, isa):
        packed = pack(source, recipe, weight, isa)
        return -packed if isa in broken and "input_layernorm" in weight.parts[0][0] else packed

    monkeypatch.setattr(loader, "pack", spoiled)
    broken = [best, *others]
    assert storage_for(target, tiny.processor(), "int8", None) == Storage("torch", "bfloat16")
    assert f"The {best} kernels are not used on cpu: their logits differ" in caplog.text
    broken = [best]
    assert storage_for(target, tiny.processor(), "int8", None).kernels == [*others, "torch"][0]


def test_steps_stay_on_the_gpu_and_their_kernels_compile(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = str(ROOT / "tests/support")
    command = [
        sys.executable,
        "-P",
        ROOT / "tests/support/ahead_of_time.py",
        "80",
        "89",
        "90",
        "100",
    ]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    source = "".join(file.read_text() for file in (ROOT / "kernels/gpu").glob("*.py"))
    kernels = set(re.findall(r"\blaunch\(\s*(_\w+)", source))
    compiled = {tuple(line.split()[:2]) for line in ran.stdout.splitlines()}
    without_fp8 = {("_to_fp8", "80"), ("_to_fp8", "100")}
    of_other_heads = "_store_latent", "_convolve", "_recur", "_store_inputs"
    left_out = without_fp8.union(product(of_other_heads, ("80", "90", "100")))
    assert compiled == set(product(kernels, command[-4:])) - left_out


@pytest.mark.parametrize(
    ("command", "said"), [("agreement", "agrees"), ("steps", "of the arithmetic")]
)
def test_the_commands_for_a_gpu_need_nothing_but_torch_and_triton(tmp_path, command, said):
    """-S leaves out the install of twinpool, and these modules shadow what it depends on."""
    for name in "msgspec", "xxhash", "zmq", "tokenizers", "safetensors", "transformers", "rich":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    folders = (
        tmp_path,
        Path(torch.__file__).parents[1],
        ROOT / "tests/support",
        ROOT / "scripts/gpu",
    )
    paths = {"PYTHONPATH": ":".join(map(str, folders))}
    script = str(ROOT / f"scripts/gpu/{command}.py")
    code = f"import interpreter, runpy; runpy.run_path({script!r}, run_name='__main__')"
    words = [sys.executable, "-S", "-P", "-c", code, "--device", "cpu"]
    ran = subprocess.run(words, env=os.environ | paths, capture_output=True, text=True)
    assert ran.returncode == 0 and said in ran.stdout, ran.stdout + ran.stderr[-3000:]
