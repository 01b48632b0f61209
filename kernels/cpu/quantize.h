// Floats become int8, a group at a time, and the small operations that feed a matrix product.
//
// A few activation channels are hundreds of times larger than the rest, and would leave the rest
// no bits. Weights and inputs are both rotated by a Hadamard matrix first, which spreads each
// channel over its group and leaves their product unchanged.
#pragma once

#include "weights.h"

namespace twinpool {
namespace {

struct alignas(64) Group {
    float at[kGroup];
};

// The group that begins at `first`, padded with zeros past the row's end.
ALWAYS_INLINE Group group_of(const float* row, int first, int width) {
    if (width - first >= kGroup) return load<Group>(row + first);
    Group group{};
    memcpy(group.at, row + first, (width - first) * sizeof(float));
    return group;
}

// Lengthens the group by sqrt(kGroup); the weights' scales take that back for both sides.
ALWAYS_INLINE Group rotated(Group group) {
    UNROLLED for (int size = 1; size < kGroup; size *= 2) {
        Group next;
        for (int i = 0; i < kGroup / 2; i++) {
            next.at[i] = group.at[2 * i] + group.at[2 * i + 1];
            next.at[i + kGroup / 2] = group.at[2 * i] - group.at[2 * i + 1];
        }
        group = next;
    }
    return group;
}

ALWAYS_INLINE float largest_size(const float* values, int count) {
    Floats best{};
    for (int i = 0; i < count; i += kLanes) {
        best = most(best, Floats(load<Words>(values + i) & 0x7fffffff));
    }
    return peak(best);
}

// The smallest scale at which each value fits a byte and each lane keeps to kLaneNorm.
ALWAYS_INLINE float smallest_scale(const Group& group) {
    using Quad = float __attribute__((vector_size(16)));
    float longest = 1e-36f;  // Never zero: we divide by the scale.
    for (int run = 0; run < kRuns; run++) {
        Quad squares{};
        for (int quad = 0; quad < kRunQuads; quad++) {
            Quad values = load<Quad>(group.at + 4 * (run * kRunQuads + quad));
            squares += values * values;
        }
        longest = most(longest, most(squares[0] + squares[1], squares[2] + squares[3]));
    }
    return most(largest_size(group.at, kGroup) / 127, sqrtf(longest) / kLaneNorm);
}

ALWAYS_INLINE void round_to_bytes(const Group& group, float scale, int8_t* bytes) {
    float inverse = 1 / scale;
    for (int i = 0; i < kGroup; i++) {
        bytes[i] = int8_t(__builtin_bit_cast(uint32_t, group.at[i] * inverse + kRounder));
    }
}

void pack(const float* weights, int rows, int width, uint8_t* matrix, int first_panel, int panels) {
    const int groups = pieces(width, kGroup);
    for (int row = 0; row < pieces(rows, kPanel) * kPanel; row++) {
        Cell cell(matrix, size_t(panels) * groups, size_t(first_panel + row / kPanel) * groups);
        for (int first = 0; first < width; first += kGroup, cell.advance()) {
            Group group{};
            if (row < rows) group = rotated(group_of(weights + size_t(row) * width, first, width));
            uint32_t scale_bits = __builtin_bit_cast(uint32_t, smallest_scale(group));
            float scale = __builtin_bit_cast(float, (scale_bits + 0xffff) & 0xffff0000);
            int8_t bytes[kGroup];
            round_to_bytes(group, scale, bytes);

            const int column = row % kPanel;
            store(cell.scales + 2 * column,
                  uint16_t(__builtin_bit_cast(uint32_t, scale / kGroup) >> 16));
            for (int quad = 0; quad < kQuads; quad++) {
                store(cell.at(quad, column),
                      load<uint32_t>(bytes + 4 * quad) ^ kWeightOffset * 0x01010101u);
            }
        }
    }
}

void quantize_group(const Group& plain, InputGroup& out) {
    Group group = rotated(plain);

    // AVX2 saturates the sum of two neighbouring products, and a stored weight can be 255.
    float pairs[kGroup / 2];
    for (int i = 0; i < kGroup / 2; i++) pairs[i] = group.at[2 * i] + group.at[2 * i + 1];
    out.scale = most(smallest_scale(group), largest_size(pairs, kGroup / 2) / 127);

    int8_t bytes[kGroup];
    round_to_bytes(group, out.scale, bytes);
    memcpy(out.values, bytes, kGroup);

    int16_t pair_sums[kGroup / 2];
    for (int i = 0; i < kGroup / 2; i++) pair_sums[i] = bytes[2 * i] + bytes[2 * i + 1];
    int32_t bias = 0;
    UNROLLED for (int run = 0; run < kRuns; run++) {
        UNROLLED for (int lane = 0; lane < 2; lane++) {
            int sum = 0;
            for (int q = 0; q < kRunQuads; q++) sum += pair_sums[2 * (run * kRunQuads + q) + lane];
            out.lane_bias[run][lane] = uint16_t(-kWeightOffset * sum);
            bias -= kWeightOffset * sum;
        }
    }
    out.bias = bias;
}

void quantize(const float* row, int width, InputGroup* out, int stride) {
    for (int first = 0; first < width; first += kGroup, out += stride) {
        quantize_group(group_of(row, first, width), *out);
    }
}

void norm(const float* row, const float* weight, float epsilon, int width, InputGroup* out,
          int stride) {
    Floats squares{};
    for (int first = 0; first < width; first += kGroup) {
        Group x = group_of(row, first, width);
        for (int i = 0; i < kGroup; i += kLanes) squares += load(x.at + i) * load(x.at + i);
    }
    float inverse = 1 / sqrtf(total(squares) / width + epsilon);
    for (int first = 0; first < width; first += kGroup, out += stride) {
        Group x = group_of(row, first, width), weights = group_of(weight, first, width);
        for (int i = 0; i < kGroup; i++) x.at[i] = x.at[i] * inverse * weights.at[i];
        quantize_group(x, *out);
    }
}

void swiglu(const float* gate_up, int width, InputGroup* out, int stride) {
    for (int first = 0; first < width; first += kGroup, out += stride) {
        Group gates = group_of(gate_up, first, width), x = group_of(gate_up + width, first, width);
        for (int i = 0; i < kGroup; i += kLanes) {
            Floats gate = load(gates.at + i);
            store(x.at + i, gate / (1 + exponential(-gate)) * load(x.at + i));
        }
        quantize_group(x, *out);
    }
}

}  // namespace
}  // namespace twinpool
