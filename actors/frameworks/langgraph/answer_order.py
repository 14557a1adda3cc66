"""Giving the answer to an `interrupt()` to the tool that asked.

The tools of one node run side by side, and LangGraph hands them the node's answers in whatever
order they call `interrupt()`. So an approval could go to another call than the one that was shown.
When a node goes on, the tool whose question was answered therefore *leads*, and the others wait
until it has ended.
"""

import asyncio
import concurrent.futures
import traceback
from typing import Any

import attrs
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt, interrupt

from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.langgraph.tool_records import ToolRecords, path_of
from cellkeep.store_sqlite.values import codec

_SECONDS_FOR_THE_LEADER_TO_START = 10


class LeaderMissing(GraphBubbleUp):
    def __init__(self) -> None:
        super().__init__(
            "The node did not call the tool whose interrupt() was answered, so another tool might"
            " have taken that answer. Give each tool call a node of its own, with Send."
        )


@attrs.frozen
class Leader:
    """`ended` gives the questions that it raised, if it paused again."""

    path: str
    started: concurrent.futures.Future[Any] = attrs.Factory(concurrent.futures.Future)
    ended: concurrent.futures.Future[Any] = attrs.Factory(concurrent.futures.Future)

    def dismiss(self) -> None:
        """Its node's attempt is over, so those that wait for it must give up."""
        for future in (self.started, self.ended):
            if not future.done():
                future.set_result(())

    def follow(self) -> None:
        if concurrent.futures.wait([self.started], _SECONDS_FOR_THE_LEADER_TO_START).not_done:
            raise LeaderMissing
        _pause_too(self.ended.result())

    async def follow_on_the_loop(self) -> None:
        started = asyncio.wrap_future(self.started)
        if not (await asyncio.wait([started], timeout=_SECONDS_FOR_THE_LEADER_TO_START))[0]:
            raise LeaderMissing
        _pause_too(await asyncio.shield(asyncio.wrap_future(self.ended)))


def _pause_too(questions: Any) -> None:
    if questions is not None:
        raise GraphInterrupt(questions)


class AnswerOrder:
    """The leaders in one attempt at the graph. The caller holds the guard's lock."""

    def __init__(self, records: ToolRecords) -> None:
        self._records = records
        self._leaders: dict[str, Leader | None] = {}

    def note_shown(self, question: Interrupt) -> bool:
        records, shown = self._records.by_path, fingerprint(question)
        owners = [path for path, each in records.items() if question.id in each.get("asked", ())]
        if not owners:
            rivals = [p for p, each in records.items() if question.id in each.get("raised", ())]
            owners = [path for path in rivals if records[path]["raised"] == shown] or rivals
            for path in owners[:1]:
                asked = [*records[path].get("asked", ()), question.id]
                self._records.update(path, {"asked": asked})
        return not owners or self._records.will_go_on(records[owners[0]])

    def leader_of(self, task: str) -> Leader | None:
        """The first call also uses up the answers of the node's tools that do not run again."""
        if task not in self._leaders:
            self._leaders[task] = None
            for path, record in self._records.by_path.items():
                if path.startswith(path_of(task, "")) and record.get("asked"):
                    if not self._records.will_go_on(record):
                        for _ in record["asked"]:
                            interrupt(None)
                    elif not record.get("is_plain"):
                        self._leaders[task] = Leader(path)
        return self._leaders[task]

    def leading(self, task: str, path: str) -> Leader | None:
        """The node's leader, if it is the tool at `path` and has not ended."""
        leader = self._leaders.get(task)
        return leader if leader and leader.path == path and not leader.ended.done() else None

    def dismiss_all(self) -> None:
        for leader in filter(None, self._leaders.values()):
            leader.dismiss()


def own_question(error: BaseException) -> Interrupt | None:
    """What a tool asked by itself. A graph inside the tool has a list of answers of its own."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    if not isinstance(error, GraphInterrupt) or any("langgraph.pregel" in m for m in modules):
        return None
    return next(iter(error.args[0]), None)


def fingerprint(question: Interrupt) -> list[str]:
    """Tools that ask at the same time all get one id, and only one of their values is shown."""
    return [question.id, codec.digest(as_json(question.value, fallback=repr))]
