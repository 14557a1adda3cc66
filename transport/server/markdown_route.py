"""Markdown for the inspector, as trees of elements, so that the page never parses HTML."""

import functools
from typing import Any

import trio
from starlette.requests import Request
from starlette.responses import Response

from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.transport.server.responses import json_body, json_response
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

# markdown.js asks for no more at once.
_MOST_CHARACTERS = 100_000
_MOST_TEXTS = 200
_DEEPEST = 40
_SAFE_LINKS = ("http://", "https://", "mailto:")


async def markdown(request: Request, visitor: Visitor) -> Response:
    await visitor.permit("read", "_markdown", visitor.grant.session_id)
    async with json_body(request) as body:
        texts = body.get("texts")
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InvalidRequestError("texts must be a list of strings.")
    if len(texts) > _MOST_TEXTS or sum(map(len, texts)) > _MOST_CHARACTERS:
        raise InvalidRequestError(
            f"Send {_MOST_TEXTS} texts and {_MOST_CHARACTERS} characters at most."
        )
    one_at_a_time = request.app.state.gate.host.services.limiter("markdown", 1)
    trees = await trio.to_thread.run_sync(lambda: list(map(_tree_of, texts)), limiter=one_at_a_time)
    return json_response({"trees": trees})


@functools.cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False, "maxNesting": 1000}).enable(
        ["table", "strikethrough"]
    )


def _tree_of(text: str) -> list[Any] | None:
    """A node is a string, or [tag, attributes, *nodes]. `None` means: show the text as it is."""
    open_nodes: list[list[Any]] = [[]]
    try:
        blocks = _parser().parse(text)
    except RecursionError:
        return None
    for block in blocks:
        for token in (block.children or ()) if block.type == "inline" else [block]:
            if token.hidden:
                continue
            if token.nesting < 0:
                open_nodes.pop()
                continue
            open_nodes[-1].append(node := _node_of(token))
            if token.nesting > 0:
                open_nodes.append(node)
            if len(open_nodes) > _DEEPEST:
                return None
    return open_nodes[0]


def _node_of(token: Any) -> Any:
    match token.type:
        case "text":
            return token.content
        case "softbreak":
            return "\n"
        case "code_inline":
            return ["code", {}, token.content]
        case "fence" | "code_block":
            return ["pre", {}, token.content.removesuffix("\n")]
        case "link_open":
            return _link(token.attrs["href"])
        case "image":  # Showing it would load it from elsewhere.
            return [*_link(token.attrs["src"]), token.content or "image"]
        case "th_open" | "td_open":
            return [token.tag, {"align": token.attrs.get("style", ":").partition(":")[2] or None}]
    return [token.tag, {"start": token.attrs.get("start")}]


def _link(address: str) -> list[Any]:
    if not address.lower().startswith(_SAFE_LINKS):
        return ["span", {"title": address}]
    return ["a", {"href": address, "rel": "noreferrer noopener", "target": "_blank"}]


ROUTES = [guarded("POST", "/inspector/_markdown", markdown)]
