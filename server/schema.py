"""What clients may send. A parameter that we would have to ignore is refused instead."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from .errors import ApiError

# Checking runs on the event loop, so these bound how long one request can hold up the others.
MAX_PUNCTUATION = 200_000
MAX_FIELDS = 64
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

# Parameters that we do not support, with the values at which they ask for nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def _whole_characters(value: object) -> object:
    """Clients do cut an emoji in half, and half a pair cannot be encoded."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_whole_characters)]
Stop = Annotated[
    str, Field(min_length=1, max_length=MAX_STOP_LENGTH), BeforeValidator(_whole_characters)
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and value not in _HARMLESS.get(name, ())
            and not (name == "logprobs" and value is False)  # Which equals 0, a real request.
        }


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationBody(_Strict):
    model: Text
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # Both 0 and -1 keep every token.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Text | None = None  # Names the end user, and asks nothing of us.

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(GenerationBody):
    prompt: Text
    max_tokens: int | None = Field(16, ge=1)


class ChatMessage(_Strict):
    role: Literal["system", "user", "assistant"]
    content: Text
    name: Text | None = None


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _one_limit(self) -> "ChatBody":
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


Body = TypeVar("Body", bound=GenerationBody)


def parse(kind: type[Body], raw: bytes) -> Body:
    if sum(map(raw.count, b",[{")) > MAX_PUNCTUATION:  # Each value has one before it.
        raise ApiError(413, f"The body has more than {MAX_PUNCTUATION} commas and brackets.")
    try:
        fields: Any = json.loads(raw)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    param = ".".join(map(str, fault["loc"]))[:100] or None
    if fault["type"] == "extra_forbidden":
        message = f"The parameter {param!r} is not supported."
        raise ApiError(400, message, code="unsupported_parameter", param=param)
    raise ApiError(400, f"Invalid {param or 'body'}: {fault['msg']}.", param=param)
