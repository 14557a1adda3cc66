"""A step or a tool that runs again reads what it first read, up to the last write that it made.

Otherwise it would see its own write, ask for a different one, and that would land too.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from cellkeep.actors.api.operation import BaseOperation
from cellkeep.actors.runtime.port import Port
from cellkeep.store_sqlite.cells.invocations import Invoked, OnlyRead
from cellkeep.store_sqlite.rules import earlier_reads
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError


class RepeatableReads:
    """For one attempt. Of equal reads between two writes, as in polling, the last one counts."""

    def __init__(self, port: Port, call: str) -> None:
        self._port, self._call = port, call
        self._earlier: dict[str, Any] | None = None
        self._since_last_write: dict[str, Any] = {}
        self._writes = 0
        self.has_kept = False

    async def perform(
        self, operation: BaseOperation, request: str, send: Callable[[], Awaitable[Any]]
    ) -> Any:
        if self._earlier is None:
            self._earlier = await self._port.read(lambda tx: earlier_reads.of(tx, self._call))
            self.has_kept |= bool(self._earlier)
        if (key := f"{self._writes} {operation.name} {request}") in self._earlier:
            self._since_last_write[key] = stored = self._earlier.pop(key)
            return msgspec.convert(stored, operation.result_type)
        if operation.is_read:
            answer = await send()
        elif not isinstance(answer := await self._write(send), OnlyRead):
            return answer
        else:
            answer = Invoked(answer.result, answer.replayed)
        self._since_last_write[key] = codec.copy(answer)
        return answer

    async def forget(self) -> None:
        """The attempt has raised, so the next is to look again."""
        if self._port.is_live:
            await self._port.commit(earlier_reads.forget, self._call)

    async def _write(self, send: Callable[[], Awaitable[Any]]) -> Any:
        """Whether a method will write is known only afterwards."""
        reads, prefix = self._since_last_write.copy(), f"{self._writes} "
        if reads:
            self.has_kept = True
            await self._port.commit(earlier_reads.keep, self._call, reads)
        try:
            answer = await send()
        except CellkeepError as error:
            if reads and self._port.is_live and not error.details.get("outcome_unknown"):
                await self._port.commit(earlier_reads.forget, self._call, prefix)
            raise
        if not isinstance(answer, OnlyRead):
            self._writes, self._since_last_write = self._writes + 1, {}
        elif reads:
            await self._port.commit(earlier_reads.forget, self._call, prefix)
        return answer
