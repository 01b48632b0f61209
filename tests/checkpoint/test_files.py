import hashlib
import json
import shutil
from dataclasses import fields, replace

import pytest

import tiny
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import check_drafter, find
from twinpool.server.text.prompts import PromptEncoder
from twinpool.server.text.vocabulary import Vocabulary


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target.folder, tmp_path / "my model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "recurrent layers"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "x.Y"}}, "remote code"),
        ({"hidden_act": None}, "^.* that transformers rejects .*hidden_act.*$"),  # In one line.
        ({"model_type": "t5"}, "not decoder-only"),
    ],
)
def test_what_transformers_cannot_serve_is_named(folder, find_in_process, change, named):
    edit(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=named):
        find_in_process(str(folder))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by 'hqq'"),
        ({"rope_scaling": {"rope_type": "new"}}, "rotary scaling 'new'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is None"),
        ({"attention_bias": True}, "lacks the tensor.*bias"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"eos_token_id": "</s>"}, "eos_token_id is '</s>'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 151}, "gate_proj"),
    ],
)
def test_what_cannot_be_served_is_named(folder, change, named):
    edit(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=named):
        tiny.backend(find(str(folder)), None)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"{ oops"])
def test_a_missing_or_damaged_file_is_named(folder, file, content):
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=file):
        tiny.backend(find(str(folder)))


def test_a_model_is_identified_where_nothing_can_be_stored(target, monkeypatch):
    identity = target.identity
    monkeypatch.setenv("TWINPOOL_CACHE", "/dev/null/cache")
    assert find(target.name).identity == identity


@pytest.mark.parametrize("can_store", [True, False])
def test_damaged_weights_in_the_hubs_cache_are_named(folder, monkeypatch, can_store):
    if not can_store:
        monkeypatch.setenv("TWINPOOL_CACHE", "/dev/null/cache")
    weights, downloaded = folder / "model.safetensors", replace(find(str(folder)), revision="abc")
    blob = weights.rename(folder / hashlib.sha256(sound := weights.read_bytes()).hexdigest())
    weights.symlink_to(blob)
    assert downloaded.weight_files() == [weights]
    blob.write_bytes(sound[:-4096] + bytes(4096))
    with pytest.raises(CheckpointError, match=f"{blob.name} is damaged; delete it"):
        tiny.backend(downloaded, "float32")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(target, folder, encoding):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    saved, chat = find(str(folder)), [{"role": "user", "content": "Hi"}]
    assert saved.identity == target.identity
    ours, clean = (
        PromptEncoder(each, Vocabulary(each)).chat(chat, [], {}) for each in (saved, target)
    )
    assert ours == clean


def test_pickle_is_refused_by_name(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickled"):
        find(str(folder)).weight_files()


def test_end_tokens_come_from_both_configurations(folder):
    edit(folder / "config.json", eos_token_id=1)
    edit(folder / "generation_config.json", eos_token_id=[2.0, "3"])
    assert find(str(folder)).config.end_tokens == {1, 2, 3}


def test_configured_end_tokens_are_part_of_the_identity_and_the_tokenizers_is_not(target, folder):
    edit(folder / "tokenizer_config.json", eos_token="<|end|>")
    assert find(str(folder)).identity == target.identity
    edit(folder / "generation_config.json", eos_token_id=tiny.END)
    assert find(str(folder)).identity["configuration"] != target.identity["configuration"]


def test_identity_tells_weights_apart(target, drafter):
    differing = [key for key, value in target.identity.items() if drafter.identity[key] != value]
    assert differing == ["weights"]


def test_a_drafter_with_another_vocabulary_is_refused(target, drafter, folder):
    check_drafter(target, drafter)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|start|>", "<|begin|>"))
    with pytest.raises(CheckpointError, match="another vocabulary"):
        check_drafter(target, find(str(folder)))


def test_every_other_field_of_a_config_is_part_of_its_identity(target):
    apart = "end_tokens", "quantization", "tensors"  # The last two only describe the weights.
    apart += "stage", "tensor_rank", "tensor_ranks", "holds_experts"  # Parts of the same model.
    for field in (each for each in fields(target.config) if each.name not in apart):
        other = replace(target, config=replace(target.config, **{field.name: "7"}))
        assert other.identity["configuration"] != target.identity["configuration"], field.name
