"""Running a step's function: noting that it began, trying it again, and keeping a late result."""

import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import attrs
import trio

from cellkeep.actors.api.repeatable_reads import RepeatableReads
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.portal import Portal
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.actors.tasks.tasks import Branch, current_branch
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.workflows.identity import Operation
from cellkeep.actors.workflows.recorder import Recorder, Result
from cellkeep.actors.workflows.waits import Waits
from cellkeep.store_sqlite.rules.waits import late_results, workflow_writes
from cellkeep.store_sqlite.rules.waits.journal import Record
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import CellkeepError, InvalidRequestError, describe
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.stored import OpenWait
from cellkeep.store_sqlite.values.user import digests, user_values

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.02, 0.25
_NO_ARGUMENTS = {"arguments": digests.of([])}


@attrs.frozen
class Policy:
    retries: int = 0
    backoff: float = 0.0
    max_backoff: float = 0.0
    retry_if: Callable[[Any], object] | None = None
    timeout: float | None = None


class Steps:
    """A step that a crash cuts off leaves a note, so that a replay can check its arguments.

    That takes a commit. In a loop, the earlier rounds' records would show arguments that vary, so
    a function's later calls do not wait for their note, and have one only if they last.
    """

    def __init__(self, recorder: Recorder, waits: Waits) -> None:
        self._recorder, self._waits = recorder, waits
        self._tasks, self._port = recorder.tasks, recorder.port
        self._trio = Portal(trio.lowlevel.current_trio_token())
        self._noted_functions: set[str] = set()
        self._unnoted: dict[Operation, None] = {}
        self._has_unnoted = self._tasks.event()
        # The attempts that are under way.
        self.running: dict[Branch, None] = {}

    async def take(self, operation: Operation, policy: Policy) -> Any:
        ended: list[Callable[[], None]] = []
        try:
            work = functools.partial(self._work, policy, ended)
            return await self._recorder.take(operation, work)
        finally:
            self._waits.settle(operation)
            for keep in () if self._port.is_live else ended:  # Its commit may have come too late.
                keep()

    async def note_slow_steps(self) -> NoReturn:
        tasks, seconds = self._tasks, _FIRST_LOOK_SECONDS
        while True:
            await tasks.wait(self._has_unnoted)
            self._has_unnoted, began = tasks.event(), list(self._unnoted)
            await tasks.wait(tasks.event(), seconds)
            seconds = min(seconds * 4, _LAST_LOOK_SECONDS)  # While the steps are quick.
            for operation in filter(self._unnoted.__contains__, began):
                del self._unnoted[operation]
                seconds = _FIRST_LOOK_SECONDS
                await self._store_note(operation)

    async def _work(
        self, policy: Policy, ended: list[Any], operation: Operation, record: Record | None
    ) -> Result:
        recorder = self._recorder
        pause = recorder.journal.waits.get(operation.path)
        pause = pause if pause is not None and pause.failures else None
        try:
            if (late := await self._begin(operation, record)) is not None:
                effects = late_results.effects_of(late)
                return Result(recorder.load(operation, late["result"]), late["result"], effects)
            while True:
                if pause is not None:
                    await self._waits.until_ready(operation, pause)
                    await self._tasks.commit(workflow_writes.note_backoff_ended, operation.path)
                    self._waits.settle(operation)
                try:
                    finish = await self._attempt(operation, policy, pause, ended)
                except Exception as error:
                    if (pause := self._pause_after(error, operation, policy, pause)) is None:
                        raise
                else:
                    return finish()  # The function has done its work, so nothing is tried again.
                self._unnoted.pop(operation, None)
                operation.has_a_row = True
                await recorder.commit(operation, workflow_writes.begin, pause)
        finally:
            self._unnoted.pop(operation, None)
            variables = not operation.branch.origin and operation.note.get("variables")
            if variables and recorder.identities.variables(operation) != variables:
                del operation.note["variables"]  # To change them is the step's effect.

    async def _begin(self, operation: Operation, record: Record | None) -> Any:
        """Give the step's late result, if it ended after a stop."""
        function = getattr(operation.function, "func", operation.function)
        name = getattr(function, "__qualname__", "") + operation.name * (operation.kind == "board")
        is_first = name not in self._noted_functions
        self._noted_functions.add(name)
        may_differ = self._port.run.continues or operation.note != _NO_ARGUMENTS
        if operation.branch.origin or record is not None or (is_first and may_differ):
            with self._tasks.shield():
                late = await self._store_note(operation)
            await self._tasks.raise_if_cancelled()
            return late
        self._unnoted[operation] = None
        self._has_unnoted.set()
        return None

    async def _store_note(self, operation: Operation) -> Any:
        """With the reads that its arguments may have come from."""
        recorder, note = self._recorder, self._note(operation)
        operation.has_a_row = True
        if len(self._tasks.branches) > 1 or operation.branch.enclosing:
            # Other tasks may come first in a replay, and must then read what this one wrote.
            return await recorder.commit(operation, workflow_writes.begin_step, note)
        unstored = workflow_writes.Unstored(reads=recorder.reads.take_around(operation.path))
        return await self._tasks.commit(workflow_writes.begin_step, unstored, note)

    def _note(self, operation: Operation) -> OpenWait:
        note = operation.note | {"run": self._port.run.id}
        if not operation.branch.origin:
            note.pop("variables", None)  # They count only if the step leaves them alone.
        return OpenWait(path=operation.path, kind="step", note=note, is_over=True)

    async def _attempt(
        self, operation: Operation, policy: Policy, pause: OpenWait | None, ended: list[Any]
    ) -> Callable[[], Result]:
        tasks, port, outer, path = self._tasks, self._port, operation.branch, operation.path
        key = codec.digest(self._recorder.root.invocation.key, path)
        invocation = outer.invocation.inner(port, key)
        if operation.kind != "board":
            invocation.reads = RepeatableReads(port, key)
        branch = Branch(
            tasks, invocation, outer.task, outer, (*outer.enclosing, path), policy.retries > 0
        )
        branch.after = f"try {pause.failures + 1}" if pause else ""
        self._recorder.text.begin_attempt(path, branch.after)
        shown = () if operation.kind == "board" else operation.arguments
        port.work_log.begin_step(path, operation.name, outer.within, port.view.head.seq, shown)
        # Only now, since the actor may be in another thread, and looks in the other order.
        if port.must_yield and not outer.enclosing and operation.kind != "board":
            port.work_log.withdraw_step(path)
            await self._recorder.stand_aside()
        before = self._changeable(operation)
        function = functools.partial(operation.function, *operation.arguments)
        is_plain = not user_code.is_async(function)
        # A plain function's thread goes on even if its task is cancelled.
        returned = concurrent.futures.Future[Any]() if is_plain else None
        token, self.running[branch], may_end_late = current_branch.set(branch), None, False

        def keep(value: Any) -> None:
            self._keep_late(self._note(operation), operation.kind, invocation, value)

        try:
            if operation.kind == "board":
                value = await function()
            else:
                call = functools.partial(_into, returned, function) if returned else function
                value = await tasks.call(path, call, policy.timeout)
        except tasks.cancelled:
            if returned is not None:
                may_end_late = True
                returned.add_done_callback(lambda done: keep(done.result()))
            raise
        except Exception:
            if invocation.reads is not None and invocation.reads.has_written:
                await tasks.on_trio(invocation.reads.after_a_failure)
            raise
        finally:
            invocation.is_open = may_end_late and not (returned and returned.done())
            del self.running[branch]
            with contextlib.suppress(ValueError):  # The garbage collector is closing the task.
                current_branch.reset(token)

        def finish() -> Result:
            self._check_is_unchanged(operation, before)
            ended.append(functools.partial(keep, value))
            return self._result(operation.kind, path, value, invocation)

        return finish

    def _check_is_unchanged(self, operation: Operation, before: str | None) -> None:
        """A replay skips the step, and with it any change to what the step was given."""
        if before is not None and before != self._changeable(operation):
            why = (
                f"An argument of the step {operation.name!r} changed while it ran. A replay skips"
                " the step, and would miss that. Return the new value instead."
            )
            self._recorder.replay.refuse(InvalidRequestError(why, cause="argument_changed"))

    def _changeable(self, operation: Operation) -> str | None:
        if self._recorder.older is not None or operation.kind == "board":
            return None
        given = [each for each in operation.given if not digests.is_fixed(each)]
        return digests.of(given) if given else None

    def _result(self, kind: str, path: str, value: Any, invocation: Invocation) -> Result:
        what, limits = f"The result of step {path}", self._port.kernel.limits
        if kind == "step" and self._recorder.older is None:
            stored, value = user_values.dump(value, what, limits)
        else:
            value = codec.copy(stored := checked_for_storing(value, what, limits))
        invocation.effects.marks.clear()  # Its record will say that they have landed.
        return Result(value, stored, invocation.effects)

    def _pause_after(
        self, error: Exception, operation: Operation, policy: Policy, last: OpenWait | None
    ) -> OpenWait | None:
        port, failures = self._port, 1 + (last.failures if last else 0)
        if failures > policy.retries or self._recorder.replay.refusal or not port.is_live:
            return None
        if policy.retry_if is not None and not policy.retry_if(error):
            return None
        port.work_log.end_attempt(operation.path, error)
        seconds = min(policy.backoff * 2.0 ** min(failures - 1, 100), policy.max_backoff)
        port.log.warning(
            "The step %r will be tried again in %g s. %s", operation.name, seconds, describe(error)
        )
        return attrs.evolve(
            self._note(operation),
            kind="time",
            name=operation.name,
            due=port.kernel.platform.now() + seconds,
            failures=failures,
            is_over=False,
        )

    def _keep_late(self, note: OpenWait, kind: str, invocation: Invocation, value: Any) -> None:
        """From any thread. The step has had its effect, and a resumed turn must not repeat it."""
        port, invocation.is_open = self._port, False
        if inspect.isawaitable(value):
            return
        try:
            result = self._result(kind, note.path, value, invocation)
            late = late_results.of(result.stored, invocation.base, result.effects)
        except CellkeepError:
            return
        rule = functools.partial(late_results.keep, turn_id=port.run.turn_id, step=note, late=late)

        async def store() -> None:
            with contextlib.suppress(Exception):  # Then the step counts as cut off.
                await port.kernel.ask(port.session_id, rule, Lane.UNBOUNDED)

        self._trio.start_soon(store)


def _into(returned: concurrent.futures.Future[Any], function: Callable[[], Any]) -> Any:
    returned.set_result(value := function())
    return value
