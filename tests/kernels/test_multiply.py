import numpy as np
import pytest
from scipy.linalg import hadamard

from twinpool.kernels.native import cpu, zeros

ISAS = cpu.instruction_sets()


def multiply(isa, x, weights, threads=1):
    rows, width = x.shape
    packed = zeros((cpu.packed_bytes(*weights.shape),), np.uint8)
    cpu.pack(isa, weights.astype(np.float32), packed, 0, len(weights))
    program = cpu.Program(isa, cpu.Team([(-1, -1)] * threads), rows, rows, 512, 16, 1)
    inputs = zeros((rows * -(-width // cpu.GROUP) * cpu.INPUT_GROUP_BYTES,), np.uint8)
    out = zeros((rows, len(weights)), np.float32)
    program.quantize(x.astype(np.float32), inputs)
    program.multiply(inputs, width, packed, out, add=False)
    program.end_segment()
    program.replay(0, rows)
    return out


def relative_error(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("rows", "width", "columns"), [(1, 64, 32), (7, 100, 33), (300, 576, 70)])
def test_products_are_close_to_exact_ones(isa, rows, width, columns):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(rows, width)), random.normal(size=(columns, width))
    assert relative_error(multiply(isa, x, weights), x @ weights.T) < 0.013


@pytest.mark.parametrize("isa", ISAS)
def test_no_lane_overflows_when_weights_and_inputs_line_up(isa):
    """The worst cases after rotation: all at full size, or all in one lane or pair."""
    place = np.arange(64)
    patterns = [np.ones(64), place < 1, place < 2, (place < 16) & (place % 4 < 2), (-1) ** place]
    x = np.array([sign * np.float64(p) for p in patterns for sign in (1, -1)]) @ hadamard(64)
    np.testing.assert_allclose(multiply(isa, x, x), x @ x.T, rtol=0.03, atol=1)


@pytest.mark.parametrize("isa", ISAS)
def test_a_huge_channel_leaves_other_groups_their_precision(isa):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(4, 256)), random.normal(size=(32, 256))
    x[:, 3], weights[:, :64] = 1e4, 0
    assert relative_error(multiply(isa, x, weights), x @ weights.T) < 0.013


@pytest.mark.parametrize("isa", ISAS)
def test_zeros_give_zeros(isa):
    assert not multiply(isa, np.zeros((2, 64)), np.zeros((32, 64))).any()


@pytest.mark.parametrize("isa", ISAS)
def test_a_row_does_not_depend_on_its_neighbours_or_on_threads(isa):
    random = np.random.default_rng(1)
    x, weights = random.normal(size=(110, 192)), random.normal(size=(200, 192))
    together = multiply(isa, x, weights, threads=3)
    for rows in range(1, 12):
        assert np.array_equal(multiply(isa, x[-rows:], weights), together[-rows:])
