// Runs every kernel of the fastest table and of the portable one on the same random data, and
// fails if they differ by more than rounding. It is built for CPUs that must be emulated.
#include <cmath>
#include <cstdio>
#include <cstring>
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

    const int width = 150, columns = 70, groups = pieces(width, kGroup);
    const int panels = pieces(columns, kPanel);
    std::vector<uint8_t> packed(matrix_bytes(panels * groups));
    kernels.pack(floats(columns * width).data(), columns, width, packed.data(), 0,
                 pieces(columns, kPanel));
    for (int rows = 1; rows <= 17; rows++) {
        std::vector<InputGroup> inputs(rows * groups);
        for (int row = 0; row < rows; row++) {
            auto x = floats(2 * width);
            if (row % 3 == 0) kernels.quantize(x.data(), width, &inputs[row], rows);
            if (row % 3 == 1) kernels.norm(x.data(), &x[width], 1e-5f, width, &inputs[row], rows);
            if (row % 3 == 2) kernels.swiglu(x.data(), width, &inputs[row], rows);
        }
        auto out = floats(rows * columns);
        kernels.multiply({packed.data(), inputs.data(), out.data(), rows, groups, columns, true}, 0,
                         panels);
        // Rounding may tip an input to the next integer, so products are compared more loosely.
        for (float value : out) results.push_back(value / 50);
    }

    const int dim = 80, tokens = 70, stride = 3 * kBlock;
    const int32_t blocks[] = {2, 0, 1};
    std::vector<Half> keys(stride * dim), values(stride * dim);
    LayerCache cache{keys.data(), values.data(), 3, dim};
    auto qkv = floats(tokens * 3 * dim);
    for (int t = 0; t < tokens; t++) {
        kernels.store_kv(&qkv[t * 3 * dim], floats(dim).data(), {1, 1}, cache, blocks[t / kBlock],
                         t % kBlock);
    }
    for (int count = 1; count <= kMaxQueries; count++) {
        std::vector<float> out(count * dim), scores(kMaxQueries * stride);
        Queries queries{.count = count, .head = 0, .blocks = blocks, .window = count % 2 * 20};
        for (int q = 0; q < count; q++) {
            queries.position[q] = 61 + q;
            queries.in[q] = &qkv[(61 + q) * 3 * dim], queries.out[q] = &out[q * dim];
        }
        kernels.attend(queries, cache, scores.data(), stride);
        results.insert(results.end(), out.begin(), out.end());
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
