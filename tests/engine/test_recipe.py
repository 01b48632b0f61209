"""How many bits each precision spends, on the shapes of published models."""

import pytest

from twinpool.checkpoint.config import ModelConfig
from twinpool.engine.backends import trial
from twinpool.engine.quantization.packed_file import packed_bytes
from twinpool.engine.quantization.recipe import Recipe

NARROW = ModelConfig(32, 960, 2560, 15, 5, 64, 49152, 8192, 1e-5, 1e5, tied_head=True)
WIDE = ModelConfig(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1e-5, 13e4, tied_head=True)


def first_layers_bits(config):
    recipe = Recipe(config, "int4")
    matrices = recipe.model.attentions[0].qkv, recipe.model.ffns[0].experts[0].gate_up
    return [[segment.format.bits for segment in recipe.segments(each)] for each in matrices]


@pytest.mark.parametrize(
    ("config", "q4_k_m_bytes"), [(NARROW, 270_590_000), (WIDE, 1_055_609_000)], ids=["360M", "1.7B"]
)
def test_smollm2_in_int4_is_a_little_smaller_than_llama_cpps_file(config, q4_k_m_bytes):
    recipe = Recipe(config, "int4")
    assert 0.98 < packed_bytes(recipe, recipe.model.weights()) / q4_k_m_bytes <= 1


@pytest.mark.parametrize(("config", "bits"), [(NARROW, [[6], [4, 6]]), (WIDE, [[4, 6], [4]])])
def test_a_rank_and_a_gpus_trial_have_the_formats_of_the_whole_model(config, bits):
    for each in config, config.per_rank(5), trial.miniature(config, on_gpu=True):
        assert first_layers_bits(each) == bits


def test_the_digest_tells_which_parts_of_a_fused_matrix_have_which_format():
    usual, other = Recipe(WIDE, "int4"), Recipe(WIDE, "int4")
    del other._bits_by_part[other.model.attentions[0].qkv.parts[1]]
    assert usual.digest != other.digest
