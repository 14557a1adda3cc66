"""The JavaScript client and the inspector. They hold no data, so they need no token."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent.parent / "static"
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "cache-control": "no-cache",
    "referrer-policy": "no-referrer",
    "content-security-policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'"
    ),
}


def _route(file: Path) -> Route:
    async def static(request: Request) -> Response:
        return Response(file.read_bytes(), 200, _HEADERS, _TYPES.get(file.suffix, "text/plain"))

    name = file.relative_to(_FOLDER).as_posix()
    return Route("/" if name == "inspector/index.html" else f"/{name}", static)


ROUTES = [_route(file) for file in sorted(_FOLDER.rglob("*")) if file.is_file()]
