import re

import pytest

from twinpool.checkpoint.config import ModelConfig
from twinpool.cli.options import parse_size
from twinpool.decode.pool import DECODE
from twinpool.engine.backends.storage import Storage
from twinpool.prefill.pool import PREFILL
from twinpool.worker.budget import Budget, BudgetError, fit, fit_feeds, host_cache
from twinpool.worker.cgroups import MemoryLimit
from twinpool.worker.devices import assign, check_group, for_ranks

GIB = 2**30
CONFIGS = {
    "target": ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
    "drafter": ModelConfig(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
}


def held(pool, chosen=None, free=64 * GIB, max_context=None, on_card=False):
    models = {role: (config, Storage("avx2", "int8")) for role, config in CONFIGS.items()}
    return fit(pool, models, max_context, Budget(chosen, free, 2, "--memory", on_card=on_card))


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


def under(size, chosen=None, neighbours=()):
    return Budget(chosen, 64 * GIB, 1, "--memory", limit=MemoryLimit(size, 0, neighbours))


@pytest.mark.parametrize("neighbours", [(), (None,), (3 * GIB,), (None, 3 * GIB)])
@pytest.mark.parametrize("chosen", [None, 3 * GIB])
def test_a_limit_that_is_too_small_names_one_that_works(chosen, neighbours):
    models = {"target": (CONFIGS["target"], Storage("avx2", "int8"))}
    with pytest.raises(BudgetError, match="the memory limit is 2GiB") as error:
        fit(PREFILL, models, None, under(2 * GIB, chosen, neighbours))
    enough = parse_size(re.search(r"needs one of (\S+)", str(error.value))[1])
    assert fit(PREFILL, models, None, under(enough, chosen, neighbours)).context >= 1024
    with pytest.raises(BudgetError):
        fit(PREFILL, models, None, under(enough - GIB // 9, chosen, neighbours))


@pytest.mark.parametrize("size", [4 * GIB, 6 * GIB, 12 * GIB])
@pytest.mark.parametrize("given", [(None, None), (None, 2 * GIB + GIB // 4), (GIB * 9 // 4,) * 2])
def test_two_workers_and_their_host_caches_keep_under_one_limit(size, given):
    models, total = {"target": (CONFIGS["target"], Storage("avx2", "int8"))}, 0
    for own, other in given, given[::-1]:
        budget = under(size, own, (other,))
        holding = fit(PREFILL, models, None, budget)
        cache = host_cache(None, holding.memory, holding.shared, budget, wanted=True)
        total += budget.overhead + holding.memory + cache
    assert total - holding.shared <= size


def test_a_worker_of_a_few_layers_needs_room_to_pack_them_all():
    with pytest.raises(BudgetError, match="for packing the model"):
        fit_feeds(DECODE, CONFIGS["target"], Storage("avx2", "int8"), under(560 << 20))


@pytest.mark.parametrize(("device", "required"), [("auto", True), ("cuda:0", False)])
def test_a_missing_gpu_is_an_error_that_says_what_to_install(device, required):
    with pytest.raises(BudgetError, match=r"install .*NVIDIA.* driver"):
        assign([("prefill", device)], [], required)
    assert assign([("prefill", "cpu")], [], required) == ["cpu"]


def test_on_a_card_the_cache_fills_free_memory():
    assert 0.85 * 24 * GIB < held(PREFILL, free=24 * GIB, on_card=True).memory < 23 * GIB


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
    assert assign(workers, found.split()) == expected.split()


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
