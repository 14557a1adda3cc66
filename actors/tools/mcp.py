"""An MCP server's tools, as an agent's."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import re
import shlex
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Any

import trio

from cellkeep.actors import extras
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.tools.results import ToolResult
from cellkeep.actors.tools.tool import Approval, CutOffError, Tool
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    RunFailedError,
    ToolError,
    describe,
)

_CONNECT_SECONDS = 60
# The SDK words these itself, when a proxy answers for the server or the answer is unreadable.
_NO_ANSWER = re.compile("Server returned an error response|Failed to parse|Unexpected content type")


class MCPServer:
    """Put it among an agent's tools. Give a `command` to start, or the `url` of a server.

    approval: `True` for every tool, some tools' names, or a mapping from name to predicate.
    rerun: the tools that are safe to run again after a crash.
    only: the tools to offer.
    prefix: goes before each name that the model sees.
    timeout: seconds that a call may run.
    """

    def __init__(
        self,
        command: str | Sequence[str] | None = None,
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        approval: bool | Collection[str] | Mapping[str, Approval] = False,
        rerun: Collection[str] = (),
        only: Collection[str] | None = None,
        prefix: str = "",
        timeout: float | None = 300,
    ) -> None:
        if bool(command) == bool(url):
            raise InvalidRequestError("An MCPServer needs either a command or a url.")
        if any(isinstance(names, str) for names in (approval, rerun, only)):
            raise InvalidRequestError(
                "approval, rerun and only take a list of names, not one name."
            )
        self._mcp = extras.require("mcp", "mcp")
        self._command = shlex.split(command) if isinstance(command, str) else list(command or ())
        self._url = url
        self._env = dict(env) if env else None
        self._headers = dict(headers or {})
        self._approve_all = approval is True
        named = () if isinstance(approval, bool) else approval
        self._approval = dict(named) if isinstance(named, Mapping) else dict.fromkeys(named, True)
        self._rerun, self._only, self._prefix, self._timeout = rerun, only, prefix, timeout
        self._listed: list[Any] | None = None

    def __repr__(self) -> str:
        # Arguments and URLs often hold keys.
        return f"<MCPServer {self._command[0] if self._command else 'over HTTP'}>"

    async def _tools(self, kernel: Kernel) -> list[Tool]:
        """Asked at the start of each run, which also restarts a server that died while idle."""
        for last_try in (False, True):
            try:
                async with self._client(kernel) as client:
                    with trio.fail_after(_CONNECT_SECONDS):
                        self._listed = await _list_all(client)
                break
            except Exception as error:
                if last_try and self._listed is None:
                    message = f"{self!r} could not be reached: {describe(error)}"
                    raise RunFailedError(message, cause="mcp_unavailable") from None
                log.warning("%r failed: %s", self, describe(error))
        offered = {listed.name: listed for listed in self._listed or ()}
        # A misspelt name would leave the real tool without its approval.
        if unknown := {*self._approval, *self._rerun, *(self._only or ())} - offered.keys():
            message = f"{self!r} has no tool {min(unknown)!r}. It has: {', '.join(offered)}."
            raise RunFailedError(message, cause="mcp_unknown_tool")
        wanted = offered if self._only is None else self._only
        return [self._as_tool(kernel, offered[name]) for name in wanted]

    def _as_tool(self, kernel: Kernel, listed: Any) -> Tool:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + listed.name)[:64]
        return Tool(
            spec=ToolSpec(name, listed.description or "", listed.input_schema),
            function=functools.partial(self._call, kernel, listed.name),
            approval=self._approve_all or self._approval.get(listed.name, False),
            on_crash="rerun" if listed.name in self._rerun else "report",
            timeout=self._timeout,
        )

    async def _call(self, kernel: Kernel, name: str, /, **arguments: Any) -> Any:
        async with self._client(kernel) as client:
            result = await client.call_tool(name, arguments)
        value = _value_of(result)
        if result.is_error:
            raise ToolError(value if isinstance(value, str) else codec.to_text(value))
        images = [
            {"data": base64.b64decode(block.data), "media_type": block.mime_type}
            for block in result.content
            if block.type == "image"
        ]
        return ToolResult(value, images) if images else value

    @contextlib.asynccontextmanager
    async def _client(self, kernel: Kernel) -> AsyncIterator[Any]:
        errors = self._mcp.shared.exceptions
        client = await kernel.services.get(self, functools.partial(self._connect, kernel))
        try:
            yield client
        except Exception as error:
            if isinstance(error, errors.SessionNotFoundError):
                kernel.services.discard(self, client)
                raise ToolError("The MCP server had restarted, and did nothing.") from None
            if type(error) is RuntimeError:  # How the SDK refuses an answer, as for its schema.
                raise CutOffError(f"The MCP server's answer was not valid ({error}).") from None
            lost = (errors.ConnectionClosedError, errors.RequestTimeoutError)
            if isinstance(error, lost) or not isinstance(error, errors.MCPError):
                kernel.services.discard(self, client)
            elif not _NO_ANSWER.match(error.message):
                raise ToolError(describe(error)) from error  # The server's answer to the model.
            raise CutOffError(f"The MCP server gave no answer ({type(error).__name__}).") from None

    @contextlib.asynccontextmanager
    async def _connect(self, kernel: Kernel) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        with trio.fail_after(_CONNECT_SECONDS) as connecting:
            async with contextlib.AsyncExitStack() as stack:
                server: Any
                if self._url is None:
                    program, *arguments = self._command
                    server = self._mcp.StdioServerParameters(
                        command=program, args=arguments, env=self._env
                    )
                else:
                    http = httpx2.AsyncClient(headers=self._headers, timeout=None)
                    await stack.enter_async_context(http)
                    server = streamable_http_client(
                        self._url, http_client=http, max_sse_event_size=kernel.limits.artifact_bytes
                    )
                client = await stack.enter_async_context(self._mcp.Client(server))
                connecting.deadline = float("inf")
                yield client


async def _list_all(client: Any) -> list[Any]:
    page = await client.list_tools(cache_mode="refresh")
    listed = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        listed += page.tools
    return listed


def _value_of(result: Any) -> Any:
    """The result's text, its structured content, or both where they say different things."""
    texts, structured = [_as_text(block) for block in result.content], result.structured_content
    text = "\n".join(texts)
    if structured is None or not text:
        return text or structured
    media = [block.data for block in result.content if getattr(block, "data", None)]
    if any(data in codec.to_text(structured) for data in media):
        return text
    # Servers repeat their structured content as text, and wrap a bare value in "result".
    parsed = [_parsed(each) for each in texts]
    repeats = [text, texts, parsed, *parsed[:1]] if len(texts) == 1 else [texts, parsed]
    if any(structured in (repeat, {"result": repeat}) for repeat in repeats):
        return text
    return {"text": text, "structured_content": structured}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _as_text(block: Any) -> str:
    if block.type == "text":
        return str(block.text)
    if block.type == "image":
        return f"[An image, {block.mime_type}]"
    resource = getattr(block, "resource", block)
    fields = ("uri", "name", "title", "description", "mime_type")
    known = ", ".join(f"{f}: {value}" for f in fields if (value := getattr(resource, f, None)))
    if block.type == "resource_link":
        return f"[A link to a resource. {known}]"
    if isinstance(text := getattr(resource, "text", None), str):
        return f"[A resource. {known}]\n{text}"
    return f"[{block.type} content, which is not shown. {known}]"
