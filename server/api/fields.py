"""What the routes' bodies share. A parameter that we would have to ignore is refused instead."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ...bridge.messages.attempts import Sampling
from ...bridge.messages.base import MAX_LOGPROBS
from ..errors import ApiError
from ..text.vocabulary import Vocabulary

Json = dict[str, Any]

MAX_FIELDS = 128
MAX_SAMPLES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096

# Fields that only describe a request or hint at how to serve it. They are safe to ignore.
_IGNORED = frozenset(
    {
        *("store", "metadata", "client_metadata", "user", "safety_identifier", "include"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "service_tier"),
        *("prediction", "verbosity", "max_tool_calls", "truncation"),
        *("request_id", "guided_decoding_backend", "guided_whitespace_pattern"),  # vLLM's.
        *("cache_prompt", "id_slot", "timings_per_token", "return_progress"),  # llama.cpp's.
        *("n_keep", "repeat_last_n"),
        "keep_alive",  # Ollama's.
    }
)
# Values that are the same as leaving a parameter out. Most of these parameters are unsupported.
_NO_OPS: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none",),
    "web_search_options": ({},),
    "stop": ("",),
    "background": (False,),
    **dict.fromkeys(("use_beam_search", "return_token_ids"), (False,)),
    **dict.fromkeys(("spaces_between_special_tokens", "include_reasoning"), (True,)),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
}


class Nested(BaseModel):
    """Clients hand our replies back with fields of their own added, so those are ignored here."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {name: value for name, value in fields.items() if value is not None}


class Body(Nested):
    model_config = ConfigDict(extra="forbid")
    ignored: ClassVar[frozenset[str]] = _IGNORED

    @classmethod
    def parse(cls, fields: Json) -> Self:
        meaningful = {
            name: value
            for name, value in fields.items()
            if (name in cls.model_fields or name not in cls.ignored)
            and value not in _NO_OPS.get(name, ())
        }
        try:
            return cls.model_validate(meaningful)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:100] or None
        if fault["type"] == "extra_forbidden":
            message = f"The parameter {param!r} is not supported."
            raise ApiError(400, message, code="unsupported_parameter", param=param)
        code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
        message = f"Invalid {param or 'body'}: {fault['msg'].removeprefix('Value error, ')[:300]}."
        raise ApiError(400, message, code=code, param=param)


class StreamOptions(Nested):
    include_usage: bool = False
    include_drafts: bool = False


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("give 1 or more, or -1")
    return count


TokenCount = Annotated[int, Field(ge=-1), AfterValidator(_not_zero)]  # -1 is as many as fit.
Token = Annotated[int, Field(ge=0, lt=2**31)]
TokenKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    list[Stop],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(
        lambda stop: [stop] if isinstance(stop, str) else stop,
        json_schema_input_type=Stop | list[Stop],
    ),
]


class GenerationBody(Body):
    model: str
    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)  # Both 0 and -1 keep every token.
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int = Field(default=-1, ge=-(2**63), lt=2**64)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES, fail_fast=True
    )
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.1, le=10)
    repeat_penalty: float | None = Field(default=None, ge=0.1, le=10)  # llama.cpp's name for it.
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    ignore_eos: bool = False
    stop: Stops = []
    stop_token_ids: list[Token] = Field(default=[], max_length=MAX_STOPS, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: TokenCount | None = None
    prompt_logprobs: Annotated[int | None, Field(ge=0, le=MAX_LOGPROBS)] = None
    return_tokens_as_token_ids: bool = False
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _streams_no_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    def token_name(self, vocabulary: Vocabulary) -> Callable[[int], str]:
        """For logprobs."""
        return "token_id:{}".format if self.return_tokens_as_token_ids else vocabulary.name

    def sampling(self, grammar: str | None, logprobs: int | None, echo: bool = False) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            seed=secrets.randbits(64) if self.seed == -1 else self.seed % 2**64,
            min_p=self.min_p,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repeat_penalty or self.repetition_penalty,
            min_tokens=self.min_tokens,
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            grammar=grammar,
            logprobs=logprobs,
            prompt_logprobs=max(self.prompt_logprobs or 0, (echo and logprobs) or 0),
        )
