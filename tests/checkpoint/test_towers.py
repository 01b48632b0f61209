"""A checkpoint that also has a vision tower is served for text."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny
from twinpool.checkpoint import words
from twinpool.checkpoint.files import find
from twinpool.checkpoint.tensors import without_towers

TOKENS = tiny.random_tokens(60)
TEXT = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEXT |= {
    "initializer_range": 0.12,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LONG = {"max_position_embeddings": 256}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
GEMMA4 = {"sliding_window": 21, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
# Each one's kind, its text model's settings, its tower's, and the family that then runs.
CHECKPOINTS = [
    ("gemma3", {"sliding_window": 21}, VISION, "gemma3_text"),
    ("gemma4", GEMMA4, None, "gemma4_text"),
    ("gemma4_unified", GEMMA4, None, "gemma4_text"),
    ("mistral3", {"model_type": "mistral"}, VISION | {"head_dim": 16}, "mistral"),
    ("mistral3", {"model_type": "ministral3"}, VISION | {"head_dim": 16}, "ministral3"),
    ("qwen2_5_vl", MROPE, QWEN_VISION, "qwen2"),
    ("qwen3_vl", MROPE, QWEN_VISION, "qwen3"),
]


@pytest.mark.parametrize(("kind", "text", "vision", "family"), CHECKPOINTS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_its_text_model_gives_the_logits_of_the_whole(
    tmp_path, find_in_process, kind, text, vision, family, is_tied
):
    torch.manual_seed(0)
    settings = {"text_config": TEXT | text, "vision_config": vision, "tie_word_embeddings": is_tied}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **settings))
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    with torch.no_grad():
        expected = model(torch.tensor([[t + 20 for t in TOKENS]])).logits[0]

    found = find_in_process(str(tmp_path))
    assert (found.config.family, found.config.is_native) == (family, family != "ministral3")
    ours = tiny.logits_in_chunks(tiny.backend(found, "float32"), [t + 20 for t in TOKENS], 37)
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_a_quantised_checkpoints_settings_follow_its_names(tmp_path):
    folder = tiny.save_model(tmp_path, family="mistral")
    expected = tiny.expected_logits(find(str(folder)), TOKENS)
    weights = {f"language_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if "_proj" in name]:
        scale = weights[name].abs().max() / 448
        weights[name], weights[f"{name}_scale"] = (
            (weights[name] / scale).to(torch.float8_e4m3fn),
            scale,
        )
    save_file(weights, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "ignored_layers": ["language_model.lm_head"]}
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "mistral3", "text_config": text, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    ours = tiny.logits_in_chunks(tiny.backend(find(str(folder)), "float32"), TOKENS, 60)
    assert np.linalg.norm(ours - expected) < 0.2 * np.linalg.norm(expected)


def test_mistral_small_divides_words_as_its_makers_do(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    wrong = pre_tokenizers.Split(Regex(words.GPT4), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([wrong, tokenizer.pre_tokenizer])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mistral3", "text_config": TEXT | LONG})
    )
    divided = find(str(tmp_path)).tokenizer().pre_tokenizer.pre_tokenize_str("iPhone12")
    assert [word for word, _ in divided] == ["i", "Phone", "1", "2"]


@pytest.mark.parametrize(
    ("name", "alone"),
    [
        ("language_model.model.layers.0.mlp", "model.layers.0.mlp"),
        ("model.language_model.layers.0.mlp", "model.layers.0.mlp"),
        ("language_model.lm_head.weight", "lm_head.weight"),
        (r"re:model\.language_model\.layers\..*", r"re:model\.layers\..*"),
        (r"re:.*language_model.*proj$", r"re:.*model.*proj$"),
        ("model.vision_tower.layers.0", "model.vision_tower.layers.0"),
    ],
)
def test_names_and_patterns_lose_the_text_models_prefix(name, alone):
    assert without_towers(name) == alone
    assert json.loads(without_towers(json.dumps(name))) == alone
