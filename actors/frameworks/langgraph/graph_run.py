"""One run of a LangGraph graph.

Two marks say how much of the transcript the graph has. A `done` row is saved at the end of each
turn that it completes. And each checkpoint's metadata names the newest input that it was given. If
the transcript has newer input, the graph gets that, and otherwise it resumes.
"""

import copy
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command, Overwrite, StateSnapshot

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.frameworks.framework_run import Finished, FrameworkRun
from cellkeep.actors.frameworks.langgraph import (
    already_ran,
    checkpoints,
    interrupts,
    messages,
    tool_guard,
    tool_start,
)
from cellkeep.actors.frameworks.langgraph.calls import CallBook, result_from
from cellkeep.actors.frameworks.langgraph.saver import SessionSaver, space_of
from cellkeep.actors.frameworks.langgraph.settings import MESSAGES, Settings
from cellkeep.actors.frameworks.langgraph.streaming import GraphStream, is_for_lack_of_async
from cellkeep.actors.frameworks.langgraph.watching import A_NODE_RAN, WaitForTheBudget, Watching
from cellkeep.actors.frameworks.mirror import Said
from cellkeep.actors.frameworks.past import Past
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules.runs.mirroring import Unfinished
from cellkeep.store_sqlite.rules.runs.repeats import GRAPH_STARTS_OVER, TOOL_CUT_OFF
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.rules.transcript.framework_history import Kind
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import CallEnding

_HEARD = "cellkeep_input"
_NO_CHECKPOINTER = (
    "LangGraph cannot run a subgraph with checkpointer=False inside a graph whose checkpoints are"
    " synced. Compile the subgraph without that argument."
)
_NOT_BEGUN = CallEnding("not_executed", "Not executed, because its node was cut off.")


class _Paused(Exception):
    """The graph waits for answers."""


class _Refused(Exception):
    """The answer at a breakpoint was no."""


