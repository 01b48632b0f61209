// A model's step, recorded once as a list of operations on fixed buffers and replayed in one call.
//
// Shapes are checked as they are recorded and indices as a step begins, so the kernels trust both.
#pragma once

#include <climits>
#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "team.h"

namespace twinpool {

inline void require(bool condition, const char* complaint) {
    if (!condition) throw std::invalid_argument(complaint);
}

template <class T>
struct Matrix {
    T* data;
    int rows, width;

    T* operator[](int row) const { return data + size_t(row) * width; }
};

constexpr int kMostKvGroups = 2;

// Consecutive tokens of one sequence. The last `outputs` of them want logits.
struct Slice {
    int32_t start, count, outputs;
    int32_t rope_row;               // Of its position 0.
    int32_t tables[kMostKvGroups];  // Where the sequence's blocks begin in the step's list.
};

constexpr int kMostExperts = 1024;

struct Shape {
    int rows, outputs, context, vocabulary;
    std::vector<int> blocks;  // Of each group of layers that cache alike.

    int padded_context() const { return pieces(context, kBlock) * kBlock; }
};

// engine/models/ops.py says what these mean. The last three have a number for each expert.
struct Router {
    std::span<const float> norm;
    float epsilon;
    Matrix<const float> gate;
    bool is_sigmoid, normalises;
    int groups, top_groups;
    std::span<const float> bias, correction, scales;
};

class Program {
  public:
    Program(const Kernels& kernels, Team& team, Shape shape);

    // A table may have several consecutive rows for each token. `part` picks among those.
    void embed(Matrix<const uint16_t> table, int part, Matrix<float> out);
    void embed(Weights table, int part, Matrix<float> out);
    void norm(Matrix<float> x, std::span<const float> weight, float epsilon, Matrix<float> out);
    // Each row of `gate` begins with its numbers, and each of `up` ends with its own.
    void glu(Matrix<float> gate, Matrix<float> up, Glu how, Matrix<float> out);
    // Fills the columns of `out` from `first_column` on. An empty `order` is the inputs' own.
    // With several heads, each has an equal run of the weights' rows, and of `x` and `out`.
    void multiply(Matrix<float> x, Weights weights, std::span<const int32_t> order,
                  Matrix<float> out, int first_column, bool add, int heads);
    // These nine work in place.
    void clear(Matrix<float> x);
    void add(Matrix<float> x, Matrix<float> add_to);
    void add_bias(Matrix<float> x, std::span<const float> bias);
    void scale(Matrix<float> x, float factor);
    void sigmoid_gate(Matrix<float> x, Matrix<float> gate);
    void layer_norm(Matrix<float> x, std::span<const float> weight, std::span<const float> bias,
                    float epsilon);
    void gelu(Matrix<float> x);
    void softcap(Matrix<float> x, float cap);
    // `weights` has a row for each of a row's first heads.
    void norm_heads(Matrix<float> qkv, Matrix<const float> weights, float epsilon);
    // A layer without RoPE has an empty `rope_cache`. `qkv` may have queries alone.
    void attend(Matrix<float> qkv, Matrix<const float> rope_cache, Heads heads, int group,
                LayerCache cache, Scoring scoring, Matrix<float> out);
    void attend_latent(Matrix<float> queries, Matrix<float> latents, Matrix<float> absorbed,
                       Matrix<const float> rope_cache, int group, Latent how, Matrix<float> out);
    void delta_rule(Matrix<float> inputs, int group, DeltaRule rule, Matrix<float> out);
    // From here on, only the rows that want logits.
    void keep_outputs(Matrix<float> x);

    // Each row's experts, in rising order, and their weights. `loads` counts each expert's rows.
    void route(Matrix<float> x, const Router& router, Matrix<int32_t> topk_ids,
               Matrix<float> topk_weights, std::span<int64_t> loads);
    // What is recorded between these two is a layer's next expert. It waits for `mix`.
    void begin_expert(Matrix<float> input);
    void end_expert(Matrix<float> output);
    // Runs each of those experts on the rows that picked it, and adds up their weighted outputs.
    void mix(Matrix<float> x, Matrix<int32_t> topk_ids, Matrix<float> topk_weights,
             Matrix<float> add_to);

