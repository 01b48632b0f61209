// How weights, their inputs and cached KV lie in memory, whatever the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace twinpool {

// Raise when the same checkpoint would give other products: it names the KV on disk.
constexpr int kWeightFormat = 1;

constexpr int pieces(int count, int size) { return (count + size - 1) / size; }

// A cell is the weights from kDepth inputs to a panel of outputs. Cells lie [panel][depth].
constexpr int kDepth = 64;
constexpr int kPanel = 32;
constexpr int kQuads = kDepth / 4;  // Four inputs, whose codes for one output share a word.
constexpr int kMostGroups = 4;      // In a cell's depth.
constexpr int kBlock = 32;          // Tokens in a block of the KV cache.
constexpr int kLine = 64;

// The part of a format that the kernels are compiled for.
struct Codes {
    int bits, group;
    bool has_table = false;

    bool operator==(const Codes&) const = default;
    constexpr int groups() const { return kDepth / group; }
    constexpr bool is_rotated() const { return group == kDepth; }
};

constexpr Codes kCodes[] = {
    {8, 64}, {6, 64}, {4, 64},                                   // Those that we quantise to.
    {6, 16}, {5, 32}, {4, 32}, {4, 32, true}, {3, 16}, {2, 16},  // Those that checkpoints have.
};

// checkpoint/quantization/format.py says what these mean. A rotated format's scales are bfloat16,
// and the others' float16.
struct Format {
    Codes codes;
    int block;  // A power of two.
    bool has_offsets, has_multipliers;
    int8_t table[16];

    constexpr int terms() const { return 1 + has_offsets; }
};

// A matrix is its cells' codes, then their multipliers, then the scales of its blocks.
struct Layout {
    // Keeps the planes of weights.h out of each other's cache sets.
    static constexpr int kPlaneGap = 83 * kLine, kMostPlanes = 4;

    Format format;
    int outputs, inputs;

    constexpr int panels() const { return pieces(outputs, kPanel); }
    constexpr int depth() const { return pieces(inputs, kDepth); }
    constexpr int blocks() const { return pieces(depth() * kDepth, format.block); }
    constexpr size_t cells() const { return size_t(panels()) * depth(); }

    // In bytes. A cell's multipliers are [group][term][output], and a block's [term][output].
    constexpr int cell_codes() const { return kDepth * kPanel * format.codes.bits / 8; }
    constexpr int cell_multipliers() const {
        return format.has_multipliers * format.codes.groups() * format.terms() * kPanel;
    }
    constexpr int block_scales() const { return format.terms() * kPanel * sizeof(uint16_t); }

    constexpr size_t multipliers_at() const {
        return cells() * cell_codes() + kMostPlanes * kPlaneGap;
    }
    constexpr size_t scales_at() const { return multipliers_at() + cells() * cell_multipliers(); }
    constexpr size_t bytes() const {
        return scales_at() + size_t(panels()) * blocks() * block_scales();
    }
};

// The inputs of one row to one cell, quantised for its format. A batch is [depth][row].
struct InputCell {
    int8_t values[kQuads][4];
    int32_t bias[kMostGroups];  // Of each run; see weights.h.
    float scales[kMostGroups];
    float sums[kMostGroups];  // What a group's offset multiplies.
};

using Half = uint16_t;  // IEEE float16

// One layer of the cache. Keys are transposed, so that a vector of scores needs no sum across
// lanes: keys are [head][block][item][kBlock] and values are [head][block][kBlock][item]. An item
// is a Half. In int8 it is a word: four values, or last of all their float scale.
struct LayerCache {
    uint8_t* keys;
    uint8_t* values;
    int blocks, dim;
    bool is_int8;

    int head_bytes() const { return is_int8 ? dim + sizeof(float) : dim * sizeof(Half); }
    size_t offset(int head, int block) const {
        return (size_t(head) * blocks + block) * kBlock * head_bytes();
    }
};

}  // namespace twinpool
