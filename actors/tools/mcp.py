"""An MCP server's tools, as an agent's."""

from __future__ import annotations

import functools
import math
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from cellkeep.actors import extras, logs
from cellkeep.actors.bridges import user_code
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools import mcp_connection, mcp_results
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.tools.context import ToolContext
from cellkeep.actors.tools.tool import Approval, Tool
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    InvalidRequestError,
    RunFailedError,
    ToolError,
    describe,
    first_in,
)

HeadersFor = Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]

# A user's connection closes when it has been unused for this long.
_IDLE_SECONDS = 60


class MCPServer:
    """Put it among an agent's tools. Give a `command` to start, or the `url` of a server.

    headers: for a `url`. A plain or async function of a `ToolContext` gives each user their own,
        and so a connection of their own.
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
        headers: Mapping[str, str] | HeadersFor | None = None,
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
        if callable(headers) and not url:
            raise InvalidRequestError(
                "A function for headers needs a url. A command has no headers."
            )
        extras.require("mcp", "mcp")
        self._command = shlex.split(command) if isinstance(command, str) else list(command or ())
        self._url = url
        self._env = dict(env) if env else None
        self._headers = headers if callable(headers) else dict(headers or {})
        self._approve_all = approval is True
        named = () if isinstance(approval, bool) else approval
        self._approval = dict(named) if isinstance(named, Mapping) else dict.fromkeys(named, True)
        self._rerun, self._only, self._prefix, self._timeout = rerun, only, prefix, timeout
        self._listed: list[Any] | None = None

    def __repr__(self) -> str:
        # Arguments and URLs often hold keys.
        return f"<MCPServer {self._command[0] if self._command else 'over HTTP'}>"

    async def _tools(self, port: Port) -> list[Tool]:
        """Asked at the start of each run, which also restarts a server that died while idle."""
        kernel, headers = port.kernel, await self._headers_for(port)
        # One user's list of tools says nothing of another's.
        found = None if callable(self._headers) else self._listed
        for last_try in (False, True):
            connection = None
            try:
                connection = await self._connection(port, headers)
                found = self._listed = await connection.list_tools()
                break
            except Exception as error:
                if connection is not None:
                    kernel.services.discard(self._key(port, headers), connection)
                if isinstance(refusal := first_in(error), RunFailedError) and found is None:
                    raise refusal from None
                if last_try and found is None:
                    message = f"{self!r} could not be reached: {describe(error)}"
                    raise RunFailedError(message, cause="mcp_unavailable") from None
                log.warning("%r failed: %s", self, describe(error))
        offered = {listed.name: listed for listed in found or ()}
        # A misspelt name would leave the real tool without its approval.
        if unknown := {*self._approval, *self._rerun, *(self._only or ())} - offered.keys():
            message = f"{self!r} has no tool {min(unknown)!r}. It has: {', '.join(offered)}."
            raise RunFailedError(message, cause="mcp_unknown_tool")
        wanted = offered if self._only is None else self._only
        return [self._as_tool(port, offered[name]) for name in wanted]

    def _as_tool(self, port: Port, listed: Any) -> Tool:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + listed.name)[:64]
        return Tool(
            spec=ToolSpec(name, listed.description or "", listed.input_schema),
            function=functools.partial(self._call, port, listed.name),
            approval=self._approve_all or self._approval.get(listed.name, False),
            on_crash="rerun" if listed.name in self._rerun else "report",
            timeout=self._timeout,
        )

    async def _call(self, port: Port, name: str, /, **arguments: Any) -> Any:
        kernel, headers = port.kernel, await self._headers_for(port)
        for _ in range(2):
            try:
                connection = await self._connection(port, headers)
            except Exception as error:
                log.warning("%r failed: %s", self, describe(error))
                break
            await port.pass_fence()
            try:
                result = await connection.call(name, arguments)
            except mcp_connection.StaleError:
                continue
            finally:
                if connection.is_broken:
                    kernel.services.discard(self._key(port, headers), connection)
            return mcp_results.read(result, kernel.limits.artifact_bytes)
        raise ToolError("The MCP server could not be reached, so the call did not run.")

    async def _headers_for(self, port: Port) -> dict[str, str]:
        if not callable(self._headers):
            return self._headers
        ctx = ToolContext(port, Invocation.begin(port, port.kernel.platform.new_id()), None)
        kernel, function = port.kernel, self._headers
        try:
            (given,) = await user_code.call(kernel, port.session_id, "", lambda: (function(ctx),))
            given = await user_code.on_the_program_s_loop(kernel, given)
        except CellkeepError:
            raise
        except Exception as error:
            why = logs.for_everyone(error, f"The headers of {self!r}", port.log)
            message = f"The headers of {self!r} failed. {why}"
            raise RunFailedError(message, cause="mcp_headers", retryable=True) from None
        pairs = given.items() if isinstance(given, Mapping) else [(None, None)]
        if not all(
            isinstance(t, str) and t.isascii() and t.isprintable() for p in pairs for t in p
        ):
            message = f"The headers of {self!r} must be a dict of printable ASCII text."
            raise RunFailedError(message, cause="mcp_headers")
        return {name: text.strip() for name, text in given.items()}

    def _key(self, port: Port, headers: Mapping[str, str]) -> Hashable:
        is_per_user = callable(self._headers)
        return (self, port.run.caller, frozenset(headers.items())) if is_per_user else self

    async def _connection(
        self, port: Port, headers: Mapping[str, str]
    ) -> mcp_connection.Connection:
        how = self._command, self._env, self._url, headers, port.kernel.limits.artifact_bytes
        return await port.kernel.services.get(
            self._key(port, headers),
            lambda: mcp_connection.connect(*how),
            _IDLE_SECONDS if callable(self._headers) else math.inf,
        )
