"""The turns of Anthropic's API, whose content blocks become a chat's messages."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from ..fields import Json, Nested
from .content import Content, TextPart, read_content, read_result
from .messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, read_history

# Claude Code begins with this line. It differs in each request, so no prefix would be cached.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Turn(ChatMessage):
    results: list[ChatMessage] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _sort_blocks(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if fields.get("role") not in ("user", "assistant", "system"):
            raise ValueError("the role must be user, assistant or system")
        calls, results, rest = [], [], []
        blocks = content if isinstance(content := fields.get("content"), list) else [content]
        for block in blocks:
            match block:
                case {"type": "tool_use"}:
                    function = {"name": block.get("name"), "arguments": block.get("input")}
                    calls.append({"id": block.get("id"), "function": function})
                case {"type": "tool_result"}:
                    results.append(_result(block))
                case _:
                    rest.append(_readable(block))
        return {"role": fields["role"], "content": rest, "tool_calls": calls, "results": results}


def _result(block: Json) -> Json:
    given = block.get("content") or ""
    has_blocks = isinstance(given, list) and all(isinstance(x, dict) and "type" in x for x in given)
    content = read_content([*map(_readable, given)]) if has_blocks else read_result(given)
    if block.get("is_error") or block.get("status") == "failed":  # No template has such a field.
        content = Content.joining([Content("Error:"), content], " ")
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _readable(block: object) -> object:
    """A document of text, a search result or a tool's name, as a part of text."""
    fields = block if isinstance(block, dict) else {}
    match fields:
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            headings = fields.get("title"), fields.get("context")
        case {"type": "search_result", "content": content}:
            headings = fields.get("title"), fields.get("source")
        case {"type": "tool_reference", "tool_name": content}:
            headings = ()
        case _:
            return block
    return Content.joining([*map(read_content, [*filter(None, headings), content])], "\n")


def _system(given: object) -> Content:
    content = read_content(given)
    return replace(content, text=_BILLING.sub("", content.text))


class MessageParam(Nested):
    """For /openapi.json."""

    role: Literal["user", "assistant", "system"]
    content: str | list[TextPart | Json]


System = Annotated[Content, PlainValidator(_system, json_schema_input_type=str | list[TextPart])]
Turns = Annotated[
    list[Turn],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(
        lambda given: read_history(Turn, given), json_schema_input_type=list[MessageParam]
    ),
]


def as_messages(system: Content, turns: list[Turn]) -> list[ChatMessage]:
    """A turn's tool results come before whatever else it says."""
    messages = [ChatMessage(role="system", content=system)] if system.text else []
    for turn in turns:
        messages += turn.results
        if turn.content.text or not turn.results:
            messages.append(turn)
    return messages
