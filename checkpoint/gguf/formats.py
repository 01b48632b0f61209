"""The format that holds each of ggml's types of fewer than 8 bits exactly."""

from ..quantization.format import MXFP4, WeightFormat

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

GGML_FORMATS = {
    "Q4_0": WeightFormat(4, 32, 32),
    "Q4_1": WeightFormat(4, 32, 32, has_offsets=True),
    "Q5_0": WeightFormat(5, 32, 32),
    "Q5_1": WeightFormat(5, 32, 32, has_offsets=True),
    "Q2_K": WeightFormat(2, 16, 256, has_offsets=True, has_multipliers=True),
    "Q3_K": WeightFormat(3, 16, 256, has_multipliers=True),
    "Q4_K": WeightFormat(4, 32, 256, has_offsets=True, has_multipliers=True),
    "Q5_K": WeightFormat(5, 32, 256, has_offsets=True, has_multipliers=True),
    "Q6_K": WeightFormat(6, 16, 256, has_multipliers=True),
    "IQ4_NL": WeightFormat(4, 32, 32, table=_IQ4_LEVELS),
    "IQ4_XS": WeightFormat(4, 32, 256, has_multipliers=True, table=_IQ4_LEVELS),
    "MXFP4": MXFP4,
}
