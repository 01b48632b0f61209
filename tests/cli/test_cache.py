import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

import tiny
from surface import PROMISES
from twinpool.checkpoint.files import find
from twinpool.cli.main import app


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache"


def run(*words, status=0):
    ran = CliRunner().invoke(app, ["cache", *map(str, words)])
    assert ran.exit_code == status, ran.output
    return ran.output


def test_a_model_is_removed_while_it_runs_and_others_stay(target, drafter, cache, monkeypatch):
    backend = tiny.backend(target)
    (packed,) = cache.glob("*.int8-v1")
    tiny.backend(drafter)
    assert f"{packed.stat().st_size / 1000:.1f} kB  {target.name}\n" in run("list")
    monkeypatch.chdir(target.folder.parent)
    run("remove", f"./{target.folder.name}/")
    assert not packed.exists() and target.name not in run("list") and drafter.name in run("list")
    running, repacked = (
        tiny.logits_in_chunks(each, [1, 2, 3], 3) for each in (backend, tiny.backend(target))
    )
    assert np.array_equal(running, repacked)


def test_each_precision_of_a_model_is_named(target):
    for precision in "int8", "int4":
        tiny.backend(target, precision=precision)
    assert f"{target.name}\n{'':12}int4, int8; from that folder" in run("list")


def test_a_model_whose_folder_is_gone_is_listed_and_removed(target, tmp_path, cache):
    folder = shutil.copytree(target.folder, tmp_path / "model")
    tiny.backend(find(str(folder)))
    assert "gone" not in run("list")
    shutil.rmtree(folder)
    assert f"{folder}\n{'':12}int8; its source is gone" in run("list")
    run("remove", folder)
    assert not list(cache.glob("*.int8-v1"))


def test_removing_a_moved_folders_old_name_keeps_the_weights_of_its_new_one(
    target, tmp_path, cache, monkeypatch
):
    old = shutil.copytree(target.folder, tmp_path / "old")
    tiny.backend(find(str(old)))
    tiny.backend(find(str(new := old.rename(tmp_path / "new"))))
    assert f"also used by {new}" in run("remove", old)
    assert str(old) not in run("list") and str(new) in run("list")
    monkeypatch.chdir(new)
    run("remove", "", status=1)  # An unset shell variable does not mean this folder.
    assert list(cache.glob("*.int8-v1"))
    run("remove", ".")
    assert not list(cache.glob("*.int8-v1"))


def test_the_first_releases_files_are_removed_and_a_strangers_are_not(cache):
    shutil.copytree(PROMISES / "stored/cache", cache)
    (cache / "notes.txt").write_text("mine")
    (cache / f"{'a' * 32}.int8-v1.partial").write_bytes(bytes(5000))
    assert "5.0 kB  unknown-aaaaaaaa" in run("list")
    for name in "unknown-099ff407", "unknown-aaaaaaaa", "memos":
        assert name in run("list")
        run("remove", name)
    assert [file.name for file in cache.iterdir() if file.suffix != ".lock"] == ["notes.txt"]


def test_a_hub_download_names_an_old_file_and_is_never_removed(tmp_path, cache):
    commit, repository = "c0" * 20, tmp_path / "hub/models--org--name"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (weights := snapshot / "model.safetensors").write_bytes(bytes(7000))
    cache.mkdir()
    (packed := cache / f"{'b' * 32}.int8-v1").write_text(f"twinpool int8 v1 avx2 {commit} 12")
    assert f"org/name\n{'':12}int8; from a download of 7.0 kB in {repository}" in run("list")
    assert "hf cache rm model/org/name" in run("remove", "org/name")
    assert weights.exists() and not packed.exists()
    assert "hf cache rm model/org/name" in run("remove", "org/name")  # As if never packed.


def test_a_file_that_is_being_packed_is_left_alone(cache):
    cache.mkdir()
    (partial := cache / f"{'a' * 32}.int8-v1.partial").write_bytes(b"x")
    with FileLock(partial.with_suffix(".lock")):
        assert "is being written" in run("remove", "unknown-aaaaaaaa", status=1)
    assert partial.exists()


def test_an_unknown_model_is_one_line():
    (line,) = run("remove", "org/none", status=1).splitlines()
    assert line.startswith("twinpool: ") and "nothing of 'org/none'" in line


def test_listing_nothing_needs_no_torch_and_makes_no_folder(tmp_path, cache):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "twinpool.cli", "cache", "list"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    ran = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "0 bytes  in all" in ran.stdout and not cache.exists()
    assert " torch\n" not in ran.stderr
