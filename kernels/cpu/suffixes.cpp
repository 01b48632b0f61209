#include "suffixes.h"

#include <algorithm>

namespace twinpool {

// Serials begin past the capacity, so that the zeros in `latest_` are stale.
TokenRing::TokenRing(uint32_t capacity)
    : capacity_(capacity),
      next_(capacity + 1),
      entries_(capacity),
      latest_(kNgrams.size() * capacity) {}

std::optional<TokenRing::Serial> TokenRing::add(uint64_t salt, std::optional<Serial> last,
                                                std::span<const int> tokens) {
    std::vector<int> text;
    Serial serial = last.value_or(0);
    for (bool more = last && holds(serial); more && std::ssize(text) < kNgrams[0];
         more = follow(serial, at(serial).before))
        text.insert(text.begin(), at(serial).token);

    const bool begins = !last;
    for (int token : tokens) {
        const auto twin = begins ? recent_twin(salt, last, text, token) : std::nullopt;
        if (last && holds(*last)) entries_[slot(*last)].after = *last - twin.value_or(next_);
        if (twin) {
            last = twin;
            text.push_back(token);
            continue;
        }
        Entry entry{salt, token, last && holds(*last) ? next_ - *last : 0, 0, {}};
        for (size_t chain = 0; chain < kNgrams.size(); chain++) {
            if (std::ssize(text) < kNgrams[chain]) continue;
            Serial& head = latest_[bucket(salt, chain, text)];
            entry.older[chain] = holds(head) ? next_ - head : 0;
            head = next_;
        }
        entries_[slot(next_)] = entry;
        last = next_++;
        text.push_back(token);
    }
    return last;
}

std::vector<TokenRing::Match> TokenRing::matches(uint64_t salt,
                                                 std::span<const int> context) const {
    std::vector<Match> found;
    for (size_t chain = 0; chain < kNgrams.size() && found.empty(); chain++) {
        if (std::ssize(context) < kNgrams[chain]) continue;
        Serial place = latest_[bucket(salt, chain, context)];
        bool more = holds(place);
        for (int visits = 0; more && visits < kMostMatches;
             visits++, more = follow(place, at(place).older[chain])) {
            const int matched = at(place).salt == salt ? match(place, context) : 0;
            if (matched >= kNgrams[chain]) found.push_back({place, matched});  // Not just its hash.
        }
    }
    return found;
}

bool TokenRing::follow(Serial& serial, uint32_t link) const {
    return link && holds(serial -= link);
}

size_t TokenRing::bucket(uint64_t salt, int chain, std::span<const int> context) const {
    uint64_t hash = salt;
    for (int token : context.last(kNgrams[chain])) {
        hash = (hash + uint32_t(token)) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 32;
    }
    return size_t(chain) * capacity_ + slot(hash);
}

// The same token after the same context, unless that is old enough to be worth writing again.
std::optional<TokenRing::Serial> TokenRing::recent_twin(uint64_t salt, std::optional<Serial> last,
                                                        std::span<const int> context,
                                                        int token) const {
    if (std::ssize(context) < kLongestMatch) return std::nullopt;
    // It most often lies just after the twin of the token before.
    for (Serial place : {*last + 1, latest_[bucket(salt, 0, context)]}) {
        const Entry& entry = at(place);
        const bool is_recent = next_ - place - 1 < capacity_ / 2;
        if (!is_recent || entry.salt != salt || entry.token != token) continue;
        if (place - entry.before == *last || match(place, context) == kLongestMatch) return place;
    }
    return std::nullopt;
}

int TokenRing::match(Serial place, std::span<const int> context) const {
    const int most = std::min<int>(kLongestMatch, context.size());
    int matched = 0;
    while (matched < most && follow(place, at(place).before) &&
           at(place).token == context[context.size() - 1 - matched])
        matched++;
    return matched;
}

}  // namespace twinpool
