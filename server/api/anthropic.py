"""/v1/messages and /v1/messages/count_tokens, as Anthropic's API has them."""

import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, model_validator

from ..errors import ApiError
from ..generation import Usage
from ..text.answer import Part
from .body import load_json
from .choice import Delta
from .conversation import ConversationBody, Effort, TemplateFields
from .fields import Json, Nested, Stops
from .formats import ResponseFormat
from .history.blocks import System, Turns, as_messages
from .history.content import Content
from .history.messages import MAX_TOOLS, ChatMessage
from .request import GenerationRequest, Preprocessor
from .tools import Function, Tool, ToolChoice
from .writer import Writer

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# For each kind of part: its block's type, and the field of that block's deltas.
_BLOCKS = {
    "content": ("text", "text"),
    "reasoning": ("thinking", "thinking"),
    "call": ("tool_use", "partial_json"),
    "arguments": ("tool_use", "partial_json"),
}


class CustomTool(Function):
    parameters: Json = Field(default={}, alias="input_schema")
    eager_input_streaming: bool = False


def _as_tool(given: object) -> object:
    """One of Anthropic's own has no schema that the model could read, so it is skipped."""
    if isinstance(given, dict) and given.get("type") not in (None, "custom"):
        return given
    return {"function": CustomTool.model_validate(given)}


class ToolChoiceParam(Nested):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


def _as_tool_choice(given: object) -> object:
    choice = ToolChoiceParam.model_validate(given)
    among = [{"name": choice.name}] if choice.type == "tool" else None
    return {"mode": _MODES[choice.type], "among": among}


class Thinking(Nested):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputConfig(Nested):
    effort: Effort | None = None
    format: ResponseFormat = ResponseFormat()


class CountTokensBody(TemplateFields):
    """All that makes the prompt. Its fields are turned into those of a chat."""

    ignored = TemplateFields.ignored | {
        *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),
    }

    model: str
    messages: Turns
    system: System = Field(default_factory=Content)
    tools: list[Annotated[Tool, BeforeValidator(_as_tool, json_schema_input_type=CustomTool)]] = (
        Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    )
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_as_tool_choice, json_schema_input_type=ToolChoiceParam)
    ] = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # Its name in a beta.

    @model_validator(mode="before")
    @classmethod
    def _read_parallel_use(cls, fields: Json) -> Json:
        match fields:
            case {"tool_choice": {"disable_parallel_tool_use": bool(is_disabled)}}:
                return fields | {"parallel_tool_calls": not is_disabled}
        return fields

    @model_validator(mode="after")
    def _set_template_options(self) -> Self:
        self.reasoning_effort = self.output_config.effort or self.reasoning_effort
        if self.enable_thinking is None:
            self.enable_thinking = self.thinking.type != "disabled"
        if (last := self.messages[-1]).role == "assistant" and not last.tool_calls:
            self.continue_final_message = True
        return self

    @property
    def conversation(self) -> list[ChatMessage]:
        return as_messages(self.system, self.messages)

    def answer(self, preprocessor: Preprocessor) -> Json:
        tokens, _ = self.render(preprocessor.for_long_text(), self.conversation, "messages")
        return {"input_tokens": len(tokens)}


class MessagesBody(CountTokensBody, ConversationBody):
    max_tokens: int = Field(ge=0)
    stop: Stops = Field(default=[], alias="stop_sequences")
    n: int = Field(default=1, ge=1, le=1)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=0)

    def to_request(self, preprocessor: Preprocessor) -> GenerationRequest:
        # This API has a stop reason for an answer that reaches the end of the context.
        preprocessor = replace(preprocessor, clamps_max_tokens=True)
        wanted = self.output_format or self.output_config.format
        request = self.chat_request(
            preprocessor, self.conversation, "messages", wanted, self.max_tokens
        )
        ignored = ["Ignored thinking's budget_tokens."] if self.thinking.budget_tokens else []
        return replace(request, warnings=request.warnings + ignored)

    def writer(self, preprocessor: Preprocessor) -> Writer:
        return _MessageWriter(self)


