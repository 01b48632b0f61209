"""Weights as people store them give transformers' logits, or are refused for their true cause."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from cluster import Cluster
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.engine.backends.base import Capacity
from twinpool.engine.backends.head import with_stored_head
from twinpool.engine.loader import Storage, load_backend

TOKENS = tiny.random_tokens(12)
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
KINDS = {"native": {}, "through transformers": {"attention_bias": True}}
TIED = {
    "a head of its own": lambda w: w | {HEAD: w[EMBEDDINGS].flip(0)},
    "a head of its own, in 16 bits": lambda w: w | {HEAD: w[EMBEDDINGS].flip(0).bfloat16()},
    "only the head": lambda w: {HEAD if k == EMBEDDINGS else k: v for k, v in w.items()},
    "a base model's names": lambda w: {k.removeprefix("model."): v for k, v in w.items()},
}


def tied_model(folder, change, **settings):
    path = tiny.save_model(folder, tie_word_embeddings=True, **settings) / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})
    return str(folder)


def error_of(backend, expected):
    ours = tiny.logits_in_chunks(backend, TOKENS, len(TOKENS), [0])
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


@pytest.fixture(params=KINDS)
def sharded(request, tmp_path, find_in_process):
    folder = tiny.save_model(tmp_path / "sharded", shard="300KB", **KINDS[request.param])
    return find_in_process(str(folder))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", TIED)
def test_a_tied_head_is_what_transformers_makes_it(tmp_path, find_in_process, kind, layout):
    model = find_in_process(tied_model(tmp_path, TIED[layout], **KINDS[kind]))
    expected = tiny.expected_logits(model, TOKENS)
    assert error_of(tiny.backend(model, "float32"), expected) < 1e-4
    if model.config.is_native:
        assert error_of(tiny.backend(model), expected) < 0.08


def test_the_cuda_back_end_uses_a_head_of_its_own(tmp_path):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    model = find(tied_model(tmp_path, TIED["a head of its own"], num_hidden_layers=1))
    storage = Storage("cuda", "float32", 32)
    backend = load_backend(model, storage, Capacity(16, 16, 32), [2], tiny.processor())
    assert error_of(backend, tiny.expected_logits(model, TOKENS)) < 1e-4


def test_a_head_of_its_own_is_used_on_every_path_and_by_a_drafter(tmp_path):
    model = find(tied_model(tmp_path / "tied", TIED["a head of its own"]))
    honest = shutil.copytree(model.folder, tmp_path / "untied")
    config = json.loads((honest / "config.json").read_text())
    (honest / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    for pair in (model, find(str(honest))), (find(str(honest)), model):
        cluster = Cluster(*pair, precision="float32", draft_tokens=2)
        for path in "split", "attention", "local", "draft":
            answer = cluster.generate(TOKENS, 7, path)
            logits = tiny.expected_logits(model, TOKENS + answer.tokens)[len(TOKENS) - 1 : -1]
            assert answer.tokens == logits.argmax(-1).tolist()
        assert answer.accepted == answer.drafted > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_of_its_own_is_in_the_memory_budget(tmp_path, find_in_process, kind):
    def memory(folder):
        cluster = Cluster(find_in_process(str(folder)), precision="float32")
        return cluster.router.registry.pool("prefill")[0].info.memory

    own = tied_model(tmp_path / "own", TIED["a head of its own"], **KINDS[kind])
    assert memory(own) == memory(tiny.save_model(tmp_path / "untied", **KINDS[kind]))


def test_weights_that_were_packed_with_the_wrong_head_are_not_used(tmp_path, monkeypatch):
    model = find(tied_model(tmp_path, TIED["a head of its own"], seed=5))
    expected = tiny.expected_logits(model, TOKENS)
    with monkeypatch.context() as as_released:
        as_released.setattr("twinpool.engine.loader.with_stored_head", lambda same: same)
        assert error_of(tiny.backend(model), expected) > 0.5
    assert error_of(tiny.backend(model), expected) < 0.08


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_the_embeddings_is_held_once(tmp_path, find_in_process, kind):
    copied = tied_model(tmp_path, lambda w: w | {HEAD: w[EMBEDDINGS].clone()}, **KINDS[kind])
    model = find_in_process(copied)
    assert model.config.tied_head and with_stored_head(model).config == model.config


def test_shards_need_no_index(sharded, find_in_process):
    expected, identity = tiny.expected_logits(sharded, TOKENS), sharded.identity
    (sharded.folder / INDEX).unlink()
    save_file({"output.weight": torch.zeros(1)}, sharded.folder / "consolidated.safetensors")
    config = sharded.folder / "config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    model = find_in_process(sharded.name)
    assert error_of(tiny.backend(model, "float32"), expected) < 1e-4
    assert model.identity == identity


@pytest.mark.parametrize("file", ["model.safetensors", "named.safetensors"])
def test_a_single_file_comes_before_older_shards(target, tmp_path, file):
    folder = tiny.save_model(tmp_path, seed=3, shard="300KB")
    shutil.copy(target.folder / "model.safetensors", folder / file)
    if file == "named.safetensors":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": file}))
    model = find(str(folder))
    assert error_of(tiny.backend(model, "float32"), tiny.expected_logits(model, TOKENS)) < 1e-4


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("which", [0, -1])
def test_a_missing_shard_is_named(tmp_path, has_index, which):
    shard = sorted(tiny.save_model(tmp_path, shard="300KB").glob("model-*"))[which]
    shard.unlink()
    if not has_index:
        (tmp_path / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}; copy or download"):
        find(str(tmp_path)).weight_files()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "has no weights"),
        (["training_args.bin"], "has no weights"),
        (["pytorch_model-00001-of-00002.bin"], "pickled"),
        (["consolidated.safetensors"], "has consolidated.safetensors but no model.safetensors"),
        (["model-00002-of-00004.safetensors"], "00001-of-00004.safetensors and 2 more of its 4"),
        (["model-1-of-1.safetensors", "model-1-of-2.safetensors"], "shards of two sets"),
        (["model.Q4_K_M.gguf"], "does not begin as a GGUF file does"),
    ],
)
def test_a_folder_without_usable_weights_says_what_it_has(target, tmp_path, files, cause):
    shutil.copy(target.folder / "config.json", tmp_path)
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(CheckpointError, match=cause):
        find(str(tmp_path)).weight_files()


@pytest.mark.parametrize("copied", [[], ["config.json"], ["config.json", "tokenizer.json"]])
def test_an_adapter_is_told_to_be_merged(target, tmp_path, copied):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    (tmp_path / "adapter_model.safetensors").touch()
    for file in copied:
        shutil.copy(target.folder / file, tmp_path)
    with pytest.raises(CheckpointError, match=r"LoRA adapter.*merge it into org/base"):
        _ = find(str(tmp_path)).identity  # The first thing that a router asks for.


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(target, tmp_path, file):
    folder = shutil.copytree(target.folder, tmp_path / "clone")
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(CheckpointError, match=f"{file} is only a Git LFS pointer.*git lfs pull"):
        find(str(folder)).weight_files()
