"""The status page's files. They hold no data, so they need no key; the page asks for it."""

from pathlib import Path

from starlette.responses import Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = "index.html", "page.css", "page.js", "api.js", "show.js", "charts.js", "chat.js"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

ROUTES = {"/" if name == "index.html" else f"/page/{name}": name for name in _FILES}


def page(route: str, needs_key: bool) -> Response:
    name = ROUTES[route]
    text = Path(__file__).with_name("page").joinpath(name).read_text("utf-8")
    text = text.replace("NEEDS_KEY", str(needs_key).lower())
    return Response(text, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
