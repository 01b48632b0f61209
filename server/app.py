"""The HTTP routes. A request can be followed from `generate` down."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..bridge.membership import Member
from ..bridge.messages import Sampling
from .errors import ApiError
from .generation import Generation, Order
from .replies import PATH_HEADER, Reply, Style, json_response
from .router import Router
from .routing import PATHS, Path, serves
from .schema import ChatBody, CompletionBody, GenerationBody, parse
from .text import Detokenizer, StopStrings

MAX_BODY_BYTES = 8 << 20


def create_app(router: Router) -> FastAPI:
    started_at = int(time.time())

    async def check_key(request: Request) -> None:
        key = router.settings.api_key
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = key and secrets.compare_digest(given.encode("latin-1"), key.encode())
        if key and not (matches and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    app = FastAPI(title="twinpool", openapi_url=None)
    keyed = APIRouter(dependencies=[Depends(check_key)])

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(router, request, ChatBody)

    @keyed.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(router, request, CompletionBody)

    @keyed.get("/v1/models")
    async def models() -> Response:
        model = {"id": router.settings.model, "object": "model", "created": started_at}
        model |= {"owned_by": "twinpool", "max_model_len": router.context}
        return json_response({"object": "list", "data": [model]})

    @keyed.get("/workers")
    async def workers() -> Response:
        return json_response([_describe(router, m) for m in router.roster.members.values()])

    @app.get("/health")
    async def health() -> Response:
        if not router.healthy:
            raise ApiError(503, "Waiting for workers.", code="no_worker")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(router.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    app.include_router(keyed)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)
    return app


async def generate(
    router: Router, request: Request, kind: type[ChatBody | CompletionBody]
) -> Response:
    arrived_at = time.monotonic()
    body = parse(kind, await _read_body(request))
    if body.model != router.settings.model:
        message = f"No model {body.model[:200]!r} here. This server has {router.settings.model!r}."
        raise ApiError(404, message, code="model_not_found", param="model")
    path = _wanted_path(request.headers.get(PATH_HEADER), router.settings.path)
    if not router.started:
        raise ApiError(503, "The workers are still starting.", code="no_worker")

    prompt = await _tokenize(router, body)
    order = Order(prompt, _limit(prompt, body, router.context), _sampling(body), path, arrived_at)
    chat = isinstance(body, ChatBody)
    # A completion goes on from its prompt, down to a leading space; a chat's answer starts afresh.
    detokenizer = Detokenizer(router.prompts.tokenizer, before=[] if chat else prompt)
    generation = Generation(
        order, detokenizer, StopStrings(body.stop), router.dispatcher, router.metrics
    )
    return Reply(
        generation, Style(body.model, chat, body.stream, body.stream_options.include_usage)
    )


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    return bytes(body)


def _wanted_path(header: str | None, default: Path | None) -> Path | None:
    if header is None:
        return default
    name = header.strip().lower()
    if name == "auto":
        return None
    if name not in PATHS:
        raise ApiError(400, f"{PATH_HEADER} must be one of auto, {', '.join(PATHS)}.")
    return name


async def _tokenize(router: Router, body: ChatBody | CompletionBody) -> list[int]:
    prompts = router.prompts
    encode: Callable[[], list[int]]
    if isinstance(body, ChatBody):
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        length, encode = (
            sum(len(text) for message in messages for text in message.values()),
            lambda: prompts.chat(messages),
        )
    else:
        length, encode = len(body.prompt), lambda: prompts.text(body.prompt)
    if length > router.context * prompts.longest_token:
        raise _too_long(f"the prompt has {length} characters", router.context)
    if not (tokens := await asyncio.to_thread(encode)):
        raise ApiError(400, "The prompt is empty.", param="prompt")
    if max(tokens) >= router.target.config.vocabulary:
        raise ApiError(400, "The prompt has a token that the model lacks.", param="prompt")
    return tokens


def _limit(prompt: list[int], body: GenerationBody, context: int) -> int:
    if len(prompt) >= context:
        raise _too_long(f"the prompt has {len(prompt)}", context)
    if body.max_tokens and len(prompt) + body.max_tokens > context:
        raise _too_long(
            f"the prompt has {len(prompt)} and max_tokens is {body.max_tokens}", context
        )
    return len(prompt) + body.max_tokens if body.max_tokens else context


def _too_long(detail: str, context: int) -> ApiError:
    message = f"The context holds {context} tokens, answer included, but {detail}."
    return ApiError(400, message, code="context_length_exceeded")


def _sampling(body: GenerationBody) -> Sampling:
    seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
    return Sampling(body.temperature, max(0, body.top_k), body.top_p, seed)


def _describe(router: Router, member: Member) -> dict[str, Any]:
    offer = member.offer
    return {
        "id": member.id,
        "pool": offer.pool,
        "pid": offer.pid,
        "state": "ready",
        "device": offer.device,
        "kernels": offer.kernels,
        "cores": offer.cores,
        "memory_bytes": offer.memory,
        "context": offer.context,
        "paths": [path for path in PATHS if serves(member, path)],
        "requests": router.dispatcher.load[member.id],
        "kv_blocks": offer.kv_blocks,
        "kv_blocks_in_use": member.kv_blocks_in_use,
    }


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(
            ApiError(error.status_code, f"{error.detail}.").body,
            error.status_code,
            dict(error.headers or {}),
        )
    if not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    return json_response(error.body, error.status, error.headers)
