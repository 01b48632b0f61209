"""/v1/responses. Each request brings its whole history, as items or references to them."""

import secrets
from itertools import count

import msgspec
from pydantic import Field, model_validator

from ..errors import ApiError
from ..generation import Usage
from ..text.answer import Part
from ..text.tools.history import new_call_id
from .choice import Delta
from .conversation import ConversationBody
from .fields import Json, Nested, TokenCount
from .formats import ResponseFormat
from .history.content import Content
from .history.items import Items, as_messages
from .history.messages import ChatMessage
from .history.store import ItemStore
from .request import GenerationRequest, Preprocessor
from .tools import full_name
from .writer import Writer


class Text(Nested):
    format: ResponseFormat = ResponseFormat()

    @model_validator(mode="before")
    @classmethod
    def _has_no_stray_format(cls, fields: object) -> object:
        given = {name for name in fields if fields[name]} if isinstance(fields, dict) else set()
        if "format" not in given and (stray := given - {"verbosity"}):
            raise ValueError(f"{min(stray)[:64]!r} belongs in text.format")
        return fields


class ResponseBody(ConversationBody):
    input: Items
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    text: Text = Text()
    store: bool = Field(default=True, strict=False)
    n: int = Field(default=1, ge=1, le=1)
    top_logprobs: int = Field(default=0, ge=0, le=0)

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, fields: Json) -> Json:
        for name in "previous_response_id", "conversation":
            if fields.get(name) is not None:
                message = (
                    f"This server stores no responses, so send the history as input, not {name}."
                )
                raise ApiError(400, message, code="unsupported_parameter", param=name)
        if fields.get("prompt_logprobs") is not None:
            message = "The parameter 'prompt_logprobs' is not supported on this route."
            raise ApiError(400, message, code="unsupported_parameter", param="prompt_logprobs")
        return fields

    def to_request(self, preprocessor: Preprocessor) -> GenerationRequest:
        messages = as_messages(self.input, preprocessor.store)
        if self.instructions:
            messages.insert(0, ChatMessage(role="system", content=Content(self.instructions)))
        return self.chat_request(
            preprocessor, messages, "input", self.text.format, self.max_output_tokens
        )

    def writer(self, preprocessor: Preprocessor) -> Writer:
        return _ResponseWriter(self, preprocessor.store if self.store else None)


# For each type of item: the prefix of its id, and what its text's events are called.
_KINDS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_ITEM_OF = {"content": "message", "reasoning": "reasoning"}


class _ResponseWriter(Writer):
    terminator = b""

    def __init__(self, body: ResponseBody, store: ItemStore | None) -> None:
        super().__init__(body, "resp_", "response")
        self._store = store
        self._envelope["created_at"] = self._envelope.pop("created")
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature"}
        self._envelope |= body.model_dump(include=echoed) | {
            "top_p": body.top_p,
            "tool_choice": body.tool_choice.mode,
            "tools": [{"type": "function"} | each.model_dump() for each in body.functions],
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        self._names = {
            full_name(tool.namespace, each.name): {"namespace": tool.namespace, "name": each.name}
            for tool in body.tools
            for each in tool.functions
            if tool.namespace
        }
        self._sequence_numbers = count()
        self._output: list[Json] = []
        self._item: Json | None = None  # The output item that is being written.
        self._texts: list[str] = []
        self._status = "completed"

    def opening(self, usage: Usage) -> list[Json]:
        response = self._envelope | {"status": "in_progress", "output": []}
        return [{"type": f"response.{n}", "response": response} for n in ("created", "in_progress")]

    def add(self, delta: Delta) -> list[Json]:
        events = [event for part in delta.parts for event in self._write(part)]
        if delta.finish:
            self._status = "completed" if delta.finish == "stop" else "incomplete"
            if not (self._item or self._output):
                events += self._open("message")
            events += self._close("incomplete" if delta.truncates_call else self._status)
        return events if self.stream else []

    def whole(self, usage: Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        cut = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._envelope | {
            "status": self._status,
            "incomplete_details": cut,
            "output": self._output,
            "usage": counts,
            "timings": usage.timings,
        }

    def closing(self, usage: Usage) -> list[Json]:
        return [{"type": f"response.{self._status}", "response": self.whole(usage)}]

    def failure(self, error: ApiError) -> list[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        response = self._envelope | failed | {"output": self._output}
        return [
            error.body | error.body["error"] | {"type": "error"},
            {"type": "response.failed", "response": response},
        ]

    def frame(self, event: Json) -> bytes:
        numbered = msgspec.json.encode(event | {"sequence_number": next(self._sequence_numbers)})
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), numbered)

    def _write(self, part: Part) -> list[Json]:
        kind = _ITEM_OF.get(part.kind, "function_call")
        if part.kind == "call":
            return self._close("completed") + self._open(kind, part.text)
        events: list[Json] = []
        if not (self._item and self._item["type"] == kind):
            events = self._close("completed") + self._open(kind)
        self._texts.append(part.text)
        return [*events, self._event(f"{_KINDS[kind][1]}.delta", delta=part.text, logprobs=[])]

    def _open(self, kind: str, name: str = "") -> list[Json]:
        if kind == "function_call":
            names = self._names.get(name, {"name": name})
            fields: Json = {"call_id": new_call_id(), "arguments": ""} | names
        elif kind == "reasoning":
            fields = {"summary": [], "content": []}
        else:
            fields = {"role": "assistant", "content": []}
        id = f"{_KINDS[kind][0]}_{secrets.token_hex(12)}"
        self._item, self._texts = {"id": id, "type": kind, "status": "in_progress"} | fields, []
        events = [self._event("output_item.added", item=self._item)]
        if kind != "function_call":
            events.append(self._event("content_part.added", part=_text_part(kind, "")))
        return events

    def _close(self, status: str) -> list[Json]:
        if not self._item:
            return []
        kind, text = self._item["type"], "".join(self._texts)
        done = f"{_KINDS[kind][1]}.done"
        if kind == "function_call":
            item = self._item | {"status": status, "arguments": text}
            events = [self._event(done, name=item["name"], arguments=text)]
        else:
            item = self._item | {"status": status, "content": [_text_part(kind, text)]}
            events = [
                self._event(done, text=text, logprobs=[]),
                self._event("content_part.done", part=item["content"][0]),
            ]
        events.append(self._event("output_item.done", item=item))
        self._output.append(item)
        if self._store:
            self._store.add(item)
        self._item = None
        return events

    def _event(self, name: str, /, **fields: object) -> Json:
        assert self._item
        where = {"item_id": self._item["id"], "output_index": len(self._output), "content_index": 0}
        return {"type": f"response.{name}"} | where | fields


def _text_part(kind: str, text: str) -> Json:
    part = {"type": _KINDS[kind][1], "text": text}
    return part | {"annotations": []} if kind == "message" else part
