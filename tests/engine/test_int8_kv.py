from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from cluster import Cluster
from twinpool.bridge.messages.attempts import Sampling
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.engine.backends.base import Capacity, Slice
from twinpool.engine.backends.storage import Storage, footprint
from twinpool.engine.loader import load_backend
from twinpool.kernels.native import cpu
from twinpool.kvcache.device import DeviceCache
from twinpool.kvcache.layout import KvFormat, Region, converted

TOKENS = tiny.random_tokens(150)
BOTH = {"prefill": "int8", "decode": "int8"}


def error_of(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def test_a_head_is_its_rounded_values_and_then_their_scale():
    floats = np.array([[254, -3.2, 0.9, 100.9], [0, 0, 0, 0]], np.float32)
    bits = converted(floats.view(np.uint32), "float32", "int8")
    assert bits[0].tobytes() == bytes([127, 254, 0, 50]) + np.float32(2).tobytes()
    restored = converted(bits, "int8", "float32").view(np.float32)
    assert restored.tolist() == [[254, -4, 0, 100], [0, 0, 0, 0]]
    cache = DeviceCache(KvFormat("int8", 1, 1, 4), 1, 1, torch.device("cpu"), "float32")
    held = cache.encoded(torch.tensor(floats))
    assert held.numpy().tobytes() == bits.tobytes()
    assert cache.decoded(held).tolist() == restored.tolist()


@pytest.mark.parametrize(
    ("precision", "isa"), [("float32", None), *(("int8", isa) for isa in cpu.instruction_sets())]
)
def test_it_adds_little_to_the_distance_from_transformers(target, precision, isa):
    expected = tiny.expected_logits(target, TOKENS)
    plain, ours = (
        error_of(
            tiny.logits_in_chunks(tiny.backend(target, precision, isa=isa, kv=kv), TOKENS, 37),
            expected,
        )
        for kv in (None, "int8")
    )
    assert plain != ours < plain + 0.02


def test_a_model_that_runs_through_transformers_has_it_too(tmp_path):
    checkpoint = find(str(tiny.save_model(tmp_path, family="olmo")))
    ours = tiny.logits_in_chunks(tiny.backend(checkpoint, "float32", kv="int8"), TOKENS, 37)
    assert 1e-4 < error_of(ours, tiny.expected_logits(checkpoint, TOKENS)) < 0.02


def test_the_cuda_kernels_store_and_read_it_as_torch_does(tmp_path):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    checkpoint = find(str(tiny.save_model(tmp_path, **sizes)))
    logits = []
    for kernels in "cuda", "torch":
        storage = Storage(kernels, "float32", 64, kv_precision="int8")
        backend = load_backend(checkpoint, storage, Capacity(32, 32, 64), [1] * 2, tiny.processor())
        logits.append(tiny.logits_in_chunks(backend, TOKENS[:22], 20, [0]))
    np.testing.assert_allclose(*logits, atol=2e-3)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_logits_are_the_same_bits_at_any_chunk_size_and_over_stale_blocks(target, isa):
    expected = tiny.logits_in_chunks(tiny.backend(target, isa=isa, kv="int8"), TOKENS, 1)
    for threads, chunk in (1, 150), (2, 2), (3, 5), (4, 33):
        backend = tiny.backend(target, "int8", threads, isa, kv="int8")
        tiny.logits_in_chunks(backend, tiny.random_tokens(250, seed=1), 250)
        assert np.array_equal(tiny.logits_in_chunks(backend, TOKENS, chunk), expected)


def test_the_cpu_kernels_and_torch_read_each_others_cache(target):
    ours, reference = (tiny.backend(target, each, kv="int8") for each in ("int8", "float32"))
    kv, step = ours.caches[0].format, [Slice(70, [5], 1, [[0, 1, 2]] * 2)]
    region = Region(range(kv.layers), range(kv.heads), range(70))
    for source, destination in (ours, reference), (reference, ours):
        tiny.logits_in_chunks(source, TOKENS[:70], 70, [3, 4, 5])
        source.caches[0].read([3, 4, 5], region, portable := source.caches[0].format.empty(region))
        destination.caches[0].write([0, 1, 2], region, portable)
        expected = tiny.expected_logits(target, [*TOKENS[:70], 5])[-1]
        assert error_of(np.array(destination.run(step)[0]), expected) < 0.06


def test_every_path_gives_the_same_tokens(target, drafter):
    cluster, sampling = Cluster(target, drafter, kv_precisions=BOTH), Sampling(0.8, seed=1)
    paths = "local", "split", "draft", "attention"
    first, *others = (cluster.generate(TOKENS[:70], 40, path, sampling).tokens for path in paths)
    assert len(first) == 40 and others == [first] * 3


def test_the_cache_and_the_transfer_take_a_byte_for_each_number_and_four_for_a_head(target):
    config, cluster = target.config, Cluster(target, kv_precisions=BOTH)
    token_bytes = 2 * config.layers * config.kv_heads * (config.head_size + 4)
    cluster.generate(TOKENS, 2, "split")
    assert cluster.sent_bytes["KvChunk"] // len(TOKENS) in range(token_bytes, token_bytes + 16)
    storage = Storage("portable", "int8", kv_precision="int8")
    planned = footprint(config, storage, Capacity(1, 1, 1))
    cache = tiny.backend(target, kv="int8").caches[0]
    assert cache.keys.nbytes + cache.values.nbytes == 32 * 32 * token_bytes
    assert planned.pools[0].block_bytes == 32 * token_bytes
    floats = footprint(config, replace(storage, kv_precision=None), Capacity(1, 1, 1))
    assert planned.weights == floats.weights


@pytest.mark.parametrize("pool", ["prefill", "decode"])
def test_one_pool_may_have_it_alone(target, pool):
    cluster = Cluster(target, precision="float32", kv_precisions={pool: "int8"})
    infos = [worker.info for worker in cluster.router.registry.workers.values()]
    assert [info.pool for info in infos if info.kv_dtype == "int8"] == [pool]
    answer = cluster.generate(TOKENS[:70], 4, "split", Sampling(logprobs=0))
    logits = torch.tensor(tiny.expected_logits(target, TOKENS[:70] + answer.tokens)[69:-1])
    expected = logits.log_softmax(-1)[range(4), answer.tokens]
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=0.1)


def test_a_head_size_that_it_cannot_hold_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"18 numbers.*no --kv-precision"):
        tiny.backend(find(str(tiny.save_model(tmp_path, head_dim=18))), "float32", kv="int8")
