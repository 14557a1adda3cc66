"""Before a tool runs: it waits for its leader, the guard notes it, and the note reaches the disk.

This takes two handlers. A plain callback cannot wait on the asyncio loop, and LangChain drops the
errors of an async callback on a plain tool. Inside a subgraph LangChain calls its handlers in any
order, so whichever of the two can takes the first steps, and the other passes over them.
"""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any
from uuid import UUID

from cellkeep.actors.bridges.portal import is_on_asyncio
from cellkeep.actors.frameworks.langgraph.tool_guard import ForToolsOnly, ToolGuard
from cellkeep.actors.frameworks.link import Link


def handlers_for(guard: ToolGuard, link: Link) -> list[ForToolsOnly]:
    taken: set[UUID] = set()
    return [_PlainToolStart(guard, taken), _AsyncToolStart(guard, taken, link)]


class _PlainToolStart(ForToolsOnly):
    def __init__(self, guard: ToolGuard, taken: set[UUID]) -> None:
        self._guard, self._taken = guard, taken

    def on_tool_start(self, *arguments: Any, **named: Any) -> None:
        if named["run_id"] in self._taken:
            return
        leader = self._guard.leader_for(*arguments, **named)
        if leader and is_on_asyncio():
            return
        self._taken.add(named["run_id"])
        if leader:
            leader.follow()
        self._guard.start(*arguments, **named)


class _AsyncToolStart(ForToolsOnly):
    """On a plain tool, LangChain runs it after every plain callback."""

    def __init__(self, guard: ToolGuard, taken: set[UUID], link: Link) -> None:
        self._guard, self._taken, self._link = guard, taken, link

    async def on_tool_start(self, *arguments: Any, **named: Any) -> None:
        if named["run_id"] not in self._taken:
            self._taken.add(named["run_id"])
            if leader := self._guard.leader_for(*arguments, **named):
                await leader.follow_on_the_loop()
            self._guard.start(*arguments, **named)
        # A run that has lost its session is cancelled here, which LangChain does not drop.
        await self._link.call(self._link.commit)


@contextlib.asynccontextmanager
async def without_warnings() -> AsyncIterator[None]:
    """LangChain warns of each error that a callback raises, and ours are meant."""

    def is_news(record: logging.LogRecord) -> bool:
        ours = _PlainToolStart.__name__, _AsyncToolStart.__name__
        return not any(argument in ours for argument in record.args or ())

    (logger := logging.getLogger("langchain_core.callbacks.manager")).addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
