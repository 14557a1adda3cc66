"""`ctx.board` in a workflow. Between steps, each of its operations is recorded as a step."""

from collections.abc import Callable
from typing import Any

import msgspec

from cellkeep.actors.api.backends import Calls
from cellkeep.actors.api.board import Board
from cellkeep.actors.api.operation import BaseOperation
from cellkeep.actors.workflows.identity import Operation
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.actors.workflows.steps import Policy, Steps
from cellkeep.store_sqlite.values.board_records import WorkItem

# Gives a board that records nothing, for the calling step. Its argument asks for every write to
# land once.
Unrecorded = Callable[[bool], Board]


class RecordedBoard(Board):
    def __init__(self, recorder: Recorder, steps: Steps, unrecorded: Unrecorded) -> None:
        self._recorder, self._steps, self._unrecorded = recorder, steps, unrecorded
        self.id = unrecorded(False).id

    @property
    def _calls(self) -> Calls:  # type: ignore[override]
        return self._unrecorded(False)._calls

    async def _perform(self, operation: BaseOperation, arguments: dict[str, Any]) -> Any:
        if (branch := self._recorder.branch) is None or branch.enclosing:
            return await super()._perform(operation, arguments)
        if (older := self._recorder.older) is not None:
            arguments = older.with_id(
                self.id, operation.policy, arguments, branch.invocation.id_for
            )

        async def perform(_: str, arguments: dict[str, Any]) -> Any:
            return await self._unrecorded(True)._perform(operation, arguments)

        name = arguments.get("method", f"ctx.board {operation.name}")
        step = Operation("board", f"{name} of {self.id}", (self.id, arguments), None, perform)
        answer = await self._steps.take(step, Policy())
        return answer if answer is None else msgspec.convert(answer, operation.result_type)

    async def _keep(self, item: WorkItem) -> None:
        """How often a claim is renewed depends on time, so that is not recorded."""
        await self._unrecorded(False)._keep(item)
