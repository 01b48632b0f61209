"""A request in the terms of the model: tokens, limits and a grammar."""

from dataclasses import dataclass, field

from ...bridge.messages import Sampling
from ..errors import ApiError, invalid_value
from ..text.answer import AnswerFormat
from ..text.grammars import GrammarBuilder
from ..text.prompts import PromptEncoder
from ..text.vocabulary import Vocabulary

MAX_SEQUENCES = 1024  # Prompts times samples.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    limit: int  # The length, prompt included, at which its sequences end.
    echo: str | None = None
    offsets: list[int] = field(default_factory=list)  # In the echo, if logprobs are wanted.


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[Prompt]
    sampling: Sampling
    samples: int  # Of each prompt.
    stop: list[str]
    salt: str
    priority: int
    answer_format: AnswerFormat | None = None  # A completion has none: it is plain text.
    warning: str | None = None
    marks_drafts: bool = False  # Accepted drafts come as deltas of their own.


@dataclass(frozen=True)
class Preprocessor:
    """Tokenizes and checks a request. That can be slow, so it is safe to use from any thread."""

    vocabulary: Vocabulary
    prompts: PromptEncoder
    grammars: GrammarBuilder
    context: int
    worker_contexts: list[int] = field(default_factory=list)  # In ascending order.
    defaults: dict[str, float] = field(default_factory=dict)  # The model's sampling parameters.

    def check_length(self, characters: int) -> None:
        """Before tokenizing, which takes a second for each megabyte."""
        if characters > self.context * self.vocabulary.longest_token:
            raise self._too_long(f"the prompt has {characters} characters")

    def check_tokens(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary.size:
            message = f"{param} has token {highest}; the last is {self.vocabulary.size - 1}."
            raise invalid_value(param, message)

    def check_sampling(self, sampling: Sampling, max_tokens: int | None, sequences: int) -> None:
        if sequences > MAX_SEQUENCES:
            raise invalid_value("n", f"The prompts times n are more than {MAX_SEQUENCES}.")
        if max_tokens is not None and sampling.min_tokens > max_tokens:
            raise invalid_value("min_tokens", "min_tokens is more than max_tokens.")
        self.check_tokens(list(sampling.logit_bias), "logit_bias")
        self.check_tokens(sampling.stop_tokens, "stop_token_ids")

    def limit(self, tokens: list[int], max_tokens: int | None) -> int:
        """The length at which this prompt's sequences end, if it can be served."""
        if not tokens:
            raise invalid_value("prompt", "The prompt is empty.")
        if len(tokens) + (1 if max_tokens is None else max_tokens) > self.context:
            wanted = f" and max_tokens is {max_tokens}" if max_tokens else ""
            raise self._too_long(f"the prompt has {len(tokens)}{wanted}")
        self.check_tokens(tokens, "prompt")
        if max_tokens is not None:
            return len(tokens) + max_tokens
        # The shortest context with room for an answer, so that the most workers can take it.
        return next((n for n in self.worker_contexts if n >= 2 * len(tokens)), self.context)

    def _too_long(self, detail: str) -> ApiError:
        # Clients that shorten their history look for OpenAI's words as well as its code.
        message = f"This model's maximum context length is {self.context} tokens, but {detail}."
        return ApiError(400, message, code="context_length_exceeded")
