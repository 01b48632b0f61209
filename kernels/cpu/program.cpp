#include "program.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace twinpool {
namespace {

// The most that a thread claims at once, in cells times rows: about a quarter of a
// millisecond. Fewer than kFreeRows rows take as long as that many, because memory sets the pace.
constexpr int kClaim = 10'000, kFreeRows = 4;

}  // namespace

Program::Program(const Kernels& kernels, Team& team, Shape shape)
    : kernels_(kernels), team_(team), shape_(shape), recorded_rows_(shape.rows) {
    require(std::min({shape.rows, shape.outputs, shape.context, shape.vocabulary}) > 0,
            "a program needs rows, outputs, context and a vocabulary");
    require(shape.blocks.size() <= kMostKvGroups, "too many kinds of layer");
    rows_.reserve(shape.rows);
    outputs_.reserve(shape.rows);
    slices_.reserve(shape.rows);
    batches_.reserve(shape.rows);
    picks_.reserve(2 * shape.rows);  // With those of an expert that turns out not to fit.
    tables_.resize(shape.blocks.size() * shape.rows * pieces(shape.context, kBlock));
    scores_.resize(size_t(team.size()) * kMaxQueries * shape.padded_context());
}

void Program::check(Matrix<float> buffer) const {
    require(buffer.rows >= recorded_rows_, "a buffer has too few rows");
}

int Program::Stage::longest_claim(RowRange rows) const {
    return panels ? kClaim / (depth * std::max(rows.count, kFreeRows)) : 8;
}

void Program::record(Stage stage) {
    if (is_in_expert_) return experts_.back().stages.push_back(stage);
    operations_.push_back([this, stage] {
        const RowRange rows{0, live_};
        team_.share(stage.tiles(rows), stage.longest_claim(rows),
                    [&](int first, int end, int) { stage.work(rows, first, end); });
    });
}

std::function<int(int)> Program::table_rows(int rows, int part) {
    const int parts = rows / shape_.vocabulary;
    require(0 <= part && part < parts, "wrong embedding shape");
    segments_.back().reads_step = true;
    return [=, this, kept = kept_outputs_](int row) {
        return rows_[kept ? outputs_[row] : row].token * parts + part;
    };
}

void Program::embed(Matrix<const uint16_t> table, int part, Matrix<float> out) {
    check(out);
    require(table.width == out.width, "wrong embedding shape");
    record_for_each_row([=, place = table_rows(table.rows, part)](int row) {
        const uint16_t* bfloat16 = table[place(row)];
        for (int i = 0; i < out.width; i++) {
            out[row][i] = std::bit_cast<float>(uint32_t(bfloat16[i]) << 16);
        }
    });
}

void Program::embed(Weights table, int part, Matrix<float> out) {
    check(out);
    require(table.layout.inputs == out.width, "wrong embedding shape");
    record_for_each_row([=, this, place = table_rows(table.layout.outputs, part)](int row) {
        kernels_.dequantize(table, place(row), out[row]);
    });
}

void Program::norm(Matrix<float> x, std::span<const float> weight, float epsilon,
                   Matrix<float> out) {
    check(x), check(out);
    require(weight.size() == size_t(x.width) && out.width == x.width, "wrong weight shape");
    record_for_each_row(
        [=, this](int row) { kernels_.norm(x[row], weight.data(), epsilon, x.width, out[row]); });
}

void Program::glu(Matrix<float> gate, Matrix<float> up, Glu how, Matrix<float> out) {
    check(gate), check(up), check(out);
    require(std::min(gate.width, up.width) >= out.width, "wrong gate shape");
    record_for_each_row([=, this](int row) {
        kernels_.glu(gate[row], up[row] + up.width - out.width, how, out.width, out[row]);
    });
}

