// How int8 weights, their inputs and cached KV lie in memory, whatever the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace twinpool {

// Raise when the layout of weights or their quantisation changes: it names the packed files on
// disk.
constexpr int kWeightFormat = 1;

constexpr int kGroup = 64;  // Inputs that are rotated together and share a scale.
constexpr int kPanel = 32;  // Outputs whose weights lie together.
constexpr int kBlock = 32;  // Tokens in a block of the KV cache.
constexpr int kQuads = kGroup / 4;

// AVX2 multiplies bytes into 16-bit lanes, and widening a lane costs as much as filling it. So a
// lane sums a run of four quads, two products from each, before it is widened. Scales are chosen
// so that those eight values have a length of at most kLaneNorm, in weights and inputs alike; by
// Cauchy-Schwarz their sum then fits, rounding included: (179.5 + sqrt(8) / 2)^2 < 2^15.
constexpr int kRunQuads = 4;
constexpr int kRuns = kQuads / kRunQuads;
constexpr float kLaneNorm = 179.5f;

// x86 wants one operand unsigned, so weights are stored plus this offset.
constexpr int kWeightOffset = 128;

// A cell is the weights from one group of inputs to one panel of outputs: kRuns runs, then a
// bfloat16 scale for each output. Cells are numbered [panel][group]; weights.h places them.
using Run = uint8_t[kRunQuads][kPanel][4];
constexpr int kLine = 64;
constexpr int kCellBytes = kRuns * sizeof(Run) + kPanel * sizeof(uint16_t);
constexpr int kPlaneGap = 83 * kLine;

constexpr size_t matrix_bytes(size_t cells) { return cells * kCellBytes + kRuns * kPlaneGap; }

// One group of one row. A batch is [group][row].
struct InputGroup {
    int8_t values[kQuads][4];
    // What cancels kWeightOffset: for each 16-bit lane (modulo 2^16), and for the whole group.
    uint16_t lane_bias[kRuns][2];
    int32_t bias;
    float scale;
};

using Half = uint16_t;  // IEEE float16

// One layer of the cache. Keys are transposed, so that a vector of scores needs no sum across
// lanes: keys are [head][block][dim][kBlock] and values are [head][block][kBlock][dim].
struct LayerCache {
    Half* keys;
    Half* values;
    int blocks, dim;

    size_t offset(int head, int block) const {
        return (size_t(head) * blocks + block) * kBlock * dim;
    }
};

constexpr int pieces(int count, int size) { return (count + size - 1) / size; }

}  // namespace twinpool
