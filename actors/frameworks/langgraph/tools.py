"""Keeping a graph's tools from running twice.

LangGraph runs a node again from its top after a crash or an `interrupt()`. So each tool is noted in
the journal before it starts and when it ends. If it comes up again, the callback that LangChain
fires before a tool raises `AlreadyRan`. A `ToolNode` turns that into a `ToolMessage` with the
recorded content, and the rest of the result is written into it before the graph stores it.
"""

import asyncio
import base64
import concurrent.futures
import logging
import threading
from typing import Any
from uuid import UUID

import attrs
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.prebuilt.tool_node import ToolInvocationError
from langgraph.types import Command, Interrupt, interrupt

from cellkeep.actors.frameworks.framework_run import CrashPolicy, FrameworkRun
from cellkeep.actors.frameworks.langgraph.answer_order import (
    ForToolsOnly,
    Leader,
    fingerprint,
    own_question,
)
from cellkeep.actors.frameworks.langgraph.calls import CallBook, Result, result_from
from cellkeep.actors.frameworks.link import Link
from cellkeep.actors.tools.invoking import CUT_OFF_BY_A_RESTART
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import describe
from cellkeep.store_sqlite.values.records import Outcome
from cellkeep.store_sqlite.values.stored import CallEnding

CAUSE = "tool_cut_off"
_PREFIX = "tool "


class AlreadyRan(ToolInvocationError):
    """It has this base because a `ToolNode` answers that with a message, and raises the rest."""

    def __init__(self, tool: str, task: str, outcome: Outcome, real: ToolMessage) -> None:
        Exception.__init__(self, str(real.content))
        self.tool_name, self.task, self._outcome, self._real = tool, task, outcome, real
        self._has_given_content = False

    @property
    def message(self) -> Any:  # type: ignore[override]
        """A `ToolNode` reads this, unless it has a handler of errors that writes its own text."""
        self._has_given_content = True
        return self._real.content

    def restore(self, message: ToolMessage) -> Outcome:
        real = self._real
        message.status = real.status
        # Otherwise middleware has changed the result, perhaps to hide something.
        if message.content == real.content or not self._has_given_content:
            message.content, message.artifact = real.content, real.artifact
        return self._outcome


class AlreadyCommanded(GraphBubbleUp):
    """The tool's result was a `Command`, which no message can stand for."""

    def __init__(self, tool: str, task: str) -> None:
        super().__init__(f"The tool {tool} has run already.")
        self.tool_name, self.task = tool, task


def _is_news(record: logging.LogRecord) -> bool:
    """LangChain warns of each error that a callback raises, and ours are meant."""
    return ToolGuard.__name__ not in (record.args or ())


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_news)


def namespace_of(metadata: dict[str, Any] | None) -> str:
    return str((metadata or {}).get("langgraph_checkpoint_ns", ""))


def task_of(metadata: dict[str, Any] | None) -> str:
    return namespace_of(metadata).rpartition(":")[2]


@attrs.frozen
class _Running:
    """`call_id` is `None` if a node called the tool by itself, and `key` if it is not mirrored.

    `attempt` is LangChain's id of the node's run, which is new each time that the node is retried.
    """

    task: str
    name: str
    path: str
    call_id: str | None
    key: str | None
    attempt: UUID | None


