"""The HTTP routes. A request can be followed from `Routes.generate` down."""

import secrets
import time
from dataclasses import replace

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from .api.anthropic import CountTokensBody, MessagesBody
from .api.body import BodyReader
from .api.chat import ChatBody
from .api.completions import CompletionBody
from .api.fields import Body, Json
from .api.request import GenerationRequest
from .api.responses import ResponseBody
from .api.tokens import DetokenizeBody, TokenizeBody
from .errors import ApiError, invalid_value, shutting_down
from .generation import Generation
from .middleware import RequestLog, with_middleware
from .monitoring import pages, status
from .replies import PATH_HEADER, Reply, error_response, json_response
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
_TOKENIZER_ROUTES: dict[str, type[TokenizeBody | DetokenizeBody | CountTokensBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


def create_app(router: Router) -> ASGIApp:
    routes = Routes(router)
    app = FastAPI(title="twinpool", docs_url=None, redoc_url=None, redirect_slashes=False)
    bodies: dict[str, type[Body]] = {**_GENERATION_ROUTES, **_TOKENIZER_ROUTES}
    for route, kind in bodies.items():
        schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        handler = routes.generate if route in _GENERATION_ROUTES else routes.convert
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
        try:
            return await self._generate(http_request)
        except ApiError as error:
            if refused := self._router.metrics.refused.get(error.code or ""):
                refused.inc()
            raise

    async def _generate(self, http_request: Request) -> Response:
        router, kind = self._router, _GENERATION_ROUTES[http_request.scope["route"].path]
        log: RequestLog = http_request.scope["log"]
        path = _wanted_path(http_request.headers.get(PATH_HEADER), router.settings.path)
        preprocessor = router.preprocessor(path)

        def prepare(fields: Json) -> tuple[AnyGenerationBody, GenerationRequest]:
            defaults = {k: v for k, v in preprocessor.defaults.items() if fields.get(k) is None}
            body = kind.parse(fields | defaults)
            self._check_model(body.model)
            return body, body.to_request(preprocessor)

        router.check_open()
        if router.learner:
            router.learner.give_way(time.monotonic())
        body, request = await self._body_reader.read(http_request, prepare)
        learner = None if request.salt else router.learner
        if not router.settings.prefix_cache:
            # A new salt keeps a request out of the prefix cache. Its samples still share KV.
            request = replace(request, salt=secrets.token_hex(16))
        # A header holds only a line of ASCII, and a warning may name what the client wrote.
        log.warning = ascii(" ".join(request.warnings))[1:-1][:_LONGEST_WARNING]
        vocabulary = preprocessor.vocabulary
        log.generation = generation = Generation(
            request, path, log.arrived_at, vocabulary, router.dispatcher, router.metrics, learner
        )
        router.choices.append((generation.path, generation.reason))
        return Reply(generation, body.writer(preprocessor), log.warning)

    async def convert(self, http_request: Request) -> Response:
        kind = _TOKENIZER_ROUTES[http_request.scope["route"].path]
        preprocessor = self._router.preprocessor(self._router.settings.path)

        def answer(fields: Json) -> Response:
            body = kind.parse(fields)
            if body.model is not None:
                self._check_model(body.model)
            return json_response(body.answer(preprocessor))

        return await self._body_reader.read(http_request, answer)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._describe_model())

    async def workers(self) -> Response:
        return json_response(status.workers(self._router))

    async def status(self, http_request: Request) -> Response:
        with_steps = http_request.query_params.get("steps") == "true"
        return json_response(status.status(self._router, with_steps))

    async def recent(self) -> Response:
        return json_response(self._router.metrics.recent.describe(time.monotonic()))

    async def page(self, http_request: Request) -> Response:
        return pages.page(http_request.scope["route"].path, bool(self._router.settings.api_key))

    async def health(self) -> Response:
        if self._router.is_closing:
            raise shutting_down()
        if not self._router.healthy:
            raise ApiError(503, "Waiting for workers.", code="no_worker")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        text = generate_latest(self._router.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _check_model(self, name: str) -> None:
        if name != (served := self._router.settings.served_name):
            message = f"No model {name[:200]!r} here. This server has {served!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def _describe_model(self) -> Json:
        return {
            "id": self._router.settings.served_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "twinpool",
            "max_model_len": self._router.context,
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
