"""A workflow's text. It is stored as a message when the run calls a tool, suspends or ends.

A replay writes the same text again, and marks in the journal tell it which writes to leave out.
"""

import contextlib
from collections.abc import Iterable

from cellkeep.actors.models.model import Reply, as_written
from cellkeep.actors.workflows.replay import Replay
from cellkeep.actors.workflows.tasks import Tasks
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunSupersededError
from cellkeep.store_sqlite.values.events import Preview
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import Written


def without_own(messages: Iterable[Message], marks: Iterable[str]) -> tuple[Message, ...]:
    """The messages as they were before the run stored any, so that a replay sees the same."""
    own_marks, own_calls, kept = set(marks), set[str | None](), []
    for message in messages:
        if _mark_of(message) in own_marks or message.call_id in own_calls:
            own_calls.update(call.id for call in message.tool_calls)
        else:
            kept.append(message)
    return tuple(kept)


def _mark_of(message: Message) -> str:
    return f"wrote {message.id}"


class Speech:
    def __init__(self, tasks: Tasks, replay: Replay) -> None:
        self._tasks = tasks
        self._replay = replay
        self.reply = self._new_reply()
        self._unstored_marks: list[str] = []
        # What each running step has written that is not stored yet, by its path.
        self._by_step: dict[str, list[str]] = {}

    async def write_in(self, paths: Iterable[str], text: str) -> None:
        for path in paths if isinstance(text, str) else ():
            self._by_step.setdefault(path, []).append(text)
        await self.reply.text(text)

    async def write_once(self, place: str, text: str) -> None:
        """Unless a stored message has the text that was written at `place`."""
        if not (self._replay.take_mark(mark := f"said {place}") and isinstance(text, str)):
            self._unstored_marks.append(mark)
            await self.reply.text(text)

    def end_step(self, path: str) -> str:
        """The text to record with the step, for a replay to write again."""
        if text := "".join(self._by_step.pop(path, ())):
            self._unstored_marks.append(f"said in {path}")
        return str(codec.repair(text))

    async def repeat_step(self, path: str, enclosing: Iterable[str], text: str) -> None:
        if text and not self._replay.take_mark(mark := f"said in {path}"):
            self._unstored_marks.append(mark)
            await self.write_in(enclosing, text)

    def take(self) -> tuple[Written | None, list[str]]:
        """The message so far, and the marks to store with it. What follows is a new message."""
        if (written := as_written(self.reply)) is None:
            return None, []
        marks = [*self._unstored_marks, _mark_of(written.message)]
        self.reply, self._unstored_marks, self._by_step = self._new_reply(), [], {}
        return written, marks

    def _new_reply(self) -> Reply:
        port = self._tasks.port
        return Reply(port.run.id, port.kernel.platform.new_id(), self._show)

    def _show(self, event: Preview) -> None:
        def show() -> None:
            with contextlib.suppress(RunSupersededError):
                self._tasks.port.preview(event)

        self._tasks.port.check_fence()
        self._tasks.on_trio_soon(show)
