// The latest tokens of all sequences, to look up what has followed a context before.
//
// As in an LZ77 compressor, the tokens are in a ring, and hash chains link those that came after
// the same n-gram. Sequences grow at once, so each token also links to its own neighbours.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace twinpool {

class TokenRing {
  public:
    static constexpr int kLongestMatch = 32, kMostMatches = 32;

    // Counts the tokens that were added, and wraps around.
    using Serial = uint32_t;

    struct Match {
        Serial place;  // Of a token that has followed a suffix of the context.
        int matched;   // That suffix's length.
    };

    explicit TokenRing(uint32_t capacity);  // A power of two.

    // Appends to the sequence whose last token is `last`, or begins one. Returns its new last.
    // A beginning takes little room for what the ring has already, such as a chat's earlier turns.
    std::optional<Serial> add(uint64_t salt, std::optional<Serial> last,
                              std::span<const int> tokens);

    // The latest places that follow the context's last 8 tokens, or else its last 3, or its last.
    std::vector<Match> matches(uint64_t salt, std::span<const int> context) const;

    // These two give nothing for a place that has been overwritten.
    std::optional<int> token(Serial place) const {
        return holds(place) ? std::optional(at(place).token) : std::nullopt;
    }
    // The next in its text. Of texts that share the place, in the one that came to it last.
    std::optional<Serial> after(Serial place) const {
        return holds(place) && follow(place, at(place).after) ? std::optional(place) : std::nullopt;
    }

  private:
    // A short n-gram is so common that the latest few places would hide a long match.
    static constexpr std::array<int, 3> kNgrams = {8, 3, 1};

    struct Entry {
        uint64_t salt;
        int token;
        // Distances back in the ring, or zero for none. One that leads forward wraps around.
        uint32_t before, after;
        std::array<uint32_t, kNgrams.size()> older;
    };

    bool holds(Serial serial) const { return next_ - serial - 1 < capacity_; }
    uint32_t slot(Serial serial) const { return serial & (capacity_ - 1); }
    const Entry& at(Serial serial) const { return entries_[slot(serial)]; }
    // Moves `serial` back by a link. False if that leads nowhere, or to what has been overwritten.
    bool follow(Serial& serial, uint32_t link) const;
    size_t bucket(uint64_t salt, int chain, std::span<const int> context) const;  // In `latest_`.
    std::optional<Serial> recent_twin(uint64_t salt, std::optional<Serial> last,
                                      std::span<const int> context, int token) const;
    int match(Serial place, std::span<const int> context) const;

    uint32_t capacity_;
    Serial next_;
    std::vector<Entry> entries_;
    std::vector<Serial> latest_;  // [chain][hash]
};

}  // namespace twinpool
