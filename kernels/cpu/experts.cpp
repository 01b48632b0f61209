// A program's operations for a mixture of experts. Rows are grouped by expert, so each expert's
// weights are read once in a step, and not at all if no row picked it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace twinpool {
namespace {

// The sum of a * b * c, in an order that a compiler can vectorise without changing it.
float triple_dot(const float* a, const float* b, const float* c, int width) {
    constexpr int kSums = 16;
    float sums[kSums] = {};
    int i = 0;
    for (; i + kSums <= width; i += kSums) {
        for (int j = 0; j < kSums; j++) sums[j] += a[i + j] * b[i + j] * c[i + j];
    }
    for (; i < width; i++) sums[0] += a[i] * b[i] * c[i];
    return std::accumulate(sums, sums + kSums, 0.0f);
}

void pick_experts(const Router& router, const float* x, int top_k, int32_t* ids, float* weights) {
    const int experts = router.gate.rows, width = router.gate.width;
    const float squares = std::inner_product(x, x + width, x, 0.0f);
    const float inverse = 1 / std::sqrt(squares / width + router.epsilon);
    float scores[kMostExperts], ranks[kMostExperts];  // With a softmax, a score is still a logit.
    int order[kMostExperts];
    for (int e = 0; e < experts; e++) {
        float score = inverse * triple_dot(x, router.norm.data(), router.gate[e], width);
        score += router.bias[e];
        scores[e] = router.is_sigmoid ? 1 / (1 + std::exp(-score)) : score;
        ranks[e] = scores[e] + router.correction[e];
        if (std::isnan(ranks[e])) scores[e] = ranks[e] = 0;  // Sorting needs an order.
        order[e] = e;
    }
    std::partial_sort(order, order + top_k, order + experts, [&](int a, int b) {
        return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b);
    });
    const float top = scores[order[0]];
    auto weight = [&](int e) { return router.is_sigmoid ? scores[e] : std::exp(scores[e] - top); };
    std::sort(order, order + top_k);
    const int summed = router.normalises ? top_k : router.is_sigmoid ? 0 : experts;
    float total = summed ? 0 : 1;
    for (int i = 0; i < summed; i++) total += weight(order[i]);
    for (int i = 0; i < top_k; i++) {
        ids[i] = order[i];
        weights[i] = weight(order[i]) / std::max(total, 1e-20f) * router.scales[order[i]];
    }
}

}  // namespace

void Program::route(Matrix<float> x, const Router& router, Matrix<int32_t> topk_ids,
                    Matrix<float> topk_weights, std::span<int64_t> loads) {
    const size_t experts = router.gate.rows;
    const int top_k = topk_ids.width;
    check(x), check(topk_weights);
    require(router.norm.size() == size_t(x.width) && router.gate.width == x.width && 0 < top_k &&
                size_t(top_k) <= experts && experts <= kMostExperts &&
                topk_ids.rows >= recorded_rows_ && topk_weights.width == top_k &&
                loads.size() == experts && router.bias.size() == experts &&
                router.correction.size() == experts && router.scales.size() == experts,
            "wrong gate shape");
    record_for_each_row([=](int row) {
        pick_experts(router, x[row], top_k, topk_ids[row], topk_weights[row]);
    });
    operations_.push_back([=, this] {
        for (int i = 0; i < live_ * top_k; i++) loads[topk_ids.data[i]]++;
    });
}

void Program::gather(Matrix<float> x, Matrix<int32_t> topk_ids, int expert, Matrix<float> out) {
    check(x), check(out);
    require(!gathered_top_k_ && topk_ids.rows >= recorded_rows_ && topk_ids.width > 0 &&
                out.width == x.width,
            "wrong topk_ids shape");
    gathered_top_k_ = topk_ids.width;
    operations_.push_back([=, this] {
        gathered_.clear();
        for (int row = 0; row < live_; row++) {
            const int32_t* ids = topk_ids[row];
            const int place = int(std::find(ids, ids + topk_ids.width, expert) - ids);
            if (place < topk_ids.width) gathered_.push_back({row, place});
        }
        live_before_gather_ = live_, live_ = int(gathered_.size());
    });
    record_for_each_row([=, this](int i) { std::copy_n(x[gathered_[i].row], x.width, out[i]); });
}

void Program::scatter(Matrix<float> output, Matrix<float> topk_weights, Matrix<float> add_to) {
    check(output), check(topk_weights), check(add_to);
    require(
        gathered_top_k_ && topk_weights.width == gathered_top_k_ && output.width == add_to.width,
        "wrong topk_weights shape");
    gathered_top_k_ = 0;
    record_for_each_row([=, this](int i) {
        const auto [row, place] = gathered_[i];
        const float share = topk_weights[row][place];
        for (int j = 0; j < output.width; j++) add_to[row][j] += share * output[i][j];
    });
    operations_.push_back([this] { live_ = live_before_gather_; });
}

}  // namespace twinpool
