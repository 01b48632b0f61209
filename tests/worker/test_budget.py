import re

import pytest

from twinpool.checkpoint.config import ModelConfig
from twinpool.cli.options import parse_size
from twinpool.decode.pool import DECODE
from twinpool.prefill.pool import PREFILL
from twinpool.worker.budget import Budget, BudgetError, fit

GIB = 2**30
CONFIGS = {
    "target": ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
    "drafter": ModelConfig(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e-5, 1e5, True, frozenset()),
}


def held(pool, chosen=None, free=64 * GIB, max_context=None):
    return fit(pool, CONFIGS, "int8", max_context, Budget(chosen, free, 2, "--memory"))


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


def test_a_budget_larger_than_the_machine_is_refused():
    with pytest.raises(BudgetError, match="only 64GiB of memory is free; lower --memory"):
        held(DECODE, 65 * GIB)
