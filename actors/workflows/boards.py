"""`ctx.board` in a workflow. Between steps, each of its requests is recorded as a step."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from cellkeep.actors.api.board import Board, LoserPath, Updated
from cellkeep.actors.api.operation_row import BaseOperation
from cellkeep.actors.bridges.blocking import BlockingBoard
from cellkeep.actors.workflows.identity import Operation, variables_of
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.actors.workflows.steps import Policy, Steps
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.user import digests


class RecordedBoard(Board):
    """`unrecorded` gives a board for the calling step. It may be given the id of all its writes."""

    def __init__(
        self, recorder: Recorder, steps: Steps, unrecorded: Callable[..., Board | BlockingBoard]
    ) -> None:
        self._recorder, self._steps, self._make_unrecorded = recorder, steps, unrecorded
        self.id = unrecorded().id

    def _unrecorded(self, write_id: str | None = None) -> Board:
        board = self._make_unrecorded(write_id)
        return board._board if isinstance(board, BlockingBoard) else board

    def _new_holder(self) -> str:
        if (branch := self._recorder.branch) is None:
            return super()._new_holder()
        return codec.digest(branch.invocation.key, branch.place)[:16]

    @contextlib.contextmanager
    def _holding(self, renew: Callable[[], Awaitable[object]]) -> Iterator[None]:
        leases = self._recorder.replayed_leases
        if (branch := self._recorder.branch) is not None and branch.was_replayed:
            leases.append(renew)
        try:
            yield
        finally:
            leases[:] = [each for each in leases if each is not renew]

    async def update_document(
        self,
        key: str,
        derive: Callable[[Any], Any],
        *,
        on_conflict: LoserPath = "rederive",
        attempts: int = 1000,
    ) -> Updated:
        async def update(*_: object) -> Updated:
            # A step that runs again derives another value, and must still find its first write.
            branch = self._recorder.branch
            request = codec.digest(self.id, key, digests.of(variables_of(derive)))
            write_id = branch.invocation.id_for(request) if branch else None
            board = self._unrecorded(write_id)
            return await board.update_document(
                key, derive, on_conflict=on_conflict, attempts=attempts
            )

        updated: Updated = await self._once("ctx.board update_document", key, update, Updated)
        return updated

    async def _perform(self, operation: BaseOperation, arguments: dict[str, Any]) -> Any:
        branch, older = self._recorder.branch, self._recorder.older
        if older is not None and branch is not None and not branch.enclosing:
            arguments = older.with_id(
                self.id, operation.policy, arguments, branch.invocation.id_for
            )

        async def perform(*_: object) -> Any:
            answer = await self._unrecorded()._perform(operation, arguments)
            if (
                operation.name == "claim"
                and answer.claim
                and branch
                and branch.enclosing
                and not older
            ):
                branch.invocation.claimed = answer.claim.item_id
            return answer

        name = arguments.get("method", f"ctx.board {operation.name}")
        return await self._once(name, arguments, perform, operation.result_type)

    async def _once(self, name: str, asked: Any, perform: Callable[..., Any], kind: Any) -> Any:
        if (branch := self._recorder.branch) is None or branch.enclosing:
            return await perform()
        step = Operation("board", f"{name} of {self.id}", (self.id, asked), None, perform)
        answer = await self._steps.take(step, Policy())
        return answer if answer is None else msgspec.convert(answer, kind)
