"""Judges answers by teacher forcing: transformers reads them, in float32, on the same checkpoint.

Texts cannot be compared, since rounding decides between tokens that are almost tied.
"""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from .checkpoints import Checkpoints
from .report import require
from .scales import Json


class Margin(NamedTuple):
    """How far rounding may move a logit. A token picked at random is over 4 below the best."""

    mean: float
    most: float


MARGINS = {
    "float32": Margin(0.002, 0.01),
    "bfloat16": Margin(0.08, 0.5),
    "int8": Margin(0.15, 1.0),
    "int6": Margin(0.4, 2.0),
    "int4": Margin(1.0, 4.0),
}

_CHUNK = 512  # Eager attention, which alone has soft-capping, holds a chunk's scores.
_MOE_QUANTILE = 0.85  # Rounding picks another expert where two are almost tied.
_ONE_AT_A_TIME = Lock()  # So that the card holds only one reference.

# Older versions know no other name for it.
warnings.filterwarnings("ignore", "`past_key_values` is deprecated")


@dataclass(frozen=True)
class Answer:
    request: Json  # With token ids as its prompt.
    tokens: list[int]
    # By position in the prompt and answer together, and then by token.
    logprobs: dict[int, dict[int, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reference:
    checkpoints: Checkpoints
    model: str
    margin: Margin

    def judge(self, answers: list[Answer]) -> str:
        """Returns the errors in words, or raises `Failed`."""
        with _ONE_AT_A_TIME:
            eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
            model = self.checkpoints.load(self.model, **eager).float()
            quantile = _MOE_QUANTILE if hasattr(model.config, "num_experts_per_tok") else 1
            read = [(_logits(model, answer), answer) for answer in answers]
            del model
            torch.cuda.empty_cache()
        shortfalls = [value for each in read for value in _shortfalls(*each)]
        errors = [value for each in read for value in _logprob_errors(*each)]
        figures, agrees = [], True
        for name, values in ("picks below the best by", shortfalls), ("logprobs off by", errors):
            if values:
                ordered = torch.tensor(values, dtype=torch.float64).sort().values
                kept = ordered[: max(1, round(quantile * len(values)))]
                agrees &= bool(kept.mean() <= self.margin.mean and kept[-1] <= self.margin.most)
                figures.append(f"{name} {ordered.mean():.2g} (at most {ordered[-1]:.2g})")
        words = f"{', '.join(figures)}; allowed {self.margin.mean:g} ({self.margin.most:g})"
        require(agrees, f"transformers disagrees: {words}")
        return words


@torch.no_grad()
def _logits(model: transformers.PreTrainedModel, answer: Answer) -> dict[int, Tensor]:
    """Those from which the token at each judged position follows."""
    prompt = answer.request["prompt"]
    tokens = torch.tensor([prompt + answer.tokens], device=model.device)[:, :-1]
    first = min([len(prompt), *answer.logprobs])
    logits, cache = {}, transformers.DynamicCache(config=model.config)
    for start in range(0, tokens.shape[1], _CHUNK):
        chunk = tokens[:, start : start + _CHUNK]
        end = start + chunk.shape[1]
        kept = min(end - start, max(1, end + 1 - first))
        rows = model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=kept).logits[0]
        logits |= dict(enumerate(rows.cpu(), end + 1 - kept))
    return logits


def _logprob_errors(logits: dict[int, Tensor], answer: Answer) -> list[float]:
    errors = []
    for position, ours in answer.logprobs.items():
        theirs = logits[position].log_softmax(-1)[list(ours)].tolist()
        errors += [abs(a - b) for a, b in zip(ours.values(), theirs, strict=True)]
    return errors


def _shortfalls(logits: dict[int, Tensor], answer: Answer) -> list[float]:
    """How far each token is below the least likely one that the request allows."""
    request, prompt = answer.request, answer.request["prompt"]
    if "response_format" in request:  # Its caller checks the text.
        return []
    shortfalls = []
    for index, token in enumerate(answer.tokens):
        scores = _processed(logits[len(prompt) + index], request, answer.tokens[:index])
        shortfalls.append((_cutoff(scores, request) - scores[token]).clamp(min=0).item())
    return shortfalls


def _processed(logits: Tensor, request: Json, output: list[int]) -> Tensor:
    """As docs/api.md defines it."""
    scores = logits.clone()
    for token, bias in request.get("logit_bias", {}).items():
        scores[token] += bias
    if penalty := request.get("repetition_penalty"):
        seen = torch.tensor([request["prompt"] + output])
        (scores,) = transformers.RepetitionPenaltyLogitsProcessor(penalty)(seen, scores[None])
    if "frequency_penalty" in request:
        for token, count in Counter(output).items():
            scores[token] -= request["presence_penalty"] + count * request["frequency_penalty"]
    if len(output) < request.get("min_tokens", 0):
        scores[request["stop_token_ids"]] = -torch.inf
    return scores


def _cutoff(scores: Tensor, request: Json) -> Tensor:
    if not (temperature := request.get("temperature")):
        return scores.max()
    top = scores.topk(request["top_k"]).values if "top_k" in request else scores
    (kept,) = transformers.TopPLogitsWarper(request["top_p"])(None, top[None] / temperature)
    return top[kept.isfinite()].min()
