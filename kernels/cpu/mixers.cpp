// A program's operations that read a sequence's cache: attention, over KV or latents, and the gated
// delta rule.
#include <algorithm>

#include "program.h"

namespace twinpool {

void Program::attend(Matrix<float> qkv, Matrix<const float> rope_cache, Heads heads, int group,
                     LayerCache cache, Scoring scoring, Matrix<float> out) {
    check(qkv), check(out), check_cache(group, cache.blocks, rope_cache);
    const Heads given{heads.queries, qkv.width == out.width ? 0 : heads.kv};
    require(cache.dim % kScratchPadding == 0, "the head size must be a multiple of 16");
    require(scoring.window >= 0 && scoring.scale >= 0 && heads.kv > 0 &&
                heads.queries % heads.kv == 0 && out.width == heads.queries * cache.dim &&
                qkv.width == (given.queries + 2 * given.kv) * cache.dim &&
                rope_cache.width <= cache.dim,
            "wrong attention shape");
    record_for_each_row([=, this](int row) {
        const auto [token, position, slice] = rows_[row];
        const Rope rope{rope_cache[slice->rope_row + position], rope_cache.width};
        kernels_.store_kv(qkv[row], rope, given, cache,
                          tables_[slice->tables[group] + position / kBlock], position % kBlock);
    });
    operations_.push_back([=, this] { attend_tiles(qkv, heads, group, cache, scoring, out); });
}

// A tile is one KV head of one slice, so a thread fetches that head's KV from memory once.
void Program::attend_tiles(Matrix<float> qkv, Heads heads, int group, const LayerCache& cache,
                           const Scoring& scoring, Matrix<float> out) {
    const int sharing = heads.queries / heads.kv, stride = shape_.padded_context();
    // With few heads and many threads, a head's queries are divided as well.
    const int parts = pieces(4 * team_.size(), heads.kv * int(slices_.size()));

    auto attend_part = [&](const Slice& slice, int first_row, int head, int part, float* scores) {
        const int count = slice.count * sharing, batches = pieces(count, kMaxQueries);
        for (int batch = part; batch < batches; batch += parts) {
            Queries queries;
            queries.count = 0, queries.head = head, queries.scoring = scoring;
            queries.blocks = &tables_[slice.tables[group]];
            for (int i = count * batch / batches; i < count * (batch + 1) / batches; i++) {
                const int row = first_row + i / sharing, own = head * sharing + i % sharing;
                queries.in[queries.count] = qkv[row] + own * cache.dim;
                queries.out[queries.count] = out[row] + own * cache.dim;
                if (scoring.sinks) queries.sinks[queries.count] = scoring.sinks[own];
                queries.position[queries.count++] =
                    scoring.is_causal ? rows_[row].position : slice.start + slice.count - 1;
            }
            kernels_.attend(queries, cache, scores, stride);
        }
    };
    const int per_slice = heads.kv * parts;
    team_.share(per_slice * int(slices_.size()), 1, [&](int tile, int, int thread) {
        const Slice& slice = slices_[tile / per_slice];
        attend_part(slice, first_row(slice), tile % per_slice / parts, tile % parts,
                    &scores_[size_t(thread) * kMaxQueries * stride]);
    });
}

void Program::attend_latent(Matrix<float> queries, Matrix<float> latents, Matrix<float> absorbed,
                            Matrix<const float> rope_cache, int group, Latent how,
                            Matrix<float> out) {
    check(queries), check(latents), check(absorbed), check(out);
    check_cache(group, how.cache.blocks, rope_cache);
    const int dim = how.cache.dim;
    require(dim % kScratchPadding == 0 && how.rank % kScratchPadding == 0 && how.heads > 0 &&
                how.rank + rope_cache.width == dim && latents.width == dim &&
                how.query_size >= rope_cache.width && queries.width == how.heads * how.query_size &&
                absorbed.width == how.heads * dim && out.width == how.heads * how.rank,
            "wrong latent shape");
    latent_scratch_.resize(size_t(shape_.rows) * dim);
    record_for_each_row([=, this](int row) {
        const auto [token, position, slice] = rows_[row];
        const Rope rope{rope_cache[slice->rope_row + position], rope_cache.width};
        kernels_.store_latent(
            {queries[row], latents[row], absorbed[row], &latent_scratch_[row * dim]}, how, rope,
            tables_[slice->tables[group] + position / kBlock], position % kBlock);
    });
    // A tile is some of a slice's queries. The more it has, the fewer times the latents are
    // fetched.
    operations_.push_back([=, this] {
        const int size =
            std::min(kMostLatentQueries, pieces(live_ * how.heads, team_.free_seats()));
        auto tiles_of = [&](const Slice& slice) { return pieces(slice.count * how.heads, size); };
        int tiles = 0;
        for (const Slice& slice : slices_) tiles += tiles_of(slice);
        team_.share(tiles, 1, [&](int tile, int, int) {
            const Slice* slice = slices_.data();
            for (; tile >= tiles_of(*slice); slice++) tile -= tiles_of(*slice);
            const int row = first_row(*slice), count = slice->count * how.heads;
            kernels_.attend_latent({absorbed[row], out[row], &tables_[slice->tables[group]],
                                    slice->start, tile * size, std::min(count, (tile + 1) * size)},
                                   how);
        });
    });
}

// A tile is one key head of one slice, since its tokens must go in order.
void Program::delta_rule(Matrix<float> inputs, int group, DeltaRule rule, Matrix<float> out) {
    check(inputs), check(out), check_cache(group, rule.blocks, {});
    auto fits = [](int size) { return size % kScratchPadding == 0 && size <= kLargestStateHead; };
    require(fits(rule.key_size) && fits(rule.value_size) && inputs.width == rule.input_width() &&
                out.width == rule.output_width(),
            "wrong delta rule shape");
    operations_.push_back([=, this] {
        team_.share(rule.heads * int(slices_.size()), 1, [&](int tile, int, int) {
            const Slice& slice = slices_[tile / rule.heads];
            const int row = first_row(slice);
            const int32_t* blocks = &tables_[slice.tables[group]];
            kernels_.delta_rule(rule, {inputs[row], out[row], blocks, slice.start, slice.count},
                                tile % rule.heads);
        });
    });
}

void Program::check_cache(int group, int blocks, Matrix<const float> rope_cache) {
    check_outside_expert();
    require(size_t(group) < shape_.blocks.size() && blocks == shape_.blocks[group],
            "wrong cache shape");
    if (rope_cache.width) rope_rows_ = std::min(rope_rows_, rope_cache.rows);
    segments_.back().reads_step = true;
}

int Program::first_row(const Slice& slice) const {
    int row = 0;
    for (const Slice* before = slices_.data(); before < &slice; before++) row += before->count;
    return row;
}

}  // namespace twinpool
