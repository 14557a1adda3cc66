"""A run's work notes, which it keeps until its next commit."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from cellkeep.store_sqlite.values.work_notes import WorkNote, cut, excerpt, raised_by


class WorkLog:
    """A workflow on asyncio writes to it from that loop's thread."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._open: dict[str, WorkNote] = {}
        self._ended: list[WorkNote] = []

    def begin_step(
        self, path: str, name: str, within: str, seq: int, arguments: tuple[Any, ...]
    ) -> None:
        """An argument may be a secret, so only its type is kept."""
        began, types = round(self._now(), 3), ", ".join([type(each).__name__ for each in arguments])
        self._open[path] = WorkNote(
            "step", name, began, path=path, within=within, seq=seq, input=types[:2000]
        )

    def withdraw_step(self, path: str) -> None:
        self._open.pop(path, None)

    def end_step(
        self, path: str, outcome: str, result: Any = None, error: BaseException | None = None
    ) -> None:
        if (note := self._open.pop(path, None)) is not None:
            output = excerpt(result) if outcome == "ok" else ""
            self._end(note, error, outcome=outcome, output=output)

    def end_attempt(self, path: str, error: BaseException) -> None:
        if (note := self._open.pop(path, None)) is not None:
            self._end(replace(note, kind="attempt", outcome="error"), error)

    def failed(self, kind: Literal["tool", "run"], id: str, error: BaseException) -> None:
        self._end(WorkNote(kind, id, outcome="error"), error)

    def changed_arguments(self, call_id: str, before: Any, after: dict[str, Any]) -> None:
        """Middleware may have put a secret in, so only the names are kept."""
        before = before if isinstance(before, dict) else {}
        names = [name for name in before | after if before.get(name, ...) != after.get(name, ...)]
        self._end(WorkNote("arguments", call_id, input=cut(", ".join(names))), None)

    def take_ended(self) -> list[WorkNote]:
        taken = self._ended[:]
        del self._ended[: len(taken)]
        return taken

    def put_back(self, notes: list[WorkNote]) -> None:
        self._ended[:0] = notes

    def unstored(self) -> tuple[WorkNote, ...]:
        return (*self._ended, *self._open.copy().values())

    def _end(self, note: WorkNote, error: BaseException | None, **fields: Any) -> None:
        raised = None if error is None else raised_by(error)
        self._ended.append(replace(note, ended_at=round(self._now(), 3), raised=raised, **fields))
