"""Keeping a graph's tools from running twice.

LangGraph runs a node again from its top after a crash or an `interrupt()`. So each tool is noted in
the journal before it starts and when it ends. If it comes up again, the callback that LangChain
fires before a tool raises `AlreadyRan`. A `ToolNode` turns that into a `ToolMessage` with the
recorded content, and the rest of the result is written into it before the graph stores it.
"""

import asyncio
import concurrent.futures
import threading
from typing import Any
from uuid import UUID

import attrs
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command, Interrupt

from cellkeep.actors import logs
from cellkeep.actors.frameworks.framework_run import CrashPolicy, FrameworkRun
from cellkeep.actors.frameworks.langgraph.already_ran import AlreadyCommanded, AlreadyRan
from cellkeep.actors.frameworks.langgraph.answer_order import (
    AnswerOrder,
    Leader,
    fingerprint,
    own_question,
)
from cellkeep.actors.frameworks.langgraph.calls import CallBook, Result
from cellkeep.actors.frameworks.langgraph.tool_records import ToolRecords, path_of
from cellkeep.store_sqlite.rules.runs.repeats import TOOL_CUT_OFF
from cellkeep.store_sqlite.values.records import Outcome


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


class ForToolsOnly(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_chain = True


class ToolGuard(ForToolsOnly):
    """Its methods run wherever the tools do: on the asyncio loop, or in threads."""

    def __init__(
        self, run: FrameworkRun, book: CallBook, policy: CrashPolicy, serde: SerializerProtocol
    ) -> None:
        self._run, self._book, self._policy = run, book, policy
        self._lock = threading.RLock()
        self._running: dict[UUID, _Running] = {}
        self._records = ToolRecords(run, book, policy, serde)
        self._written_here: dict[str, UUID | None] = {}
        self._order = AnswerOrder(self._records)
        self._is_over = False
        self._substitutes: dict[str, AlreadyRan] = {}
        self._unwritten: dict[str, tuple[str, Result]] = {}
        self._idle: concurrent.futures.Future[None] | None = None
        if run.port.run.entry == "retry":
            self.forget(everything=run.past.unfinished.last_cause == TOOL_CUT_OFF)

    @property
    def has_started_a_tool(self) -> bool:
        return bool(self._records.by_path)

    def is_inside_a_tool(self, namespace: str, but_for: str = "") -> bool:
        tasks = {each.task for each in list(self._running.values())} - {but_for, ""}
        return any(task in namespace for task in tasks)

    def correct(self, task: str, message: ToolMessage) -> Outcome:
        """For a result that a node wrote. If it stands for a recorded one, it becomes that."""
        path = path_of(task, message.tool_call_id)
        self._unwritten.pop(path, None)
        if (substitute := self._substitutes.pop(path, None)) is None:
            return "ok" if message.status == "success" else "error"
        return substitute.restore(message)

    def result_for(self, task: str, call_id: str) -> Result | None:
        return self._records.result_at(path_of(task, call_id)) or self._book.result_of(call_id)

    async def wait_for_tools(self) -> None:
        """When one tool of a node pauses the graph, the others go on running."""
        with self._lock:
            self._idle = idle = concurrent.futures.Future[None]() if self._running else None
        if idle is not None:
            await asyncio.wrap_future(idle)

    def begin_afresh(self) -> None:
        """The graph is about to be run again, so its nodes take their answers from the start."""
        self._order, self._is_over = AnswerOrder(self._records), False

    def start_no_more(self) -> None:
        """The graph has stopped. A tool that still waits for a thread belongs to the next try."""
        with self._lock:
            self._is_over = True
            self._order.dismiss_all()

    def mirror_unwritten(self) -> None:
        """The graph has stopped, and its node may never write the results that it has."""
        for key, result in list(self._unwritten.values()):
            shown = getattr(result.output, "content", result.output)
            self._run.link.post_write(self._run.mirror.end_call, key, result.outcome, shown)

    def forget(self, *, everything: bool = False) -> None:
        """Let the tools that a node called by itself run again, when their node does."""
        self._records.forget(everything=everything)
        if everything:
            self._book.forget_results()

    def start(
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
            path, key = path_of(task, id or name), self._book.key_of(id) if is_mirrored else None
            running = _Running(task, name, path, id, key, parent_run_id)
            if (result := self._instead_of_running(running, name)) is not None:
                if isinstance(result.output, Command):
                    raise AlreadyCommanded(name, task)
                real = result.as_message(id or "", name)
                self._substitutes[path] = AlreadyRan(name, task, result.outcome, real)
                raise self._substitutes[path]
            self._running[run_id], self._written_here[path] = running, parent_run_id
            if (leader := self._order.leading(task, path)) and not leader.started.done():
                leader.started.set_result(None)
            if key is not None:
                self._run.link.post_write(self._run.mirror.start_call, key)
            self._records.update(path, {"state": "started"} | ({} if id else {"is_plain": True}))

    def _call_like(self, task: str, name: str, inputs: dict[str, Any] | None) -> str | None:
        """A node that is written by hand often passes a tool only the call's arguments."""
        alike = self._book.like(name, inputs)
        return next((id for id in alike if path_of(task, id) not in self._written_here), None)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        is_error = isinstance(output, ToolMessage) and output.status == "error"
        self._end(run_id, Result("error" if is_error else "ok", output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        with self._lock:
            if isinstance(error, GraphBubbleUp) and (running := self._running.get(run_id)):
                raised = fingerprint(question) if (question := own_question(error)) else []
                facts = {"raised": raised, "id": running.call_id, "name": running.name}
                self._records.update(running.path, {"state": "paused"} | facts)
                if question and (leader := self._order.leading(running.task, running.path)):
                    leader.ended.set_result([question])
            result, port = None, self._run.port
            if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
                call_id = failed.call_id if (failed := self._running.get(run_id)) else None
                if call_id:
                    port.work_log.failed("tool", call_id, error)
                result = Result("error", logs.for_everyone(error, f"The call {call_id}", port.log))
            self._end(run_id, result)

    def _end(self, run_id: UUID, result: Result | None) -> None:
        with self._lock:
            running = self._running.pop(run_id, None)
            if running is not None and result is not None:
                self._records.end(running.path, result, keep_output=bool(running.call_id))
                if running.key is not None:
                    self._unwritten[running.path] = running.key, result
            if running is not None and (leader := self._order.leading(running.task, running.path)):
                leader.ended.set_result(None)
            if self._idle is not None and not self._running:
                idle, self._idle = self._idle, None
                if idle.set_running_or_notify_cancel():
                    idle.set_result(None)

    def _instead_of_running(self, tool: _Running, name: str) -> Result | None:
        state = self._records.by_path.get(tool.path, {}).get("state")
        if tool.path in self._written_here:
            # A node's retry may repeat only a failure. Within one attempt, a repeat is meant.
            is_retry = tool.call_id and self._written_here[tool.path] != tool.attempt
            return self._records.result_at(tool.path) if is_retry and state == "ok" else None
        if tool.call_id and state in ("ok", "error"):
            return self._records.result_at(tool.path)
        if tool.key and (given_up := self._book.result_of(tool.call_id)):
            return given_up
        return None if self._policy.reruns(name) else self._records.result_at(tool.path)

    def note_shown(self, question: Interrupt) -> bool:
        """Note which tool the answer is for. `False` if that tool will not run to take it."""
        with self._lock:
            return self._order.note_shown(question)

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
            if (leader := self._order.leader_of(task := task_of(metadata))) is None:
                return None
            id = tool_call_id or self._call_like(task, serialized["name"], inputs)
            record = self._records.by_path.get(path := path_of(task, id or ""))
            will_run = record is None or self._records.will_go_on(record)
            if id is None or path == leader.path or not will_run:
                return None
            # A tool that the leader itself calls has no call of its own.
            return leader if tool_call_id or record else None
