"""gpt-oss's experts keep the values that transformers unpacks."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.engine.quantization.recipe import Recipe

TOKENS = tiny.random_tokens(60)


def packed(folder, exponents=(120, 123)):
    """Returns transformers' logits with the same values."""
    tiny.save_model(folder, **tiny.GPT_OSS, hidden_size=96, intermediate_size=160)
    floats = load_file(path := folder / "model.safetensors")
    stored = {name: each for name, each in floats.items() if not name.endswith("_proj")}
    for name in sorted(floats.keys() - stored.keys()):
        experts, inputs, outputs = floats[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(floats, path)
    expected = tiny.expected_logits(find(str(folder)), TOKENS)
    save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return expected


def test_its_experts_stay_in_four_bits_and_give_transformers_logits(tmp_path):
    expected, checkpoint = packed(tmp_path), find(str(tmp_path))
    floats = tiny.logits_in_chunks(tiny.backend(checkpoint, "float32"), TOKENS, 37)
    np.testing.assert_allclose(floats, expected, atol=2e-4)
    ours = tiny.logits_in_chunks(tiny.backend(checkpoint), TOKENS, 37)
    errors = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.8) < 0.08
    recipe = Recipe(checkpoint.config, "int8")
    assert {s.format.bits for s in recipe.segments(recipe.model.ffns[0].experts[3].down)} == {4}


def test_scales_that_no_model_has_are_named(tmp_path):
    packed(tmp_path, exponents=(150, 152))
    with pytest.raises(CheckpointError, match="has huge scales"):
        tiny.backend(find(str(tmp_path)))
