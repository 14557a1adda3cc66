"""A step or a tool that runs again reads what it first read, up to the last write that it made.

Otherwise it would see its own write, ask for a different one, and that would land too.
"""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from cellkeep.actors.api.operation_row import BaseOperation
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.cells.invocations import Invoked, OnlyRead
from cellkeep.store_sqlite.rules.waits import earlier_reads
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError


class Asked(NamedTuple):
    """`look_again` gives the answer that the request would have now, and writes nothing."""

    operation: BaseOperation
    session_id: str
    digest: str
    send: Callable[[], Awaitable[Any]]
    look_again: Callable[[], Awaitable[Any]]


class RepeatableReads:
    """For one attempt. Of equal reads between two writes, as in polling, the last one counts."""

    def __init__(self, port: Port, call: str) -> None:
        self._port, self._call = port, call
        self._earlier: dict[str, Any] | None = None
        self._reads: dict[str, tuple[Asked, Any]] = {}
        self._written: list[str] = []

    @property
    def has_written(self) -> bool:
        return bool(self._written)

    async def perform(self, asked: Asked) -> Any:
        if self._earlier is None:
            self._earlier = await self._port.read(lambda tx: earlier_reads.of(tx, self._call))
        operation = asked.operation
        if (key := f"{len(self._written)} {operation.name} {asked.digest}") in self._earlier:
            answer = msgspec.convert(self._earlier.pop(key), operation.result_type)
        elif operation.is_read:
            answer = await asked.send()
        elif isinstance(answer := await self._write(asked), OnlyRead):
            answer = Invoked(answer.result, answer.replayed)
        else:
            return answer
        self._reads[key] = asked, codec.copy(answer)
        return answer

    async def after_a_failure(self) -> None:
        """The next attempt may wait for news, so it reads afresh what these writes left alone."""
        fresh = []
        for key, (asked, answer) in self._reads.items():
            with contextlib.suppress(CellkeepError):
                is_unwritten = asked.session_id not in self._written
                if is_unwritten or codec.copy(await asked.look_again()) == answer:
                    fresh.append(key)
        if fresh and self._port.is_live:
            await self._port.commit(earlier_reads.forget, self._call, fresh)

    async def _write(self, asked: Asked) -> Any:
        """Whether a method will write is known only afterwards."""
        since = f"{len(self._written)} "
        reads = {key: answer for key, (_, answer) in self._reads.items() if key.startswith(since)}
        if reads:
            await self._port.commit(earlier_reads.keep, self._call, reads)
        try:
            answer = await asked.send()
        except CellkeepError as error:
            if reads and self._port.is_live and not error.details.get("outcome_unknown"):
                await self._port.commit(earlier_reads.forget, self._call, list(reads))
            raise
        if not isinstance(answer, OnlyRead):
            self._written.append(asked.session_id)
        elif reads:
            await self._port.commit(earlier_reads.forget, self._call, list(reads))
        return answer
