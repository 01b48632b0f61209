"""What the routes' bodies share. A parameter that we would have to ignore is refused instead."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ...bridge.messages import Sampling
from ..errors import ApiError
from ..text.grammars import Schema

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
}


def unsupported(what: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{what} is not supported", {"what": what})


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

    @classmethod
    def parse(cls, fields: Json) -> Self:
        meaningful = {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED and value not in _NO_OPS.get(name, ())
        }
        try:
            return cls.model_validate(meaningful)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:100] or None
        if fault["type"] == "extra_forbidden":
            message = f"The parameter {param!r} is not supported."
            raise ApiError(400, message, code="unsupported_parameter", param=param)
        codes = {"unsupported": "unsupported_value", "missing": "missing_required_parameter"}
        message = f"Invalid {param or 'body'}: {fault['msg'].removeprefix('Value error, ')[:300]}."
        raise ApiError(400, message, code=codes.get(fault["type"], "invalid_value"), param=param)


class JsonSchema(Nested):
    body: Json = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Nested):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self

    @property
    def wanted(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema:
            return Schema(self.json_schema.body, self.json_schema.strict)
        return Schema({"type": "object"}) if self.type == "json_object" else None


class StreamOptions(Nested):
    include_usage: bool = False
    include_drafts: bool = False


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
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    ignore_eos: bool = False
    stop: Stops = []
    stop_token_ids: list[Token] = Field(default=[], max_length=MAX_STOPS, fail_fast=True)
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, grammar: str | None, logprobs: int | None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            seed=secrets.randbits(64) if self.seed == -1 else self.seed % 2**64,
            min_p=self.min_p,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            grammar=grammar,
            logprobs=logprobs,
        )
