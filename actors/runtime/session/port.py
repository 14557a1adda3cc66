"""The seam between the kernel and what a run does.

A *driver* does a run's work. Whenever a session's current run is `running`, its actor starts a
task for the driver of that run's name, and hands it a `Port`. The driver must end its run with a
rule such as `run_writes.complete`, or suspend it. If it raises, or just returns, the run fails.

The kernel cancels the task when the run loses its session. After a crash or a wait, the turn goes
on as a new run, whose `continues` is set, and the driver starts again from the top. It must then
find its place from what it has committed.
"""

import functools
import itertools
import logging
import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import trio

from cellkeep.actors import logs
from cellkeep.actors.runtime.interfaces import Kernel, OwnActor
from cellkeep.actors.runtime.session.mailbox import Answer, Lane
from cellkeep.actors.runtime.session.message_cache import Bounds, SizeOf, Window
from cellkeep.actors.runtime.session.model_call_log import CallNotes
from cellkeep.actors.runtime.session.stream import Burst
from cellkeep.actors.runtime.session.work_log import WorkLog
from cellkeep.store_sqlite.disk.session_file import View
from cellkeep.store_sqlite.rules import work_notes
from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.rules.transcript import message_log, model_calls
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import CellkeepError, OverloadedError, RunSupersededError
from cellkeep.store_sqlite.values.events import Preview
from cellkeep.store_sqlite.values.model_calls import NewModelCall
from cellkeep.store_sqlite.values.records import Message, TurnResult, Usage
from cellkeep.store_sqlite.values.stored import NewInput, Screened, StoredRun
from cellkeep.store_sqlite.values.work_notes import WorkNote

P = ParamSpec("P")
R = TypeVar("R")

_MOST_WAITING_COMMITS = 10_000
_IS_OVER = operator.attrgetter("is_over")


