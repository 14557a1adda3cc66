"""The driver for a run that is the user's own async function."""

import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

import attrs

from cellkeep.actors.bridges import user_code
from cellkeep.actors.models import output as typed_output
from cellkeep.actors.models.model import as_written
from cellkeep.actors.models.window import in_call_order, read_window
from cellkeep.actors.runtime.session.message_cache import Bounds
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tasks.tasks import Tasks
from cellkeep.actors.tasks.trio_tasks import TrioTasks
from cellkeep.actors.tools.tool import Tool, in_custom_run
from cellkeep.actors.workflows.context import RunContext
from cellkeep.actors.workflows.recorder import Recorder
from cellkeep.actors.workflows.replay import Knowledge, StartAgain
from cellkeep.actors.workflows.steps import Steps
from cellkeep.actors.workflows.text import without_own
from cellkeep.actors.workflows.tool_calls import GatherTools, ToolCalls
from cellkeep.actors.workflows.waits import Waits
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.rules.waits import workflow_writes
from cellkeep.store_sqlite.rules.waits.journal import MESSAGES, Journal
from cellkeep.store_sqlite.values.errors import RunFailedError, StepCommitConflictError, describe
from cellkeep.store_sqlite.values.records import Message


@attrs.frozen
class CustomRun:
    function: Callable[[RunContext, str], Awaitable[Any]]
    # The type that the function's result must have, if any.
    output: Any
    # The bounds on `ctx.messages`.
    bounds: Bounds
    own_tools: Mapping[str, Tool]
    gather_tools: GatherTools
    is_for_asyncio: bool

    async def drive(self, port: Port) -> None:
        knowledge = Knowledge()
        while True:
            journal = Journal()
            if port.run.continues is not None:
                journal = await port.commit_large(workflow_writes.take_up_journal)
            recorder = Recorder(self._tasks_for(port), journal, self.function, knowledge)
            try:
                return await self._replay_and_go_on(recorder)
            except StartAgain as again:
                knowledge = again.knowledge
                recorder.text.take_back()

    def _tasks_for(self, port: Port) -> Tasks:
        if not self.is_for_asyncio:
            return TrioTasks(port)
        # Programs that never use asyncio are spared loading it.
        from cellkeep.actors.tasks.asyncio_tasks import AsyncioTasks

        return AsyncioTasks(port)

    async def _replay_and_go_on(self, recorder: Recorder) -> None:
        messages, waits = await self._messages(recorder), Waits(recorder)
        input = next((each.text for each in reversed(messages) if each.role == "user"), "")
        steps = Steps(recorder, waits)
        calls = ToolCalls(recorder, waits, self.own_tools, self.gather_tools)
        ctx = RunContext(recorder, steps, waits, calls, messages)
        function = functools.partial(self._call_function, recorder, ctx, input)
        watch = functools.partial(_watch, recorder, waits)
        output = await recorder.tasks.run(recorder.root, function, watch, steps.note_slow_steps)
        written, effects = as_written(recorder.text.reply), recorder.root.invocation.effects
        await recorder.port.commit(workflow_writes.complete, written, output, effects)

    async def _messages(self, recorder: Recorder) -> tuple[Message, ...]:
        """The window as it first was. The run's own messages would push the oldest out."""
        port, journal = recorder.port, recorder.journal
        if (kept := journal.reads.get(MESSAGES)) is not None:
            start, end = kept.value()
            messages = in_call_order(
                await port.read(lambda tx: message_log.between(tx, start, end))
            )
        else:
            window = await read_window(port, self.bounds)
            messages = window.messages
            recorder.reads.keep(MESSAGES, [window.start, window.start + len(messages)])
        return without_own(messages, journal.marks) if journal.marks else messages

    async def _call_function(self, recorder: Recorder, ctx: RunContext, input: str) -> Any:
        port, replay = recorder.port, recorder.replay
        in_custom_run.set(True)
        try:
            function = functools.partial(self.function, ctx, input)
            returned = await recorder.tasks.call(port.run.agent, function, None)
            recorder.check_is_open()  # The function may have caught it.
            replay.check_end()
            recorder.writes.release()
            output = await self._output(recorder, ctx, returned)
        except Exception as error:
            await self._before_failing(recorder, error)
            raise
        if len(recorder.tasks.branches) > 1:
            await recorder.tasks.checkpoint()  # So that a task which has just been made starts.
        if unfinished := sorted(recorder.unfinished_steps()):
            port.log.warning(
                "The run returned without awaiting the steps %s, which are cancelled.", unfinished
            )
        return output

    async def _output(self, recorder: Recorder, ctx: RunContext, returned: Any) -> Any:
        if self.output is not None:
            returned = typed_output.of_returned(returned, self.output)
        output = ctx._checked(returned, "The run's result")
        if isinstance(output, str) and as_written(recorder.text.reply) is None:
            await recorder.text.reply.text(output)
        return output

    async def _before_failing(self, recorder: Recorder, error: Exception) -> None:
        """What the function wrote before it raised still counts."""
        replay = recorder.replay
        if replay.refusal is None and replay.is_trial:
            replay.check_end(has_raised=True)
        if replay.refusal is None and not replay.is_behind:
            recorder.writes.release()
        if replay.refusal is None or isinstance(replay.refusal, StepCommitConflictError):
            await recorder.commit(None, workflow_writes.before_failing, recorder.blamed_for(error))
        recorder.check_is_open()
        if not self.is_for_asyncio and user_code.needs_asyncio(error):
            advice = "If it uses asyncio, give its Agent asyncio=True."
            message = f"The run raised {describe(error)}. {advice}"
            raise RunFailedError(message, cause="exception") from error


async def _watch(recorder: Recorder, waits: Waits) -> NoReturn:
    """Whenever the function's tasks have come to rest, decide which of them goes on."""
    tasks, replay = recorder.tasks, recorder.replay
    patience: float | None = math.inf
    last_news_at = 0.0
    try:
        while True:
            await tasks.wait(tasks.news, math.inf if patience is None else patience)
            await tasks.settle()
            if tasks.news.is_set():
                tasks.news, last_news_at = tasks.event(), tasks.now()
            recorder.check_is_open()
            if not replay.is_behind:
                recorder.writes.release()
            if (patience := replay.go_on()) != 0 and not replay.has_new_results:
                patience = min(patience or math.inf, await waits.go_on(tasks.now() - last_news_at))
    finally:
        replay.close()