    // Hands the count of live rows to `callback`, which may change the buffers.
    void call(std::function<void(int)> callback);

    // Returns its number.
    int end_segment();

    // Segments [first, end) of a step. Returns the rows that are left. Allocates nothing.
    int run(std::span<const int32_t> tokens, std::span<const Slice> slices,
            std::span<const int32_t> tables, int first, int end);
    // A segment that reads neither tokens nor KV.
    void replay(int segment, int rows);

  private:
    struct Row {
        int token, position;
        const Slice* slice;
    };

    struct Segment {
        size_t first;  // Of its operations.
        bool only_outputs = false, reads_step = false;
    };

    struct RowRange {
        int first, count;
    };

    // An operation on some rows of its buffers. Its tiles are those rows, or a product's panels.
    struct Stage {
        std::function<void(RowRange rows, int first_tile, int end_tile)> work;
        int panels = 0, depth = 0;

        int tiles(RowRange rows) const { return panels && rows.count ? panels : rows.count; }
        int longest_claim(RowRange rows) const;
    };

    struct Expert {
        Matrix<float> input, output;
        std::vector<Stage> stages;
    };

    // The rows of the buffers that an expert has, and so of `picks_`.
    struct Batch {
        const Expert* expert;
        RowRange rows;
    };

    struct Pick {
        int row, place;
        const Expert* expert;
    };

    void begin(std::span<const int32_t> tokens, std::span<const Slice> slices,
               std::span<const int32_t> tables);
    void play(int first, int end);
    void attend_tiles(Matrix<float> qkv, Heads heads, int group, const LayerCache& cache,
                      const Scoring& scoring, Matrix<float> out);
    // Gives a live row's row of a table, for the next operation to be recorded.
    std::function<int(int)> table_rows(int rows, int part);
    void check(Matrix<float> buffer) const;
    // For an operation that reads the step's blocks of this group.
    void check_cache(int group, int blocks, Matrix<const float> rope_cache);
    int first_row(const Slice& slice) const;
    void check_outside_expert() const { require(!is_in_expert_, "an expert has not ended"); }
    // Fills `batches_` and `picks_` with experts from `first` on, and returns the next one.
    size_t fill_batches(std::span<const Expert> experts, size_t first, Matrix<int32_t> topk_ids,
                        int most_rows);
    void run_stage(size_t stage);
    InputCell* inputs_of(RowRange rows) { return &inputs_[size_t(rows.first) * deepest_]; }
    void record(Stage stage);
    template <class Work>
    void record_for_each_row(Work work) {
        record({[work](RowRange rows, int first, int end) {
            for (int row = first; row < end; row++) work(rows.first + row);
        }});
    }

    const Kernels& kernels_;
    Team& team_;
    const Shape shape_;
    int recorded_rows_;  // The most rows that the next recorded operation can meet.
    bool kept_outputs_ = false;
    int rope_rows_ = INT_MAX;  // Of the shortest cache.
    int deepest_ = 0;          // Of the products, in cells.
    bool is_in_expert_ = false;
    std::vector<Expert> experts_;  // Recorded since the last `mix`.
    std::vector<std::function<void()>> operations_;
    std::vector<Segment> segments_{{0}};  // The last is still being recorded.

    // The step being run.
    int live_ = 0;
    std::vector<Batch> batches_;
    std::vector<Pick> picks_;
    std::vector<Row> rows_;
    std::vector<int> outputs_;  // The rows that want logits.
    std::vector<Slice> slices_;
    std::vector<int32_t> tables_;
    std::vector<InputCell> inputs_;      // Of the products that are running.
    std::vector<float> scores_;          // [thread][kMaxQueries][padded context]
    std::vector<float> latent_scratch_;  // For each row.
};

}  // namespace twinpool
