// Runs every kernel of the fastest table and of the portable one on the same random data, and
// fails if they differ by more than rounding. It is built for CPUs that must be emulated.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "kernels.h"

using namespace twinpool;

namespace twinpool::isa {
extern const Kernels portable, TUNED;
}

std::vector<float> exercise(const Kernels& kernels) {
    std::mt19937 random(1);
    auto floats = [&](size_t count) {
        std::vector<float> values(count);
        for (float& value : values) value = float(random() % 2001) / 1000 - 1;
        return values;
    };
    std::vector<float> results;

    const int columns = 70;
    for (Codes codes : kCodes) {
        const int width = codes.is_rotated() ? 150 : 256;
        const bool has_offsets = !codes.is_rotated() && !codes.has_table && codes.bits % 2 == 0;
        Format format{codes, has_offsets ? 128 : codes.group, has_offsets, has_offsets};
        for (int i = 0; i < 16; i++) format.table[i] = 16 * i - 127;
        const Layout layout{format, columns, width};
        std::vector<uint8_t> packed(layout.bytes());
        if (codes.is_rotated()) {
            kernels.quantize_weights(floats(columns * width).data(), 0, columns, layout,
                                     packed.data());
        } else {
            std::vector<uint8_t> stored(columns * width);
            std::vector<Half> scales(stored.size());
            std::vector<int8_t> multipliers(stored.size());
            for (uint8_t& code : stored) code = random() % (1 << codes.bits);
            for (Half& scale : scales) scale = 0x1800 + random() % 0x800;  // About 1/250.
            for (int8_t& multiplier : multipliers) multiplier = int(random() % 9) - 4;
            kernels.repack({stored.data(), scales.data(), multipliers.data()}, 0, columns, layout,
                           packed.data());
        }
        std::vector<float> weights(columns * width);
        for (int row = 0; row < columns; row++) {
            kernels.dequantize({layout, packed.data()}, row, &weights[row * width]);
        }
        for (int rows = 1; rows <= 25; rows++) {
            std::vector<InputCell> inputs(rows * layout.depth());
            auto x = floats(rows * width), out = floats(rows * columns), exact = out;
            for (int row = 0; row < rows; row++) {
                kernels.quantize_inputs(&x[row * width], nullptr, layout, &inputs[row], rows);
            }
            kernels.multiply(
                {{layout, packed.data()}, inputs.data(), out.data(), rows, columns, true}, 0,
                layout.panels());
            // Each table's quantiser may choose other scales, so each is held to its own weights.
            float errors = 0, squares = 0;
            for (int i = 0; i < rows * columns; i++) {
                const float* row = &x[i / columns * width];
                exact[i] +=
                    std::inner_product(row, row + width, &weights[i % columns * width], 0.f);
                errors += (out[i] - exact[i]) * (out[i] - exact[i]), squares += exact[i] * exact[i];
            }
            results.push_back(errors < 2e-4f * squares ? 0 : NAN);
        }
    }

    const int width = 150;
    std::vector<float> fed(3 * width);
    auto x = floats(2 * width);
    kernels.norm(x.data(), &x[width], 1e-5f, width, &fed[0]);
    kernels.glu(x.data(), &x[width], {1.6f, 0.07f, 1.5f, 1}, width, &fed[width]);
    std::copy_n(x.data(), width, &fed[2 * width]);
    kernels.softcap(&fed[2 * width], 0.7f, width);
    results.insert(results.end(), fed.begin(), fed.end());

    const int dim = 80, tokens = 70, stride = 3 * kBlock;
    const int32_t blocks[] = {2, 0, 1};
    for (bool is_int8 : {false, true}) {
        std::vector<uint8_t> keys(2 * stride * dim), values(keys.size());
        LayerCache cache{keys.data(), values.data(), 3, dim, is_int8};
        auto qkv = floats(tokens * 3 * dim);
        for (int t = 0; t < tokens; t++) {
            kernels.store_kv(&qkv[t * 3 * dim], {floats(dim).data(), dim - 20}, {1, 1}, cache,
                             blocks[t / kBlock], t % kBlock);
        }
        for (int count = 1; count <= kMaxQueries; count++) {
            std::vector<float> out(count * dim), scores(kMaxQueries * stride);
            const float sink = 2;
            const Scoring scoring{count % 2 * 20, 0, count % 3 * 2.f, count > 3 ? &sink : nullptr};
            Queries queries{.count = count, .head = 0, .blocks = blocks, .scoring = scoring};
            for (int q = 0; q < count; q++) {
                queries.position[q] = 61 + q, queries.sinks[q] = sink;
                queries.in[q] = &qkv[(61 + q) * 3 * dim], queries.out[q] = &out[q * dim];
            }
            kernels.attend(queries, cache, scores.data(), stride);
            results.insert(results.end(), out.begin(), out.end());
        }
    }

    const SamplingParams cases[] = {{0, 0, 1, 1}, {0.7f, 0, 1, 2}, {1, 40, 0.8f, 3}};
    for (const SamplingParams& params : cases) {
        std::vector<float> scratch(1001 + kScratchPadding);
        Choice best[4];
        kernels.rank(floats(1001).data(), 1001, params, scratch.data(), best, 4);
        for (Choice choice : best) results.push_back(choice.token + choice.score);
    }
    return results;
}

int main() {
    auto tuned = exercise(isa::TUNED), portable = exercise(isa::portable);
    for (size_t i = 0; i < tuned.size(); i++) {
        if (!(std::abs(tuned[i] - portable[i]) < 5e-4f)) {
            printf("result %zu is %g, and should be %g\n", i, tuned[i], portable[i]);
            return 1;
        }
    }
    printf("%s agrees on %zu results\n", isa::TUNED.name, tuned.size());
}
