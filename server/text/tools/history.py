"""Tool call formats, and a tool prompt of our own for chat templates that have none."""

import hashlib
import json
import secrets
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

Json = dict[str, Any]

# Mistral's templates refuse an id that is not nine letters and digits.
_ID_LENGTH = 9


@dataclass(frozen=True)
class CallFormat:
    """Calls are `trigger opening (head arguments tail) between (head arguments tail) end`."""

    trigger: str
    head: str  # With %s for the name.
    tail: str
    opening: str = ""
    between: str | None = None  # None if the model makes one call at a time.
    end: str = ""
    markers: tuple[str, ...] = ()  # Beside the trigger, what may be a token of its own.
    bare: bool = False  # A call that begins the answer needs no trigger.
    is_known: bool = True  # The model was trained on it.


_JSON_HEAD = '{"name": "%s", "arguments": '
TAGGED = CallFormat(
    "<tool_call>",
    f"\n{_JSON_HEAD}",
    "}\n</tool_call>",
    between="\n<tool_call>",
    markers=("</tool_call>",),
)
DEFAULT = replace(TAGGED, is_known=False)
LLAMA = CallFormat("<|python_tag|>", '{"name": "%s", "parameters": ', "}", bare=True)
MISTRAL_SPACED = CallFormat("[TOOL_CALLS]", _JSON_HEAD, "}", " [", ", ", "]")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", _JSON_HEAD, "}", "[", ", ", "]")
MISTRAL_NAMED = CallFormat(
    "[TOOL_CALLS]", "%s[ARGS]", "", between="[TOOL_CALLS]", markers=("[ARGS]", "[CALL_ID]")
)

# The first of these that a template contains tells its format. None is a format that is not JSON.
_SIGNATURES = (
    ("[ARGS]", MISTRAL_NAMED),
    ("[TOOL_CALLS] [", MISTRAL_SPACED),
    ("[TOOL_CALLS]", MISTRAL_LIST),
    ("<parameter=", None),
    ("<arg_key>", None),
    ("<tool_call>", TAGGED),
    ("ipython", LLAMA),
)

_TOOL_PROMPT = """You can call these functions:
<tools>
%s
</tools>
To call one, write:
<tool_call>
{"name": <its name>, "arguments": <a JSON object>}
</tool_call>
Its result will come back between <tool_response> and </tool_response>."""


def format_of(template: str) -> CallFormat | None:
    """None if the template does not know tools, or has them called in a way that we cannot read."""
    if "tools" not in template:
        return None
    return next((found for signature, found in _SIGNATURES if signature in template), None)


def new_call_id() -> str:
    return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]


def with_short_ids(messages: list[Json]) -> list[Json]:
    def short(id: str) -> str:
        fits = len(id) == _ID_LENGTH and id.isalnum()
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:_ID_LENGTH]

    def change(message: Json) -> Json:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        return message

    return [change(message) for message in messages]


def with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Tools, calls and results as plain text, in the DEFAULT format, for any template."""
    plain: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if tools:
        prompt = _TOOL_PROMPT % "\n".join(_dumps(tool["function"]) for tool in tools)
        first = plain[0]  # Not a new system message, which some templates refuse.
        before, after = prompt, first["content"]
        if first["role"] == "system":
            before, after = after, before
        plain[0] = first | {"content": f"{before}\n\n{after}"}
    return plain


def _with_calls_as_text(message: Json) -> Json:
    message = dict(message)
    calls = message.pop("tool_calls", [])
    texts = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
