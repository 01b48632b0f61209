"""What a user is told of GPUs that do not work. The errors are torch's own words."""

from types import SimpleNamespace

import pytest
import torch

from twinpool.cli.shares import LocalWorkers, PoolSettings, gpu_memory_of
from twinpool.worker.budget import BudgetError
from twinpool.worker.machine import devices, probe
from twinpool.worker.machine.devices import assign, diagnosed, gpus

GIB = 1 << 30
BOTH = [("prefill", "auto"), ("decode", "auto")]
TOO_OLD = RuntimeError(
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU "
    "driver by downloading and installing a new version from the URL: ..."
)
ADVICE = "\nCUDA kernel errors might be asynchronously reported at some other API call, ..."
BUSY = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable" + ADVICE)
NO_KERNEL = RuntimeError(
    "CUDA error: no kernel image is available for execution on the device" + ADVICE
)


@pytest.fixture
def machine(monkeypatch):
    def probed(driver="13.0", built="13.0", error=None, cards=()):
        """Each card is its free bytes, or its error."""

        def outcome(result):
            if isinstance(result, Exception):
                raise result
            return result

        def free(device):
            return outcome(cards[torch.device(device).index])

        monkeypatch.setattr(probe, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", lambda: outcome(error))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free(device), 80 * GIB))
        monkeypatch.setattr(torch, "ones", lambda _, device: torch.tensor(free(device)))
        return diagnosed(probe.probe())

    return probed


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (
            {"driver": "12.4", "error": TOO_OLD},
            "driver supports CUDA 12.4, and torch is built for CUDA 13.0; update the driver",
        ),
        (
            {"built": None, "error": AssertionError("Torch not compiled with CUDA enabled")},
            "built without CUDA; install a torch that is built for CUDA 13.0 or older",
        ),
        (
            {"driver": None, "error": RuntimeError("Found no NVIDIA driver on your system.")},
            "libcuda.so.1 cannot be loaded; install it",
        ),
        (
            {
                "driver": "12.4",
                "built": "12.8",
                "error": RuntimeError("No CUDA GPUs are available"),
            },
            "(No CUDA GPUs are available); check that nvidia-smi",
        ),
        ({"cards": [NO_KERNEL]}, "no kernels for cuda:0; install a build"),
        ({"cards": [BUSY]}, "busy or unavailable); see in nvidia-smi"),
    ],
)
def test_one_line_says_why_no_gpu_is_used(machine, caplog, state, said):
    found = machine(**state)
    assert assign(BOTH, found) == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert line.startswith("Using the CPU, since") and said in line and "\n" not in line
    for device, required in ("cuda:0", False), ("auto", True):
        with pytest.raises(BudgetError) as error:
            assign([("prefill", device)], found, required)
        assert said in str(error.value)


def test_a_card_that_fails_does_not_hide_the_others(machine, caplog):
    found = machine(cards=[BUSY, 20 * GIB, 70 * GIB])
    assert assign([("prefill", "cuda:1")], found) == ["cuda:1"] and not caplog.messages
    assert assign(BOTH, found, require_gpu=True) == ["cuda:2", "cuda:1"]
    assert "Using cuda:2 and cuda:1, since cuda:0 cannot be used" in caplog.text
    with pytest.raises(BudgetError, match=r"busy .* choose the device cuda:2 or cuda:1 or cpu"):
        assign([("prefill", "cuda:0")], found)


def test_a_machine_with_no_driver_takes_its_cpu_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_has_driver", lambda: False)
    assign(BOTH, gpus())
    assert not caplog.messages


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_probe_shows_nothing_of_torchs_own(monkeypatch, tmp_path, capfd, is_broken):
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices.platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if is_broken:
        (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: no such file')")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = gpus()
    assert found.faults or "mps" in found.free
    assert ("libcudnn.so.9" in found.cuda_fault) == is_broken and "\n" not in found.cuda_fault
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("cards", "budgets", "expected"),
    [
        (("0", "0"), (None, None), (40, 40)),
        (("0", "1"), (None, None), (80, 60)),
        (("0", "0"), (None, 10), (69.5, 80)),
        (("0", "0"), (50, 20), (59.5, 29.5)),
        (("01", "1"), (None, None), (30, 30)),
    ],
)
def test_workers_on_one_card_divide_what_budgets_leave(cards, budgets, expected):
    pools = [
        PoolSettings(name, [f"cuda:{n}" for n in own], SimpleNamespace(memory=size and size * GIB))
        for name, own, size in zip(("prefill", "decode"), cards, budgets, strict=True)
    ]
    local = LocalWorkers(pools, {"cuda:0": 80 * GIB, "cuda:1": 60 * GIB}, False, {})
    assert tuple(gpu_memory_of([local], pool, pool.devices) / GIB for pool in pools) == expected


@pytest.mark.parametrize(
    ("router", "prefill", "decode", "expected"),
    [
        ("auto", ("cpu", "auto"), ("cpu", "int8"), True),
        ("int4", ("cpu", "auto"), ("cpu", "int4"), True),
        ("int4", ("cpu", "int8"), ("cpu", "auto"), False),
        ("auto", ("cuda:0", "auto"), ("cpu", "int4"), True),
    ],
)
def test_cpu_workers_share_weights_only_in_one_precision(router, prefill, decode, expected):
    pools = [
        PoolSettings(name, [device], SimpleNamespace(ranks=1, precision=precision))
        for name, (device, precision) in (("prefill", prefill), ("decode", decode))
    ]
    assert LocalWorkers(pools, {}, False, {}, router).shares_weights == expected
