"""The HTTP routes. A request can be followed from `Routes.generate` down."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from ..bridge.messages.pooling import Input
from ..checkpoint.pooling.spec import PoolingTask
from .api.anthropic import CountTokensBody, MessagesBody
from .api.body import BodyReader
from .api.chat import ChatBody
from .api.completions import CompletionBody
from .api.fields import Body, Json
from .api.pooling import EmbeddingBody, PoolingBody, RerankBody
from .api.request import GenerationRequest
from .api.responses import ResponseBody
from .api.tokens import DetokenizeBody, TokenizeBody
from .errors import ApiError, invalid_value, shutting_down
from .generation import Generation
from .middleware import RequestLog, with_middleware
from .models.base import ServedModel
from .models.generative import GenerativeModel
from .models.pooled import PooledModel
from .monitoring import pages, status
from .monitoring.exposition import exposition
from .replies import PATH_HEADER, Reply, error_response, json_response, unless_client_leaves
from .router import Router
from .routing.placement import PATHS, Path

AnyGenerationBody = ChatBody | CompletionBody | ResponseBody | MessagesBody

_LONGEST_WARNING = 1024
_GENERATION_ROUTES: dict[str, type[AnyGenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessagesBody,
}
_POOLING_ROUTES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
}
_TASKS = {
    None: ("generate text", "a MODEL"),
    "embed": ("embed", "--embedding-model"),
    "rerank": ("rerank", "--rerank-model"),
}
_TOKENIZER_ROUTES: dict[str, type[TokenizeBody | DetokenizeBody | CountTokensBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


def create_app(router: Router) -> ASGIApp:
    routes = Routes(router)
    app = FastAPI(title="twinpool", docs_url=None, redoc_url=None, redirect_slashes=False)
    bodies: dict[str, type[Body]] = {**_GENERATION_ROUTES, **_POOLING_ROUTES, **_TOKENIZER_ROUTES}
    handlers = dict.fromkeys(_GENERATION_ROUTES, routes.generate)
    handlers |= dict.fromkeys(_POOLING_ROUTES, routes.pool)
    for route, kind in bodies.items():
        schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        handler = handlers.get(route, routes.convert)
        app.post(route, operation_id=kind.__name__, openapi_extra={"requestBody": body})(handler)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/workers")(routes.workers)
    app.get("/status")(routes.status)
    app.get("/status/recent")(routes.recent)
    for route in pages.ROUTES:
        app.get(route, include_in_schema=False)(routes.page)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)

    # The routes parse their own bodies, off the event loop, so FastAPI does not know the schemas.
    _, described = models_json_schema(
        [(kind, "validation") for kind in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(described["$defs"])
    known = [route for route in app.routes if isinstance(route, Route)]
    for route in known:  # Probes use HEAD. It is added now, so that the description lacks it.
        if route.methods and "GET" in route.methods:
            route.methods.add("HEAD")
    paths, settings = [route.path for route in known], router.settings
    return with_middleware(app, paths, settings.api_key, settings.cors_origins)


class Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started_at = int(time.time())
        self._body_reader = BodyReader()

    async def generate(self, http_request: Request) -> Response:
        router, kind = self._router, _GENERATION_ROUTES[http_request.scope["route"].path]
        log: RequestLog = http_request.scope["log"]
        header = http_request.headers.get(PATH_HEADER)
        paths: dict[GenerativeModel, Path | None] = {
            each: _wanted_path(header, each.settings.path) for each in router.generative
        }
        preprocessors = {each: each.preprocessor(path) for each, path in paths.items()}

        def prepare(fields: Json) -> tuple[GenerativeModel, AnyGenerationBody, GenerationRequest]:
            model = self._generative(fields, log)
            defaults = preprocessors[model].defaults
            body = kind.parse(fields | {k: v for k, v in defaults.items() if fields.get(k) is None})
            return model, body, body.to_request(preprocessors[model])

        with self._admitting(log):
            model, body, request = await self._body_reader.read(http_request, prepare)
            learner, preprocessor = None if request.salt else model.learner, preprocessors[model]
            if not model.settings.prefix_cache:
                # A new salt keeps a request out of the prefix cache. Its samples still share KV.
                request = replace(request, salt=secrets.token_hex(16))
            # A header holds only a line of ASCII, and a warning may name what the client wrote.
            log.warning = ascii(" ".join(request.warnings))[1:-1][:_LONGEST_WARNING]
            log.generation = generation = Generation(
                request, paths[model], log.arrived_at, preprocessor.vocabulary, model.dispatcher,
                model.metrics, learner,
            )  # fmt: skip
        model.choices.append((generation.path, generation.reason))
        return Reply(generation, body.writer(preprocessor), log.warning)

    async def pool(self, http_request: Request) -> Response:
        kind, log = _POOLING_ROUTES[http_request.scope["route"].path], http_request.scope["log"]

        def prepare(fields: Json) -> tuple[PooledModel, PoolingBody, list[Input]]:
            body = kind.parse(fields)
            model = cast(PooledModel, self._model_for(kind.task, body.model, log))
            return model, body, body.inputs(model.encoder)

        with self._admitting(log):
            model, body, inputs = await self._body_reader.read(http_request, prepare)
            vectors = await unless_client_leaves(model.pool(inputs), http_request.receive)
        tokens, name = sum(len(each.tokens) for each in inputs), model.settings.served_name
        reply = await asyncio.to_thread(body.reply, name, model.encoder, vectors, tokens)
        return json_response(reply)

    async def convert(self, http_request: Request) -> Response:
        kind, log = _TOKENIZER_ROUTES[http_request.scope["route"].path], http_request.scope["log"]
        preprocessors = {m: m.preprocessor(m.settings.path) for m in self._router.generative}

        def answer(fields: Json) -> Response:
            preprocessor = preprocessors[self._generative(fields, log)]
            return json_response(kind.parse(fields).answer(preprocessor))

        return await self._body_reader.read(http_request, answer)

    async def models(self) -> Response:
        data = [self._describe(model) for model in self._router.models]
        return json_response({"object": "list", "data": data})

    async def model(self, name: str) -> Response:
        return json_response(self._describe(self._router.model(name)))

    async def workers(self) -> Response:
        return json_response(status.workers(self._router))

    async def status(self, http_request: Request) -> Response:
        with_steps = http_request.query_params.get("steps") == "true"
        return json_response(status.status(self._router, self._queried(http_request), with_steps))

    async def recent(self, http_request: Request) -> Response:
        return json_response(self._queried(http_request).metrics.recent.describe(time.monotonic()))

    async def page(self, http_request: Request) -> Response:
        return pages.page(http_request.scope["route"].path, bool(self._router.settings.api_key))

    async def health(self) -> Response:
        if self._router.is_closing:
            raise shutting_down()
        if not self._router.healthy:
            raise ApiError(503, "Waiting for workers.", code="no_worker")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(exposition(self._router.models), media_type=CONTENT_TYPE_LATEST)

    @contextmanager
    def _admitting(self, log: RequestLog) -> Iterator[None]:
        """Counts a refusal. One before the body is read counts for the default model."""
        router = self._router
        try:
            router.check_open()
            router.pause_training()
            yield
        except ApiError as error:
            model = router.model(log.model) if log.model else router.default
            if refused := model.metrics.refused.get(error.code or ""):
                refused.inc()
            raise

    def _generative(self, fields: Json, log: RequestLog) -> GenerativeModel:
        """A name that is no text is left to the body's own error."""
        name = given if isinstance(given := fields.get("model"), str) else None
        return cast(GenerativeModel, self._model_for(None, name, log))

    def _model_for(
        self, task: PoolingTask | None, name: str | None, log: RequestLog
    ) -> ServedModel:
        """With no name, the first that can do the task."""
        able = [model for model in self._router.models if model.settings.task == task]
        verb, option = _TASKS[task]
        if not able:
            message = f"No model here can {verb}. Start the server with {option}."
            raise ApiError(404, message, code="model_not_found", param="model")
        if (model := able[0] if name is None else self._router.model(name)) not in able:
            message = f"{name!r} cannot {verb}. Ask for {able[0].settings.served_name!r}."
            raise invalid_value("model", message)
        log.model = model.settings.served_name if len(self._router.models) > 1 else None
        return model

    def _queried(self, http_request: Request) -> ServedModel:
        name = http_request.query_params.get("model")
        return self._router.model(name) if name else self._router.default

    def _describe(self, model: ServedModel) -> Json:
        return {
            "id": model.settings.served_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "twinpool",
            "max_model_len": model.context,
            "task": model.settings.task or "generate",
            "aliases": model.settings.aliases,
        }


def _wanted_path(header: str | None, default: Path | None) -> Path | None:
    """None is `auto`."""
    if header is None:
        return default
    name = header.strip().lower()
    if name == "auto":
        return None
    if name not in PATHS:
        raise invalid_value(None, f"{PATH_HEADER} must be one of auto, {', '.join(PATHS)}.")
    return name


async def _error_response(http_request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        message = f"{error.detail}. {_routes_in_words(http_request.app.openapi())}"
        error = ApiError(error.status_code, message, code="unknown_url")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    http_request.scope["log"].error = error
    return error_response(error, http_request.scope, headers)


def _routes_in_words(openapi: Json) -> str:
    routes = [f"{m.upper()} {path}" for path, methods in openapi["paths"].items() for m in methods]
    return f"The routes are {', '.join(routes)}."
