"""A request in the terms of the model: tokens, limits and a grammar."""

from dataclasses import dataclass, field

from ...bridge.messages import Sampling
from ..errors import ApiError
from ..text.answer import Form
from ..text.grammars import Grammars
from ..text.prompts import Prompts
from ..text.vocabulary import Vocabulary

MAX_SEQUENCES = 1024  # Prompts times samples.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    limit: int
    echo: str | None = None
    offsets: list[int] = field(default_factory=list)  # Of its tokens in the echo, if it is scored.


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[Prompt]
    sampling: Sampling
    samples: int
    stop: list[str]
    salt: str
    priority: int
    form: Form | None = None  # Of a chat's answer. A completion is plain text.
    warning: str | None = None
    marks_drafts: bool = False  # Accepted drafts come as deltas of their own.


@dataclass(frozen=True)
class Preprocessor:
    """What a body needs to become a request. That can be slow, so any thread may do it."""

    vocabulary: Vocabulary
    prompts: Prompts
    grammars: Grammars
    context: int
    shorter: list[int] = field(default_factory=list)  # Contexts that some workers are kept to.
    defaults: dict[str, float] = field(default_factory=dict)  # For sampling.

    def check_length(self, characters: int) -> None:
        """Before tokenizing, which takes a second for each megabyte."""
        if characters > self.context * self.vocabulary.longest_token:
            raise self._too_long(f"the prompt has {characters} characters")

    def check_tokens(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary.size:
            message = f"{param} has token {highest}; the last is {self.vocabulary.size - 1}."
            raise ApiError(400, message, code="invalid_value", param=param)

    def check_sampling(self, sampling: Sampling, max_tokens: int | None, sequences: int) -> None:
        if sequences > MAX_SEQUENCES:
            message = f"The prompts times n are more than {MAX_SEQUENCES}."
            raise ApiError(400, message, code="invalid_value", param="n")
        if max_tokens is not None and sampling.min_tokens > max_tokens:
            message = "min_tokens is more than max_tokens."
            raise ApiError(400, message, code="invalid_value", param="min_tokens")
        self.check_tokens(list(sampling.logit_bias), "logit_bias")
        self.check_tokens(sampling.stop_tokens, "stop_token_ids")

    def limit(self, tokens: list[int], max_tokens: int | None) -> int:
        """The length at which this prompt's sequences end, if it can be served."""
        if not tokens:
            raise ApiError(400, "The prompt is empty.", code="invalid_value", param="prompt")
        if len(tokens) + (1 if max_tokens is None else max_tokens) > self.context:
            wanted = f" and max_tokens is {max_tokens}" if max_tokens else ""
            raise self._too_long(f"the prompt has {len(tokens)}{wanted}")
        self.check_tokens(tokens, "prompt")
        if max_tokens is None:  # As many workers as can should be able to take it.
            return next((size for size in self.shorter if size >= 2 * len(tokens)), self.context)
        return len(tokens) + max_tokens

    def _too_long(self, detail: str) -> ApiError:
        # Clients that shorten their history look for OpenAI's words as well as its code.
        message = f"This model's maximum context length is {self.context} tokens, but {detail}."
        return ApiError(400, message, code="context_length_exceeded")