void Program::multiply(Matrix<float> x, Weights weights, std::span<const int32_t> order,
                       Matrix<float> out, int first_column, bool add, int heads) {
    const Layout& layout = weights.layout;
    check(x), check(out);
    require(heads == 1 || (heads > 1 && layout.outputs % (heads * kPanel) == 0),
            "a head needs whole panels");
    const int in_apart = x.width / heads, out_apart = out.width / heads;
    const int panels = layout.panels() / heads, depth = layout.depth();
    require(layout.inputs <= in_apart && 0 <= first_column &&
                layout.outputs / heads <= out_apart - first_column,
            "wrong weight shape");
    require(
        order.empty() || (order.size() == size_t(layout.inputs) &&
                          std::ranges::all_of(order, [&](uint32_t i) { return i < order.size(); })),
        "wrong order of inputs");
    deepest_ = std::max(deepest_, heads * depth);
    inputs_.resize(size_t(shape_.rows) * deepest_);
    const int32_t* reordered = order.empty() ? nullptr : order.data();
    auto inputs = [=, this](RowRange rows, int head) {
        return inputs_of(rows) + size_t(head) * depth * rows.count;
    };
    record({[=, this](RowRange rows, int first, int end) {
        for (int i = first; i < end; i++) {
            for (int head = 0; head < heads; head++) {
                kernels_.quantize_inputs(x[rows.first + i] + head * in_apart, reordered, layout,
                                         inputs(rows, head) + i, rows.count);
            }
        }
    }});
    auto multiply_panels = [=, this](RowRange rows, int first, int end) {
        for (int head = first / panels; head * panels < end; head++) {
            float* corner = out[rows.first] + first_column + head * (out_apart - panels * kPanel);
            const Product product{weights, inputs(rows, head), corner, rows.count, out.width, add};
            kernels_.multiply(product, std::max(first, head * panels),
                              std::min(end, (head + 1) * panels));
        }
    };
    record({multiply_panels, layout.panels(), depth});
}

void Program::clear(Matrix<float> x) {
    check(x);
    record_for_each_row([=](int row) { std::fill_n(x[row], x.width, 0.0f); });
}

void Program::add(Matrix<float> x, Matrix<float> add_to) {
    check(x), check(add_to);
    require(x.width == add_to.width, "wrong shape of rows");
    record_for_each_row([=](int row) {
        for (int i = 0; i < x.width; i++) add_to[row][i] += x[row][i];
    });
}

void Program::add_bias(Matrix<float> x, std::span<const float> bias) {
    check(x);
    require(bias.size() == size_t(x.width), "wrong bias shape");
    record_for_each_row([=](int row) {
        for (int i = 0; i < x.width; i++) x[row][i] += bias[i];
    });
}

void Program::scale(Matrix<float> x, float factor) {
    check(x);
    record_for_each_row([=](int row) {
        for (int i = 0; i < x.width; i++) x[row][i] *= factor;
    });
}

void Program::sigmoid_gate(Matrix<float> x, Matrix<float> gate) {
    check(x), check(gate);
    require(gate.width == x.width || gate.width == 1, "wrong gate shape");
    record_for_each_row(
        [=, this](int row) { kernels_.sigmoid_gate(x[row], gate[row], gate.width, x.width); });
}

void Program::layer_norm(Matrix<float> x, std::span<const float> weight,
                         std::span<const float> bias, float epsilon) {
    check(x);
    require(weight.size() == size_t(x.width) && bias.size() == weight.size(), "wrong weight shape");
    record_for_each_row([=, this](int row) {
        kernels_.layer_norm(x[row], weight.data(), bias.data(), epsilon, x.width);
    });
}

void Program::gelu(Matrix<float> x) {
    check(x);
    record_for_each_row([=, this](int row) { kernels_.gelu(x[row], x.width); });
}

void Program::softcap(Matrix<float> x, float cap) {
    check(x);
    record_for_each_row([=, this](int row) { kernels_.softcap(x[row], cap, x.width); });
}

