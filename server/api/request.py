"""A request in the terms of the model: tokens, limits and a grammar."""

from dataclasses import dataclass, field, replace
from typing import Self

from ...bridge.messages.attempts import Sampling
from ..errors import ApiError, invalid_value
from ..text.answer import AnswerFormat
from ..text.grammars import GrammarBuilder
from ..text.prompts import PromptEncoder
from ..text.vocabulary import Vocabulary
from .fields import GenerationBody
from .history.store import ItemStore

MAX_SEQUENCES = 1024  # Prompts times samples.
MAX_CHARACTERS = 2_000_000  # Of a text that need not fit the context.
MAX_PROMPT_LOGPROBS = 1_000_000  # In one reply, which holds some 65 bytes for each.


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
    answer_format: AnswerFormat | None  # A completion has none: it is plain text.
    warnings: list[str]
    hidden_tokens: frozenset[int]  # They add no text.
    includes_stop: bool  # The stop string or token is part of the text.
    marks_drafts: bool  # Accepted drafts come as deltas of their own.
    has_prompt_logprobs: bool


@dataclass(frozen=True)
class Preprocessor:
    """Tokenizes and checks a request. That can be slow, so it is safe to use from any thread."""

    vocabulary: Vocabulary
    prompts: PromptEncoder
    grammars: GrammarBuilder
    context: int
    worker_contexts: list[int] = field(default_factory=list)  # In ascending order.
    defaults: dict[str, float] = field(default_factory=dict)  # The model's sampling parameters.
    clamps_max_tokens: bool = False  # An answer that might not fit is shortened, not refused.
    store: ItemStore = field(default_factory=ItemStore)

    def for_long_text(self) -> Self:
        """For a text that is only counted, or will be truncated, and so need not fit."""
        allowed = MAX_CHARACTERS // self.vocabulary.longest_token + 1
        return replace(self, context=max(self.context, allowed))

    def check_length(self, characters: int) -> None:
        """Before tokenizing, which takes a second for each megabyte."""
        if characters > self.context * self.vocabulary.longest_token:
            raise self._too_long(f"the prompt has {characters} characters")

    def check_tokens(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary.size:
            name = self.vocabulary.tokenizer.id_to_token(highest)  # A tokenizer may know more.
            token, last = f"{highest} ({name!r})" if name else highest, self.vocabulary.size - 1
            raise invalid_value(param, f"{param} has token {token}; the model's last is {last}.")

    def check_sampling(self, sampling: Sampling, max_tokens: int | None, sequences: int) -> None:
        if sequences > MAX_SEQUENCES:
            raise invalid_value("n", f"The prompts times n are more than {MAX_SEQUENCES}.")
        if max_tokens is not None and 0 <= max_tokens < sampling.min_tokens:
            raise invalid_value("min_tokens", "min_tokens is more than max_tokens.")
        self.check_tokens(list(sampling.logit_bias), "logit_bias")
        self.check_tokens(sampling.stop_tokens, "stop_token_ids")

    def fit(self, tokens: list[int], max_tokens: int | None, keep: int | None) -> Prompt:
        """The prompt, or its last `keep` tokens, and where its sequences end."""
        if max_tokens is not None and not 0 <= max_tokens < self.context:
            max_tokens = None
        room = 1 if max_tokens is None else max_tokens
        if keep:
            tokens = tokens[-(keep if keep > 0 else self.context - room) :]
        if not tokens:
            raise invalid_value("prompt", "The prompt is empty.")
        if self.clamps_max_tokens and max_tokens and len(tokens) < self.context:
            max_tokens = room = min(max_tokens, self.context - len(tokens))
        if len(tokens) + room > self.context:
            wanted = f" and max_tokens is {max_tokens}" if max_tokens else ""
            raise self._too_long(f"the prompt has {len(tokens)}{wanted}")
        self.check_tokens(tokens, "prompt")
        if max_tokens is not None:
            return Prompt(tokens, len(tokens) + max_tokens)
        # The shortest context with room for an answer, so that the most workers can take it.
        contexts = (each for each in self.worker_contexts if each >= 2 * len(tokens))
        return Prompt(tokens, next(contexts, self.context))

    def request(
        self,
        body: GenerationBody,
        prompts: list[Prompt],
        sampling: Sampling,
        warnings: list[str],
        answer_format: AnswerFormat | None = None,
    ) -> GenerationRequest:
        if body.prompt_logprobs is not None:
            count = sum(len(each.tokens) for each in prompts) * body.n * (body.prompt_logprobs + 1)
            if count > MAX_PROMPT_LOGPROBS:
                message = f"The reply would have more than {MAX_PROMPT_LOGPROBS} prompt logprobs."
                raise invalid_value("prompt_logprobs", message)
        # A special token is text where the parser or a stop string looks for it.
        sought = "\n".join([*body.stop, *(answer_format.markers if answer_format else ())])
        specials = self.vocabulary.special_tokens if body.skip_special_tokens else {}
        return GenerationRequest(
            prompts,
            sampling,
            samples=body.n,
            stop=body.stop,
            salt=body.cache_salt,
            priority=body.priority,
            answer_format=answer_format,
            warnings=warnings,
            hidden_tokens=frozenset(id for name, id in specials.items() if name not in sought),
            includes_stop=body.include_stop_str_in_output,
            marks_drafts=bool(answer_format) and body.stream_options.include_drafts,
            has_prompt_logprobs=body.prompt_logprobs is not None and not body.stream,
        )

    def _too_long(self, detail: str) -> ApiError:
        # Clients that shorten their history look for OpenAI's words as well as its code.
        message = f"This model's maximum context length is {self.context} tokens, but {detail}."
        return ApiError(400, message, code="context_length_exceeded")
