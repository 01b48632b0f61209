"""A generation as OpenAI's reply, whole or streamed."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .errors import ApiError
from .generation import Generation, Piece

PATH_HEADER = "X-Twinpool-Path"

Json = dict[str, Any]


@dataclass(frozen=True)
class Style:
    model: str
    chat: bool
    stream: bool
    stream_usage: bool


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Reply(Response):
    """Races the generation against the client's leaving, which a plain handler never notices."""

    def __init__(self, generation: Generation, style: Style) -> None:
        super().__init__()
        self._generation = generation
        self._style = style
        kind = "chat.completion" if style.chat else "text_completion"
        self._envelope = {
            "id": f"{'chatcmpl' if style.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if style.chat and style.stream else kind,
            "created": int(time.time()),
            "model": style.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._style.stream else self._whole(scope, receive, send)
        answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._generation.abandon()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {PATH_HEADER: self._generation.path}
        try:
            pieces = [piece async for piece in self._generation.pieces()]
        except ApiError as error:
            response = json_response(error.body, error.status, headers | error.headers)
        else:
            text = "".join(piece.text for piece in pieces)
            message = {"role": "assistant", "content": text}
            content = {"message": message} if self._style.chat else {"text": text}
            body = self._body(content, pieces[-1].finish) | {"usage": self._usage()}
            response = json_response(body, headers=headers)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (PATH_HEADER.lower().encode(), self._generation.path.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for event in self._events():
            data = b"data: %b\n\n" % msgspec.json.encode(event)
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[Json]:
        if self._style.chat:
            yield self._body({"delta": {"role": "assistant", "content": ""}}, None)
        try:
            async for piece in self._generation.pieces():
                yield self._chunk(piece)
        except ApiError as error:
            yield error.body
            return
        if self._style.stream_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    def _chunk(self, piece: Piece) -> Json:
        delta = {"content": piece.text} if piece.text else {}
        return self._body(
            {"delta": delta} if self._style.chat else {"text": piece.text}, piece.finish
        )

    def _body(self, content: Json, finish: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return self._envelope | {"choices": [choice]}

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
