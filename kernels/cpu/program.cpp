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

int padded_context(const Shape& shape) { return pieces(shape.context, kBlock) * kBlock; }

}  // namespace

Program::Program(const Kernels& kernels, Team& team, Shape shape)
    : kernels_(kernels), team_(team), shape_(shape), recorded_rows_(shape.rows) {
    require(std::min({shape.rows, shape.outputs, shape.context, shape.blocks}) > 0,
            "a program needs rows, outputs, context and blocks");
    rows_.reserve(shape.rows);
    slices_.reserve(shape.rows);
    gathered_.reserve(shape.rows);
    tables_.resize(size_t(shape.rows) * pieces(shape.context, kBlock));
    scores_.resize(size_t(team.size()) * kMaxQueries * padded_context(shape));
}

void Program::check(Matrix<float> buffer) const {
    require(buffer.rows >= recorded_rows_, "a buffer has too few rows");
}

void Program::embed(Matrix<const uint16_t> table, Matrix<float> out) {
    check(out);
    require(table.rows >= shape_.vocabulary && table.width == out.width, "wrong embedding shape");
    segments_.back().reads_step = true;
    record_for_each_row([=, this](int row) {
        const uint16_t* bfloat16 = table[rows_[row].token];
        for (int i = 0; i < out.width; i++) {
            out[row][i] = std::bit_cast<float>(uint32_t(bfloat16[i]) << 16);
        }
    });
}

void Program::embed(Weights table, Matrix<float> out) {
    check(out);
    require(table.layout.outputs >= shape_.vocabulary && table.layout.inputs == out.width,
            "wrong embedding shape");
    segments_.back().reads_step = true;
    record_for_each_row(
        [=, this](int row) { kernels_.dequantize(table, rows_[row].token, out[row]); });
}

void Program::norm(Matrix<float> x, std::span<const float> weight, float epsilon,
                   Matrix<float> out) {
    check(x), check(out);
    require(weight.size() == size_t(x.width) && out.width == x.width, "wrong weight shape");
    record_for_each_row(
        [=, this](int row) { kernels_.norm(x[row], weight.data(), epsilon, x.width, out[row]); });
}

void Program::swiglu(Matrix<float> gate_up, Matrix<float> out) {
    check(gate_up), check(out);
    require(gate_up.width == 2 * out.width, "wrong gate shape");
    record_for_each_row([=, this](int row) { kernels_.swiglu(gate_up[row], out.width, out[row]); });
}

void Program::multiply(Matrix<float> x, Weights weights, std::span<const int32_t> order,
                       Matrix<float> out, int first_column, bool add) {
    const Layout& layout = weights.layout;
    check(x), check(out);
    require(
        layout.inputs == x.width && 0 <= first_column && layout.outputs <= out.width - first_column,
        "wrong weight shape");
    require(
        order.empty() || (order.size() == size_t(x.width) &&
                          std::ranges::all_of(order, [&](uint32_t i) { return i < order.size(); })),
        "wrong order of inputs");
    inputs_.resize(std::max(inputs_.size(), size_t(recorded_rows_) * layout.depth()));
    const int32_t* reordered = order.empty() ? nullptr : order.data();
    record_for_each_row([=, this](int row) {
        kernels_.quantize_inputs(x[row], reordered, layout, &inputs_[row], live_);
    });
    operations_.push_back([=, this] {
        if (live_ == 0) return;
        Product product{weights, inputs_.data(), out.data + first_column, live_, out.width, add};
        team_.share(layout.panels(), kClaim / (layout.depth() * std::max(live_, kFreeRows)),
                    [&](int first, int end, int) { kernels_.multiply(product, first, end); });
    });
}

