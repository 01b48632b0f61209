"""What a request does to the logits before a pick. It depends on the sequence's tokens alone."""

from collections.abc import Set

import numpy as np

from .backends.base import Logits
from .sequence import Sequence


def stop_tokens(sequence: Sequence, end_tokens: Set[int]) -> Set[int]:
    sampling = sequence.sampling
    if sequence.grammar:  # Nothing can follow its end, whatever `ignore_eos` says.
        return {*sequence.grammar.end_tokens, *sampling.stop_tokens}
    return {*(() if sampling.ignore_eos else end_tokens), *sampling.stop_tokens}


def needs_processing(sequence: Sequence) -> bool:
    """Once false, it stays so."""
    sampling = sequence.sampling
    return bool(
        sampling.logit_bias
        or sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or len(sequence.tokens) - sequence.prompt_length < sampling.min_tokens
        or sequence.grammar
    )


def process_logits(logits: Logits, sequence: Sequence, stops: Set[int]) -> Logits:
    if not needs_processing(sequence):
        return logits
    sampling, tokens, start = sequence.sampling, sequence.tokens, sequence.prompt_length
    logits = logits.copy()
    if bias := sampling.logit_bias:
        logits[list(bias)] += np.fromiter(bias.values(), np.float32)
    if (repetition := sampling.repetition_penalty) != 1:
        seen = np.array(tokens)
        plain = logits[seen]
        logits[seen] = np.where(plain > 0, plain / repetition, plain * repetition)
    if (sampling.presence_penalty or sampling.frequency_penalty) and len(tokens) > start:
        written, counts = np.unique(tokens[start:], return_counts=True)
        logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sequence.grammar:
        np.putmask(logits, sequence.grammar.allowed.forbidden, -np.inf)
    if len(tokens) - start < sampling.min_tokens:
        ends = [token for token in stops if token < len(logits)]
        kept = logits[ends]
        logits[ends] = -np.inf
        if logits.max() == -np.inf:  # The grammar is complete.
            logits[ends] = kept
    return logits
