import numpy as np
import pytest

import tiny
from surface import PROMISES
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.engine.backends.storage import Storage
from twinpool.engine.loader import storage_for
from twinpool.engine.quantization.recipe import QUANTIZED, Bits
from twinpool.kernels.native import best_isa, cpu


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def logits(checkpoint):
    return tiny.logits_in_chunks(tiny.backend(checkpoint), [1, 2, 3], 3)


def test_packing_is_logged_where_there_is_no_terminal_for_a_bar(target, cache, caplog, capsys):
    logits(target)
    assert f"Packing {target.folder.name} to int8." in caplog.messages
    assert "%" not in capsys.readouterr().err


def test_a_second_load_packs_nothing(target, cache, monkeypatch):
    first = logits(target)
    monkeypatch.delattr(cpu, "quantize")
    assert np.array_equal(logits(target), first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-100],
        lambda b: b"",
        lambda b: b"x" + b[1:],
        lambda b: b[: len(b) // 2] + bytes(4096) + b[len(b) // 2 + 4096 :],
        lambda b: b[:-1] + bytes([b[-1] ^ 1]),
    ],
    ids=["torn", "empty", "foreign", "zeroed", "checksum"],
)
def test_a_damaged_file_is_packed_again(target, cache, damage):
    first = logits(target)
    (file,) = cache.glob(f"*.int8-v{cpu.WEIGHT_FORMAT}")
    file.write_bytes(damage(sound := file.read_bytes()))
    assert np.array_equal(logits(target), first)
    assert file.read_bytes() == sound


def test_weights_and_kv_of_another_recipe_are_not_used(target, cache, monkeypatch):
    def made_with(bits):
        monkeypatch.setitem(QUANTIZED, "int6", bits)
        tiny.backend(target, "int6")
        (path,) = cache.rglob("*.int6-v?")
        return path.read_bytes()[:4096], Storage(best_isa(), "int6").arithmetic(target.config)

    (header, kv), (other_header, other_kv) = (
        made_with(Bits(6, 8, 6, 6)),
        made_with(Bits(6, 8, 6, 4)),
    )
    assert header != other_header and kv != other_kv


def test_the_first_releases_file_is_replaced(cache):
    model, (old,) = find(str(PROMISES / "stored/model")), PROMISES.glob("stored/cache/*.int8-v1")
    first = logits(model)
    (file,) = cache.glob("*.int8-v1")
    assert (file.name == old.name) == (best_isa() == "avx512_vnni")  # Those kernels wrote it.
    sound = file.read_bytes()
    file.write_bytes(old.read_bytes())
    assert np.array_equal(logits(model), first) and file.read_bytes() == sound != old.read_bytes()


def test_a_damaged_memo_of_a_files_digest_is_made_again(target, cache):
    identity = find(target.name).identity
    (memo,) = cache.glob("*.digest-v2")
    memo.write_bytes(b"0" * 32 + memo.read_bytes()[32:])
    assert find(target.name).identity == identity


def test_an_interrupted_pack_leaves_no_file(target, cache, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    storage_for(target, tiny.processor(), "int8", None)
    monkeypatch.setattr(cpu, "quantize", full_disk)
    with pytest.raises(CheckpointError, match=r"No space left.*TWINPOOL_CACHE"):
        logits(target)
    assert [file for file in cache.glob("*.int8*") if file.suffix != ".lock"] == []


def test_new_weights_in_the_same_folder_are_packed_anew(tmp_path, cache):
    first = logits(find(str(tiny.save_model(tmp_path / "model", seed=1))))
    second = logits(find(str(tiny.save_model(tmp_path / "model", seed=2))))
    assert not np.allclose(first, second, atol=0.1)
