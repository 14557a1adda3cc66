"""The one ASGI app, which `serve` and a mount both run. It runs on trio."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError, NotFoundError
from cellkeep.transport.adapters import ag_ui, ai_sdk
from cellkeep.transport.server import (
    artifact_routes,
    markdown_route,
    metrics,
    openapi,
    request_heads,
    routes,
    sockets,
    static_routes,
)
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.responses import error_response

# `routes` follows `artifact_routes`, or it would take "artifacts" for an operation's name.
_MODULES = (artifact_routes, routes, ai_sdk, ag_ui, metrics, openapi, markdown_route, static_routes)
ALL_ROUTES: list[BaseRoute] = [route for module in _MODULES for route in module.ROUTES]


def build_app(gate: Gate, more_routes: Sequence[BaseRoute] = ()) -> ASGIApp:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=gate.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_credentials=gate.is_mounted,
        expose_headers=["x-vercel-ai-ui-message-stream"],
    )
    http = Starlette(
        routes=[*more_routes, *ALL_ROUTES],
        middleware=[cors] if gate.origins else [],
        exception_handlers={HTTPException: _no_such_route},
    )
    http.router.redirect_slashes = False
    http.state.gate = gate

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if is_a_socket := scope["type"] == "websocket":
            await receive()
        try:
            request_heads.check_target(scope)
            gate.check_site(HTTPConnection(scope).headers)
        except CellkeepError as error:
            if is_a_socket:
                await sockets.refuse(scope, send, error)
            else:
                await error_response(error)(scope, receive, send)
            return
        if is_a_socket:
            await sockets.serve_socket(gate, scope, receive, send)
        else:
            await http(scope, receive, send)

    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    asked = f"{request.method} {request.scope['path']!r:.300}"
    if isinstance(error, HTTPException) and error.status_code == 405:
        response = error_response(InvalidRequestError(f"{asked} uses the wrong method."))
        response.status_code = 405
        response.headers.update(error.headers or {})
        return response
    return error_response(NotFoundError(f"There is no route for {asked}."))
