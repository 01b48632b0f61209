// Predicts a sequence's next tokens by aligning it with the texts in a TokenRing.
//
// Answers copy with edits: another name here, another number there. An exact match ends at each
// edit, and an alignment goes on through it. This is the forward algorithm of a pair hidden Markov
// model over a beam of alignments, to which the ring's exact matches are added at every token.
#pragma once

#include <unordered_map>

#include "suffixes.h"

namespace twinpool {

class Aligner {
  public:
    struct Prediction {
        int token;
        float probability;
    };

    Aligner(TokenRing& ring, uint64_t salt, std::span<const int> prompt);  // Adds it to the ring.

    // Adds the sequence's next token to the ring. Returns what was predicted in its place.
    std::optional<Prediction> append(int token);

    // What would follow `lead`: up to `most` tokens, with a joint probability of at least `least`.
    std::vector<Prediction> draft(std::span<const int> lead, int most, float least) const;

  private:
    // The guess that the next token copies the one at `place`.
    struct Alignment {
        TokenRing::Serial place;
        float weight;
        float run;  // The tokens that it has matched, less for each edit.

        float fidelity() const;  // The probability that it goes on with no edit.
    };

    struct Beam {
        std::vector<Alignment> alignments;  // Their weights are probabilities.
        std::vector<int> context;           // The latest tokens, as many as a match can have.
    };

    // What has stood in place of one token, as after a rename: a running majority vote.
    struct Substitution {
        int token;
        float margin = 0, total = 0;

        void vote(int seen, float weight);
    };

    // The token that replaces a copy of `source`, and how often.
    Prediction replacement(int source) const;
    float likelihood(const Alignment& alignment, int token) const;
    std::optional<Prediction> predict(const Beam& beam) const;
    void advance(Beam& beam, int token) const;
    void seed(Beam& beam) const;
    void learn_substitutions(int token);

    TokenRing& ring_;
    uint64_t salt_;
    std::optional<TokenRing::Serial> last_;
    Beam beam_;
    std::unordered_map<int, Substitution> substitutions_;  // By the token that was replaced.
};

}  // namespace twinpool