class _MessageWriter(Writer):
    terminator = b""
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body, "msg_", "message")
        self._envelope = {"id": self._envelope["id"], "type": "message", "model": body.model}
        self._envelope |= {"role": "assistant", "stop_reason": None, "stop_sequence": None}
        self._max_tokens = body.max_tokens
        # A client that asked for none takes the first block for the text.
        self._shows_thinking = body.enable_thinking and body.thinking.display != "omitted"
        custom = (each for each in body.functions if isinstance(each, CustomTool))
        self._eager_tools = {each.name for each in custom if each.eager_input_streaming}
        self._content: list[Json] = []
        self._block: Json | None = None  # That is being written.
        self._texts: list[str] = []
        self._last = Delta(0, [], [])

    def opening(self, usage: Usage) -> list[Json]:
        message = self._envelope | {"content": [], "usage": _counts(usage)}
        return [{"type": "message_start", "message": message}]

    def add(self, delta: Delta) -> list[Json]:
        parts = (part for part in delta.parts if self._shows_thinking or part.kind != "reasoning")
        events, self._last = [event for part in parts for event in self._write(part)], delta
        if delta.finish:
            events += self._open("text") if not (self._block or self._content) else []
            events += self._close()
        return events if self.stream else []

    def whole(self, usage: Usage) -> Json:
        fields = {"content": self._content, "usage": _counts(usage), "timings": usage.timings}
        return self._envelope | self._stop(usage) | fields

    def closing(self, usage: Usage) -> list[Json]:
        fields = {"delta": self._stop(usage), "usage": _counts(usage), "timings": usage.timings}
        return [{"type": "message_delta"} | fields, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body]

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def _stop(self, usage: Usage) -> Json:
        last, reason = self._last, "end_turn"
        if last.finish == "length":
            is_full = usage.completion < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif last.stop_string:
            reason = "stop_sequence"
        elif any(each["type"] == "tool_use" for each in self._content) and not last.truncates_call:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": last.stop_string}

    def _write(self, part: Part) -> list[Json]:
        kind, field = _BLOCKS[part.kind]
        if part.kind == "call":
            return self._close() + self._open(kind, part.text)
        is_open = self._block and self._block["type"] == kind
        events = [] if is_open else self._close() + self._open(kind)
        self._texts.append(part.text)
        return events if self._holds_input else [*events, self._delta(field, part.text)]

    @property
    def _holds_input(self) -> bool:
        """Until it is known to be JSON, since the SDKs raise an error on anything else."""
        block = self._block or {}
        return "input" in block and block["name"] not in self._eager_tools

    def _open(self, kind: str, name: str = "") -> list[Json]:
        fields: Json = {kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        if kind == "tool_use":
            fields = {"id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": {}}
        self._block, self._texts = {"type": kind} | fields, []
        return [self._event("start", content_block=self._block)]

    def _close(self) -> list[Json]:
        if not (block := self._block):
            return []
        kind, text, events = block["type"], "".join(self._texts), []
        if kind == "tool_use":
            with suppress(ValueError):
                block = block | {"input": load_json(text)}
            if self._holds_input:
                whole = msgspec.json.encode(block["input"]).decode()
                events.append(self._delta("partial_json", whole))
        else:
            block = block | {kind: text}
        if kind == "thinking":  # Some clients drop thinking that has none. We check none.
            block["signature"] = self._envelope["id"]
            events.append(self._delta("signature", block["signature"]))
        events.append(self._event("stop"))
        self._content.append(block)
        self._block = None
        return events

    def _delta(self, field: str, text: str) -> Json:
        kind = "input_json" if field == "partial_json" else field
        return self._event("delta", delta={"type": f"{kind}_delta", field: text})

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content)} | fields


def _counts(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
