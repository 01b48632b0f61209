import resource
import signal
from pathlib import Path

import numpy as np
import pytest

from twinpool.kvcache.disk import Disk
from twinpool.kvcache.events import KvEvents

BLOCK = np.arange(1000).astype(np.uint8)
ENTRY_BYTES = 56 + len(BLOCK)


def block_hash(number):
    return bytes([number]) * 16


def disk(folder, entries=100, maker="model", events=None):
    return Disk(folder, entries * ENTRY_BYTES, maker, events or KvEvents())


def holds(disk, number):
    read = np.zeros_like(BLOCK)
    return disk.read(block_hash(number), read) and np.array_equal(read, BLOCK)


def test_an_entry_is_found_by_the_next_process_and_is_private(tmp_path):
    disk(tmp_path).write(block_hash(1), BLOCK)
    events = KvEvents()
    assert holds(disk(tmp_path, events=events), 1)
    assert events.report() == ([block_hash(1)], [])
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("*.kv")] == [0]


def test_version_1_is_still_read(tmp_path):
    maker = "7058efa32ec0196014b46604ee8a522e"
    checksum = bytes.fromhex("500ef6460bd83dd3")
    header = b"twinpool kv\n\1\0\0\0" + bytes.fromhex(maker) + block_hash(1) + checksum
    (tmp_path / f"{maker}-{block_hash(1).hex()}.kv").write_bytes(header + BLOCK.tobytes())
    assert holds(disk(tmp_path), 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data[:12] + b"\2" + data[13:],
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
    ids=["empty", "torn", "long", "version", "flipped"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_anew(tmp_path, damage):
    store = disk(tmp_path)
    store.write(block_hash(1), BLOCK)
    (path,) = tmp_path.glob("*.kv")
    path.write_bytes(damage(path.read_bytes()))
    assert not holds(store, 1) and not store.refresh(block_hash(1))


def test_an_entry_under_a_hash_that_is_not_its_own_is_a_miss(tmp_path):
    for maker, number in ("model", 1), ("other", 1), ("model", 2):
        disk(tmp_path / f"{maker}{number}", maker=maker).write(block_hash(number), BLOCK)
    (ours,) = (tmp_path / "model1").glob("*.kv")
    for folder in "other1", "model2":
        next((tmp_path / folder).glob("*.kv")).replace(ours)
        assert not holds(disk(ours.parent), 1)


def test_workers_that_share_a_folder_keep_to_one_limit_and_spare_other_files(tmp_path):
    (tmp_path / "notes.kv").write_text("mine")
    stores = disk(tmp_path, 10), disk(tmp_path, 10, maker="other")
    for number in range(40):
        stores[number % 2].write(block_hash(number), BLOCK)
        if number == 20:
            (tmp_path / "kv.bytes").write_text("nonsense")
        assert len(list(tmp_path.glob("*-*.kv"))) <= 10
    assert holds(stores[1], 39) and not holds(stores[1], 1)
    assert (tmp_path / "notes.kv").exists()


def test_a_full_disk_is_a_miss_and_leaves_nothing_behind(tmp_path):
    store, usual = disk(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, usual[1]))
    try:
        store.write(block_hash(1), BLOCK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)
    assert not holds(store, 1)
    assert {path.name for path in Path(tmp_path).iterdir()} <= {"kv.bytes", "kv.lock"}
    store.write(block_hash(1), BLOCK)
    assert holds(store, 1)
