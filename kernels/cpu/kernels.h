// The kernels as a table of functions. isa.cpp fills one table for each instruction set.
//
// Every float sum runs in an order fixed by position alone, and integer sums are exact, so a row's
// result depends neither on its neighbours nor on how the work is divided among threads.
#pragma once

#include "format.h"

namespace twinpool {

struct Weights {
    Layout layout;
    const uint8_t* bytes;
};

// Rows of a matrix as a checkpoint quantised them. Each array is [row][...].
struct QuantizedRows {
    const uint8_t* codes;
    const Half* scales;
    const int8_t* multipliers;
};

struct Product {
    Weights weights;
    const InputCell* inputs;
    float* out;  // Its rows are `stride` apart.
    int rows, stride;
    bool add;  // To what `out` holds.
};

constexpr int kMaxQueries = 6;

struct Scoring {
    int window = 0;   // Tokens that a query sees, its own included. Zero is all.
    float scale = 0;  // Of the scores. Zero is 1 / sqrt(dim).
    float softcap = 0;
    const float* sinks = nullptr;  // For each head, a score that takes its share and has no value.
    bool is_causal = true;         // If not, a query sees all of its slice.
};

// Queries of one sequence that read the same KV head, in rising order of position.
struct Queries {
    const float* in[kMaxQueries];
    float* out[kMaxQueries];
    int position[kMaxQueries];
    int count, head;
    const int32_t* blocks;
    Scoring scoring;
    float sinks[kMaxQueries];  // If it has any.
};

// Of a row of queries, keys and values. A layer that reads another's KV has none of the last two.
struct Heads {
    int queries, kv;
};

// A position's cosines, then its sines, for the first `width` numbers of each head.
struct Rope {
    const float* angles;
    int width;
};

// One layer's latent attention. Its cache has only `values`: a latent, then one key's RoPE.
struct Latent {
    LayerCache cache;
    int heads, query_size, rank;
    bool is_interleaved;
    const float* norm;
    float epsilon, scale;
};

struct LatentRow {
    const float *queries, *latent;
    float*
        absorbed;  // [head][cache.dim]. Each has its query in the latent's space, and lacks RoPE's.
    float* scratch;  // For one latent.
};

constexpr int kMostLatentQueries = 48;

// Queries [first, end) of one slice, counting through the heads of each of its rows.
struct LatentQueries {
    const float* in;  // As `LatentRow::absorbed`.
    float* out;       // [row][head][rank]
    const int32_t* blocks;
    int start, first, end;
};

constexpr int kLargestStateHead = 256;

// One layer's gated delta net. checkpoint/caches.py says what its sizes mean.
struct DeltaRule {
    int heads, key_size, group, value_size, conv_size;
    const float* conv;            // [tap][channel]
    const float *rates, *biases;  // Of each value head's decay.
    const float* norm;
    float epsilon;
    float* cache;  // [head][block][snapshot]
    int blocks;

    int output_width() const { return heads * group * value_size; }
    int channels() const { return 2 * heads * key_size + output_width(); }
    int input_width() const { return channels() + output_width() + 2 * heads * group; }
    int row_floats() const { return 2 * (key_size + group * value_size) + pieces(group, 16) * 16; }
    size_t snapshot_floats() const {
        return size_t(group) * key_size * value_size + (conv_size - 1 + kBlock) * row_floats();
    }
};

// Of one slice.
struct DeltaRows {
    const float* in;
    float* out;
    const int32_t* blocks;
    int start, count;
};

// checkpoint/config.py says what these mean.
struct Glu {
    float slope, cubic, limit, shift;
};

struct SamplingParams {
    float temperature;  // Zero is greedy.
    int top_k;          // Zero keeps all.
    float top_p;
    uint64_t key;     // With a token's id, all that its noise depends on.
    float min_p = 0;  // Of the likeliest token's chance.
};

struct Choice {
    int token;
    double score;
};

// Scratch rows are padded to this many floats, which is a whole number of any vector.
constexpr int kScratchPadding = 16;

// Tokens [first, end) of one head of one layer, on their way into the cache or out of it.
struct KvCopy {
    uint8_t *keys, *values;  // That head's first block.
    uint8_t *portable_keys, *portable_values;
    const int* blocks;  // By position.
    int first, end, items, item_bytes;
    bool inward;
    uint8_t* scratch;  // For the keys of three blocks.
};

struct Kernels {
    const char* name;
    bool (*has_planes)();  // How this CPU wants a matrix laid out; see weights.h.

    // These two fill rows of a zeroed matrix, which suits only this table's other functions.
    void (*quantize_weights)(const float* weights, int first_row, int rows, const Layout&,
                             uint8_t* matrix);
    void (*repack)(const QuantizedRows&, int first_row, int rows, const Layout&, uint8_t* matrix);
    void (*dequantize)(const Weights&, int row, float* out);

    void (*norm)(const float* row, const float* weight, float epsilon, int width, float* out);
    void (*layer_norm)(float* row, const float* weight, const float* bias, float epsilon,
                       int width);
    void (*gelu)(float* row, int width);
    void (*glu)(const float* gate, const float* up, const Glu&, int width, float* out);
    void (*sigmoid_gate)(float* row, const float* gate, int gates, int width);
    void (*softcap)(float* row, float cap, int width);
    // For each expert, the sum of row * norm * that expert's row of `gate`.
    void (*router_logits)(const float* row, const float* norm, const float* gate, int width,
                          int experts, float* out);

    // Fills InputCells that lie `stride` apart. With an `order`, input i is row[order[i]].
    void (*quantize_inputs)(const float* row, const int32_t* order, const Layout&, InputCell* out,
                            int stride);
    void (*multiply)(const Product&, int first_panel, int end_panel);

    // Rotates a row's queries in place, and caches its rotated keys and its values.
    void (*store_kv)(float* qkv, Rope, Heads, const LayerCache&, int block, int slot);

    // `scores` has kMaxQueries rows of `stride` floats, a whole number of blocks.
    void (*attend)(const Queries&, const LayerCache&, float* scores, int stride);

    // Completes a row's absorbed queries, and caches its latent.
    void (*store_latent)(const LatentRow&, const Latent&, Rope, int block, int slot);
    void (*attend_latent)(const LatentQueries&, const Latent&);

    void (*delta_rule)(const DeltaRule&, const DeltaRows&, int key_head);

    // The `count` best tokens by logit plus noise, best first; returns how many there are.
    int (*rank)(const float* logits, int vocabulary, const SamplingParams&, float* scratch,
                Choice* best, int count);

    void (*copy_kv)(const KvCopy&);
};

// The tables that this CPU can run, fastest first, ending with a null.
const Kernels* const* usable_kernels();

}  // namespace twinpool