class GraphRun(FrameworkRun):
    def __init__(self, settings: Settings, port: Port) -> None:
        super().__init__(port)
        self._settings, port.must_not_move = settings, True
        self._marks = f"langgraph done\n{port.run.agent}"
        self._refusals = f"langgraph refused\n{port.run.agent}"
        self._new_input: str | None = None

    def read(self, tx: Transaction, unfinished: Unfinished) -> int:
        space = space_of(self.port.run.agent)
        known = self.port.memory.get(space)
        self._read_ahead = checkpoints.read_ahead(tx, space, self._settings.delta_channels, known)
        self._newest = self._read_ahead.newest
        self._applied = checkpoints.newest_with_its_input(tx, self._newest)
        refusal = framework_history.newest(tx, self._refusals)
        is_newer = refusal and refusal.number > (self._applied.row.number if self._applied else 0)
        self._refused: list[str] = codec.decode(refusal.body) if refusal and is_newer else []
        done = framework_history.newest(tx, self._marks)
        self._is_midway = self._newest is not None and (
            done is None or self._newest.row.number > done.number
        )
        return done.position if done else 0

    async def drive(self) -> None:
        await self.port.kernel.services.get("LangChain's log", tool_start.without_warnings)
        await super().drive()

    async def work(self) -> Finished | None:
        await self._prepare()
        try:
            state = await self._run_to_the_end()
        except _Paused:
            self._guard.mirror_unwritten()
            self._guard.forget()
            return None
        except _Refused:
            return Finished(None)
        except Exception as error:
            self._guard.mirror_unwritten()
            if isinstance(error, AttributeError) and error.name == "_put_checkpoint_fut":
                raise RunFailedError(_NO_CHECKPOINTER, cause="exception") from error
            raise
        output = self._settings.output_from(state)
        self._amend_the_reply(self._settings.conversation_in(state) or [])
        done = self.row_maker.row(self._marks, "", Kind.LASTING_HEAD, b"")
        self.link.post_write(self.link.stage_rows, [done])
        return Finished(output)

    def refusal(self, unanswered: list[str]) -> framework_history.Row | None:
        if not self.mirror.was_refused:
            # It failed at the door, as it does for a guardrail.
            has_begun = self.mirror.has_asked_a_model or self._new_input not in unanswered[:1]
            if has_begun or self._guard.has_started_a_tool or self.mirror.has_spoken:
                return None
            unanswered = unanswered[:1]
        body = codec.encode([*self._refused, *unanswered])
        return self.row_maker.row(self._refusals, "", Kind.LASTING_HEAD, body)

    def _amend_the_reply(self, in_state: list[Any]) -> None:
        """A stored message never changes, so a guardrail's version of it comes after it."""
        stored = self._watching.last_reply
        if stored and (text := messages.amended_reply(stored, in_state, self._heard)) is not None:
            self.link.post(self.mirror.say, Said(key=self.port.run.id, text=text))

    async def _prepare(self) -> None:
        settings, own = self._settings, self._settings.graph.checkpointer
        serde = own.serde if isinstance(own, BaseCheckpointSaver) else BaseCheckpointSaver.serde
        self._book = CallBook(self.past)
        self._guard = tool_guard.ToolGuard(self, self._book, settings.policy, serde)
        watching = self._watching = Watching(self, self._guard, self._book, settings.has_messages)
        starts = tool_start.handlers_for(self._guard, self.link)
        self._callbacks: list[BaseCallbackHandler] = [watching, self._guard, *starts]
        if self.mirror.has_a_budget:
            self._callbacks.append(WaitForTheBudget(self.link))
        self._graph = copy.copy(settings.graph)
        self._graph.checkpointer = SessionSaver(
            self.link, self.row_maker, watching, serde, self._read_ahead, settings.runs_code_next
        )
        metadata = serde.loads_typed(self._newest.body.metadata) if self._newest else {}
        self._heard: str | None = metadata.get(_HEARD)
        applied = serde.loads_typed(self._applied.body.metadata) if self._applied else {}
        self._has_had = _number_had(self.past, self._applied, applied.get(_HEARD))
        self._context = await self.made_for_the_turn(settings.context)
        self.deps.restore_all()

    @property
    def _config(self) -> RunnableConfig:
        thread = {"thread_id": self.port.session_id}
        return {"configurable": thread, "metadata": {_HEARD: self._heard}}

    async def _run_to_the_end(self) -> Any:
        inputs = [message for message in self.past.messages if message.role in ("user", "system")]
        if inputs and not (self._is_midway and inputs[-1].id == self._heard):
            self._check_may_start_over()
            given = await self._input_from(inputs[-1])
            self._heard = self._new_input = inputs[-1].id
        else:
            given = await self._answers(has_just_paused=False)
        while True:
            self._guard.begin_afresh()
            in_a_thread = self._settings.needs_a_thread
            stream = GraphStream(self, self._graph, self._config, self._callbacks, self._context)
            try:
                await (stream.in_a_thread(given) if in_a_thread else stream.on_the_loop(given))
            except NotImplementedError as error:
                if in_a_thread or not is_for_lack_of_async(error):
                    raise
                self._settings.needs_a_thread, given = True, None
                continue
            except (already_ran.AlreadyRan, already_ran.AlreadyCommanded) as stop:
                await self._finish_for(stop.task, stop.tool_name)
                given = None
                continue
            finally:
                self._guard.start_no_more()
            if not stream.has_paused:
                return stream.state
            await self._guard.wait_for_tools()
            self.questions.has_used_its_answers = True
            given = await self._answers(has_just_paused=True)

    def _check_may_start_over(self) -> None:
        """Later turns have taken the place of the checkpoints of one that was set aside."""
        unfinished = self.past.unfinished
        is_back = self.port.run.was_set_aside and unfinished.origin.entry == "retry"
        if (
            is_back
            and A_NODE_RAN in self.past.records
            and unfinished.last_cause != GRAPH_STARTS_OVER
        ):
            raise RunFailedError(
                "Other turns have run since this one failed, so its graph can only start again"
                " from the top, and would repeat nodes that had finished. Check what they did, and"
                " then retry the turn once more, or drop it.",
                cause=GRAPH_STARTS_OVER,
            )

    async def _input_from(self, newest: Message) -> Any:
        settings = self._settings
        if settings.input is None and not settings.takes_messages:
            return settings.input_from(newest.text)
        unheard: list[BaseMessage] = []
        kept: list[Any] | None = None
        if settings.takes_messages:
            in_state = await self._messages_that_stay()
            refused = set(self._refused) - {newest.id}
            if (mended := messages.without_refused(self.past, in_state, refused)) != in_state:
                kept = in_state = mended
            unheard = messages.unheard(self.past, in_state, self._has_had, refused)
        if settings.input is None:
            if settings.replaces_messages and kept is None:
                kept = (await self._state()).values.get(MESSAGES, [])
            return self._with_messages({}, kept, unheard)
        given = await resolved(settings.input(newest.text))
        if not (unheard and isinstance(given, dict)):
            return given
        own = given.get(MESSAGES, unheard[-1:])
        new = [*unheard[:-1], *(own if isinstance(own, list) else [own])]
        return self._with_messages(given, kept, new)

    def _with_messages(self, given: dict[str, Any], kept: list[Any] | None, new: list[Any]) -> Any:
        """`kept` takes the place of the messages that the state has."""
        if kept is None or self._settings.replaces_messages:
            return given | {MESSAGES: [*(kept or ()), *new]}
        return given | {MESSAGES: Overwrite([*kept, *convert_to_messages(new)])}

    async def _messages_that_stay(self) -> list[Any]:
        """New input discards the pending writes. Naming the checkpoint leaves them out too."""
        if not self._is_midway or self._newest is None:
            return []
        place = {"thread_id": self.port.session_id, "checkpoint_id": self._newest.row.name}
        state = await self._graph.aget_state({"configurable": place})
        return list(state.values.get(MESSAGES, ()))

    async def _answers(self, *, has_just_paused: bool) -> Command[Any] | None:
        """What to resume the graph with."""
        state = await self._state()
        answers = {
            # If the tool that asked has ended since, nobody is asked again.
            asked.id: self._guard.note_shown(asked)
            and interrupts.answer_to(
                asked, self.questions, self._book, self._settings.users_answer_interrupts
            )
            for asked in state.interrupts
        }
        if any(answer is interrupts.UNANSWERED for answer in answers.values()):
            raise _Paused
        if answers:
            return Command(resume=answers)
        key = f"breakpoint {state.config['configurable'].get('checkpoint_id')}"
        before = self._graph.interrupt_before_nodes
        is_before = any(before == "*" or node in before for node in state.next)
        if has_just_paused or is_before or key in self.past.calls:
            arguments = {"next": list(state.next)}
            answer = self.questions.on_its_own(key, "approval", interrupts.NAME, arguments)
            if answer is None or answer.outcome != "ok":
                raise _Paused if answer is None else _Refused
        return None

    async def _finish_for(self, task: str, tool: str) -> None:
        """The node would repeat a tool. If it is there to answer calls, do that in its place."""
        state = await self._state()
        calls = messages.unanswered_calls(
            state.values.get(MESSAGES, []) if self._settings.has_messages else []
        )
        is_alone = [each.id for each in state.tasks] == [task] and state.tasks[0].state is None
        if not (is_alone and any(call["name"] == tool for call in calls)):
            raise RunFailedError(
                f"The node {' or '.join(state.next)} was cut off after it had started the tool"
                f" {tool}, and running the node again would repeat that. Check what the tool did,"
                " and then retry the turn to run it again. If the tool is always safe to repeat,"
                f" pass on_crash={{{tool!r}: 'rerun'}}.",
                cause=TOOL_CUT_OFF,
            )
        updates: list[Any] = []
        for call in calls:
            result = self._guard.result_for(task, call["id"]) or result_from(_NOT_BEGUN)
            if not isinstance(update := result.output, Command):
                update = {MESSAGES: [message := result.as_message(call["id"], call["name"])]}
                if key := self._book.answered(call["id"]):
                    self.link.post(self.mirror.end_call, key, result.outcome, message.content)
            updates.append(update if isinstance(update, Command) else Command(update=update))
        await self._graph.aupdate_state(self._config, updates, as_node=state.next[0])

    async def _state(self) -> StateSnapshot:
        return await self._graph.aget_state(self._config)


def _number_had(past: Past, applied: checkpoints.Stored | None, heard: str | None) -> int:
    """How many of `past.messages` the graph has had, whatever it has done with them since."""
    ids = [message.id for message in past.messages]
    # A checkpoint's position may count one message that came after it.
    by_position = applied.row.position - 1 - past.first if applied else 0
    return max(by_position, ids.index(heard) + 1 if heard in ids else 0)
