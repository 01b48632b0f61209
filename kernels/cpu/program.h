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
    int32_t rope_row;            // Of its position 0.
    int32_t tables[kMostKvGroups];  // Where the sequence's blocks begin in the step's list.
};

constexpr int kMostExperts = 1024;

struct Shape {
    int rows, outputs, context, vocabulary;
    std::vector<int> blocks;  // Of each group of layers that cache alike.
};

// engine/models/ops.py says what these mean. The last three have a number for each expert.
struct Router {
    std::span<const float> norm;
    float epsilon;
    Matrix<const float> gate;
    bool is_sigmoid, normalises;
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
    void multiply(Matrix<float> x, Weights weights, std::span<const int32_t> order,
                  Matrix<float> out, int first_column, bool add);
    // These six work in place.
    void clear(Matrix<float> x);
    void add(Matrix<float> x, Matrix<float> add_to);
    void add_bias(Matrix<float> x, std::span<const float> bias);
    void scale(Matrix<float> x, float factor);
    void softcap(Matrix<float> x, float cap);
    // `weights` has a row for each of a row's first heads.
    void norm_heads(Matrix<float> qkv, Matrix<const float> weights, float epsilon);
    // A layer without RoPE has an empty `rope_cache`. `qkv` may have queries alone.
    void attend(Matrix<float> qkv, Matrix<const float> rope_cache, Heads heads, int group,
                LayerCache cache, Scoring scoring, Matrix<float> out);
    // From here on, only the rows that want logits.
    void keep_outputs(Matrix<float> x);

    // Each row's experts, in rising order, and their weights. `loads` counts each expert's rows.
    void route(Matrix<float> x, const Router& router, Matrix<int32_t> topk_ids,
               Matrix<float> topk_weights, std::span<int64_t> loads);
    // From here to the next `scatter`, only the rows that picked this expert.
    void gather(Matrix<float> x, Matrix<int32_t> topk_ids, int expert, Matrix<float> out);
    void scatter(Matrix<float> output, Matrix<float> topk_weights, Matrix<float> add_to);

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

    struct Pick {
        int row, place;
    };

    void begin(std::span<const int32_t> tokens, std::span<const Slice> slices,
               std::span<const int32_t> tables);
    void play(int first, int end);
    void attend_tiles(Matrix<float> qkv, Heads heads, int group, const LayerCache& cache,
                      const Scoring& scoring, Matrix<float> out);
    // Gives a live row's row of a table, for the next operation to be recorded.
    std::function<int(int)> table_rows(int rows, int part);
    void check(Matrix<float> buffer) const;
    template <class Work>
    void record_for_each_row(Work work) {
        operations_.push_back([this, work] {
            team_.share(live_, 8, [&](int first, int end, int) {
                for (int row = first; row < end; row++) work(row);
            });
        });
    }

    const Kernels& kernels_;
    Team& team_;
    const Shape shape_;
    int recorded_rows_;  // The most rows that the next recorded operation can meet.
    bool kept_outputs_ = false;
    int rope_rows_ = INT_MAX;  // Of the shortest cache.
    int gathered_top_k_ = 0;  // For each row, while an expert is being recorded.
    std::vector<std::function<void()>> operations_;
    std::vector<Segment> segments_{{0}};  // The last is still being recorded.

    // The step being run.
    int live_ = 0, live_before_gather_ = 0;
    std::vector<Pick> gathered_;
    std::vector<Row> rows_;
    std::vector<int> outputs_;  // The rows that want logits.
    std::vector<Slice> slices_;
    std::vector<int32_t> tables_;
    std::vector<InputCell> inputs_;  // Of the product that is running.
    std::vector<float> scores_;      // [thread][kMaxQueries][padded context]
};

}  // namespace twinpool
