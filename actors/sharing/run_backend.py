"""How a run reaches a board: through its own fence first, and under its own name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cellkeep.actors.runtime.local import LocalBackend
from cellkeep.store_sqlite.transaction import Caller

if TYPE_CHECKING:
    from collections.abc import Callable

    from cellkeep.actors.agents.run_task import RunTask


class RunBackend:
    def __init__(self, task: RunTask, check_call_is_open: Callable[[], object]) -> None:
        self._task = task
        self._check_call_is_open = check_call_is_open
        caller = Caller(
            subject=task.run.caller,
            run_id=task.run.id,
            run_session=task.actor.session_id,
            run_agent=task.agent.name,
        )
        self._local = LocalBackend(task.host, caller)

    async def call(self, session_id: str, name: str, arguments: dict[str, Any]) -> Any:
        await self._task.admit()
        self._check_call_is_open()
        return await self._local.call(session_id, name, arguments)
