#include "aligner.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace twinpool {
namespace {

// The figures were fitted to SmolLM2-1.7B's code, SQL, JSON, mail and chat. None is delicate.
constexpr size_t kBeamWidth = 16;
constexpr float kLongestRun = 64;
constexpr float kRunAfterEdit = 0.3f;
// An edit's weight, by its kind. Replacing or inserting must also hit upon the token that came.
constexpr float kReplace = 0.06f, kInsert = 0.03f, kDelete = 0.1f;
constexpr int kLongestDeletion = 6;
// The weights of "this text is new", beside alignments that went on, exact matches, and both.
constexpr float kNewAfterToken = 0.001f, kNewBesideMatches = 4, kNew = 0.02f;
// The votes that a substitution needs to be believed by half, and the run that gives half a vote.
constexpr float kHalfBelief = 0.25f, kHalfVote = 4;
constexpr float kLeastVote = 0.02f;

float match_weight(float matched) { return matched * matched * std::sqrt(matched); }

void normalize(auto& alignments, float others) {
    for (const auto& alignment : alignments) others += alignment.weight;
    for (auto& alignment : alignments) alignment.weight /= others;
}

}  // namespace

float Aligner::Alignment::fidelity() const { return run / (run + 0.5f); }

void Aligner::Substitution::vote(int seen, float weight) {
    total += weight;
    margin += seen == token ? weight : -weight;
    if (margin < 0) token = seen, margin = -margin;
}

Aligner::Aligner(TokenRing& ring, uint64_t salt, std::span<const int> prompt)
    : ring_(ring), salt_(salt), last_(ring.add(salt, std::nullopt, prompt)) {
    const auto context = prompt.last(std::min<size_t>(prompt.size(), TokenRing::kLongestMatch));
    beam_.context.assign(context.begin(), context.end());
    seed(beam_);
}

std::optional<Aligner::Prediction> Aligner::append(int token) {
    const auto predicted = predict(beam_);
    last_ = ring_.add(salt_, last_, {&token, 1});
    Beam next = beam_;
    advance(next, token);
    learn_substitutions(token);
    beam_ = std::move(next);
    return predicted;
}

std::vector<Aligner::Prediction> Aligner::draft(std::span<const int> lead, int most,
                                                float least) const {
    Beam beam = beam_;
    for (int token : lead) advance(beam, token);
    std::vector<Prediction> draft;
    for (float survival = 1; std::ssize(draft) < most; advance(beam, draft.back().token)) {
        const auto next = predict(beam);
        if (!next || (survival *= next->probability) < least) break;
        draft.push_back(*next);
    }
    return draft;
}

Aligner::Prediction Aligner::replacement(int source) const {
    const auto found = substitutions_.find(source);
    if (found == substitutions_.end() || found->second.token == source) return {source, 0};
    const auto [token, margin, total] = found->second;
    return {token, margin / (total + kHalfBelief)};
}

// That `token` is what this alignment copies, as it is or substituted.
float Aligner::likelihood(const Alignment& alignment, int token) const {
    const auto source = ring_.token(alignment.place);
    if (!source) return 0;
    const auto [other, share] = replacement(*source);
    return alignment.fidelity() * (token == *source ? 1 - share : token == other ? share : 0);
}

std::optional<Aligner::Prediction> Aligner::predict(const Beam& beam) const {
    std::array<Prediction, 2 * kBeamWidth> votes;
    auto end = votes.begin();
    auto vote = [&](int token, float probability) {
        auto own = std::ranges::find(votes.begin(), end, token, &Prediction::token);
        if (own == end) *end++ = {token, 0};
        own->probability += probability;
    };
    for (const Alignment& alignment : beam.alignments) {
        const auto source = ring_.token(alignment.place);
        if (!source) continue;
        const auto [other, share] = replacement(*source);
        const float copied = alignment.weight * alignment.fidelity();
        vote(*source, copied * (1 - share));
        vote(other, copied * share);
    }
    if (end == votes.begin()) return std::nullopt;
    return *std::ranges::max_element(votes.begin(), end, {}, &Prediction::probability);
}

void Aligner::advance(Beam& beam, int token) const {
    std::vector<Alignment> moved;
    moved.reserve(3 * kBeamWidth + TokenRing::kMostMatches);
    auto go_past = [&](TokenRing::Serial place, float weight, float run) {
        if (const auto next = ring_.after(place)) moved.push_back({*next, weight, run});
    };
    for (const Alignment& alignment : beam.alignments) {
        const auto [place, weight, run] = alignment;
        if (const float copied = likelihood(alignment, token)) {
            go_past(place, weight * copied, std::min(run + 1, kLongestRun));
            continue;
        }
        const float edited = weight * (1 - alignment.fidelity()), rest = run * kRunAfterEdit;
        go_past(place, edited * kReplace, rest);
        moved.push_back({place, edited * kInsert, rest});
        auto later = ring_.after(place);
        for (int deleted = 1; later && deleted <= kLongestDeletion; deleted++) {
            if (ring_.token(*later) == token) {
                go_past(*later, edited * kDelete, rest);
                break;
            }
            later = ring_.after(*later);
        }
    }
    normalize(moved, kNewAfterToken);
    beam.alignments = std::move(moved);
    if (beam.context.size() == TokenRing::kLongestMatch) beam.context.erase(beam.context.begin());
    beam.context.push_back(token);
    seed(beam);
}

// Adds the exact matches of the beam's context, which together weigh as much as its alignments.
void Aligner::seed(Beam& beam) const {
    auto& all = beam.alignments;
    const size_t carried = all.size();
    for (const auto [place, matched] : ring_.matches(salt_, beam.context)) {
        all.push_back({place, match_weight(matched), float(matched)});
    }
    std::span seeds = std::span(all).subspan(carried);
    normalize(seeds, kNewBesideMatches);

    std::ranges::sort(all, {}, &Alignment::place);
    for (size_t i = 1; i < all.size(); i++) {
        if (all[i].place != all[i - 1].place) continue;
        all[i].weight += std::exchange(all[i - 1].weight, 0);
        all[i].run = std::max(all[i].run, all[i - 1].run);
    }
    std::erase_if(all, [](const Alignment& alignment) { return alignment.weight == 0; });
    if (all.size() > kBeamWidth) {
        std::ranges::nth_element(all, all.begin() + kBeamWidth, std::greater(), &Alignment::weight);
        all.resize(kBeamWidth);
    }
    normalize(all, kNew);
}

// Each alignment votes that its token became `token`, by how likely it is in hindsight.
void Aligner::learn_substitutions(int token) {
    std::vector<Alignment> hindsight = beam_.alignments;
    for (Alignment& alignment : hindsight) {
        const float copied = likelihood(alignment, token);
        alignment.weight *= copied ? copied : (1 - alignment.fidelity()) * kReplace;
    }
    normalize(hindsight, kNewAfterToken);
    for (const auto [place, weight, run] : hindsight) {
        const auto source = ring_.token(place);
        const float vote = weight * run / (run + kHalfVote);
        if (!source || vote < kLeastVote) continue;
        if (*source != token || substitutions_.contains(token)) {
            substitutions_.try_emplace(*source, Substitution{token})
                .first->second.vote(token, vote);
        }
    }
}

}  // namespace twinpool