class ToolGuard(ForToolsOnly):
    """Its methods run wherever the tools do: on the asyncio loop, or in threads."""

    def __init__(
        self, run: FrameworkRun, book: CallBook, policy: CrashPolicy, serde: SerializerProtocol
    ) -> None:
        self._run, self._book, self._policy, self._serde = run, book, policy, serde
        self._lock = threading.RLock()
        self._running: dict[UUID, _Running] = {}
        self._records = {p: r for p, r in run.past.records.items() if p.startswith(_PREFIX) and r}
        self._written_here: dict[str, UUID | None] = {}
        self._leaders: dict[str, Leader | None] = {}
        self._is_over = False
        self._substitutes: dict[str, AlreadyRan] = {}
        self._unwritten: dict[str, tuple[str, Result]] = {}
        self._idle: concurrent.futures.Future[None] | None = None
        if run.port.run.entry == "retry":
            self.forget(everything=run.past.unfinished.last_cause == CAUSE)

    def is_inside_a_tool(self, namespace: str, but_for: str = "") -> bool:
        tasks = {each.task for each in list(self._running.values())} - {but_for, ""}
        return any(task in namespace for task in tasks)

    def correct(self, task: str, message: ToolMessage) -> Outcome:
        """For a result that a node wrote. If it stands for a recorded one, it becomes that."""
        path = _path(task, message.tool_call_id)
        self._unwritten.pop(path, None)
        if (substitute := self._substitutes.pop(path, None)) is None:
            return "ok" if message.status == "success" else "error"
        return substitute.restore(message)

    def result_for(self, task: str, call_id: str) -> Result | None:
        return self._recorded(_path(task, call_id)) or self._book.result_of(call_id)

    async def wait_for_tools(self) -> None:
        """When one tool of a node pauses the graph, the others go on running."""
        with self._lock:
            self._idle = idle = concurrent.futures.Future[None]() if self._running else None
        if idle is not None:
            await asyncio.wrap_future(idle)

    def begin_afresh(self) -> None:
        """The graph is about to be run again, so its nodes take their answers from the start."""
        self._leaders, self._is_over = {}, False

    def start_no_more(self) -> None:
        """The graph has stopped. A tool that still waits for a thread belongs to the next try."""
        with self._lock:
            self._is_over = True
            for leader in filter(None, self._leaders.values()):
                leader.dismiss()

    def mirror_unwritten(self) -> None:
        """The graph has stopped, and its node may never write the results that it has."""
        for key, result in list(self._unwritten.values()):
            shown = getattr(result.output, "content", result.output)
            self._run.link.post_write(self._run.mirror.end_call, key, result.outcome, shown)

    def forget(self, *, everything: bool = False) -> None:
        """Let the tools that a node called by itself run again, when their node does."""
        for path, record in list(self._records.items()):
            if everything or record.get("is_plain"):
                self._write(path, None)
        if everything:
            self._book.forget_results()

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        tool_call_id: str | None = None,
        **_: Any,
    ) -> None:
        name, task, id = serialized["name"], task_of(metadata), tool_call_id
        with self._lock:
            is_mirrored = not self.is_inside_a_tool(namespace_of(metadata), but_for=task)
            if self._is_over and is_mirrored and id is not None:
                raise GraphInterrupt
            if id is None and is_mirrored:
                id = self._call_like(task, name, inputs)
            path, key = _path(task, id or name), self._book.key_of(id) if is_mirrored else None
            running = _Running(task, name, path, id, key, parent_run_id)
            if (result := self._instead_of_running(running, name)) is not None:
                if isinstance(result.output, Command):
                    raise AlreadyCommanded(name, task)
                real = result.as_message(id or "", name)
                self._substitutes[path] = AlreadyRan(name, task, result.outcome, real)
                raise self._substitutes[path]
            self._running[run_id], self._written_here[path] = running, parent_run_id
            if (leader := self._leader_at(running)) and not leader.started.done():
                leader.started.set_result(None)
            if key is not None:
                self._run.link.post_write(self._run.mirror.start_call, key)
            self._update(path, {"state": "started"} | ({} if id else {"is_plain": True}))

    def _call_like(self, task: str, name: str, inputs: dict[str, Any] | None) -> str | None:
        """A node that is written by hand often passes a tool only the call's arguments."""
        alike = self._book.like(name, inputs)
        return next((id for id in alike if _path(task, id) not in self._written_here), None)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        is_error = isinstance(output, ToolMessage) and output.status == "error"
        self._end(run_id, Result("error" if is_error else "ok", output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        with self._lock:
            if isinstance(error, GraphBubbleUp) and (running := self._running.get(run_id)):
                raised = fingerprint(question) if (question := own_question(error)) else []
                facts = {"raised": raised, "id": running.call_id, "name": running.name}
                self._update(running.path, {"state": "paused"} | facts)
                if question and (leader := self._leader_at(running)):
                    leader.ended.set_result([question])
            is_result = isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
            if is_result and (failed := self._running.get(run_id)) and failed.call_id:
                self._run.port.work_log.failed("tool", codec.repair(failed.call_id), error)
            self._end(run_id, Result("error", describe(error)) if is_result else None)

    def _end(self, run_id: UUID, result: Result | None) -> None:
        with self._lock:
            running = self._running.pop(run_id, None)
            if running is not None and result is not None:
                stored = self._encoded(result.output) if running.call_id else None
                self._update(running.path, {"state": result.outcome, "output": stored})
                if running.key is not None:
                    self._unwritten[running.path] = running.key, result
            if running is not None and (leader := self._leader_at(running)):
                leader.ended.set_result(None)
            if self._idle is not None and not self._running:
                idle, self._idle = self._idle, None
                if idle.set_running_or_notify_cancel():
                    idle.set_result(None)

    def _instead_of_running(self, tool: _Running, name: str) -> Result | None:
        state = self._records.get(tool.path, {}).get("state")
        if tool.path in self._written_here:
            # A node's retry may repeat only a failure. Within one attempt, a repeat is meant.
            is_retry = tool.call_id and self._written_here[tool.path] != tool.attempt
            return self._recorded(tool.path) if is_retry and state == "ok" else None
        if tool.call_id and state in ("ok", "error"):
            return self._recorded(tool.path)
        if tool.key and (given_up := self._book.result_of(tool.call_id)):
            return given_up
        return None if self._policy.reruns(name) else self._recorded(tool.path)

    def _recorded(self, path: str) -> Result | None:
        record = self._records.get(path, {})
        if record.get("state") == "started":
            return result_from(CallEnding("unknown", CUT_OFF_BY_A_RESTART))
        if record.get("state") not in ("ok", "error"):
            return None
        if record["output"] is None:
            return Result(record["state"], "The tool has run already.")
        kind, data = record["output"]
        return Result(record["state"], self._serde.loads_typed((kind, base64.b64decode(data))))

    def _encoded(self, output: Any) -> list[str]:
        try:
            kind, data = self._serde.dumps_typed(output)
        except (TypeError, ValueError):
            text = codec.repair(str(getattr(output, "content", output)))
            kind, data = self._serde.dumps_typed(text)
        return [kind, base64.b64encode(data).decode()]

    # The tools of one node take their answers from one list, in the order in which they asked.

    def note_shown(self, question: Interrupt) -> bool:
        """Note which tool the answer is for. `False` if that tool will not run to take it."""
        with self._lock:
            records, shown = self._records, fingerprint(question)
            owners = [
                path for path, each in records.items() if question.id in each.get("asked", ())
            ]
            if not owners:
                rivals = [p for p, each in records.items() if question.id in each.get("raised", ())]
                owners = [path for path in rivals if records[path]["raised"] == shown] or rivals
                for path in owners[:1]:
                    self._update(path, {"asked": [*records[path].get("asked", ()), question.id]})
            return not owners or self._will_run(records[owners[0]])

    def leader_for(
        self,
        serialized: dict[str, Any],
        *_: Any,
        metadata: dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        tool_call_id: str | None = None,
        **__: Any,
    ) -> Leader | None:
        """The tool that this one must wait for. One that is not to run waits for none."""
        with self._lock:
            if self._is_over:
                return None
            self._begin(task := task_of(metadata))
            if (leader := self._leaders[task]) is None:
                return None
            id = tool_call_id or self._call_like(task, serialized["name"], inputs)
            record = self._records.get(path := _path(task, id or ""))
            if id is None or path == leader.path or not (record is None or self._will_run(record)):
                return None
            # A tool that the leader itself calls has no call of its own.
            return leader if tool_call_id or record else None

    def _will_run(self, record: dict[str, Any]) -> bool:
        if record.get("is_plain"):
            return True
        is_rerun = record["state"] == "started" and self._policy.reruns(record.get("name", ""))
        is_given_up = self._book.result_of(record.get("id")) is not None
        return (record["state"] == "paused" or is_rerun) and not is_given_up

    def _begin(self, task: str) -> None:
        """A tool that does not run again must not leave its answers to the next one."""
        if task in self._leaders:
            return
        self._leaders[task] = None
        for path, record in self._records.items():
            if path.startswith(_path(task, "")) and record.get("asked"):
                if not self._will_run(record):
                    for _ in record["asked"]:
                        interrupt(None)
                elif not record.get("is_plain"):
                    self._leaders[task] = Leader(path)

    def _leader_at(self, tool: _Running) -> Leader | None:
        leader = self._leaders.get(tool.task)
        return leader if leader and leader.path == tool.path and not leader.ended.done() else None

    def _update(self, path: str, changes: dict[str, Any]) -> None:
        self._write(path, self._records.get(path, {}) | changes)

    def _write(self, path: str, record: dict[str, Any] | None) -> None:
        if record is None:
            del self._records[path]
        else:
            self._records[path] = record
        self._run.link.post_write(self._run.mirror.record, path, record)


def _path(task: str, call: str) -> str:
    return str(codec.repair(f"{_PREFIX}{task} {call}".replace("\n", " ")))


class ToolGate(ForToolsOnly):
    """It comes after the guard, and lets a tool start only once its note is on disk.

    It is a handler of its own because LangChain drops the errors of an async callback on a plain
    tool. A run that has lost its session is cancelled here, which LangChain does not drop.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_tool_start(self, *arguments: Any, **named: Any) -> None:
        await self._link.call(self._link.commit)
