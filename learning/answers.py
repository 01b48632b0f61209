"""A server's answers to chats, as examples. They are kept in a file, so that a run can resume."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import httpx
import msgspec

from .examples import TOP_TOKENS, Example, ExampleMaker
from .prompt_file import Chat, PromptFileError


class _Answer(msgspec.Struct):
    request: str  # A digest.
    examples: list[Example]


class Answers:
    def __init__(self, file: Path, temperature: float, max_tokens: int) -> None:
        self._file, self._settings = file, {"temperature": temperature, "max_tokens": max_tokens}
        self._known: dict[str, list[Example]] = {}
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with suppress(msgspec.DecodeError):  # A kill has cut it short.
                answer = msgspec.json.decode(line, type=_Answer)
                self._known[answer.request] = answer.examples

    def __contains__(self, chat: Chat) -> bool:
        return self._digest(chat) in self._known

    def examples(self, chats: list[Chat]) -> Iterator[Example]:
        for chat in chats:
            yield from self._known.get(self._digest(chat), ())

    def ask(self, client: httpx.Client, model: str, chat: Chat, prompt: list[int]) -> None:
        """Several threads may."""
        body = self._settings | {"model": model, "prompt": prompt, "logprobs": TOP_TOKENS}
        body |= {"seed": 0, "return_tokens_as_token_ids": True}
        logprobs = _post(client, "/v1/completions", body, chat)["choices"][0]["logprobs"]
        answer = _Answer(self._digest(chat), [])
        temperature = self._settings["temperature"]
        maker = ExampleMaker(prompt, temperature, answer.examples.append, chat.use)
        for name, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True):
            maker.add(_token(name), [(_token(other), value) for other, value in top.items()])
        maker.flush()
        with open(
            os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", 0
        ) as file:
            file.write(b"\n" + msgspec.json.encode(answer))
        self._known[answer.request] = answer.examples

    def _digest(self, chat: Chat) -> str:
        return sha256(json.dumps([chat.fields, chat.use, self._settings]).encode()).hexdigest()


def tokenize(client: httpx.Client, chat: Chat) -> list[int]:
    """With the model's template. It must leave room for an answer."""
    reply = _post(client, "/tokenize", chat.fields, chat)
    if (count := reply["count"]) >= (context := reply["max_model_len"]):
        raise PromptFileError(f"{chat.place} has {count} tokens, and the context {context}")
    return reply["tokens"]


def _post(client: httpx.Client, route: str, body: dict[str, Any], chat: Chat) -> Any:
    headers = {"Content-Type": "application/json"}
    reply = client.post(route, content=json.dumps(body), headers=headers)
    if not reply.is_success:
        cause = reply.reason_phrase
        with suppress(ValueError):  # A server that has crashed gives no JSON.
            cause = reply.json()["error"]["message"]
        raise PromptFileError(f"{chat.place} got no answer: {cause}")
    return reply.json()


def _token(name: str) -> int:
    return int(name.removeprefix("token_id:"))
