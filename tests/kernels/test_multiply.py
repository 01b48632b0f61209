import numpy as np
import pytest
from scipy.linalg import hadamard

from twinpool.checkpoint.gguf.formats import GGML_FORMATS
from twinpool.checkpoint.quantization.format import Quantized, WeightFormat
from twinpool.engine.quantization.packing import PackedMatrix, layout_of, repack
from twinpool.kernels.native import cpu, zeros

pytestmark = pytest.mark.parametrize("isa", cpu.instruction_sets())

STORED = GGML_FORMATS | {"act-order": WeightFormat(4, 32, 128, is_reordered=True)}
# The error of the best uniform quantiser of a normal variable (Max, 1960).
LEAST_UNIFORM_ERROR = {4: 0.01154**0.5, 6: 0.00104**0.5}
OUR_BITS = 4, 6, 8


def quantized(isa, weights, bits=8):
    layout = cpu.Layout(*weights.shape, bits, 64, 64)
    matrix = PackedMatrix(layout, zeros((layout.bytes,), np.uint8), None, 0)
    for first in range(0, len(weights), 20):  # Slabs need not be whole panels.
        slab = weights[first : first + 20].astype(np.float32)
        cpu.quantize(isa, layout, matrix.bytes, first, slab)
    return matrix


def random_stored(format, rows, width, codes=None):
    random, terms = np.random.default_rng(0), 1 + format.has_offsets
    shape = rows, width // format.group, terms
    return Quantized(
        format,
        random.integers(1 << format.bits, size=(rows, width), dtype=np.uint8)
        if codes is None
        else codes,
        random.normal(size=(rows, width // format.block, terms)).astype(np.float16),
        random.integers(-128, 128, shape, np.int8) if format.has_multipliers else None,
        random.permutation(width).astype(np.int32) if format.is_reordered else None,
    )


def repacked(isa, stored):
    layout = layout_of(stored.format, *stored.codes.shape)
    order = np.empty(layout.inputs, np.int32) if stored.format.is_reordered else None
    matrix = PackedMatrix(layout, zeros((layout.bytes,), np.uint8), order, 0)
    repack(stored, matrix, 0, isa)
    return matrix


def multiply(isa, x, matrix, threads=1):
    program = cpu.Program(isa, cpu.Team([(-1, -1)] * threads), len(x), len(x), 512, [], 1)
    out = zeros((len(x), matrix.layout.outputs), np.float32)
    program.multiply(x.astype(np.float32), matrix.layout, matrix.bytes, out, order=matrix.order)
    program.end_segment()
    program.replay(0, len(x))
    return out


def relative_error(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("rows", "width", "columns"), [(1, 64, 32), (7, 100, 33), (300, 576, 70)])
def test_products_are_close_to_exact_ones(isa, rows, width, columns):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(rows, width)), random.normal(size=(columns, width))
    assert relative_error(multiply(isa, x, quantized(isa, weights)), x @ weights.T) < 0.013
    for bits in OUR_BITS:
        matrix = quantized(isa, weights, bits)
        assert relative_error(multiply(isa, x, matrix), x @ matrix.floats(isa).T) < 0.01


@pytest.mark.parametrize("bits", LEAST_UNIFORM_ERROR)
def test_a_scale_for_each_group_beats_the_best_single_one(isa, bits):
    weights = np.random.default_rng(0).normal(size=(64, 640))
    error = relative_error(quantized(isa, weights, bits).floats(isa), weights)
    assert error < 0.92 * LEAST_UNIFORM_ERROR[bits]


@pytest.mark.parametrize("name", STORED)
def test_a_checkpoints_values_are_kept(isa, name):
    stored = random_stored(STORED[name], 70, 3 * STORED[name].block)
    matrix, exact = repacked(isa, stored), stored.floats()
    assert relative_error(matrix.floats(isa), exact) < 1e-6
    x = np.random.default_rng(1).normal(size=(21, exact.shape[1]))
    assert relative_error(multiply(isa, x, matrix), x @ exact.T) < 0.007


@pytest.mark.parametrize("bits", OUR_BITS)
def test_no_lane_overflows_when_weights_and_inputs_line_up(isa, bits):
    """The worst cases after rotation: all at full size, or all in one lane or pair."""
    place = np.arange(64)
    patterns = [np.ones(64), place < 1, place < 2, (place < 16) & (place % 4 < 2), (-1) ** place]
    x = np.array([sign * np.float64(p) for p in patterns for sign in (1, -1)]) @ hadamard(64)
    np.testing.assert_allclose(multiply(isa, x, quantized(isa, x, bits)), x @ x.T, 0.03, atol=1)


@pytest.mark.parametrize("name", STORED)
def test_no_lane_overflows_on_a_checkpoints_extreme_codes(isa, name):
    format = STORED[name]
    codes = np.array([[0], [(1 << format.bits) - 1]], np.uint8).repeat(256, 1)
    stored, x = random_stored(format, 2, 256, codes), np.array([[1.0], [-1.0]]).repeat(256, 1)
    assert relative_error(multiply(isa, x, repacked(isa, stored)), x @ stored.floats().T) < 1e-4


def test_a_huge_channel_leaves_other_groups_their_precision(isa):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(4, 256)), random.normal(size=(32, 256))
    x[:, 3], weights[:, :64] = 1e4, 0
    assert relative_error(multiply(isa, x, quantized(isa, weights)), x @ weights.T) < 0.013


@pytest.mark.parametrize("bits", OUR_BITS)
def test_zeros_give_zeros(isa, bits):
    assert not multiply(isa, np.zeros((2, 64)), quantized(isa, np.zeros((32, 64)), bits)).any()


@pytest.mark.parametrize("kind", [*OUR_BITS, *STORED])
def test_a_row_does_not_depend_on_its_neighbours_or_on_threads(isa, kind):
    random = np.random.default_rng(1)
    x = random.normal(size=(110, 256))
    if kind in STORED:
        matrix = repacked(isa, random_stored(STORED[kind], 200, 256))
    else:
        matrix = quantized(isa, random.normal(size=(200, 256)), kind)
    together = multiply(isa, x, matrix, threads=3)
    for rows in range(1, 18):
        assert np.array_equal(multiply(isa, x[-rows:], matrix), together[-rows:])


@pytest.mark.parametrize("sizes", [(7, 64, 64), (4, 32, 48), (4, 64, 128), (4, 32, 512)])
def test_a_format_that_the_kernels_lack_is_refused(isa, sizes):
    with pytest.raises(ValueError, match=r"no such format|whole blocks"):
        cpu.Layout(32, 256, *sizes)
