"""Cascade drafting: the suffix index drafts for the draft model, and has a say in its picks.

The index knows how this target has put things before, and the model knows what makes sense here.
Where they agree, one step of the model yields many draft tokens.
"""

from .branches import Branch
from .proposer import Choices, Proposal, Proposer
from .protocol import DraftRequest

# A verifier prices a draft as if each token took a step. A cascade's may be this many times as
# long, and is taken to be worth this many times as much.
REACH = 2
_INDEX_WEIGHT = 1.25  # Against the model's 1, as fitted to the default models.
_SUREST = 0.999
_UNLISTED = 0.01  # At most, for a token outside the model's choices. Top-p may leave only one.


class Cascade(Proposer):
    """The proposer of one branch's sequence."""

    def __init__(self, request: DraftRequest, branch: Branch, suffixes: Proposer) -> None:
        self._request, self._branch, self._suffixes = request, branch, suffixes
        self._predicted: dict[int, tuple[int, float]] = {}  # A token and its chance, by position.

    def propose(self, tokens: list[int], now: float) -> Proposal:
        branch = self._branch
        wanted = REACH * len(self._request.prices.rows) - branch.drafted - 1
        count = 0 if branch.sent else max(0, wanted)  # One that was sent is only catching up.
        # One more, for the pick that follows them.
        known = self._suffixes.continuation(
            tokens[: branch.committed], branch.draft_tokens, count + 1
        )
        pairs = zip(known.tokens, known.chances, strict=True)
        self._predicted = dict(enumerate(pairs, len(tokens)))
        return Proposal(known.tokens[:count], known.chances[:count])

    def weigh(self, position: int, choices: Choices) -> Choices:
        """A product of experts, in which the index spreads its doubt evenly over all tokens."""
        if position not in self._predicted:
            return choices
        token, chance = self._predicted[position]
        weights = dict(choices)
        weight = weights.get(token, min(choices[-1][1] / 2, _UNLISTED))
        weights[token] = weight / (1 - min(chance, _SUREST)) ** _INDEX_WEIGHT
        total = sum(weights.values())
        weighed = sorted(((each, w / total) for each, w in weights.items()), key=lambda c: -c[1])
        if weighed[0][0] != choices[0][0]:
            self._branch.overruled[position] = choices[0][0]
        return weighed
