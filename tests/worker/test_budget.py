import re
from contextlib import suppress
from dataclasses import replace
from itertools import product

import pytest

from twinpool.checkpoint.config import ListedTensor, ModelConfig
from twinpool.cli.options import parse_size
from twinpool.decode.role import DECODE
from twinpool.engine.backends.base import Capacity
from twinpool.engine.backends.storage import Storage, ffn_footprint, footprint
from twinpool.prefill.role import PREFILL
from twinpool.worker.budget import (
    Budget,
    BudgetError,
    check_limit,
    fit,
    fit_ffn_shards,
    for_models,
    most_host_cache,
    usual_host_cache,
)
from twinpool.worker.machine.cgroups import MemoryLimit
from twinpool.worker.machine.devices import Gpus, assign, check_group, for_ranks
from weight_formats import RandomQuantization

GIB = 2**30
INT8 = Storage("avx2", "int8")
CONFIGS = {
    "target": ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
    "drafter": ModelConfig(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
}


def stored(storage):
    return {role: (config, storage) for role, config in CONFIGS.items()}


def held(pool, chosen=None, free=64 * GIB, max_context=None, on_gpu=False):
    return fit(pool, stored(INT8), max_context, Budget(chosen, free, 2, "--memory", on_gpu=on_gpu))


def test_a_budget_is_filled_and_never_passed():
    holding = held(DECODE, 3 * GIB)
    assert holding.roles == ("target", "drafter")
    assert 0.99 * 3 * GIB < holding.memory <= 3 * GIB
    assert holding.context == holding.blocks * 32 < 8192


def test_a_small_decode_pool_holds_only_the_drafter():
    assert held(DECODE, GIB).roles == ("drafter",)
    assert held(DECODE, 3 * GIB, max_context=8192).roles == ("drafter",)


def test_defaults_follow_free_memory_up_to_what_is_useful():
    assert 1024 <= held(DECODE, free=4 * GIB).context < held(DECODE).context == 8192
    assert held(DECODE).memory < 6 * GIB


@pytest.mark.parametrize("pool", [PREFILL, DECODE])
def test_a_budget_too_small_for_anything_names_one_that_works(pool):
    with pytest.raises(BudgetError, match="raise --memory") as error:
        held(pool, 0)
    assert held(pool, parse_size(re.search(r"needs (\S+)", str(error.value))[1])).blocks


def under(size, chosen=None, neighbours=(), pool=PREFILL, models=None, are_alike=True):
    limit = MemoryLimit(size, 0, neighbours, are_alike)
    budget = Budget(chosen, 64 * GIB, 1, "--memory", limit=limit)
    return for_models(pool, models or stored(INT8), None, 1, budget)


@pytest.mark.parametrize("neighbours", [(), (None,), (GIB,), (3 * GIB,), (None, 3 * GIB)])
@pytest.mark.parametrize("chosen", [None, 3 * GIB])
def test_a_limit_that_is_too_small_names_one_that_works(chosen, neighbours):
    models = stored(INT8)
    with pytest.raises(BudgetError, match="the memory limit is 2048MiB") as error:
        fit(PREFILL, models, None, under(2 * GIB, chosen, neighbours))
    enough = parse_size(re.search(r"needs one of (\S+)", str(error.value))[1])
    assert fit(PREFILL, models, None, under(enough, chosen, neighbours)).context >= 1024
    with pytest.raises(BudgetError):
        fit(PREFILL, models, None, under(enough - GIB // 20, chosen, neighbours))


@pytest.mark.parametrize("prefill", [INT8, Storage("torch", "bfloat16")])
@pytest.mark.parametrize("given", [*product([None, 5 * GIB], [None, GIB, 2 * GIB, GIB * 9 // 4])])
def test_two_workers_and_their_host_caches_keep_under_one_limit(prefill, given):
    def total(size):
        private, mapped = 0, {}
        for pool, storage, own, other in (PREFILL, prefill, *given), (DECODE, INT8, *given[::-1]):
            models = stored(storage)
            budget = under(size, own, (other,), pool, models, are_alike=prefill == INT8)
            holding = fit(pool, models, None, budget)
            files = {
                role: footprint(CONFIGS[role], INT8, Capacity(1, 1, 1)).weights
                for role in holding.roles
            }
            mapped |= files if storage.is_packed else {}
            private += budget.overhead + holding.memory - sum(files.values()) * storage.is_packed
            if "target" in holding.roles:
                private += usual_host_cache(holding.memory, budget, 1, wanted=True)
        return private + sum(mapped.values())

    shares = []
    for size in range(3 * GIB, 16 * GIB, GIB // 4):
        with suppress(BudgetError):
            shares.append(total(size) / size)
    assert 0.75 < max(shares) <= 1


def test_a_host_cache_may_take_what_is_left_of_a_workers_part():
    budget = under(11 * GIB, neighbours=(None,))
    held = fit(PREFILL, stored(INT8), None, budget).memory
    assert GIB <= most_host_cache(held, budget, share=1) < 2 * GIB


def test_ranks_on_one_machine_divide_its_free_memory_for_their_host_cache():
    assert most_host_cache(GIB, Budget(None, 8 * GIB, 3, "", ranks=2), share=0.5) == 6 * GIB


def test_each_rank_needs_room_for_torch():
    check_limit(PREFILL, MemoryLimit(GIB, 0), ranks=2)
    with pytest.raises(BudgetError, match="for Python and torch"):
        check_limit(PREFILL, MemoryLimit(GIB, 0), ranks=3)


def test_feed_forward_layers_fit_their_budget_whichever_have_the_most_bits():
    formats = RandomQuantization((("layers.0.", "Q2_K"), ("mlp", "Q6_K")))
    config = replace(CONFIGS["target"], quantization=formats)
    count, _ = fit_ffn_shards(DECODE, config, INT8, Budget(GIB // 2, 64 * GIB, 2, "--memory"))
    assert 0.4 * GIB < ffn_footprint(config, INT8, range(1, 1 + count)).with_blocks(0) <= GIB / 2


def test_a_worker_of_a_few_layers_needs_room_to_pack_them_all():
    with pytest.raises(BudgetError, match="for packing the model"):
        fit_ffn_shards(DECODE, CONFIGS["target"], INT8, under(892 << 20))


@pytest.mark.parametrize(("device", "required"), [("auto", True), ("cuda:0", False)])
def test_a_missing_gpu_is_an_error_that_says_what_to_install(device, required):
    with pytest.raises(BudgetError, match=r"install .*NVIDIA.* driver"):
        assign([("prefill", device)], Gpus(), required)
    assert assign([("prefill", "cpu")], Gpus(), required) == ["cpu"]


def test_on_a_gpu_the_cache_fills_free_memory():
    assert 0.85 * 24 * GIB < held(PREFILL, free=24 * GIB, on_gpu=True).memory < 23 * GIB


@pytest.mark.parametrize(
    ("wanted", "found", "expected"),
    [
        ("auto auto", "", "cpu cpu"),
        ("auto auto", "cuda:0", "cuda:0 cpu"),
        ("auto auto", "mps", "mps cpu"),
        ("auto auto", "cuda:0 cuda:1", "cuda:0 cuda:1"),
        ("auto cuda:0", "cuda:0 cuda:1", "cuda:1 cuda:0"),
        ("cpu auto", "cuda:0", "cpu cuda:0"),
    ],
)
def test_auto_gives_prefill_the_first_gpu(wanted, found, expected):
    workers = list(zip(["prefill", "decode"], wanted.split(), strict=True))
    assert assign(workers, Gpus(dict.fromkeys(found.split(), GIB))) == expected.split()


def test_each_rank_gets_a_device_of_its_own():
    assert for_ranks("cuda:1", 2, 2) == ["cuda:1", "cuda:2", "cuda:3", "cuda:4"]
    assert (for_ranks("cpu", 2, None), for_ranks("cuda:0", 1, 2)) == (["cpu"] * 2, ["cuda:0"] * 2)
    with pytest.raises(BudgetError, match="no whole groups of 2"):
        for_ranks("cuda:0,cuda:1,cuda:2", 2, None)
    for devices in ["cuda:0", "cuda:0"], ["cuda:0", "cpu"], ["mps", "mps"]:
        with pytest.raises(BudgetError, match="a CUDA card of its own"):
            check_group(devices)


def test_a_budget_larger_than_the_machine_is_refused():
    with pytest.raises(BudgetError, match="only 64GiB of memory is free; lower --memory"):
        held(DECODE, 65 * GIB)


@pytest.mark.parametrize(
    "budget_of",
    [
        lambda size, models: Budget(size, 64 * GIB, 2, "--memory"),
        lambda size, models: Budget(None, size, 2, "--memory"),
        lambda size, models: under(size, neighbours=(None,), models=models),
    ],
    ids=["chosen", "free", "limit"],
)
def test_a_model_that_does_not_fit_names_the_widest_precision_that_would(budget_of):
    def error(size, precision):
        models = {"target": (CONFIGS["target"], Storage("avx2", precision))}
        try:
            fit(PREFILL, models, None, budget_of(size, models))
        except BudgetError as error:
            return str(error)

    advised = set()
    for size in range(GIB, 5 * GIB, GIB // 5):
        if message := error(size, "int8"):
            fitting = [each for each in ("int6", "int4") if not error(size, each)]
            assert re.findall(r"it would fit with --precision (\w+)$", message) == fitting[:1]
            advised.update(fitting[:1])
    assert advised == {"int6", "int4"}


def test_a_gpu_is_told_the_widest_precision_that_fits():
    models = {"target": (CONFIGS["target"], Storage("cuda", "int8", 64))}
    budget = Budget(3 * GIB, 64 * GIB, 1, "--memory", on_gpu=True)
    with pytest.raises(BudgetError, match=r"it would fit with --precision int6$"):
        fit(PREFILL, models, None, budget)


def test_a_gpu_is_told_that_a_model_of_transformers_would_fit_in_int8():
    tensors = (ListedTensor("model.proj.weight", "matrix", 1 << 18, 1 << 13),)
    config = replace(CONFIGS["target"], family="olmo2", parameters=1 << 31, tensors=tensors)
    models = {"target": (config, Storage("transformers", "bfloat16", 64))}
    with pytest.raises(BudgetError, match=r"it would fit with --precision int8$"):
        fit(PREFILL, models, None, Budget(4 * GIB, 64 * GIB, 1, "--memory", on_gpu=True))


def test_pools_that_map_different_files_keep_within_free_memory():
    budget = Budget(None, 7 * GIB, 2, "--memory", shares_weights=False)
    pools = (PREFILL, INT8), (DECODE, Storage("avx2", "int4"))
    assert sum(fit(pool, stored(each), None, budget).memory for pool, each in pools) < 0.8 * 7 * GIB