void Program::add(Matrix<float> x, std::span<const float> bias) {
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

void Program::norm_heads(Matrix<float> qkv, Heads heads, Matrix<const float> weights,
                         float epsilon) {
    check(qkv);
    const int dim = weights.width;
    require(weights.rows == 2 && heads.queries > 0 && heads.kv > 0 &&
                qkv.width == (heads.queries + 2 * heads.kv) * dim,
            "wrong weight shape");
    record_for_each_row([=](int row) {
        for (int head = 0; head < heads.queries + heads.kv; head++) {
            float *x = qkv[row] + head * dim, squares = 0;
            for (int i = 0; i < dim; i++) squares += x[i] * x[i];
            const float scale = 1 / std::sqrt(squares / dim + epsilon),
                        *weight = weights[head >= heads.queries];
            for (int i = 0; i < dim; i++) x[i] *= scale * weight[i];
        }
    });
}

void Program::attend(Matrix<float> qkv, Matrix<const float> rope_cache, Heads heads,
                     LayerCache cache, int window, float scale, Matrix<float> out) {
    check(qkv), check(out);
    require(cache.dim % kScratchPadding == 0, "the head size must be a multiple of 16");
    require(window >= 0 && heads.kv > 0 && heads.queries % heads.kv == 0 &&
                cache.blocks == shape_.blocks &&
                qkv.width == (heads.queries + 2 * heads.kv) * cache.dim &&
                out.width == heads.queries * cache.dim && scale >= 0 &&
                (!rope_cache.data ||
                 (rope_cache.rows >= shape_.context && rope_cache.width == cache.dim)),
            "wrong attention shape");
    segments_.back().reads_step = true;
    record_for_each_row([=, this](int row) {
        auto [token, position, blocks, output] = rows_[row];
        kernels_.store_kv(qkv[row], rope_cache.data ? rope_cache[position] : nullptr, heads, cache,
                          blocks[position / kBlock], position % kBlock);
    });
    operations_.push_back([=, this] { attend_tiles(qkv, heads, cache, window, scale, out); });
}

// A tile is one KV head of one slice, so a thread fetches that head's KV from memory once.
void Program::attend_tiles(Matrix<float> qkv, Heads heads, const LayerCache& cache, int window,
                           float scale, Matrix<float> out) {
    const int sharing = heads.queries / heads.kv, stride = padded_context(shape_);
    // With few heads and many threads, a head's queries are divided as well.
    const int parts = pieces(4 * team_.size(), heads.kv * int(slices_.size()));

    auto attend_part = [&](const Slice& slice, int first_row, int head, int part, float* scores) {
        const int count = slice.count * sharing, batches = pieces(count, kMaxQueries);
        for (int batch = part; batch < batches; batch += parts) {
            Queries queries;
            queries.count = 0, queries.head = head, queries.blocks = &tables_[slice.table];
            queries.window = window, queries.scale = scale;
            for (int i = count * batch / batches; i < count * (batch + 1) / batches; i++) {
                int row = first_row + i / sharing;
                int column = (head * sharing + i % sharing) * cache.dim;
                queries.in[queries.count] = qkv[row] + column;
                queries.out[queries.count] = out[row] + column;
                queries.position[queries.count++] = rows_[row].position;
            }
            kernels_.attend(queries, cache, scores, stride);
        }
    };
    const int per_slice = heads.kv * parts;
    team_.share(per_slice * int(slices_.size()), 1, [&](int tile, int, int thread) {
        int first_row = 0;
        for (int i = 0; i < tile / per_slice; i++) first_row += slices_[i].count;
        attend_part(slices_[tile / per_slice], first_row, tile % per_slice / parts, tile % parts,
                    &scores_[size_t(thread) * kMaxQueries * stride]);
    });
}

void Program::keep_outputs(Matrix<float> x) {
    check(x);
    recorded_rows_ = std::min(shape_.rows, shape_.outputs);
    kept_outputs_ = segments_.back().reads_step = true;
    operations_.push_back([=, this] {
        live_ = 0;
        for (int row = 0; row < int(rows_.size()); row++) {
            if (rows_[row].output) memmove(x[live_++], x[row], x.width * sizeof(float));
        }
    });
}

void Program::end_segment() {
    require(!gathered_top_k_, "a segment cannot end within an expert");
    segments_.push_back({operations_.size(), kept_outputs_});
}

int Program::begin(std::span<const int32_t> tokens, std::span<const Slice> slices,
                   std::span<const int32_t> tables) {
    require(tokens.size() <= size_t(shape_.rows), "the step has too many rows");
    require(tables.size() <= tables_.size(), "the step has too many blocks");
    require(std::all_of(tables.begin(), tables.end(),
                        [&](int b) { return 0 <= b && b < shape_.blocks; }),
            "a block is outside the cache");
    std::copy(tables.begin(), tables.end(), tables_.begin());
    rows_.clear(), slices_.clear();
    int outputs = 0;
    for (const Slice& slice : slices) {
        auto [start, count, wanted, table] = slice;
        require(count > 0 && size_t(count) <= tokens.size() - rows_.size() && 0 <= wanted &&
                    wanted <= count,
                "a slice does not match the tokens");
        require(0 <= start && start <= shape_.context - count, "a slice is outside the context");
        require(table >= 0 && size_t(table) + pieces(start + count, kBlock) <= tables.size(),
                "a slice has too few blocks");
        for (int i = 0; i < count; i++) {
            int token = tokens[rows_.size()];
            require(0 <= token && token < shape_.vocabulary, "a token is outside the vocabulary");
            rows_.push_back({token, start + i, &tables_[table], i >= count - wanted});
        }
        slices_.push_back(slice);
        outputs += wanted;
    }
    require(rows_.size() == tokens.size(), "a slice does not match the tokens");
    require(outputs <= shape_.outputs, "the step has too many outputs");
    return outputs;
}

int Program::run(std::span<const int32_t> tokens, std::span<const Slice> slices,
                 std::span<const int32_t> tables, int first, int end) {
    require(0 <= first && first < end && size_t(end) < segments_.size(), "no such segments");
    const int outputs = begin(tokens, slices, tables);
    live_ = segments_[first].only_outputs ? outputs : int(rows_.size());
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
