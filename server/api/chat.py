"""/v1/chat/completions"""

from typing import Literal

import msgspec
from pydantic import Field

from ...bridge.messages.base import MAX_LOGPROBS
from ..errors import invalid_value
from ..generation import Usage
from ..text.tools.history import new_call_id
from ..text.vocabulary import Vocabulary
from .choice import Delta, TokenScore
from .conversation import ConversationBody
from .fields import Json, TokenCount
from .formats import ResponseFormat
from .history.messages import Messages
from .request import GenerationRequest, Preprocessor
from .writer import PromptLogprobs, Writer


class ChatBody(ConversationBody):
    messages: Messages
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n_predict: TokenCount | None = None  # llama.cpp's name.
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()
    # vLLM's defaults, which its clients spell out.
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def to_request(self, preprocessor: Preprocessor) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid_value("top_logprobs", "top_logprobs needs logprobs to be true.")
        return self.chat_request(
            preprocessor,
            self.messages,
            "messages",
            self.response_format,
            self.max_completion_tokens or self.max_tokens or self.n_predict,
            self.top_logprobs if self.logprobs else None,
        )

    def writer(self, preprocessor: Preprocessor) -> Writer:
        return _ChatWriter(self, preprocessor.vocabulary)


class _ChatWriter(Writer):
    def __init__(self, body: ChatBody, vocabulary: Vocabulary) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, "chatcmpl-", kind)
        self._name, self._bytes = body.token_name(vocabulary), vocabulary.bytes
        self._wants_logprobs = body.logprobs
        self._prompt_logprobs = PromptLogprobs(body, vocabulary)
        self._calls = [0] * body.n  # The tool calls that each choice has begun.

    def opening(self, usage: Usage) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk({"index": index} | start) for index in range(len(self._calls))]

    def add(self, delta: Delta) -> list[Json]:
        if delta.prompt_logprobs:
            self._prompt_logprobs.add(delta)
        logprobs = None
        if self._wants_logprobs:
            shown = [self._logprob(each) for each in delta.logprobs if not each.hidden]
            logprobs = {"content": shown, "refusal": None}
        message_delta = self._message_delta(delta)
        called = self._calls[delta.choice] and not delta.truncates_call
        chunk = {
            "index": delta.choice,
            "delta": message_delta,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if delta.finish == "stop" and called else delta.finish,
        }
        return self._stream_or_keep(chunk | {"accepted_draft": True} if delta.is_draft else chunk)

    def whole(self, usage: Usage) -> Json:
        choices = [_merged(self._kept[i]) for i in sorted(self._kept)]
        return self._with_usage(choices, usage) | self._prompt_logprobs.fields(0)

    def _logprob(self, score: TokenScore) -> msgspec.Raw:
        """Encoded now, since encoding all of a long reply's at its end would stall the others."""

        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self._bytes(token)]}

        top = {"top_logprobs": [entry(*pair) for pair in score.top]}
        return msgspec.Raw(msgspec.json.encode(entry(score.token, score.logprob) | top))

    def _message_delta(self, delta: Delta) -> Json:
        calls, choice = self._calls, delta.choice
        fields: Json = {}
        for kind, text in delta.parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"id": new_call_id(), "type": "function", "function": function}
                fields.setdefault("tool_calls", []).append({"index": calls[choice]} | call)
                calls[choice] += 1
            elif kind == "arguments":
                more = {"index": calls[choice] - 1, "function": {"arguments": ""}}
                fields.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += text
            else:
                name = "content" if kind == "content" else "reasoning_content"
                fields[name] = fields.get(name, "") + text
        return fields


def _merged(chunks: list[Json]) -> Json:
    """The choice that a client would assemble from these streamed chunks."""
    deltas = [chunk["delta"] for chunk in chunks]
    calls: dict[int, Json] = {}
    for more in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if (call := calls.setdefault(more.pop("index"), more)) is not more:
            call["function"]["arguments"] += more["function"]["arguments"]
    content = "".join(delta.get("content", "") for delta in deltas)
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    if calls:
        message |= {"content": content or None, "tool_calls": list(calls.values())}
    *_, last = chunks
    if logprobs := last["logprobs"]:
        logprobs["content"] = [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]
    return {
        "index": last["index"],
        "message": message,
        "logprobs": logprobs,
        "finish_reason": last["finish_reason"],
    }
