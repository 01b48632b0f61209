"""Errors, in the shapes that OpenAI's and Anthropic's clients expect."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    _: KW_ONLY
    code: str | None = None
    param: str | None = None
    retry_after: int = 1  # Seconds.

    def __str__(self) -> str:
        return self.message

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)} if self.status in (429, 503) else {}

    @property
    def body(self) -> dict[str, Any]:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Agents that shorten their history look for these words.
        words = "prompt is too long: " * (self.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": f"{words}{self}"}}


class ClientLeft(ApiError):
    """Only the log sees it. The status is nginx's."""

    def __init__(self) -> None:
        super().__init__(499, "The client left.", code="client_left")


def invalid_value(param: str | None, message: str) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
