"""A workflow's text. It is stored as a message when the run calls a tool, suspends, ends or stops.

A replay writes the same text again, and marks in the journal tell it which writes to leave out.
"""

import contextlib
from collections.abc import Iterable

from cellkeep.actors.models.model import Reply, as_written
from cellkeep.actors.tasks.tasks import Branch, Tasks
from cellkeep.actors.workflows.writes import Writes
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunSupersededError
from cellkeep.store_sqlite.values.events import Preview
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import Written


def without_own(messages: Iterable[Message], marks: Iterable[str]) -> tuple[Message, ...]:
    """The messages as they were before the run stored any, so that a replay sees the same."""
    own_marks, own_calls, kept = set(marks), set[str | None](), []
    for message in messages:
        if f"wrote {message.id}" in own_marks or message.call_id in own_calls:
            own_calls.update(call.id for call in message.tool_calls)
        else:
            kept.append(message)
    return tuple(kept)


class Text:
    def __init__(self, tasks: Tasks, writes: Writes) -> None:
        self._tasks, self._writes = tasks, writes
        # A digest of all that each running step has written, by its path.
        self._so_far: dict[str, str] = {}
        self._begin_message()

    async def write(self, branch: Branch, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"ctx.text takes text, not {type(text).__name__}")
        if branch.enclosing:
            await self._write_in(branch.enclosing, text)
            return
        mark = f"said {branch.place}"
        if not (self._writes.has_mark(f"all {mark}") or self._writes.take_mark(mark)):
            self._mark(mark)
            await self.reply.text(text)

    async def _write_in(self, paths: tuple[str, ...], text: str) -> None:
        """A step that a stop cut off runs again. As far as it writes the same, that is stored."""
        if paths:
            so_far = self._so_far[paths[-1]] = codec.digest(
                self._so_far.get(paths[-1]), ascii(text)
            )
            if self._writes.take_mark(mark := f"in {paths[-1]} said {so_far}"):
                return
            self._mark(mark, is_only_for_a_stop=True)
        for path in paths:
            self._by_step.setdefault(path, []).append(text)
        await self.reply.text(text)

    def begin_attempt(self, path: str, attempt: str) -> None:
        self._so_far[path] = attempt

    def end_step(self, path: str) -> str:
        """The text to record with the step, for a replay to write again."""
        self._so_far.pop(path, None)
        if text := "".join(self._by_step.pop(path, ())):
            self._mark(f"said in {path}")
        return str(codec.repair(text))

    async def repeat_step(self, path: str, enclosing: tuple[str, ...], text: str) -> None:
        if not self._writes.take_mark(mark := f"said in {path}"):
            self._mark(mark)
            await self._write_in(enclosing, text)

    def take(self) -> tuple[Written | None, list[str]]:
        """The message so far, and the marks to store with it. What follows is a new message."""
        if (written := as_written(self.reply)) is None:
            return None, []
        # Where no task can still be writing, a text that new code adds must not shift the others.
        open = {f"said {each.place}" for each in self._tasks.branches if each.operation is None}
        closed = {
            f"all {mark}" for mark in self._marks if _is_between_steps(mark) and mark not in open
        }
        marks = [*self._marks, *sorted(closed)]
        self._begin_message()
        return written, marks

    def take_back(self) -> None:
        if self._tasks.port.is_live:
            self.reply._take_back()

    def _begin_message(self) -> None:
        port = self._tasks.port
        self._id = port.kernel.platform.new_id()
        self.reply = Reply(port.run.id, self._id, self._show)
        self._marks = [f"wrote {self._id}"]
        self._marks_for_a_stop = list(self._marks)
        # What each running step has written that is not stored yet, by its path.
        self._by_step: dict[str, list[str]] = {}

    def _mark(self, mark: str, *, is_only_for_a_stop: bool = False) -> None:
        if not is_only_for_a_stop:
            self._marks.append(mark)
        # On trio, so that a stop finds the marks of just the text that it finds.
        marks = self._marks_for_a_stop
        self._tasks.on_trio_soon(lambda: marks.append(mark))

    def _show(self, event: Preview) -> None:
        port, marks = self._tasks.port, (self._id, self._marks_for_a_stop)

        def show() -> None:
            port.text_marks = marks
            with contextlib.suppress(RunSupersededError):
                port.preview(event)

        self._tasks.check_fence()
        self._tasks.on_trio_soon(show)


def _is_between_steps(mark: str) -> bool:
    return mark.startswith("said ") and not mark.startswith("said in ")
