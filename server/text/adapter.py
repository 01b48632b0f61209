"""Fits an OpenAI conversation to a chat template, changing only what it would drop or refuse."""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from ..errors import ApiError
from .tools import history
from .tools.arguments import dumps
from .tools.formats import CallFormat

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json], Json], str]  # Of messages, tools and options.

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "PROBE_TOOL",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "a"}},
        },
    },
}
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hello"}


class Adapter:
    """It renders a few conversations at the start, to learn what the template shows."""

    def __init__(self, render: Render, calls: CallFormat) -> None:
        self._render, self._calls = render, calls
        system = {"role": "system", "content": "PROBE_SYSTEM"}
        self._shows_system = self._shows([system, _QUESTION], "PROBE_SYSTEM")
        # In a format that we cannot read, the template must not show any of these.
        self._shows_tools = calls.is_known and self._shows([_QUESTION], "PROBE_TOOL")
        self._shows_calls = calls.is_known and self._shows(_exchange(1), "PROBE_CALL_0")
        self._shows_two_calls = self._shows(_exchange(2), "PROBE_CALL_1")
        exchange = self._with_result_role(self._with_calls(_exchange(1)))
        self._shows_results = calls.is_known and self._shows(exchange, "PROBE_RESULT")
        late = [system, _QUESTION, _ANSWER, {"role": "system", "content": "PROBE_LATE"}, _QUESTION]
        shows_late = all(self._shows(late, text) for text in ("PROBE_SYSTEM", "PROBE_LATE"))
        stray = self._with_result_role([_QUESTION, _exchange(1)[-1]])
        shows_stray = not self._shows_results or self._shows(stray, "PROBE_RESULT")
        # The roles whose messages it drops or refuses where they are out of place.
        self._strict_roles = ["system"] * (not shows_late) + ["tool"] * (not shows_stray)

    def render(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        messages = _joined(messages, "system")
        if (placed := _misplaced_as_user(messages, self._strict_roles)) != messages:
            messages = _joined(placed, "user")
        messages = self._with_calls(messages)
        if self._shows_results:
            messages = self._with_result_role(messages)
        else:
            messages = history.with_results_as_text(messages)
        listed = self._listed(tools)
        if tools and not listed:
            is_plain = not self._shows_results
            messages = history.with_tools_as_text(messages, tools, self._calls, is_plain)
        if not self._shows_system:
            messages = _joined(
                [_as_user(m) if m["role"] == "system" else m for m in messages], "user"
            )
        # Each attempt changes more than the one before, and builds on it.
        for mend in list, history.with_short_ids, _in_order, _alternating:
            with suppress(ApiError):
                return self._render(messages := mend(messages), listed, options)
        return self._render(self._as_plain_text(messages), listed, options)

    def _listed(self, tools: list[Json]) -> list[Json]:
        """The tools as the template can list them, or none. It may fail on some schemas."""
        for mend in (list, _with_text_defaults) if tools and self._shows_tools else ():
            with suppress(ApiError):
                self._render([_QUESTION], listed := mend(tools), {})
                return listed
        return []

    def _shows(self, messages: list[Json], text: str) -> bool:
        for tools in [_TOOL], []:  # A template may need them, or fail on them.
            with suppress(ApiError):
                return text in self._render(messages, tools, {})
        return False

    def _with_calls(self, messages: list[Json]) -> list[Json]:
        if not self._shows_calls:
            messages = history.with_calls_as_text(messages, self._calls)
        elif not self._shows_two_calls:
            messages = history.with_single_calls(messages)
        return messages

    def _with_result_role(self, messages: list[Json]) -> list[Json]:
        role = self._calls.result_role
        return [m | {"role": role} if m["role"] == "tool" else m for m in messages]

    def _as_plain_text(self, messages: list[Json]) -> list[Json]:
        plain = history.with_results_as_text(history.with_calls_as_text(messages, self._calls))
        return _alternating(_in_order(plain))


def _exchange(count: int) -> list[Json]:
    """A question, this many calls, and their results."""
    calls = [
        {
            "id": f"probe000{at}",
            "type": "function",
            "function": {"name": "probe", "arguments": {"a": f"PROBE_CALL_{at}"}},
        }
        for at in range(count)
    ]
    results = ({"role": "tool", "tool_call_id": c["id"], "content": "PROBE_RESULT"} for c in calls)
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _with_text_defaults(value: Any) -> Any:
    """gpt-oss's template joins the default of an `enum` or a `oneOf` to a string, as it is."""
    match value:
        case list():
            return [_with_text_defaults(each) for each in value]
        case {"default": default} if value.keys() & {"enum", "oneOf"} and type(default) is not str:
            return _with_text_defaults(value | {"default": dumps(default)})
        case dict():
            return {key: _with_text_defaults(each) for key, each in value.items()}
    return value


def _as_user(message: Json) -> Json:
    return message | {"role": "user"}


def _joined(messages: list[Json], role: str) -> list[Json]:
    """Merge consecutive messages of this role. Only the last of them may have calls."""
    joined: list[Json] = []
    for message in messages:
        before = joined[-1] if joined else {}
        if message["role"] == role == before.get("role") and "tool_calls" not in before:
            content = f"{joined.pop()['content']}\n\n{message['content']}"
            message = before | message | {"content": content}
        joined.append(message)
    return joined


def _misplaced_as_user(messages: list[Json], roles: Container[str]) -> list[Json]:
    """Of these roles, a system message that is not first, and a result that follows no call."""
    mended: list[Json] = []
    for message in messages:
        role, before = message["role"], mended[-1] if mended else {}
        follows_call = "tool_calls" in before or before.get("role") == "tool"
        is_misplaced = (role == "system" and mended) or (role == "tool" and not follows_call)
        mended.append(_as_user(message) if is_misplaced and role in roles else message)
    return mended


def _in_order(messages: list[Json]) -> list[Json]:
    """For a template that wants the system only first, no user twice, and no stray tool result."""
    return _joined(_misplaced_as_user(messages, ("system", "tool")), "user")


def _alternating(messages: list[Json]) -> list[Json]:
    """For one that wants the user first, and one answer to each question, even after a result.

    Turns that are added are blank, since some templates refuse an empty one.
    """
    mended: list[Json] = []
    for message in _joined(messages, "assistant"):
        role, before = message["role"], mended[-1] if mended else {"role": "system"}
        is_unanswered = before["role"] == "tool" or "tool_calls" in before
        if role == "user" and is_unanswered:
            mended.append({"role": "assistant", "content": " "})
        elif role == "assistant" and before["role"] == "system":
            mended.append({"role": "user", "content": " "})
        if role == "assistant" and "tool_calls" not in message:
            message = message | {"content": message["content"] or " "}
        elif message["content"]:  # gpt-oss takes reasoning or content beside a call.
            message = {key: value for key, value in message.items() if key != "thinking"}
        mended.append(message)
    return mended