class Port:
    """One run's way to its session.

    Every method that writes, streams or checks raises `RunSupersededError` once the run has lost
    the session. `run` is the run as it started.
    """

    def __init__(
        self,
        kernel: Kernel,
        actor: OwnActor,
        run: StoredRun,
        on_commit: Callable[[], None],
    ) -> None:
        self.kernel = kernel
        self.session_id = actor.session_id
        self.run = run
        self._actor = actor
        # What a driver keeps for the session's next run, as long as the session is awake.
        self.memory = actor.memory
        # Called after each commit that changes the session, whoever asked for it.
        self.on_change: Callable[[], None] = lambda: None
        self.is_cancelled = self._has_yielded = False
        self._cancelled: trio.Event | None = None
        # Set by a driver whose work may have effects that are neither tools nor steps.
        self.must_not_move = False
        # The agent's middleware, outermost first.
        self.middleware: Sequence[object] = ()
        # The `Meter` that its model calls must pass, if a budget with an account binds it.
        self.meter: Any = None
        # The model calls that no commit has stored yet.
        self.model_calls: list[CallNotes] = []
        # Those that a commit is taking to the file. A stop that overtakes it stores them instead.
        self._sent_calls: list[tuple[Answer, list[NewModelCall]]] = []
        self.work_log = WorkLog(kernel.platform.now)
        # The id of a workflow's unstored message, and the marks that a stop must store with it.
        self.text_marks: tuple[str, Sequence[str]] = "", ()
        # What the turn's or the session's other runs spent, once middleware has asked.
        self.earlier_usage: dict[str, Usage] = {}
        # Set once a commit may have to wait for middleware, which it cannot do on the loop.
        self.needs_threads = False
        self._on_commit = on_commit

    @property
    def view(self) -> View:
        """The session as of its last commit."""
        return self._actor.view

    @property
    def log(self) -> "logging.LoggerAdapter[logging.Logger]":
        return logs.about(self.session_id, self.run.id)

    @property
    def is_live(self) -> bool:
        """Whether the run still has its session."""
        try:
            self.check_fence()
        except RunSupersededError:
            return False
        return not self.is_cancelled

    @property
    def must_yield(self) -> bool:
        return self._actor.must_yield

    async def stand_aside(self) -> None:
        """In place of new work, wait for the session to move. It only ever raises."""
        self._actor.mailbox.put(lambda tx: None, is_small=True)
        if self._cancelled is None:
            self._cancelled = trio.Event()
        if not self.is_cancelled:
            await self._cancelled.wait()
        raise RunSupersededError("The session has moved to another process.")

    def cancel(self, *, has_yielded: bool) -> None:
        self.is_cancelled, self._has_yielded = True, has_yielded
        if self._cancelled is not None:
            self._cancelled.set()

    def check_fence(self) -> StoredRun:
        """The run as of the last commit."""
        return fence(self._actor.stream.run, self.run.id)

    def pass_fence(self) -> Awaitable[None]:
        """Await this just before an effect, since a commit in flight may be ending the run."""
        return self._actor.pass_fence(self.run.id)

    async def commit(
        self,
        rule: Callable[Concatenate[Transaction, str, P], R],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> R:
        """Apply `rule(tx, run_id, ...)`, and return its result once that is on disk.

        The rule is applied only if the run still has its session by then. Cancelling stops the
        wait, and the rule may still be applied.
        """
        return await self._submit(lambda tx: rule(tx, self.run.id, *arguments, **named), True)()

    def submit(self, rule: Callable[..., R], *arguments: object) -> Callable[[], Awaitable[R]]:
        """The first half of `commit`, which fixes its place in line. Await what it gives."""
        return self._submit(lambda tx: rule(tx, self.run.id, *arguments), True)

    async def commit_large(
        self,
        rule: Callable[Concatenate[Transaction, str, P], R],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> R:
        """`commit`, for a rule with so much to do that it should run in a thread."""
        return await self._submit(lambda tx: rule(tx, self.run.id, *arguments, **named), False)()

    async def read(self, rule: Callable[[Transaction], R]) -> R:
        """Apply a rule that changes nothing."""
        self.check_fence()
        answer: R = await self._actor.mailbox.put(
            functools.partial(self._fenced, rule, (), ())
        ).outcome()
        return answer

    async def ask_ancestor(self, session_id: str, rule: Callable[[Transaction], R]) -> R:
        """Apply a rule in a session above this one, waiting out any passing failure."""
        while True:
            try:
                return await self.kernel.ask(session_id, rule, Lane.UNBOUNDED, is_urgent=True)
            except CellkeepError as error:
                if not error.retryable:
                    raise
            await trio.sleep(0.2)

    def commit_soon(self, rule: Callable[[Transaction, str], object]) -> None:
        """`commit`, without waiting for the outcome."""
        self.check_fence()
        if len(self._actor.mailbox.waiting) > _MOST_WAITING_COMMITS:
            raise OverloadedError("The run writes faster than the disk. Await between writes.")
        self._actor.mailbox.put(
            functools.partial(self._fenced, lambda tx: rule(tx, self.run.id), (), ()), is_small=True
        )

    def preview(self, event: Preview) -> Burst | None:
        """Show subscribers something that is not stored, such as a piece of text."""
        return self._actor.stream.show(self.run.id, event)

    async def window(self, bounds: Bounds, size_of: SizeOf) -> Window:
        """The newest messages. They come from memory where it has them, and else from the file."""
        history = self._actor.history
        while not history.covers(bounds):
            start, messages, file_sizes = await self.read(lambda tx: _recent(tx, bounds.messages))
            # Unless a message landed while the answer was on its way.
            if start + len(messages) == self.view.head.message_count:
                history.load(start, messages, file_sizes)
                break
        return history.window(self.view.first_position, bounds, size_of)

    def unstored_calls(self) -> tuple[NewModelCall, ...]:
        calls = list(map(CallNotes.record, self.model_calls))
        for commit, sent in reversed(self._sent_calls):
            calls[:0] = () if commit.is_given else sent
        return tuple(calls)

    def _submit(
        self, rule: Callable[[Transaction], R], is_small: bool
    ) -> Callable[[], Awaitable[R]]:
        fence(self._actor.stream.run, self.run.id)
        if ended := list(filter(_IS_OVER, self.model_calls)):
            self.model_calls = list(itertools.filterfalse(_IS_OVER, self.model_calls))
        work, records = self.work_log.take_ended(), list(map(CallNotes.record, ended))
        fenced = functools.partial(self._fenced, rule, records, work)
        request = self._actor.mailbox.put(fenced, is_small=is_small and not self.needs_threads)
        if records:
            while self._sent_calls and self._sent_calls[0][0].is_given:
                del self._sent_calls[0]
            self._sent_calls.append((request, records))

        async def outcome() -> R:
            try:
                await (trio.lowlevel.checkpoint() if request.is_given else request.given.wait())
                answer: R = request.unwrap()
            except Exception:
                self.model_calls[:0] = ended
                self.work_log.put_back(work)
                raise
            self._on_commit()
            return answer

        return outcome

    def _fenced(
        self,
        rule: Callable[[Transaction], R],
        calls: Sequence[NewModelCall],
        work: Sequence[WorkNote],
        tx: Transaction,
    ) -> R:
        if self._has_yielded:  # It might say that a tool has started, which now never will.
            raise RunSupersededError("The session is moving to another process.")
        run = counted = fence(tx.run, self.run.id)
        if calls:
            counted = tx.run = model_calls.store(tx, run, calls)
        if work:
            work_notes.store(tx, run.id, work)
        answer = rule(tx)
        if counted is not run and tx.run is counted:  # Most rules save the run anyway.
            run_table.save(tx, counted)
        return answer


@attrs.frozen
class Driver:
    """`drive` does one run's work.

    `hooks` are by status. One is called after the commit that ends or suspends such a run.
    `screen` sees each input for it, and gives the messages to store.
    """

    drive: Callable[[Port], Awaitable[None]]
    hooks: Mapping[str, Callable[[Kernel, TurnResult], Awaitable[None]]] = attrs.Factory(dict)
    screen: Callable[[Kernel, NewInput], Awaitable[Screened]] | None = None
    # Whether it asks a model whenever it has no open call.
    is_a_loop: bool = False


def _recent(tx: Transaction, count: int) -> tuple[int, list[Message], dict[str, int]]:
    start, messages = message_log.recent(tx, count)
    return start, messages, message_log.file_sizes(tx, messages)
