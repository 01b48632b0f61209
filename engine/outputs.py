"""From a step's logits to the tokens that each sequence gains."""

from dataclasses import dataclass, field

from ..bridge.messages.attempts import Failed, Logprob
from ..bridge.messages.base import Finish
from ..checkpoint.config import ModelConfig
from .backends.base import Outputs, Sampled
from .logits_processors import process_logits, stop_tokens
from .sampling import BadLogits, Sampler, params_at, softmax_top
from .scheduler import Work
from .sequence import Kind, Sequence
from .speculation.proposer import Choices


@dataclass
class Advance:
    """What a step added to a sequence."""

    sequence: Sequence
    drafted: int
    accepted: int = 0
    scored_from: int = 0
    scores: list[Logprob] = field(default_factory=list)  # Of prompt tokens.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    choices: list[Choices] = field(default_factory=list)  # For each token.
    finish: Finish | None = None
    failure: Failed | None = None


class OutputProcessor:
    def __init__(self, config: ModelConfig) -> None:
        self._sampler, self._end_tokens = Sampler(config.vocab_size), config.end_tokens

    def process(self, work: Work, logits: Outputs) -> Advance:
        advance = Advance(work.sequence, drafted=len(work.draft))
        try:
            logits = self._score(advance, logits)
            if len(logits):
                self._sample(advance, logits, work)
        except BadLogits:
            advance.failure = Failed(work.sequence.id, "the model's logits are not numbers")
        return advance

    def _score(self, advance: Advance, logits: Outputs) -> Outputs:
        """Use the rows that foretell known tokens, and return the others."""
        sequence = advance.sequence
        if (first := sequence.score_from) is None:
            return logits
        known = sequence.tokens[first : first + len(logits)]
        count = sequence.sampling.prompt_logprobs
        advance.scored_from = first
        advance.scores = [self._sampler.logprob(logits[i], t, count) for i, t in enumerate(known)]
        sequence.score_from = first + len(known) if len(known) == len(logits) else None
        return logits[len(known) :]

    def _sample(self, advance: Advance, logits: Outputs, work: Work) -> None:
        """Commit the target's own picks, one by one, for as long as the draft foresaw them."""
        sequence = advance.sequence
        sampling, grammar = sequence.sampling, sequence.grammar
        stops = stop_tokens(sequence, self._end_tokens)
        for row, draft_token in zip(logits, [*work.draft, None], strict=True):
            position = len(sequence.tokens)
            if position >= sequence.limit or (grammar and not grammar.is_ready(sequence.tokens)):
                break
            if grammar and grammar.allowed.error:
                advance.failure = Failed(sequence.id, grammar.allowed.error, by_grammar=True)
                return
            if isinstance(row, Sampled):
                choices = softmax_top(row.ranked)
            else:
                scores, params = process_logits(row, sequence, stops), params_at(sampling, position)
                choices = softmax_top(self._sampler.rank(scores, params))
            # A target's pick stands, and so does one that the back end has gone on from.
            if sequence.kind is Kind.DRAFT and not work.runs_ahead:
                choices = sequence.proposer.weigh(position, choices)
            token = choices[0][0]
            advance.choices.append(choices)
            sequence.computed = position
            sequence.tokens.append(token)
            advance.tokens.append(token)
            advance.accepted += token == draft_token
            if sampling.logprobs is not None:
                advance.logprobs.append(self._sampler.logprob(row, token, sampling.logprobs))
            if token in stops:
                advance.finish = "stop"
                return
            if token != draft_token:
                break
        if len(sequence.tokens) >= sequence.limit:
            advance.finish = "length"
