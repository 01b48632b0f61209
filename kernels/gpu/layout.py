"""How a quantised matrix lies in a GPU's memory, whatever its format. It needs no torch.

A matrix is int32 words, in sections that are each [step][output][word], so that what a program
reads in one step is contiguous. Field `f` of word `w` holds item `f * words + w`. For codes, an
item is two neighbouring inputs, one in each half of the word. So a shift and a mask unpack a pair
of weights, in the thread that gives them to the tensor cores.
"""

from dataclasses import dataclass
from math import prod

from ...checkpoint.quantization.format import WeightFormat

STEP = 128  # Inputs that a kernel unpacks at a time.
ROTATED = 64  # Inputs that a Hadamard matrix mixes.
_LINE_WORDS = 32


def low_bits(format: WeightFormat) -> int:
    """A code is one or two fields whose sizes are powers of two: 6 bits are 4 and 2."""
    return 1 << format.bits.bit_length() - 1


def scale_words(format: WeightFormat) -> int:
    """For a step, or for a block that is longer. An offset is the high half of its scale's word."""
    blocks = max(1, STEP // format.block)
    return blocks if format.has_offsets else max(1, blocks // 2)


@dataclass(frozen=True)
class Layout:
    format: WeightFormat
    outputs: int
    inputs: int

    @property
    def steps(self) -> int:
        return -(-self.inputs // STEP)

    @property
    def width(self) -> int:
        """Of its inputs once they are rotated, which takes whole groups."""
        return self.inputs + -self.inputs % ROTATED * self.format.is_rotated

    @property
    def allows_fp8(self) -> bool:
        """FP8 loses less than our 4-bit weights have. A checkpoint's own are not rounded again."""
        return self.format.is_rotated and self.format.bits == 4

    @property
    def sections(self) -> dict[str, tuple[int, ...]]:
        """Their shapes, in their order. Those that the format lacks are empty."""
        format, each = self.format, (self.steps, self.outputs)
        multipliers = format.has_multipliers * STEP // format.group // 4
        blocks = -(-self.inputs // max(STEP, format.block))
        return {
            "low": (*each, low_bits(format) * STEP // 32),
            "high": (*each, (format.bits - low_bits(format)) * STEP // 32),
            "scale multipliers": (*each, multipliers),
            "offset multipliers": (*each, multipliers * format.has_offsets),
            "scales": (blocks, self.outputs, scale_words(format)),
            "peaks": (self.outputs * self.allows_fp8,),  # A float32 that no weight exceeds.
            "order": (self.inputs * format.is_reordered,),
        }

    @property
    def words(self) -> int:
        used = sum(map(prod, self.sections.values()))
        return used + -used % _LINE_WORDS
