// The small operations that feed a matrix product, and the rounding of its inputs to int8.
#pragma once

#include "rotation.h"

namespace twinpool {
namespace {

void norm(const float* row, const float* weight, float epsilon, int width, float* out) {
    Floats squares{};
    for (int first = 0; first < width; first += kDepth) {
        const Span x(row, first, width);
        for (int i = 0; i < kDepth; i += kLanes) squares += load(x.at + i) * load(x.at + i);
    }
    float inverse = 1 / sqrtf(total(squares) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = row[i] * inverse * weight[i];
}

void layer_norm(float* row, const float* weight, const float* bias, float epsilon, int width) {
    Floats sums{};
    for (int first = 0; first < width; first += kDepth) {
        const Span x(row, first, width);
        for (int i = 0; i < kDepth; i += kLanes) sums += load(x.at + i);
    }
    const float mean = total(sums) / width;
    for (int i = 0; i < width; i++) row[i] -= mean;
    norm(row, weight, epsilon, width, row);
    for (int i = 0; i < width; i++) row[i] += bias[i];
}

// erfc is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
void gelu(float* row, int width) {
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    for (int first = 0; first < width; first += kDepth) {
        Span span(row, first, width);
        for (int i = 0; i < kDepth; i += kLanes) {
            const Floats x = load(span.at + i), size = most(x, -x);
            const Floats t = 1 / fused(size, splat(0.3275911f * float(M_SQRT1_2)), splat(1));
            Floats series = splat(1.061405429f);
            UNROLLED for (float term : kTerms) series = fused(series, t, splat(term));
            const Floats tail = 0.5f * series * t * exponential(-0.5f * x * x);
            store(span.at + i, most(x, Floats{}) - size * tail);
        }
        span.write(row, first, width);
    }
}

void glu(const float* gate_row, const float* up_row, const Glu& how, int width, float* out) {
    const Floats limit = splat(how.limit);
    for (int first = 0; first < width; first += kDepth) {
        Span gates(gate_row, first, width), x(up_row, first, width);
        for (int i = 0; i < kDepth; i += kLanes) {
            const Floats gate = least(limit, load(gates.at + i));
            const Floats up = most(-limit, least(limit, load(x.at + i))) + how.shift;
            const Floats steepness = how.slope + how.cubic * gate * gate;
            store(x.at + i, gate / (1 + exponential(-gate * steepness)) * up);
        }
        x.write(out, first, width);
    }
}

// `gate` has a number for each of the row's, or one for all.
void sigmoid_gate(float* row, const float* gate, int gates, int width) {
    for (int first = 0; first < width; first += kDepth) {
        Span x(row, first, width);
        const Span own(gate, gates > 1 ? first : 0, gates);
        for (int i = 0; i < kDepth; i += kLanes) {
            const Floats logit = gates > 1 ? load(own.at + i) : splat(*gate);
            store(x.at + i, load(x.at + i) / (1 + exponential(-logit)));
        }
        x.write(row, first, width);
    }
}

void softcap(float* row, float cap, int width) {
    for (int first = 0; first < width; first += kDepth) {
        Span x(row, first, width);
        for (int i = 0; i < kDepth; i += kLanes) store(x.at + i, capped(load(x.at + i), cap));
        x.write(row, first, width);
    }
}

template <Codes C>
ALWAYS_INLINE float input_scale(const Span& span, int group) {
    if constexpr (!C.is_rotated()) return largest_size(span.at + group * C.group, C.group) / 127;
    if constexpr (C.bits < 8) return smallest_scale(span);
    // AVX2 saturates the sum of two neighbouring products, and a code can be 255.
    float pairs[kDepth / 2];
    for (int i = 0; i < kDepth / 2; i++) pairs[i] = span.at[2 * i] + span.at[2 * i + 1];
    return most(smallest_scale(span), largest_size(pairs, kDepth / 2) / 127);
}

template <Codes C>
ALWAYS_INLINE void quantize_span(const Span& span, const float* scales, InputCell& out) {
    int8_t bytes[kDepth];
    UNROLLED for (int group = 0; group < kGroups<C>; group++) {
        out.scales[group] = scales[group];
        round_to_bytes(span.at + group * C.group, C.group, scales[group], bytes + group * C.group);
    }
    memcpy(out.values, bytes, kDepth);

    int16_t pair_sums[kDepth / 2];
    for (int i = 0; i < kDepth / 2; i++) pair_sums[i] = bytes[2 * i] + bytes[2 * i + 1];
    UNROLLED for (int run = 0; run < kQuads / kRunQuads<C>; run++) {
        int lanes[2] = {};
        for (int quad = run * kRunQuads<C>; quad < (run + 1) * kRunQuads<C>; quad++) {
            lanes[0] += pair_sums[2 * quad], lanes[1] += pair_sums[2 * quad + 1];
        }
        const uint32_t low = -middle(C) * lanes[0], high = -middle(C) * lanes[1];
        out.bias[run] = kNarrowLanes ? (low & 0xffff) | high << 16 : low + high;
        // Only these have offsets, and a run is then a group.
        if constexpr (!C.is_rotated()) out.sums[run] = scales[run] * (lanes[0] + lanes[1]);
    }
}

// A span is rotated, scaled and rounded. Each waits for the one before, so spans go in batches.
void quantize_inputs(const float* row, const int32_t* order, const Layout& layout, InputCell* out,
                     int stride) {
    constexpr int kSpans = 8;
    with_codes(layout.format.codes, [&]<Codes C>() {
        for (int cell = 0; cell < layout.depth(); cell += kSpans) {
            const int count = least(kSpans, layout.depth() - cell);
            Span spans[kSpans];
            float scales[kSpans][kGroups<C>];
            ROLLED for (int s = 0; s < count; s++) {
                const int first = (cell + s) * kDepth;
                spans[s].read(row, first, layout.inputs);
                for (int i = 0; order && i < least(kDepth, layout.inputs - first); i++) {
                    spans[s].at[i] = row[order[first + i]];
                }
                if (C.is_rotated()) rotate(spans[s]);
            }
            ROLLED for (int s = 0; s < count; s++) {
                UNROLLED for (int group = 0; group < kGroups<C>; group++) {
                    scales[s][group] = input_scale<C>(spans[s], group);
                }
            }
            ROLLED for (int s = 0; s < count; s++) {
                quantize_span<C>(spans[s], scales[s], out[size_t(cell + s) * stride]);
            }
        }
    });
}

// Sums run in 16 lanes, so that every instruction set gives the same bits.
void router_logits(const float* row, const float* norm, const float* gate, int width, int experts,
                   float* out) {
    constexpr int kSums = 16;
    for (int expert = 0; expert < experts; expert++, gate += width) {
        Floats lanes[kSums / kLanes] = {};
        int i = 0;
        for (; i + kSums <= width; i += kSums) {
            __builtin_prefetch(gate + width + i);
            UNROLLED for (int v = 0; v < kSums / kLanes; v++) {
                const int at = i + v * kLanes;
                lanes[v] += load(row + at) * load(norm + at) * load(gate + at);
            }
        }
        float sums[kSums], sum = 0;
        memcpy(sums, lanes, sizeof sums);
        for (; i < width; i++) sums[0] += row[i] * norm[i] * gate[i];
        for (float each : sums) sum += each;
        out[expert] = sum;
    }
}

}  // namespace
}  // namespace twinpool
