"""Messages and tools, as both chat routes and /tokenize take them."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ..errors import invalid_value
from ..text.answer import AnswerFormat
from ..text.grammars import AllowedCalls, Schema
from .body import load_json
from .fields import Body, GenerationBody, Json, Nested, unsupported
from .request import GenerationRequest, Preprocessor, Prompt

MAX_MESSAGES = 8192
MAX_TOOLS = 512

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolType = Annotated[str, Field(pattern="^[A-Za-z0-9_.-]{1,64}$")]
FunctionName = Annotated[str, Field(pattern="^[A-Za-z0-9_.:-]{1,128}$")]

_TEXT_FIELD = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}


class TextPart(Nested):
    type: Literal["text"]
    text: str


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts: list[str] = []
    for part in content:
        if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
            raise ValueError("each part must be an object with a type")
        if kind not in _TEXT_FIELD:
            raise unsupported(f"this server reads only text, so {kind[:64]!r}")
        if not isinstance(text := part.get(_TEXT_FIELD[kind]), str):
            raise ValueError(f"a part of type {kind} has no {_TEXT_FIELD[kind]}")
        texts.append(text)
    return "\n".join(texts)


Content = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


class CalledFunction(Nested):
    name: str
    arguments: str | Json = "{}"

    def for_template(self) -> Json:
        """Templates want the arguments as an object, where the model wrote one."""
        try:
            given = self.arguments or "{}"
            arguments = load_json(given) if isinstance(given, str) else given
        except ValueError:
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Nested):
    id: str = ""
    function: CalledFunction


class ChatMessage(Nested):
    # Clients that are generated from /openapi.json know it as `Message`.
    __qualname__ = "Message"
    model_config = ConfigDict(title="Message")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> Json:
        fields = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        if self.role == "developer":
            fields["role"] = "system"
        if self.tool_calls and self.role == "assistant":
            fields["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return fields


Messages = Annotated[
    list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class Function(Nested):
    name: FunctionName
    description: str = ""
    parameters: Json = Field(default={})
    strict: bool = False

    @property
    def arguments(self) -> Schema:
        body = self.parameters or {"properties": {}, "additionalProperties": False}
        return Schema(body | {"type": "object"}, self.strict)

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Tool(Nested):
    """A function, in either route's form; a namespace of them; or something that is skipped."""

    type: ToolType = "function"
    namespace: FunctionName | Literal[""] = ""
    function: Function | None = None
    tools: list["Tool"] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type") or "function"
        if kind == "namespace":
            return {"type": kind, "namespace": fields.get("name"), "tools": fields.get("tools")}
        if kind == "function":
            function = fields.get("function") or fields
            return {"function": function, "namespace": fields.get("namespace")}
        return {"type": kind}

    @property
    def functions(self) -> list[Function]:
        return [tool.function for tool in (self, *self.tools) if tool.function]

    @property
    def named_functions(self) -> list[Function]:
        """With their namespace in their names, as the model sees them."""
        return [
            function.model_copy(update={"name": full_name(self.namespace, function.name)})
            for function in self.functions
        ]


class ToolChoice(Nested):
    mode: Literal["auto", "none", "required"] = "auto"
    among: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)

    @classmethod
    def of(cls, given: object) -> object:
        if not isinstance(given, dict):
            return {"mode": given}
        if given.get("type") != "allowed_tools":
            return {"mode": "required", "among": [given]}
        allowed = given.get("allowed_tools") or given
        if not isinstance(allowed, dict):
            raise ValueError("allowed_tools must be an object")
        return {"mode": allowed.get("mode"), "among": allowed.get("tools")}


_ChoiceInput = Literal["auto", "none", "required"] | Tool


class ToolFields(Body):
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(ToolChoice.of, json_schema_input_type=_ChoiceInput)
    ] = ToolChoice()
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default={}, max_length=64)

    @property
    def functions(self) -> list[Function]:
        """The functions that the prompt lists."""
        if self.tool_choice.mode == "none":
            return []
        return [function for tool in self.tools for function in tool.named_functions]

    def allowed_calls(self) -> AllowedCalls | None:
        choice, arguments = self.tool_choice, {f.name: f.arguments for f in self.functions}
        if choice.among is not None and choice.mode != "none":
            names = [function.name for tool in choice.among for function in tool.named_functions]
            if unknown := [name for name in names if name not in arguments]:
                message = f"tool_choice names {unknown[0]!r}, which is not a function in tools."
                raise invalid_value("tool_choice", message)
            arguments = {name: arguments[name] for name in names}
        required = choice.mode == "required"
        if required and not arguments:
            message = "tool_choice requires a call, and there is no function to call."
            raise invalid_value("tool_choice", message)
        named = required and choice.among is not None and len(arguments) == 1
        parallel = self.parallel_tool_calls and not named
        return AllowedCalls(arguments, required, parallel) if arguments else None

    def render(
        self, preprocessor: Preprocessor, messages: list[ChatMessage], effort: Effort | None
    ) -> tuple[list[int], AnswerFormat]:
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return preprocessor.prompts.chat(
            [message.for_template() for message in messages],
            [function.for_template() for function in self.functions],
            (options if effort else {}) | self.chat_template_kwargs,
            preprocessor.check_length,
        )


class ConversationBody(GenerationBody, ToolFields):
    def chat_request(
        self,
        preprocessor: Preprocessor,
        messages: list[ChatMessage],
        effort: Effort | None,
        schema: Schema | None,
        max_tokens: int | None,
        logprobs: int | None = None,
    ) -> GenerationRequest:
        """The arguments are the fields that the two chat routes name differently."""
        calls = self.allowed_calls()
        tokens, answer_format = self.render(preprocessor, messages, effort)
        limit = preprocessor.limit(tokens, max_tokens)
        answer_format = answer_format.with_functions(calls.arguments if calls else ())
        asked = "parallel_tool_calls" in self.model_fields_set
        if calls and not (calls.are_unconstrained or answer_format.calls.is_known or asked):
            # Held to a format that it never learned, a model repeats its call instead of ending.
            calls = replace(calls, parallel=False)
        grammar = preprocessor.grammars.build(answer_format, schema, calls)
        sampling = self.sampling(grammar, logprobs)
        preprocessor.check_sampling(sampling, max_tokens, self.n)
        skipped = sorted({tool.type for tool in self.tools if not tool.functions})
        return GenerationRequest(
            [Prompt(tokens, limit)],
            sampling,
            self.n,
            self.stop,
            self.cache_salt,
            self.priority,
            answer_format,
            warning=f"Skipped tools of type {', '.join(skipped[:8])}." if skipped else None,
            marks_drafts=self.stream_options.include_drafts,
        )
