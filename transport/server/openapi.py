"""The HTTP routes as an OpenAPI document. Those of operations come from their table."""

import functools
import importlib.metadata
import inspect
import re
from typing import Any, get_args

import attrs
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.store_sqlite.values.events import AnyEvent
from cellkeep.store_sqlite.values.records import Failure, TurnResult
from cellkeep.transport.lists import LABELS, LISTS
from cellkeep.transport.server.responses import json_response
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

_JSON, _BYTES, _STREAM = "application/json", "*/*", "text/event-stream"


@attrs.frozen
class _Route:
    """`result` is a type, for JSON, or another media type."""

    id: str
    method_and_path: str
    summary: str
    result: Any = dict
    query: str = ""
    body: str | None = None


_SESSION = "/v1/sessions/{id}"
_OTHER_ROUTES = [
    _Route("health", "GET /healthz", "Whether the server is well. It needs no token."),
    _Route("metrics", "GET /metrics", "Metrics for Prometheus.", "text/plain"),
    _Route("openapi", "GET /v1/openapi.json", "This document."),
    _Route("agents", "GET /v1/agents", "The agents and their tools."),
    *(
        _Route(
            name,
            f"GET /v1/{name}",
            summary + f" `{LABELS}=VALUE` filters by a label." * (LABELS in parameters),
            result,
            " ".join(each for each in parameters if each != LABELS),
        )
        for name, (result, parameters, summary) in LISTS.items()
    ),
    _Route(
        "get_session",
        f"GET {_SESSION}",
        "The session's snapshot, or 404.",
        OPERATIONS["snapshot"].result_type,
        "limit",
    ),
    _Route(
        "get_events",
        f"GET {_SESSION}/events",
        f"A page of events; with `Accept: {_STREAM}`, a stream.",
        OPERATIONS["read_events"].result_type,
        "after limit",
    ),
    _Route(
        "upload_artifact",
        f"POST {_SESSION}/artifacts",
        "Store the body as an artifact.",
        OPERATIONS["add_artifact"].result_type,
        "name description",
        _BYTES,
    ),
    _Route(
        "download_artifact",
        f"GET {_SESSION}/artifacts/{{artifact_id}}",
        "An artifact's bytes, or a `Range` of them.",
        _BYTES,
    ),
    _Route(
        "chat",
        "POST /v1/chat/{agent}",
        "The AI SDK's chat protocol. The body is what its `useChat` sends.",
        _STREAM,
        body=_JSON,
    ),
    _Route("chat_stream", "GET /v1/chat/{agent}/{id}/stream", "Rejoin a live reply.", _STREAM),
    _Route("chat_messages", "GET /v1/chat/{agent}/{id}/messages", "The chat, for the AI SDK."),
    _Route("chat_stop", "POST /v1/chat/{agent}/{id}/stop", "Stop the live turn."),
    _Route(
        "ag_ui",
        "POST /v1/ag-ui/{agent}",
        "The AG-UI protocol. The body is its `RunAgentInput`.",
        _STREAM,
        body=_JSON,
    ),
]


async def openapi(request: Request, visitor: Visitor) -> Response:
    await visitor.permit("read", "openapi", visitor.grant.session_id)
    return json_response(document())


@functools.cache
def document() -> dict[str, Any]:
    types = [Failure, TurnResult, dict, *get_args(AnyEvent)]
    types += [route.result for route in LISTS.values()]
    types += [kind for row in OPERATIONS.values() for kind in (row.arguments.type, row.result_type)]
    found, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, found, strict=True))
    _describe_events(components, schemas)
    failure = {**schemas[Failure], "description": "Some errors have further fields."}
    error = _content(_JSON, {"type": "object", "properties": {"error": failure}})
    paths: dict[str, Any] = {}

    def add(route: _Route, more: dict[str, Any]) -> None:
        method, path = route.method_and_path.split()
        is_json = not isinstance(route.result, str)
        result = _content(_JSON, schemas[route.result]) if is_json else _content(route.result, {})
        paths.setdefault(path, {})[method.lower()] = {
            "operationId": route.id,
            "summary": route.summary,
            "parameters": _parameters(path, route.query),
            "responses": {
                "200": {"description": "The result.", **result},
                "default": {"description": "An error.", **error},
            },
            **more,
        }

    for row in OPERATIONS.values():
        arguments = components[row.arguments.type.__name__]
        arguments["additionalProperties"] = False
        if row.starts_a_turn:
            arguments["properties"]["wait"] = {"type": "boolean"}
            components[row.result_type.__name__]["properties"]["result"] = schemas[TurnResult]
        summary, _, description = inspect.cleandoc(row.__doc__ or "").partition("\n\n")
        more = {
            "description": description,
            "x-scope": row.scope,
            "x-repeatable": row.repeatable,
            "requestBody": _content(_JSON, schemas[row.arguments.type]),
        }
        add(_Route(row.name, f"POST {_SESSION}/{row.name}", summary, row.result_type), more)
    for route in _OTHER_ROUTES:
        add(route, {"requestBody": _content(route.body, {})} if route.body else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "cellkeep", "version": importlib.metadata.version("cellkeep")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}, {}],
    }


def _describe_events(components: dict[str, Any], schemas: dict[Any, Any]) -> None:
    """msgspec cannot describe a union of attrs classes, so fields that hold events are `Any`."""
    kinds = get_args(AnyEvent)
    for kind in kinds:
        schema = components[schemas[kind]["$ref"].rpartition("/")[2]]
        schema["required"] = ["type", *schema.get("required", ())]
    components["Event"] = {
        "description": "Told apart by `type`. A later release may add kinds.",
        "oneOf": [schemas[kind] for kind in kinds],
    }
    event = {"$ref": "#/components/schemas/Event"}
    components["EventPage"]["properties"]["events"] = {"type": "array", "items": event}
    components["ChildEvent"]["properties"]["event"] = event


def _content(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": schema}}}


def _parameters(path: str, query: str) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "in": place,
            "required": place == "path",
            "schema": {"type": {"limit": "integer", "since": "number"}.get(name, "string")},
        }
        for place, names in (("path", re.findall(r"{(\w+)}", path)), ("query", query.split()))
        for name in names
    ]


ROUTES = [guarded("GET", "/v1/openapi.json", openapi)]
