"""The task of one run: the checks before its driver starts, and its failure if that raises."""

import functools

import trio
from msgspec.structs import replace

from cellkeep.actors.runtime.interfaces import OwnActor
from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.session.port import Driver, Port
from cellkeep.store_sqlite.rules.delivery import sub_agents
from cellkeep.store_sqlite.rules.runs import interrupts, recovery, run_writes
from cellkeep.store_sqlite.values.errors import first_in
from cellkeep.store_sqlite.values.records import failure_of
from cellkeep.store_sqlite.values.stored import Draft, Parent, StoredRun

_LAST_ATTEMPT_SECONDS = 60


class RunTask:
    def __init__(self, shared: Dependencies, actor: OwnActor, run: StoredRun) -> None:
        self.run = run
        # Set if the driver has stopped, and the run's failure could not be stored.
        self.is_stuck = False
        self._shared = shared
        self._actor = actor
        self._scope = trio.CancelScope()
        # Set once the run has completed a step, or ended, without crashing the process.
        self._survived = trio.Event()
        # Not a method: a cycle would keep a sleeping session's memory until a full collection.
        on_commit = functools.partial(_note_commit, actor, self._survived)
        self._port = Port(shared.kernel, actor, run, on_commit)

    @property
    def is_in_a_step(self) -> bool:
        """Or has a step's result that is not yet on its way to the file."""
        return self._port.must_not_move or bool(self._port.work_log.unstored())

    def cancel(self, *, has_yielded: bool = False) -> None:
        self._scope.cancel()
        self._port.cancel(has_yielded=has_yielded)

    def note_change(self) -> None:
        self._port.on_change()

    def with_records(self, draft: Draft | None) -> Draft | None:
        """For a trace, and for a commit that may stop the run and must store them in its place."""
        work, (message_id, marks) = self._port.work_log.unstored(), self._port.text_marks
        if draft is not None and draft.message_id == message_id:
            draft = replace(draft, marks=tuple(marks))
        if not ((records := self._port.unstored_calls()) or work):
            return draft
        return replace(draft or Draft(self.run.id), model_calls=records, work_notes=work)

    async def drive(self, driver: Driver) -> None:
        with self._scope:
            try:
                if self.run.parent is not None and not await self._is_wanted(self.run.parent):
                    await self._port.commit(
                        lambda tx, _: interrupts.interrupt(tx, self.run.turn_id)
                    )
                    return
                if self.run.entry == "recover":
                    await self._count_attempt()
                await driver.drive(self._port)
                if self._port.is_live:
                    raise RuntimeError("The driver returned without ending or suspending its run.")
            except Exception as error:
                await self._fail(first_in(error))
            finally:
                self._survived.set()

    async def _is_wanted(self, parent: Parent | None) -> bool:
        """Ask each ancestor whether it still waits, and link the streams on the way up."""
        kernel, stream = self._shared.kernel, self._actor.stream
        while parent is not None:
            above = kernel.stream(parent.session_id)
            stream.parent = None if parent.is_wrapped else above
            question = functools.partial(sub_agents.awaits, call_id=parent.call_id)
            wanted, parent = await self._port.ask_ancestor(parent.session_id, question)
            if not wanted:
                return False
            stream = above
        return True

    async def _count_attempt(self) -> None:
        kernel = self._shared.kernel
        if recovery.attempts_with_this(self.run) >= kernel.limits.recoveries:
            # Last attempts go one at a time, so that a turn which crashes the process does not
            # use up other sessions' recovery attempts.
            one_at_a_time = kernel.services.limiter("last recovery attempt", 1)
            await one_at_a_time.acquire_on_behalf_of(self)
            self._shared.tasks.start_work(self._release_when_safe, one_at_a_time)
        await self._port.commit(recovery.count_attempt)

    async def _release_when_safe(self, one_at_a_time: trio.CapacityLimiter) -> None:
        # Bounded, because a step that takes a day must not hold up every other last attempt.
        with trio.move_on_after(_LAST_ATTEMPT_SECONDS):
            await self._survived.wait()
        one_at_a_time.release_on_behalf_of(self)

    async def _fail(self, error: BaseException) -> None:
        if self._scope.cancel_called:
            return  # It lost the session, or its file; neither is a failure of the run.
        self._shared.observer.run_raised(self._actor.session_id, self.run.id, error)
        self._port.work_log.failed("run", self.run.id, error)
        try:
            await self._port.commit(run_writes.fail, failure_of(error))
        except Exception:
            # If it still has the session, that would stay `active` with nobody driving it.
            if not (self._scope.cancel_called or self._actor.mailbox.is_closed):
                self.is_stuck = True
                self._actor.mailbox.put(lambda tx: None)  # So that the actor notices.


def _note_commit(actor: OwnActor, survived: trio.Event) -> None:
    if (run := actor.view.run) is not None and not run.recoveries:
        survived.set()
