"""The GPU's products in each weight format, in Triton's interpreter."""

import numpy as np
import pytest
import torch

from twinpool.checkpoint.config import Glu
from twinpool.engine.quantization.packing import PackedMatrix, layout_of
from twinpool.engine.quantization.rounding import values_of
from twinpool.kernels.native import best_isa, cpu, zeros

pytest.importorskip("triton", reason="Triton runs only on Linux")
from twinpool.engine.backends.cuda.weights import pack, random_rows
from twinpool.kernels.gpu import matmul, rowwise
from twinpool.kernels.gpu.layout import Layout
from weight_formats import OURS, STORED

CPU, FORMATS = torch.device("cpu"), OURS | STORED


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stack_of(name, count, outputs, width):
    """With its values."""
    slabs = [random_rows(FORMATS[name], outputs, width, seed) for seed in range(count)]
    values = [values_of(slab, FORMATS[name]) for slab in slabs]
    return pack([[slab] for slab in slabs], FORMATS[name], outputs, CPU), values


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", OURS)
def test_weights_are_rounded_as_on_a_cpu(name):
    weights = noise(40, 1100) * noise(40, 1100, seed=1).exp()
    weights[3] = 0
    layout = layout_of(OURS[name], *weights.shape)
    theirs = PackedMatrix(layout, zeros((layout.bytes,), np.uint8), None, 0)
    cpu.quantize(best_isa(), layout, theirs.bytes, 0, weights.numpy())
    table = pack([weights.split(17)], OURS[name], 40, CPU)[0]
    ours = matmul.embed(torch.arange(40, dtype=torch.int32), table, torch.float32)
    is_same = np.isclose(ours, theirs.floats(best_isa()), atol=1e-5)
    assert is_same.mean() > 0.995  # A near tie between two scales changes a group.
    assert_close(ours, values_of(weights, OURS[name]))


@pytest.mark.parametrize("name", FORMATS)
def test_products_are_those_of_the_formats_values(name, monkeypatch):
    """No size is whole tiles, unless the format's blocks make it so."""
    width = 530 if name in OURS else 512 + FORMATS[name].block
    (stack, values), x = stack_of(name, 3, 70, width), noise(35, width)
    arrivals = matmul.arrival_counters(CPU)
    monkeypatch.setattr(matmul, "FUSED_ROWS", 34)
    for rows in 1, 34, 35:
        added = noise(rows, 70)
        ours = matmul.multiply(x[:rows], [stack[1]], added.clone(), arrivals)
        assert_close(ours, x[:rows] @ values[1].T + added)
    assert not arrivals.any()

    edges = torch.tensor([0, 2, 2, 19], dtype=torch.int32)
    expected = torch.cat([x[:2] @ values[0].T, x[2:19] @ values[2].T])
    assert_close(matmul.multiply_groups(x[:20], [[stack]], edges)[:19], expected)
    ids = torch.tensor([69, 0, 69], dtype=torch.int32)
    assert_close(matmul.embed(ids, stack[2], torch.float32), values[2][ids])


@pytest.mark.parametrize("most_fused", [0, 256])
def test_a_gated_matrix_may_have_a_format_for_each_part(most_fused, monkeypatch):
    monkeypatch.setattr(matmul, "FUSED_ROWS", most_fused)
    parts = [stack_of(name, 1, 32, 256) for name in ("int4", "act-order", "Q6_K", "int6")]
    (down, (down_values,)), x = stack_of("int4", 1, 20, 64), noise(3, 256)
    arrivals = matmul.arrival_counters(CPU)
    gate_up = matmul.multiply(x, [stack[0] for stack, _ in parts], None, arrivals)
    ours = matmul.multiply(rowwise.glu(gate_up, Glu(), True), [down[0]], None, arrivals, True)
    gate, up = (x @ torch.cat([values[0] for _, values in parts]).T).chunk(2, 1)
    assert_close(ours, (gate * gate.sigmoid() * up) @ down_values.T)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_takes_little_more_than_its_formats_bits(name):
    bits = 32 * Layout(FORMATS[name], 1024, 4096).words / 1024 / 4096
    assert 0 <= bits - FORMATS[name].bits_per_weight < 0.16


def test_no_weight_exceeds_the_peak_that_scales_its_row_for_fp8():
    matrix = stack_of("int4", 1, 20, 256)[0][0]
    peaks = matrix.section("peaks").view(torch.float32)
    shares = matmul._unpacked(matrix, torch.float32).abs().amax(1) / peaks
    assert shares.min() > 0.8 and shares.max() <= 1
