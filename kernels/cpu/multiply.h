// The int8 matrix product, from one row to hundreds. Weights pass through once.
#pragma once

#include "weights.h"

namespace twinpool {
namespace {

constexpr int kCellsAhead = 2;

// Only for tiles with enough arithmetic to hide it: with fewer rows, the hardware alone is faster.
// Past the matrix's end this names the next matrix, or an address that a prefetch is free to name.
template <int Rows, int Vectors>
ALWAYS_INLINE void prefetch(const uint8_t* weights) {
    if constexpr (Rows < 3) return;
    UNROLLED for (int byte = 0; byte < Vectors * kLanes * 4; byte += kLine) {
        __builtin_prefetch(weights + byte + kCellsAhead * kRunStep);
    }
}

// Each instruction set gives one function, `dot`: the exact products of one group, for `Rows` rows
// and the `Vectors` vectors of outputs that begin at `column`.

#if defined(ISA_AVX512_VNNI)
constexpr int kTileRows = 8;
constexpr int tile_vectors(int) { return 2; }

template <int Rows, int Vectors>
ALWAYS_INLINE void dot(const Weights& weights, int column, const InputGroup* in,
                       Ints (&sums)[Rows][Vectors]) {
    UNROLLED for (int r = 0; r < Rows; r++) {
        UNROLLED for (int v = 0; v < Vectors; v++) sums[r][v] = Ints{} + in[r].bias;
    }
    UNROLLED for (int quad = 0; quad < kQuads; quad++) {
        prefetch<Rows, Vectors>(weights.at(quad, column));
        UNROLLED for (int r = 0; r < Rows; r++) {
            __m512i x = _mm512_set1_epi32(load<int32_t>(in[r].values[quad]));
            UNROLLED for (int v = 0; v < Vectors; v++) {
                __m512i w = load<__m512i>(weights.at(quad, column + v * kLanes));
                sums[r][v] = Ints(_mm512_dpbusd_epi32(__m512i(sums[r][v]), w, x));
            }
        }
    }
}

#elif defined(ISA_AVX2)
constexpr int kTileRows = 3;
constexpr int tile_vectors(int rows) { return rows < 3 ? 4 : 2; }

// Stops the compiler from regrouping integer sums, which costs it more registers than there are.
ALWAYS_INLINE void settle(auto& vector) { asm("" : "+x"(vector)); }

template <int Rows, int Vectors>
ALWAYS_INLINE void dot(const Weights& weights, int column, const InputGroup* in,
                       Ints (&sums)[Rows][Vectors]) {
    UNROLLED for (int run = 0; run < kRuns; run++) {
        __m256i lanes[Rows][Vectors];
        UNROLLED for (int r = 0; r < Rows; r++) {
            __m256i bias = _mm256_set1_epi32(load<int32_t>(in[r].lane_bias[run]));
            UNROLLED for (int v = 0; v < Vectors; v++) lanes[r][v] = bias;
        }
        UNROLLED for (int quad = run * kRunQuads; quad < (run + 1) * kRunQuads; quad++) {
            prefetch<Rows, Vectors>(weights.at(quad, column));
            __m256i w[Vectors];
            UNROLLED for (int v = 0; v < Vectors; v++) {
                w[v] = load<__m256i>(weights.at(quad, column + v * kLanes));
            }
            UNROLLED for (int r = 0; r < Rows; r++) {
                __m256i x = _mm256_set1_epi32(load<int32_t>(in[r].values[quad]));
                UNROLLED for (int v = 0; v < Vectors; v++) {
                    lanes[r][v] = _mm256_add_epi16(lanes[r][v], _mm256_maddubs_epi16(w[v], x));
                    settle(lanes[r][v]);
                }
            }
        }
        UNROLLED for (int r = 0; r < Rows; r++) {
            UNROLLED for (int v = 0; v < Vectors; v++) {
                Ints wide = Ints(_mm256_madd_epi16(lanes[r][v], _mm256_set1_epi16(1)));
                sums[r][v] = run ? sums[r][v] + wide : wide;
                settle(sums[r][v]);
            }
        }
    }
}

#elif defined(ISA_NEON_DOT)
constexpr int kTileRows = 4;
constexpr int tile_vectors(int rows) { return rows < 3 ? 8 : 4; }

template <int Rows, int Vectors>
ALWAYS_INLINE void dot(const Weights& weights, int column, const InputGroup* in,
                       Ints (&sums)[Rows][Vectors]) {
    memset(sums, 0, sizeof sums);
    UNROLLED for (int quad = 0; quad < kQuads; quad++) {
        prefetch<Rows, Vectors>(weights.at(quad, column));
        UNROLLED for (int v = 0; v < Vectors; v++) {
            uint8x16_t stored = vld1q_u8(weights.at(quad, column + v * kLanes));
            int8x16_t w = vreinterpretq_s8_u8(veorq_u8(stored, vdupq_n_u8(kWeightOffset)));
            UNROLLED for (int r = 0; r < Rows; r++) {
                int8x16_t x = load<int8x16_t>(in[r].values[quad / 4 * 4]);
                Ints& sum = sums[r][v];
                switch (quad % 4) {  // The lane must be a literal.
                    case 0: sum = vdotq_laneq_s32(sum, w, x, 0); break;
                    case 1: sum = vdotq_laneq_s32(sum, w, x, 1); break;
                    case 2: sum = vdotq_laneq_s32(sum, w, x, 2); break;
                    default: sum = vdotq_laneq_s32(sum, w, x, 3);
                }
            }
        }
    }
}

#else
constexpr int kTileRows = 2;
constexpr int tile_vectors(int) { return 2; }

// The same 16-bit lanes as AVX2, in the operations that every vector unit has.
template <int Rows, int Vectors>
ALWAYS_INLINE void dot(const Weights& weights, int column, const InputGroup* in,
                       Ints (&sums)[Rows][Vectors]) {
    using Lanes = uint16_t __attribute__((vector_size(4 * kLanes)));
    using SignedLanes = int16_t __attribute__((vector_size(4 * kLanes)));
    auto everywhere = [](const void* word) { return Lanes(Ints{} + load<int32_t>(word)); };

    memset(sums, 0, sizeof sums);
    for (int run = 0; run < kRuns; run++) {
        Lanes lanes[Rows][Vectors];
        UNROLLED for (int r = 0; r < Rows; r++) {
            UNROLLED for (int v = 0; v < Vectors; v++) lanes[r][v] =
                everywhere(in[r].lane_bias[run]);
        }
        UNROLLED for (int quad = run * kRunQuads; quad < (run + 1) * kRunQuads; quad++) {
            prefetch<Rows, Vectors>(weights.at(quad, column));
            UNROLLED for (int r = 0; r < Rows; r++) {
                Lanes x = everywhere(in[r].values[quad]);
                Lanes even = Lanes(SignedLanes(x << 8) >> 8), odd = Lanes(SignedLanes(x) >> 8);
                UNROLLED for (int v = 0; v < Vectors; v++) {
                    Lanes w = load<Lanes>(weights.at(quad, column + v * kLanes));
                    lanes[r][v] += (w & 0xff) * even + (w >> 8) * odd;
                }
            }
        }
        UNROLLED for (int r = 0; r < Rows; r++) {
            UNROLLED for (int v = 0; v < Vectors; v++) {
                sums[r][v] += (Ints(Words(lanes[r][v]) << 16) >> 16) + (Ints(lanes[r][v]) >> 16);
            }
        }
    }
}
#endif

constexpr int kBandRows = 96;  // Rows whose running totals stay in the first-level cache.

// Adds one group's share to the totals of `Rows` rows.
template <int Rows>
ALWAYS_INLINE void tile(const Weights& weights, const InputGroup* in, float (*totals)[kPanel]) {
    constexpr int kVectors = tile_vectors(Rows), kColumns = kVectors * kLanes;
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kColumns) {
        asm("" ::: "memory");  // Or the inputs are hoisted out of the loop, onto the stack.
        Ints sums[Rows][kVectors];
        dot(weights, column, in, sums);
        UNROLLED for (int v = 0; v < kVectors; v++) {
            Floats scales = load_bfloat16(weights.scales + 2 * (column + v * kLanes));
            UNROLLED for (int r = 0; r < Rows; r++) {
                float* sum = totals[r] + column + v * kLanes;
                Floats products = __builtin_convertvector(sums[r][v], Floats) * scales;
                store(sum, fused(products, splat(in[r].scale), load(sum)));
            }
        }
    }
}

// One panel's totals for a band of rows. There is a copy for each count of rows that whole tiles
// leave over, since choosing among tile shapes inside the loop slowed some counts by a third.
template <int Over = kTileRows - 1>
__attribute__((noinline)) void band(const Product& product, Weights weights, const InputGroup* in,
                                    int rows, float (*totals)[kPanel]) {
    if constexpr (Over > 0) {
        if (rows % kTileRows < Over) return band<Over - 1>(product, weights, in, rows, totals);
    }
    const int whole = rows - Over;
    for (int group = 0; group < product.groups; group++, weights.advance(), in += product.rows) {
        __builtin_prefetch(weights.scales + 2 * kCellsAhead * kScaleStep);
        for (int r = 0; r < whole; r += kTileRows) tile<kTileRows>(weights, in + r, totals + r);
        if constexpr (Over > 0) tile<Over>(weights, in + whole, totals + whole);
    }
}

void multiply(const Product& product, int first_panel, int end_panel) {
    const size_t cells = size_t(pieces(product.columns, kPanel)) * product.groups;
    alignas(kLine) float totals[kBandRows][kPanel];
    for (int panel = first_panel; panel < end_panel; panel++) {
        int columns = least(kPanel, product.columns - panel * kPanel);
        for (int first = 0; first < product.rows; first += kBandRows) {
            int rows = least(kBandRows, product.rows - first);
            memset(totals, 0, rows * sizeof totals[0]);
            Weights weights(product.weights, cells, size_t(panel) * product.groups);
            band(product, weights, product.inputs + first, rows, totals);
            for (int r = 0; r < rows; r++) {
                float* out = product.out + size_t(first + r) * product.columns + panel * kPanel;
                for (int c = 0; c < columns; c++)
                    out[c] = totals[r][c] + (product.add ? out[c] : 0);
            }
        }
    }
}

}  // namespace
}  // namespace twinpool