void Program::norm_heads(Matrix<float> qkv, Matrix<const float> weights, float epsilon) {
    check(qkv);
    const int dim = weights.width;
    require(weights.rows * dim <= qkv.width, "wrong weight shape");
    record_for_each_row([=](int row) {
        for (int head = 0; head < weights.rows; head++) {
            float *x = qkv[row] + head * dim, squares = 0;
            for (int i = 0; i < dim; i++) squares += x[i] * x[i];
            const float scale = 1 / std::sqrt(squares / dim + epsilon);
            for (int i = 0; i < dim; i++) x[i] *= scale * weights[head][i];
        }
    });
}

void Program::keep_outputs(Matrix<float> x) {
    check(x), check_outside_expert();
    recorded_rows_ = std::min(shape_.rows, shape_.outputs);
    kept_outputs_ = segments_.back().reads_step = true;
    operations_.push_back([=, this] {
        live_ = 0;
        for (int row : outputs_) memmove(x[live_++], x[row], x.width * sizeof(float));
    });
}

void Program::call(std::function<void(int)> callback) {
    check_outside_expert();
    operations_.push_back([=, this] {
        if (live_) callback(live_);
    });
}

int Program::end_segment() {
    require(experts_.empty(), "a segment cannot end before its experts are mixed");
    segments_.push_back({operations_.size(), kept_outputs_});
    return int(segments_.size()) - 2;
}

void Program::begin(std::span<const int32_t> tokens, std::span<const Slice> slices,
                    std::span<const int32_t> tables) {
    require(tokens.size() <= size_t(shape_.rows), "the step has too many rows");
    require(slices.size() <= tokens.size(), "a slice does not match the tokens");
    require(tables.size() <= tables_.size(), "the step has too many blocks");
    std::ranges::copy(tables, tables_.begin());
    slices_.assign(slices.begin(), slices.end());
    rows_.clear(), outputs_.clear();
    for (const Slice& slice : slices_) {
        const int start = slice.start, count = slice.count;
        require(count > 0 && size_t(count) <= tokens.size() - rows_.size() && 0 <= slice.outputs &&
                    slice.outputs <= count,
                "a slice does not match the tokens");
        require(0 <= start && start <= shape_.context - count && 0 <= slice.rope_row &&
                    slice.rope_row <= rope_rows_ - start - count,
                "a slice is outside the context");
        for (size_t group = 0; group < shape_.blocks.size(); group++) {
            const int first = slice.tables[group], blocks = pieces(start + count, kBlock);
            require(first >= 0 && size_t(first) + blocks <= tables.size(),
                    "a slice has too few blocks");
            auto is_cached = [&](int block) { return 0 <= block && block < shape_.blocks[group]; };
            require(std::ranges::all_of(tables.subspan(first, blocks), is_cached),
                    "a block is outside the cache");
        }
        for (int i = 0; i < count; i++) {
            int token = tokens[rows_.size()];
            require(0 <= token && token < shape_.vocabulary, "a token is outside the vocabulary");
            if (i >= count - slice.outputs) outputs_.push_back(int(rows_.size()));
            rows_.push_back({token, start + i, &slice});
        }
    }
    require(rows_.size() == tokens.size(), "a slice does not match the tokens");
    require(outputs_.size() <= size_t(shape_.outputs), "the step has too many outputs");
}

int Program::run(std::span<const int32_t> tokens, std::span<const Slice> slices,
                 std::span<const int32_t> tables, int first, int end) {
    require(0 <= first && first < end && size_t(end) < segments_.size(), "no such segments");
    begin(tokens, slices, tables);
    live_ = int(segments_[first].only_outputs ? outputs_.size() : rows_.size());
    play(first, end);
    return live_;
}

void Program::replay(int segment, int rows) {
    require(
        0 <= segment && size_t(segment) + 1 < segments_.size() && !segments_[segment].reads_step,
        "no such segment");
    require(0 <= rows && rows <= (segments_[segment].only_outputs ? recorded_rows_ : shape_.rows),
            "the step has too many rows");
    live_ = rows;
    play(segment, segment + 1);
}

void Program::play(int first, int end) {
    if (live_ == 0) return;
    team_.lead();
    for (size_t i = segments_[first].first; i < segments_[end].first; i++) operations_[i]();
}

}  // namespace twinpool
