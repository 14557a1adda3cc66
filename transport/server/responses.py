"""Reading JSON requests, and writing JSON, errors and server-sent events."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cellkeep.actors.background import open_background
from cellkeep.actors.logs import log
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    TooLargeError,
    error_to_wire,
)
from cellkeep.transport.server.request_heads import BadHeadError
from cellkeep.transport.server.visitor import Visitor

_KEEP_ALIVE_SECONDS = 15


def json_response(value: Any, status: int = 200) -> Response:
    return Response(codec.encode(value), status, {"cache-control": "no-store"}, "application/json")


def error_body(error: Exception) -> dict[str, Any]:
    if not isinstance(error, CellkeepError):
        log.error("A request failed.", exc_info=error)
        error = CellkeepError("The server failed. Its log says why.")
    return {"error": error_to_wire(error)}


def error_response(error: Exception) -> Response:
    status = error.http_status if isinstance(error, CellkeepError) else 500
    response = json_response(error_body(error), status)
    if isinstance(error, BadHeadError):
        response.status_code = error.status
        response.headers.update(dict(error.headers))
    elif status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif status == 429:
        response.headers["retry-after"] = "1"
    return response


@contextlib.asynccontextmanager
async def json_body(request: Request) -> AsyncIterator[dict[str, Any]]:
    """The body as an object. It counts against the server's memory, and is emptied at the end."""
    gate = request.app.state.gate
    limits = gate.host.limits
    most = limits.request_bytes
    if (size := int(request.headers.get("content-length", 0))) > most:
        raise TooLargeError(f"The request is {size} bytes; the limit is {limits.request_bytes}.")
    # Only what has arrived counts, or a few idle requests could claim it all.
    with gate.holding(0) as grow_to:
        body = bytearray()
        with trio.fail_after(limits.stall_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise TooLargeError(f"The request is over {limits.request_bytes} bytes.")
                grow_to(len(body))
        value = codec.parse(bytes(body), "The request body") if body.strip() else {}
        if not isinstance(value, dict):
            raise InvalidRequestError("The request body must be a JSON object.")
        del body
        yield value
        value.clear()


class EventSourceResponse(Response):
    """Sends what `frames` yields until it or the visitor's access ends, and comments meanwhile."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        visitor: Visitor,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.media_type = "text/event-stream"
        self.init_headers(
            {"cache-control": "no-store", "x-accel-buffering": "no", **(headers or {})}
        )
        self._frames = frames
        self._visitor = visitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lock = trio.Lock()

        async def write(data: bytes) -> None:
            async with lock:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await trio.sleep(_KEEP_ALIVE_SECONDS)
                await write(b":\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await write(b"")
        if scope["method"] != "HEAD":
            with contextlib.suppress(CellkeepError):  # The client's next request is told why.
                async with (
                    self._visitor.while_allowed(),
                    open_background() as nursery,
                    contextlib.aclosing(self._frames),
                ):
                    nursery.start_soon(keep_alive)
                    async for frame in self._frames:
                        await write(frame)
        await send({"type": "http.response.body"})
