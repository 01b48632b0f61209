"""Tools, calls and results in a conversation, for templates that would drop or refuse them."""

import hashlib
import secrets
from collections import defaultdict, deque
from itertools import chain, groupby
from typing import Any

from .arguments import dumps, write_arguments
from .formats import CallFormat

Json = dict[str, Any]

# Mistral's templates refuse an id that is not nine letters and digits.
_ID_LENGTH = 9

_TOOL_PROMPT = "You can call these functions:\n<tools>\n%s\n</tools>\nTo call one, write:\n%s"
_RESULT_PROMPT = "\nIts result will come back between <tool_response> and </tool_response>."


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


def with_single_calls(messages: list[Json]) -> list[Json]:
    """A message for each call, followed by that call's result."""
    turns: list[tuple[Json, list[Json]]] = []  # Each message, and the results that follow it.
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    single: list[Json] = []
    for message, results in turns:
        calls = message.get("tool_calls", [])
        ids = {call["id"] for call in calls}
        # A client may send results in any order, for only some calls, or with ids of its own.
        by_id: defaultdict[str | None, deque[Json]] = defaultdict(deque)
        for result in results:
            by_id[id if (id := result.get("tool_call_id")) in ids else None].append(result)
        single += [] if calls else [message]
        for at, call in enumerate(calls):
            base = {"role": "assistant", "content": ""} if at else message
            single.append(base | {"tool_calls": [call]})
            if own := by_id.get(call["id"]) or by_id.get(None):
                single.append(own.popleft())
        single += chain.from_iterable(by_id.values())
    return single


def with_calls_as_text(messages: list[Json], calls: CallFormat) -> list[Json]:
    def change(message: Json) -> Json:
        message = dict(message)
        if not (made := message.pop("tool_calls", None)):
            return message
        functions = (call["function"] for call in made)
        texts = [
            calls.head % each["name"] + write_arguments(calls.syntax, each["arguments"])
            for each in functions
        ]
        return message | {
            "content": "\n".join(filter(None, [message["content"], _whole(calls, texts)]))
        }

    return [change(message) for message in messages]


def with_results_as_text(messages: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            run = [{"role": "user", "content": "\n".join(results)}]
        plain += run
    return plain


def with_tools_as_text(
    messages: list[Json], tools: list[Json], calls: CallFormat, has_text_results: bool
) -> list[Json]:
    first, *rest = messages
    functions = [tool["function"] for tool in tools]
    if calls.tools_field:
        system = first if first["role"] == "system" else {"role": "system", "content": ""}
        others = rest if system is first else messages
        return [system | {calls.tools_field: dumps(functions)}, *others]
    arguments = "<a JSON object>"
    if calls.syntax:
        arguments = write_arguments(calls.syntax, {"PARAMETER": "VALUE"})
    name = "NAME" if calls.syntax else "<its name>"
    head = calls.head.replace('"%s"', "%s") if calls.is_json else calls.head
    prompt = _TOOL_PROMPT % (
        "\n".join(map(dumps, functions)),
        _whole(calls, [head % name + arguments]),
    )
    prompt += _RESULT_PROMPT * has_text_results
    # Not in a new system message, which some templates refuse.
    texts = (first["content"], prompt) if first["role"] == "system" else (prompt, first["content"])
    return [first | {"content": "\n\n".join(texts)}, *rest]


def _whole(calls: CallFormat, texts: list[str]) -> str:
    """Join calls as the model writes them. Each text is a call's head and arguments."""
    between = f"\n{calls.trigger}" if calls.between is None else calls.between
    joined = between.join(text + calls.tail for text in texts)
    return calls.trigger + calls.opening + joined + calls.end
