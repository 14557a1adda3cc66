"""The actor: one task for each awake session, and the only one that touches its file.

It takes all waiting requests as a batch, applies them in one transaction, and commits. Only then
does it publish their events and answer them. `actor_states.py` has its life as a table.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import trio
from msgspec.structs import replace

from cellkeep.actors.runtime.interfaces import Neighbours
from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.node.storage_threads import Grouping
from cellkeep.actors.runtime.session import storage_failures
from cellkeep.actors.runtime.session.actor_states import (
    OPEN,
    TRANSITIONS,
    UNCERTAIN,
    Happening,
    State,
)
from cellkeep.actors.runtime.session.courier import Courier
from cellkeep.actors.runtime.session.mailbox import Lane, Mailbox, Request, closed_error
from cellkeep.actors.runtime.session.message_cache import MessageCache
from cellkeep.actors.runtime.session.method_thread import AbandonedError, MethodThread
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.actors.runtime.session.run_task import RunTask
from cellkeep.store_sqlite.disk.session_file import Batch, Rule
from cellkeep.store_sqlite.rules.deletion import Deleted
from cellkeep.store_sqlite.rules.runs import recovery
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.transcript import tool_calls
from cellkeep.store_sqlite.rules.waits import timers
from cellkeep.store_sqlite.values.errors import (
    CellkeepError,
    OverloadedError,
    StorageError,
)
from cellkeep.store_sqlite.values.stored import Draft

_PAUSED_IDLE_SECONDS = 1.0
_SOON_SECONDS = 5.0
_LARGEST_BATCH_ON_THE_LOOP = 8
_RULE, _IS_SMALL = operator.attrgetter("rule"), operator.attrgetter("is_small")


class Actor:
    def __init__(self, shared: Dependencies, neighbours: Neighbours, session_id: str) -> None:
        self._shared = shared
        self._neighbours = neighbours
        self._platform, self._storage = shared.kernel.platform, shared.kernel.storage
        self._state = State.UNOPENED
        self._file = shared.file_of(session_id)
        self.session_id = session_id
        self.mailbox = Mailbox(shared.kernel.limits.mailbox)
        self.stream = shared.kernel.stream(session_id)
        self.history = MessageCache()
        self.memory: dict[str, Any] = {}
        self.view = self._file.view
        self.ended = trio.Event()
        # Whether anything but a timer has wanted the session since it woke.
        self.was_asked = False
        # The requests that have left the mailbox and have no answer yet.
        self._in_flight: list[Request] = []
        self._deleters: list[Request] = []
        self._at_the_fence = Notifier()
        self._task: RunTask | None = None
        self._courier = Courier(shared, neighbours)
        self._method_thread = MethodThread(shared, session_id)
        self._run_without_driver: str | None = None
        # Whether its run must stop when it can, and has done so, for another process to carry on.
        self.must_yield = self._has_yielded = False

    # What others may ask of it.

    async def pass_fence(self, run_id: str) -> None:
        router = self._shared.kernel.router
        while self._state in UNCERTAIN or (router and router.doubt):
            await (router.until_sure() if router and router.doubt else self._at_the_fence.wait())
        fence(self.stream.run, run_id)

    @property
    def has_work(self) -> bool:
        """Whether it runs a turn, or is still waking and may be about to."""
        return self._task is not None or self._state not in OPEN

    @property
    def is_idle(self) -> bool:
        is_working = self._task or self._courier.is_busy or self.mailbox.waiting or self._deleters
        return self._state is State.READY and not is_working

    @property
    def is_at_rest(self) -> bool:
        return self.is_idle or (self._state is State.UNOPENED and not self.mailbox.waiting)

    def stop_between_tools(self) -> None:
        if not self.must_yield:
            self.must_yield = True
            self.mailbox.put(lambda tx: None, is_small=True)

    def sleep(self) -> None:
        """Take no more requests. Call it with no await after checking `is_idle`."""
        if not self.mailbox.is_closed:
            self.mailbox.close()
            self._neighbours.retire(self.session_id)

    def release_deleters(self) -> None:
        message = (
            "The deletion has begun. A running server finishes it, once other sessions have taken"
            " what this one still owes them."
        )
        deleters, self._deleters = self._deleters, []
        for request in deleters:
            request.give(OverloadedError(message, cause="deleting"))

    def shut_down(self) -> None:
        self._has_yielded = True
        self._stop_work()
        self._method_thread.hurry()
        if not self._shared.is_passive:
            self.mailbox.put(recovery.note_clean_shutdown)
        self.sleep()

    # Its own task.

    async def live(self) -> None:
        """Serve until it sleeps. However this ends, `end` must follow."""
        while self.mailbox.waiting or not self.mailbox.is_closed:
            if self.mailbox.waiting:
                try:
                    await self._serve()
                except AbandonedError:
                    return
                except Exception as error:
                    await self._reset(error)
            elif self._task is not None:
                await self.mailbox.arrivals.wait()
            else:
                self._neighbours.note_rest()
                await self._wait_or_sleep()
        await self._close()

    def end(self) -> None:
        self._note(Happening.ENDED)
        self.sleep()
        if not self._method_thread.was_abandoned:
            self._file.close()
        self._refuse_all(closed_error())
        self.ended.set()

    def _note(self, happening: Happening) -> None:
        self._state = TRANSITIONS[self._state][happening]

    async def _wait_or_sleep(self) -> None:
        with trio.move_on_after(self._seconds_before_sleep()) as waited:
            await self.mailbox.arrivals.wait()
        if waited.cancelled_caught and self.is_at_rest:
            self.sleep()

    def _seconds_before_sleep(self) -> float:
        if self._state is State.UNOPENED or not self._file.exists:
            return 0
        if not self.is_idle:
            return math.inf
        if self._neighbours.is_crowded:
            return 0
        usual = self._shared.kernel.limits.idle_seconds
        is_paused = self.view.head.status == "paused"
        # Thousands of runs may pause, or wake and end, within seconds. Each would hold its memory.
        if self._neighbours.has_many_awake and (is_paused or not self.was_asked):
            is_due_soon = (self.view.due or math.inf) < self._platform.now() + _SOON_SECONDS
            if not (is_due_soon or self.view.children):
                return 0
        if is_paused:
            return min(usual, _PAUSED_IDLE_SECONDS)
        # A sub-agent that has reported is seldom asked anything again.
        return usual if self.view.head.parent is None else 0

    async def _serve(self) -> None:
        if self._task is not None and self._task.is_stuck:
            raise StorageError("A run could not record its failure.", retryable=True)
        if self._state is State.UNOPENED:
            await self._open()
        await self._transact(self.mailbox.take_batch())
        if self.view.head.deleting and self.view.can_be_removed:
            await self._remove()
        elif self._deleters and not self.view.has_outgoing:
            self.release_deleters()

    async def _open(self) -> None:
        await self._storage.open(self._file)
        self.view = self._file.view
        self.history = MessageCache(empty=self.view.head.message_count == 0)
        run, shared = self.view.run, self._shared
        if run is not None and run.status == "running" and not shared.is_passive:
            self.stream.move_to(self.view.head.epoch, self.view.head.seq)
            if not (shared.tasks.is_draining or self._has_yielded):
                await self._transact([recovering := Request(recovery.recover)])
                await recovering.outcome()
        self._note(Happening.FILE_OPENED)

    # One batch.

    async def _transact(self, requests: list[Request]) -> None:
        now, rules = self._platform.now(), list(map(_RULE, requests))
        keeps_time = self._state is State.READY and not self._shared.is_passive
        # A deadline that has passed comes before an answer that is late.
        is_overdue = keeps_time and self.view.due is not None and self.view.due <= now
        if is_overdue:
            rules.insert(0, timers.fire_due)
        if may_yield := self.must_yield:
            rules.append(tool_calls.is_a_tool_running)
        self._note(Happening.BATCH_BEGAN)
        self._in_flight = requests
        self.stream.hold()
        may_call_methods = is_overdue and bool(self._shared.kernel.cells)
        are_small = not may_call_methods and all(map(_IS_SMALL, requests))
        batch = await self._apply_and_commit(rules, now, are_small)
        # No await from here to the answers, so no cancellation can part a commit from its events.
        self._note(Happening.BATCH_ENDED)
        if may_yield and not batch.answers.pop() and not (self._task and self._task.is_in_a_step):
            # A commit that the run has already asked for may be the one that starts a tool.
            self._has_yielded |= all(
                each.lane is not Lane.UNBOUNDED for each in self.mailbox.waiting
            )
        self._publish(batch)
        # A run that has completed gets its answer first, and so is spared an exception.
        if not (has_completed := self.view.head.status == "completed"):
            self._match_task_to_run()
        if batch.wrote and self._task is not None and not has_completed:
            self._task.note_change()
        self._in_flight = []
        # Nobody waits for the timers' answer. If they failed, they are still due, and fire again.
        answers = batch.answers[1:] if is_overdue else batch.answers
        for request, answer in zip(requests, answers, strict=True):
            if self.view.head.deleting and request.lane.deletes:
                self._deleters.append(request)
            else:
                request.give(answer)
        if has_completed:
            self._match_task_to_run()
        if self._at_the_fence.waiting:
            self._at_the_fence.notify()
            # trio runs each round of tasks in any order; after two rounds the effects have started.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()

    async def _apply_and_commit(self, rules: list[Rule], now: float, are_small: bool) -> Batch:
        file, stream, shared, platform = self._file, self.stream, self._shared, self._platform
        draft, run = stream.draft(), self.view.run
        if self._task is not None:
            draft = self._task.with_records(draft)
        elif run is not None and run.status == "running":
            draft = replace(draft or Draft(run.id), has_lost_its_task=True)
        apply = functools.partial(file.apply, rules, now, draft, stream.sockets)
        are_few = len(rules) + len(self.view.children) <= _LARGEST_BATCH_ON_THE_LOOP
        is_alone = shared.tasks.working <= (self._task is not None)
        if shared.kernel.cells and not are_small:
            batch = await self._method_thread.run(file, apply, is_alone)
        elif are_small and are_few and file.is_quick():
            batch = apply()
        else:
            batch = await platform.in_a_group(apply, Grouping.COMPUTING)
        if batch.wrote:
            await self._storage.commit(file, batch, is_alone)
        return batch

    def _publish(self, batch: Batch) -> None:
        self.view, shared = batch.view, self._shared
        self.history.absorb(batch.events, self.view.head.message_count)
        self.stream.settle(self.view, batch.events, batch.broadcasts, batch.event_bytes)
        if batch.wrote:
            shared.observer.committed(self.session_id, batch.events)
        if batch.activities:
            shared.observer.ended(self.session_id, batch.activities)
        shared.scheduler.set(self.session_id, self.view.due)
        for name, result in batch.closed:
            shared.hooks.start(name, result)
        if self.view.has_outgoing and (self.view.head.deleting or not shared.is_passive):
            self._courier.start(self)

    def _match_task_to_run(self) -> None:
        """Cancel the task of a run that has lost the session, and start one for the winner."""
        run, shared = self.view.run, self._shared
        if run is not None and run.status != "running":
            run = None
        if self._task is not None and (
            run is None or run.id != self._task.run.id or self._has_yielded
        ):
            self._task.cancel(has_yielded=self._has_yielded)
            self._task = None
        if run is None or self._task is not None:
            return
        if (driver := shared.drivers.get(run.agent)) is None:
            if not shared.is_passive and run.id != self._run_without_driver:
                self._run_without_driver = run.id
                shared.observer.run_lacks_driver(self.session_id, run.public())
        elif not (shared.tasks.is_draining or self._has_yielded):
            self._task = RunTask(shared, self, run)
            shared.tasks.start_work(self._task.drive, driver)

    # Deletion, failure and sleep.

    async def _remove(self, orphans: Sequence[str] = ()) -> None:
        await self._storage.remove(self._file)
        self._stop_work()
        self._note(Happening.FILE_REMOVED)
        self.view, shared = self._file.view, self._shared
        self.stream.settle(self.view)
        for socket in self.stream.sockets:
            socket.cell = None  # Or its `on_disconnect` might make the session anew.
        shared.scheduler.set(self.session_id, None)
        deleters, self._deleters = self._deleters, []
        if orphans:
            shared.tasks.start_work(
                storage_failures.delete_orphans, shared.kernel, orphans, deleters
            )
            return
        for request in deleters:
            request.give(Deleted(True))

    async def _reset(self, error: Exception) -> None:
        """Forget what is in memory, as a crash would. The next request opens the file again."""
        self._shared.observer.batch_failed(self.session_id, error)
        if not isinstance(error, CellkeepError):
            error = StorageError(f"The session {self.session_id!r} failed: {error!r}.")
        was_open = self._state in OPEN
        self._note(Happening.FAILED)
        self._stop_work()
        # If the file would not even open, the requests that wait would only fail the same way.
        failed = [*self._in_flight, *self._deleters, *([] if was_open else self.mailbox.take_all())]
        self._in_flight, self._deleters = failed, []
        await self._storage.close(self._file, is_in_order=False)
        self._file = self._shared.file_of(self.session_id)
        left = storage_failures.Unanswered(failed)
        if error.cause == "disk_full":
            spare = self._shared.file_of(self.session_id)
            left = await storage_failures.on_full_disk(self._shared.kernel, spare, failed)
        elif error.cause == "damaged" and not was_open:
            left = storage_failures.of_damaged_file(failed)
        self._note(Happening.RESET)
        self._at_the_fence.notify()
        await self._answer_after_failure(left, error)

    async def _answer_after_failure(
        self, left: storage_failures.Unanswered, error: CellkeepError
    ) -> None:
        self._in_flight, self._deleters = [], left.deleters
        for request in left.refused:
            request.give(error)
        if self._deleters:
            try:
                await self._remove(left.children)
            except StorageError as failure:
                self._refuse_all(failure)
        elif error.retryable:
            self._shared.scheduler.retry(self.session_id)

    def _stop_work(self) -> None:
        self.stream.disown()
        self._courier.cancel()
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def _refuse_all(self, error: Exception) -> None:
        requests = [*self._in_flight, *self._deleters, *self.mailbox.take_all()]
        self._in_flight, self._deleters = [], []
        for request in requests:
            request.give(error)

    async def _close(self) -> None:
        try:
            await self._storage.close(self._file, is_in_order=self._state is State.READY)
        except StorageError as error:
            # Its mark stays, which costs one needless wake.
            if error.cause == "busy":
                self._shared.scheduler.retry(self.session_id)
            else:
                self._shared.observer.close_failed(self.session_id, error)
