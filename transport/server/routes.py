"""The HTTP routes. They translate; the rules are elsewhere."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import attrs
import h11
import trio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from cellkeep.actors.api.backends import Feed
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.runtime.node.listing import Query
from cellkeep.actors.runtime.session.stream import position_after
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.cursors import format_cursor, parse_cursor
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    NotFoundError,
    WrongNodeError,
)
from cellkeep.store_sqlite.values.events import NumberedEvent, Reset
from cellkeep.transport.lists import LABELS, LISTS
from cellkeep.transport.server.responses import (
    EventSourceResponse,
    error_body,
    error_response,
    json_body,
    json_response,
)
from cellkeep.transport.server.visitor import Visitor

Handler = Callable[[Request, Visitor], Awaitable[Response]]

CONNECTION_ERRORS = (
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    trio.TooSlowError,
    h11.RemoteProtocolError,
    ClientDisconnect,
)
# The user of any one session may call these, and names it with `?session=`.
_ABOUT_ANY_SESSION = ("/v1/agents", "/v1/openapi.json", "/inspector/_markdown")


def guarded(method: str, path: str, handler: Handler, *, signs_in: bool = True) -> Route:
    """A route whose handler can reach the runtime only as its caller may.

    If the body names the session, a mount's visitor can sign in only once `chat_body` has read it.
    """

    async def endpoint(request: Request) -> Response:
        gate = request.app.state.gate
        try:
            visitor = Visitor(gate, request)
            if signs_in or not gate.is_mounted:
                named = request.query_params.get("session") if path in _ABOUT_ANY_SESSION else None
                await visitor.sign_in(request.path_params.get("id", named))
            return await handler(request, visitor)
        except CONNECTION_ERRORS:
            return error_response(
                InvalidRequestError("The request's body is malformed or stalled.")
            )
        except Exception as error:
            return error_response(error)

    return Route(path, endpoint, methods=[method], name=handler.__name__)


def whole_number(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, str(default)).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InvalidRequestError(f"{name} must be a whole number, not {text!r:.40}.")
    return int(text)


async def health(request: Request) -> Response:
    gate = request.app.state.gate
    is_demo = any(route.path == "/demo" for route in request.app.routes)
    trouble = None
    if gate.is_stopping or gate.host.is_draining:
        trouble = "shutting_down"
    elif gate.host.router is not None and gate.host.router.doubt is not None:
        trouble = "cluster_unreachable"
    elif gate.metrics.was_disk_full_lately or durable.is_full(gate.host.folder.root):
        trouble = "disk_full"
    report = {
        "ok": trouble is None,
        "trouble": trouble,
        "needs_token": gate.needs_token,
        "demo": is_demo,
    }
    return json_response(report, 200 if report["ok"] else 503)


async def agents(request: Request, visitor: Visitor) -> Response:
    await visitor.permit("read", "agents", visitor.grant.session_id)
    listed = [
        {
            "name": agent.name,
            "description": agent.description,
            "tools": [tool.spec for tool in agent._own_tools],
        }
        for agent in request.app.state.gate.agents.values()
        if visitor.grant.agent in (None, agent.name)
    ]
    grant = visitor.grant
    access = {"session": grant.session_id, "scopes": sorted(grant.scopes)}
    return json_response({"agents": listed, "access": access})


async def listing(request: Request, visitor: Visitor) -> Response:
    of = request.url.path.rpartition("/")[2]
    names = LISTS[of].parameters
    given: dict[str, Any] = {"of": of, "labels": {}}
    # A filter that was ignored would pass for one that matched everything.
    for name, value in request.query_params.items():
        if len(set(request.query_params.getlist(name))) > 1:
            raise InvalidRequestError(f"The parameter {name!r:.40} is given more than once.")
        if name.startswith("label.") and LABELS in names:
            given["labels"][name.removeprefix("label.")] = value
        elif name in names:
            given[name] = value
        elif name != "_":
            raise InvalidRequestError(
                f"There is no parameter {name!r:.40}. There are {', '.join(names)}."
            )
    given["limit"] = whole_number(request, "limit", 100)
    with contextlib.suppress(ValueError):  # `Query` refuses the text.
        given["since"] = float(given.get("since", 0))
    return json_response(await visitor.listing(Query(**given)))


async def snapshot(request: Request, visitor: Visitor) -> Response:
    session = visitor.session(request.path_params["id"])
    found = await session.snapshot(whole_number(request, "limit", 200))
    if found.epoch is None:
        raise NotFoundError(f"There is no session {session.id!r}.")
    return json_response(found)


async def operation(request: Request, visitor: Visitor) -> Response:
    session, name = visitor.session(request.path_params["id"]), request.path_params["operation"]
    is_entry = find_operation(name).starts_a_turn
    async with json_body(request) as arguments:
        wait = arguments.pop("wait", False) if is_entry else False
        if not isinstance(wait, bool):
            raise InvalidRequestError(f"wait must be true or false, not {wait!r:.40}.")
        if wait:
            await visitor.permit("read", "read_turn", session.id)
        answer = await visitor.call(session.id, name, arguments)
    if wait:
        result = await (await session.turn(answer.run.id)).result()
        answer = {**attrs.asdict(answer, recurse=False), "result": result}
    return json_response(answer)


async def events(request: Request, visitor: Visitor) -> Response:
    session = visitor.session(request.path_params["id"])
    after = request.headers.get("last-event-id") or request.query_params.get("after")
    if "text/event-stream" not in ", ".join(request.headers.getlist("accept")).lower():
        limit = whole_number(request, "limit", 500)
        return json_response(await session.read_events(after, limit=limit))
    gate = request.app.state.gate
    feed = await visitor.subscribe(session.id, after, lambda: not gate.is_leaving)
    return EventSourceResponse(_event_frames(feed), visitor)


async def _event_frames(feed: Feed) -> AsyncGenerator[bytes, None]:
    with contextlib.closing(feed):
        while True:
            try:
                items = await feed.receive()
            except WrongNodeError:
                yield b"retry: 100\n\n"  # The client comes back, to another process.
                return
            except CellkeepError as error:
                yield b"event: error\ndata: %s\n\n" % codec.encode(error_body(error))
                return
            epoch, seq = parse_cursor(feed.cursor)
            frames = []
            for item in items:
                if isinstance(item.event, NumberedEvent | Reset):
                    cursor = format_cursor(*position_after(item.event, epoch, seq))
                    frames.append(b"id: %s\n" % cursor.encode())
                frames.append(b"data: %s\n\n" % item.json)
            yield b"".join(frames)


ROUTES: list[BaseRoute] = [
    Route("/healthz", health),
    guarded("GET", "/v1/agents", agents),
    *(guarded("GET", f"/v1/{name}", listing) for name in LISTS),
    guarded("GET", "/v1/sessions/{id}", snapshot),
    guarded("GET", "/v1/sessions/{id}/events", events),
    guarded("POST", "/v1/sessions/{id}/{operation}", operation),
]
