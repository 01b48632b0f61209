"""What is downloaded from a hub. Its library reads its settings on import, so a process asks."""

import json
import re
import shutil

import pytest

import tiny
from hub import ask_in_process, serving_hub

COMMIT = "a" * 40
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]

ASK = """
import json, sys
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.server.text.template import load_templates

def answer(name):
    try:
        name, _, commit = name.partition("@")
        model = find(name, commit or find(name).revision)  # As the router does, and then a worker.
        weights = model.identity["weights"]
        names = [path.name for path in model.weight_files()]
        return [weights, *names] if commit else names + list(load_templates(model, None, None))
    except CheckpointError as error:
        return str(error)

print(json.dumps({name: answer(name) for name in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def hub(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    shards = tiny.save_model(root / "shards", shard="600KB")
    stale, partial = (shutil.copytree(shards, root / name) for name in ("stale", "partial"))
    shutil.copy(target.folder / "model.safetensors", stale)
    shutil.copytree(stale, root / "both")
    (partial / "model-00002-of-00002.safetensors").unlink()
    (shards / "model.safetensors.index.json").unlink()
    (shards / "consolidated.safetensors").write_text("The same weights again")
    (shards / "special_tokens_map.json").write_text("{}")
    (shards / "additional_chat_templates").mkdir()
    (shards / "additional_chat_templates/tool_use.jinja").write_text(tiny.TEMPLATE)
    (root / "lora").mkdir()
    (root / "lora/adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    with serving_hub("127.0.0.1", folders={f"org/{p.name}": p for p in root.iterdir()}) as server:
        server.home = root / "home"
        server.answers = ask(server, *server.models)
        yield server


def ask(hub, *names, **variables):
    return ask_in_process(hub, ASK, *names, **variables)


def test_shards_with_no_index_and_named_templates_are_downloaded(hub):
    assert hub.answers["org/shards"] == [*SHARDS, "default", "tool_use"]
    assert not hub.downloads["org/shards", "consolidated.safetensors"]


def test_a_single_file_comes_before_an_index(hub):
    assert hub.answers["org/stale"] == ["model.safetensors", "default"]


def test_a_missing_shard_is_named_before_any_is_downloaded(hub):
    assert "lacks model-00002-of-00002.safetensors" in hub.answers["org/partial"]
    assert not hub.downloads["org/partial", "model-00001-of-00002.safetensors"]


def test_an_adapter_is_told_to_be_merged(hub):
    assert "merge it into org/base" in hub.answers["org/lora"]


def test_a_download_by_an_older_release_serves_offline(hub):
    (never_fetched,) = hub.home.glob("hub/*shards/snapshots/*/special_tokens_map.json")
    never_fetched.unlink()
    assert ask(hub, "org/shards", HF_HUB_OFFLINE="1")["org/shards"] == hub.answers["org/shards"]


def test_a_worker_with_an_older_download_does_not_wait_for_a_hub_that_is_down(hub, tmp_path):
    (snapshot,) = hub.home.glob("hub/*shards/snapshots/*")
    (snapshot / "special_tokens_map.json").unlink(missing_ok=True)
    name = f"org/shards@{COMMIT}"
    with serving_hub("127.0.0.1") as down:
        down.is_down = True
        answer = ask(hub, name, HF_ENDPOINT=down.url, TWINPOOL_CACHE=str(tmp_path))[name]
    assert answer == [COMMIT, *SHARDS]
    assert sum("org/shards" in path for path in down.refused) == 1


def test_a_mirror_may_list_its_branch_at_a_commit_that_it_cannot_serve(hub, tmp_path):
    with serving_hub("127.0.0.1", folders={"org/x": hub.models["org/stale"].folder}) as mirror:
        mirror.home, mirror.lost_commit = tmp_path, "b" * 40
        assert ask(mirror, "org/x") == {"org/x": ["model.safetensors", "default"]}


def test_an_update_that_fails_leaves_the_earlier_commit_in_use(hub, tmp_path):
    with serving_hub("127.0.0.1", folders={"org/x": hub.models["org/stale"].folder}) as failing:
        failing.home = tmp_path
        assert ask(failing, "org/x") == (served := {"org/x": ["model.safetensors", "default"]})
        failing.models["org/x"].revision, failing.has_trees = "b" * 40, False
        assert ask(failing, "org/x") == ask(failing, "org/x", HF_HUB_OFFLINE="1") == served


def test_an_empty_list_of_files_is_not_remembered(hub, tmp_path):
    name, cache = f"org/shards@{COMMIT}", str(tmp_path / "cache")
    with serving_hub("127.0.0.1", folders={"org/shards": tmp_path / "nothing"}) as empty:
        assert ask(hub, name, HF_ENDPOINT=empty.url, TWINPOOL_CACHE=cache)[name][1:] == SHARDS
    assert not list(tmp_path.glob("cache/*.files-v1"))


def test_shards_and_a_single_file_of_one_commit_are_not_taken_for_each_other(hub, tmp_path):
    (snapshot,) = hub.home.glob("hub/*both/snapshots/*")
    (snapshot / "model.safetensors").unlink()
    for shard in SHARDS:  # As an earlier release downloaded them.
        shutil.copy(hub.models["org/both"].folder / shard, snapshot)
    name, cache = f"org/both@{COMMIT}", str(tmp_path)
    assert ask(hub, name, HF_HUB_OFFLINE="1", TWINPOOL_CACHE=cache)[name] == [COMMIT, *SHARDS]
    weights, *files = ask(hub, name, TWINPOOL_CACHE=cache)[name]
    assert weights != COMMIT and files == ["model.safetensors"]
    assert ask(hub, name, HF_HUB_OFFLINE="1")[name] == [weights, *files]


def test_an_interrupted_download_is_not_served_offline(hub):
    (never_fetched,) = hub.home.glob("hub/*stale/snapshots/*/generation_config.json")
    never_fetched.unlink()
    assert "generation_config.json" in ask(hub, "org/stale", HF_HUB_OFFLINE="1")["org/stale"]


STAGE = """
import json, sys
from dataclasses import replace
from twinpool.checkpoint.files import find
from twinpool.engine.quantization.packed_file import map_packed
from twinpool.engine.quantization.recipe import Recipe
from twinpool.kernels.native import best_isa

model = find(sys.argv[1])
stage = replace(model, config=replace(model.config, stage=range(1, 3)))
recipe = Recipe(stage.config, "int8")
packed = map_packed(stage, recipe, best_isa(), recipe.weights)
print(json.dumps([name for weight in packed for name, _ in weight.parts]))
"""


def test_a_stage_downloads_and_packs_only_its_own_layers(tmp_path):
    folder = tiny.save_model(tmp_path / "model", shard="150KB", num_hidden_layers=5)
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    own = {name: file for name, file in files.items() if re.search(r"layers\.[12]\.", name)}
    with serving_hub("127.0.0.1", folders={"test/deep": folder}) as server:
        server.home = tmp_path / "home"
        assert sorted(ask_in_process(server, STAGE, "test/deep")) == sorted(own)
    downloaded = {file for _, file in server.downloads if file.endswith(".safetensors")}
    assert downloaded == set(own.values()) and len(downloaded) < 0.6 * len(set(files.values()))
    assert len([*(server.home / "twinpool").glob("*.int8-v1")]) == 2
