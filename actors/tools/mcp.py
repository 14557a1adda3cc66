"""An MCP server's tools, as an agent's."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cellkeep.actors import extras
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import ToolSpec
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.tools import mcp_connection, mcp_results
from cellkeep.actors.tools.tool import Approval, Tool
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    RunFailedError,
    ToolError,
    describe,
)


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
        extras.require("mcp", "mcp")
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
            connection = None
            try:
                connection = await self._connection(kernel)
                self._listed = await connection.list_tools()
                break
            except Exception as error:
                if connection is not None:
                    kernel.services.discard(self, connection)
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
        for _ in range(2):
            try:
                connection = await self._connection(kernel)
            except Exception as error:
                log.warning("%r failed: %s", self, describe(error))
                break
            try:
                result = await connection.call(name, arguments)
            except mcp_connection.StaleError:
                continue
            finally:
                if connection.is_broken:
                    kernel.services.discard(self, connection)
            return mcp_results.read(result, kernel.limits.artifact_bytes)
        raise ToolError("The MCP server could not be reached, so the call did not run.")

    async def _connection(self, kernel: Kernel) -> mcp_connection.Connection:
        how = self._command, self._env, self._url, self._headers, kernel.limits.artifact_bytes
        return await kernel.services.get(self, lambda: mcp_connection.connect(*how))
