"""One connection to an MCP server, which many calls share, and what became of each call."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import attrs
import trio

from cellkeep.actors.tools.tool import CutOffError
from cellkeep.store_sqlite.values.errors import RunFailedError, ToolError, describe

CONNECT_SECONDS = 60
# The SDK words these itself, when the server's answer is missing or unreadable.
_NO_ANSWER = re.compile(
    "Failed to parse (JSON response|SSE message):|Unexpected content type:|SSE stream failed:"
    "|server answered a request with 202|Server response contains undecodable"
)


class StaleError(Exception):
    """The call did not run, because the connection was of no more use. A new one may do."""


@attrs.define
class _Attempt:
    """The SDK's errors do not say whether a request went out, or how HTTP answered it."""

    was_sent: bool = False
    status: int = 200
    result: dict[str, Any] | None = None


_attempt = contextvars.ContextVar[_Attempt | None]("attempt", default=None)


class Connection:
    def __init__(self, client: Any, is_remote: bool) -> None:
        self._client, self._is_remote = client, is_remote
        self._users, self._unused = 0, trio.Event()
        self.is_broken = False

    async def list_tools(self) -> list[Any]:
        with self._in_use(), trio.fail_after(CONNECT_SECONDS):
            page = await self._client.list_tools(cache_mode="refresh")
            listed = list(page.tools)
            while page.next_cursor:
                page = await self._client.list_tools(cursor=page.next_cursor)
                listed += page.tools
            return listed

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The result as the server wrote it, even if the SDK finds fault with a part of it."""
        token = _attempt.set(attempt := _Attempt())
        try:
            with self._in_use():
                await self._client.call_tool(name, arguments)
        except Exception as error:
            if attempt.result is None:
                raise self._failure(error, attempt) from None
        finally:
            _attempt.reset(token)
        if attempt.result is None:
            raise CutOffError("The MCP server's answer was not a tool's result.")
        return attempt.result

    def _failure(self, error: Exception, attempt: _Attempt) -> Exception:
        import httpx2
        from mcp.shared import exceptions as errors

        is_closed = isinstance(error, errors.ConnectionClosedError)
        if isinstance(error, errors.SessionNotFoundError) or (is_closed and not attempt.was_sent):
            self.is_broken = True
            return StaleError()
        self.is_broken |= is_closed and not self._is_remote
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            if attempt.status == 200 and error.__cause__.request.method == "POST":
                return ToolError("The MCP server could not be reached, so the call did not run.")
        elif 300 <= attempt.status < 500:
            why = f" {error}" if attempt.status == 400 else ""
            return ToolError(f"The MCP server refused the call with HTTP {attempt.status}.{why}")
        elif not attempt.was_sent:
            return ToolError(f"The call could not be sent. {describe(error)}")
        is_answer = isinstance(error, errors.MCPError) and not _NO_ANSWER.match(error.message)
        if is_answer and not is_closed and attempt.status < 300:
            return ToolError(describe(error))
        return CutOffError(f"The MCP server gave no answer ({type(error).__name__}).")

    @contextlib.contextmanager
    def _in_use(self) -> Any:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._unused.set()

    async def wait_until_unused(self) -> None:
        while self._users:
            self._unused = trio.Event()
            await self._unused.wait()


@contextlib.asynccontextmanager
async def connect(
    command: list[str],
    env: dict[str, str] | None,
    url: str | None,
    headers: Mapping[str, str],
    largest_event: int,
) -> AsyncIterator[Connection]:
    """It closes only when its calls have ended, so that one call cannot cut another off."""
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    statuses = collections.deque([200], maxlen=1)

    async def note_last(response: Any) -> None:
        statuses.append(response.status_code)

    with trio.fail_after(CONNECT_SECONDS) as connecting:
        async with contextlib.AsyncExitStack() as stack:
            transport: Any
            if url is None:
                program = mcp.StdioServerParameters(command=command[0], args=command[1:], env=env)
                transport = mcp.stdio_client(program)
            else:
                http = httpx2.AsyncClient(
                    headers=dict(headers),
                    timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
                    limits=httpx2.Limits(max_connections=None),
                    event_hooks={"response": [_note_status, note_last]},
                )
                transport = streamable_http_client(
                    url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=largest_event,
                    keep_open_on_network_error=True,
                )
            client = mcp.Client(
                _noting_sends(transport), middleware=[_note_result], validate_tool_results=False
            )
            try:
                connection = Connection(await stack.enter_async_context(client), url is not None)
            except Exception:
                if statuses[0] not in (401, 403):
                    raise
                message = f"The MCP server refused the credentials with HTTP {statuses[0]}."
                raise RunFailedError(message, cause="mcp_refused") from None
            connecting.deadline = float("inf")
            yield connection
            await connection.wait_until_unused()


async def _note_status(response: Any) -> None:
    if (attempt := _attempt.get()) is not None and response.request.method == "POST":
        attempt.status = response.status_code


async def _note_result(message: Any, call_next: Any) -> Any:
    result = await call_next(message)
    if (attempt := _attempt.get()) is not None and message.method == "tools/call":
        is_final = result.get("resultType", "complete") == "complete"
        attempt.result = dict(result) if is_final else None
    return result


@contextlib.asynccontextmanager
async def _noting_sends(transport: Any) -> AsyncIterator[tuple[Any, Any]]:
    async with transport as (reader, writer):
        yield reader, _Writer(writer)


class _Writer:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def send(self, message: Any) -> None:
        await self._stream.send(message)
        if (attempt := _attempt.get()) is not None:
            attempt.was_sent = True

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def __aenter__(self) -> Self:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *raised: object) -> Any:
        return await self._stream.__aexit__(*raised)
