"""Calling the hooks that commits owe, each in a task of its own."""

import contextlib
import functools
from collections.abc import Mapping

from cellkeep.actors import logs
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.actors.runtime.session.port import Driver
from cellkeep.store_sqlite.rules.delivery import hooks
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.records import TurnResult, failure_of


class HookCalls:
    """A call outlives its session's actor, so that a slow hook keeps no session awake."""

    def __init__(self, kernel: Kernel, drivers: Mapping[str, Driver], tasks: Tasks) -> None:
        self._kernel, self._drivers, self._tasks = kernel, drivers, tasks
        self._under_way: set[tuple[str, str]] = set()

    @property
    def sessions(self) -> set[str]:
        """Those with a hook under way."""
        return {session_id for session_id, _ in self._under_way}

    def start(self, agent: str, result: TurnResult) -> None:
        """The hook of an agent that is missing waits for it to come back."""
        if (
            agent in self._drivers
            and (key := (result.session_id, result.run_id)) not in self._under_way
        ):
            self._under_way.add(key)
            self._tasks.start_work(self._call, self._drivers[agent], result)

    async def _call(self, driver: Driver, result: TurnResult) -> None:
        failure = None
        try:
            if hook := driver.hooks.get(result.status):
                await hook(self._kernel, result)
        except Exception as error:
            log = logs.about(result.session_id, result.run_id)
            log.exception(
                "The hook for a run that is %s raised, and will be called again.", result.status
            )
            failure = failure_of(error)
        rule = functools.partial(hooks.note_end, run_id=result.run_id, error=failure)
        with contextlib.suppress(CellkeepError):  # Then the hook is called once more.
            await self._kernel.ask(
                result.session_id, rule, Lane.UNBOUNDED, is_urgent=True, is_small=True
            )
        self._under_way.discard((result.session_id, result.run_id))
