"""Doing a step, a wait or a call once: running it and recording its end, or repeating that."""

import functools
import math
import operator
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import attrs
import trio

from cellkeep.actors.tasks.tasks import Branch, Tasks, current_branch
from cellkeep.actors.tools.call_state import Invocation
from cellkeep.actors.workflows import errors
from cellkeep.actors.workflows.identity import Identities, Operation, variables_of
from cellkeep.actors.workflows.replay import Knowledge, Replay
from cellkeep.actors.workflows.text import Text
from cellkeep.actors.workflows.writes import RecordedReads, Writes
from cellkeep.store_sqlite.disk.older_journals import OlderJournal
from cellkeep.store_sqlite.rules.runs.run_writes import Effects
from cellkeep.store_sqlite.rules.waits import workflow_writes
from cellkeep.store_sqlite.rules.waits.journal import Journal, Record, name_in
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import FencingTokenMismatchError, InvalidRequestError
from cellkeep.store_sqlite.values.user import user_values

T = TypeVar("T")
# A replay that nothing holds up lets other sessions run this often.
_OPERATIONS_BETWEEN_RESTS = 32


@attrs.frozen
class Result:
    """How an operation ended: what its caller gets, its JSON, and what it asked to be written."""

    value: Any
    stored: Any
    effects: Effects = attrs.Factory(Effects)


# What an operation does when it has no record of having ended. It is given any other record.
Work = Callable[[Operation, Record | None], Awaitable[Result]]


class Recorder:
    def __init__(
        self, tasks: Tasks, journal: Journal, workflow: Callable[..., Any], knowledge: Knowledge
    ) -> None:
        self.tasks, self.port, self.journal = tasks, tasks.port, journal
        self.older = OlderJournal(journal) if journal.format < 3 else None
        self.identities = Identities(tasks, workflow, self.older)
        self.replay = Replay(journal, tasks, self.identities, self.older, knowledge)
        self.writes = Writes(journal.marks, self.replay)
        self.reads = RecordedReads(journal, self.port.kernel.limits.json_depth)
        self.text = Text(tasks, self.writes)
        key = codec.digest(self.port.session_id, self.port.run.turn_id)
        self.root = Branch(tasks, Invocation.begin(self.port, key), None)
        tasks.branches[self.root] = None
        self.ends = 0
        # How to renew each lease that the function holds only by its record. It may have ended.
        self.replayed_leases: list[Callable[[], Awaitable[object]]] = []
        # Each operation that failed in this attempt, with its error or the deadline that it passed.
        self._failures: dict[str, Exception | float] = {}
        self._failed_waits: set[str] = set()

    @property
    def branch(self) -> Branch | None:
        """`None` in a thread that the user's own code started."""
        branch = current_branch.get()
        return branch if branch is not None and branch.tasks is self.tasks else None

    def check_is_open(self) -> None:
        if self.replay.refusal is not None:
            raise self.replay.refusal

    def unfinished_steps(self) -> list[str]:
        operations = [branch.operation for branch in self.tasks.branches]
        return [each.name for each in operations if each is not None and not each.is_wait]

    async def take(self, operation: Operation, work: Work) -> Any:
        tasks, replay = self.tasks, self.replay
        await tasks.raise_if_cancelled()
        self.check_is_open()
        branch = operation.branch = self._own_branch(operation)
        operation.deadline, operation.began = tasks.deadline(branch), next(tasks.clock)
        record = replay.claim(operation)
        self._note_arrival(operation, record)
        branch.operation, has_begun, has_failed = operation, record is not None, True
        try:
            if record is not None:
                await replay.clear_doubt(operation, record)
            branch.was_replayed = record is not None and record.has_result
            if record is not None and record.has_result:
                value = await self._repeat(operation, record)
            elif await self._admit(operation, record):
                has_begun = True
                value = await self._run(operation, record, work)
            else:
                value = self._made_up(operation)
            has_failed = False
            return value
        finally:
            branch.operation, branch.free_since = None, tasks.now()
            operation.ended, self.ends = next(tasks.clock), self.ends + 1
            if not has_begun and has_failed:
                self.identities.withdraw(operation)
            elif "added" not in operation.note:
                # What follows a step that new code has put in keeps its place.
                label = self.older.label(operation) if self.older else operation.path
                branch.after, branch.is_new = f"{label} failed" if has_failed else label, False
                branch.after_added = ""
            else:
                branch.after_added = operation.path
            branch.last_result = next(tasks.clock)
            operation.arguments, operation.function, operation.given = (), None, []

    async def stand_aside(self) -> None:
        """The function's own timeouts must not strike work that is only held back."""
        try:
            with self.tasks.shield():
                await self.tasks.on_trio(self.port.stand_aside)
        finally:
            await self.tasks.raise_if_cancelled()

    def _own_branch(self, operation: Operation) -> Branch:
        branch, task = self.branch, self.tasks.current()
        if branch is None or task is None or branch.task not in (task, None):
            raise InvalidRequestError(
                f"{operation.name!r} must be awaited in the workflow, in a step, or in a task that"
                " one of them started in the usual way. It cannot be in a thread."
            )
        return branch

    def _note_arrival(self, operation: Operation, record: Record | None) -> None:
        branch, note = operation.branch, operation.note
        if record is not None and "added" in record.note:
            note["added"] = record.note["added"]
        if len(self.tasks.branches) > 1:
            note["follows"] = self.replay.last_path
            if (took := self.tasks.now() - branch.free_since) >= 1 and branch.free_since:
                note["took"] = math.ceil(took)
        has_landed = record is not None and record.follows_all_writes(self.journal.format)
        self.writes.place_before(branch, operation.path, has_landed)

    async def _admit(self, operation: Operation, record: Record | None) -> bool:
        try:
            may_run = await self.replay.admit(operation, record)
        except self.tasks.cancelled:
            if record is not None and self.port.is_live and self.replay.refusal is None:
                await self._repeat_text(operation, record)
                if record.timed_out:
                    self._failures[operation.path] = operation.deadline
            raise
        self.check_is_open()
        if may_run and "added" not in operation.note:
            self.writes.release()
        if may_run and self.replayed_leases:
            await self._renew_leases()
        return may_run

    async def _renew_leases(self) -> None:
        for renew in list(self.replayed_leases):
            try:
                await renew()
            except FencingTokenMismatchError as error:
                why = "The run's claim or lock ended while it was not running. Start a new turn."
                self.replay.refuse(FencingTokenMismatchError(f"{why} {error}", cause="lease_lost"))
            self.replayed_leases[:] = [each for each in self.replayed_leases if each is not renew]

    def _made_up(self, operation: Operation) -> Any:
        """For a trial. The result of a step of the same name is likeliest to suit the code."""
        for path, record in self.journal.records.items():
            if record.outcome == "returned" and name_in(path) == operation.name:
                return self._load(operation, record)
        return None

    async def _repeat(self, operation: Operation, record: Record) -> Any:
        if not self.ends % _OPERATIONS_BETWEEN_RESTS:
            with self.tasks.shield():
                await self.tasks.checkpoint()
        await self._repeat_text(operation, record)
        await self.replay.take_turn(self.replay.line_up(operation))
        value = self._load(operation, record)
        if record.outcome == "raised":
            raise self._note_failure(operation, value)
        return value

    async def _repeat_text(self, operation: Operation, record: Record) -> None:
        if text := record.note.get("text"):
            with self.tasks.shield():
                await self.text.repeat_step(operation.path, operation.branch.enclosing, text)

    def _load(self, operation: Operation, record: Record) -> Any:
        try:
            if record.outcome == "returned":
                return self.load(operation, record.result)
            return errors.load(record.result, operation.name, lambda: _named_by(operation.function))
        except InvalidRequestError as error:
            self.replay.diverge(error.message.removesuffix("."))

    def load(self, operation: Operation, stored: Any) -> Any:
        if operation.kind != "step" or self.older is not None:
            return codec.copy(stored)
        what = f"The result of {operation.name!r}"
        return user_values.load(stored, what, lambda: _named_by(operation.function))

    async def _run(self, operation: Operation, record: Record | None, work: Work) -> Any:
        port, path, began = self.port, operation.path, self.port.kernel.platform.now()
        try:
            result = await work(operation, record)
        except self.tasks.cancelled:
            # Loops may ring a timer a little early.
            is_late = operation.deadline <= self.tasks.now() + 0.001
            port.work_log.end_step(path, "timed out" if is_late else "cancelled")
            if port.is_live and self.replay.refusal is None:
                note: dict[str, Any] = {} if is_late else {"cancelled": True}
                # A call that had started stays so, however often it is cancelled.
                kept = record.note.keys() & {"had_started", "ending"} if record else ()
                note |= {name: record.note[name] for name in kept if record}
                if operation.branch.origin:
                    note["took"] = math.ceil(port.kernel.platform.now() - began)
                if is_late:
                    self._failures[path] = operation.deadline
                await self._end(operation, Record("timed out", None, note, began))
            raise
        except Exception as raised:
            port.work_log.end_step(path, "error", error=raised)
            self.check_is_open()
            # The caller gets the stored copy even now, so it cannot read what a replay cannot.
            stored, error = errors.dump(raised, operation.name, port.kernel.limits)
        else:
            port.work_log.end_step(path, "ok", result.value)
            await self._end(operation, Record("returned", result.stored, {}, began), result.effects)
            return result.value
        await self._end(operation, Record("raised", stored, {}, began))
        raise self._note_failure(operation, error)

    async def _end(self, operation: Operation, record: Record, own: Effects | None = None) -> None:
        note = operation.note | record.note | ({"wait": True} if operation.is_wait else {})
        if text := self.text.end_step(operation.path):
            note["text"] = text
        self.reads.drop(operation.path)
        is_in_line = not record.was_cancelled or record.timed_out
        hold = self.replay.line_up(operation, is_new=True) if is_in_line else None
        name = None if operation.is_wait else operation.name
        record = Record(record.outcome, record.result, note, record.started_at)
        rule = (
            workflow_writes.record_end
            if operation.is_wait or operation.has_a_row
            else workflow_writes.record
        )
        await self.commit(operation, rule, operation.path, name, record, own)
        if hold is not None:
            await self.replay.take_turn(hold)

    async def commit(
        self,
        operation: Operation | None,
        rule: Callable[..., T],
        *arguments: Any,
        with_text: bool = False,
    ) -> T:
        """Apply `rule(tx, run_id, unstored, ...)`, with all that was read and written before."""
        branch = operation.branch if operation else self.root
        if not self.replay.is_behind:
            self.writes.release()  # A reading may have seen them.
        # Those of the function and of each step around it, so that the journal has no gaps.
        around = [branch]
        if branch.enclosing:
            around = [each for each in branch.lineage() if not each.origin]
        taken = [each.invocation.take_effects() for each in reversed(around)]
        effects = functools.reduce(operator.add, [effects for effects, _ in taken])
        written, marks = self.text.take() if with_text else (None, [])
        effects.marks += marks
        reads = self.reads.take_around(operation.path if operation else "")
        unstored = workflow_writes.Unstored(effects, reads, written)
        committed = await self.tasks.commit_shielded(
            workflow_writes.with_state, rule, unstored, *arguments
        )
        for _, confirm in taken:
            confirm(*committed[1:])
        return cast("T", committed[0])

    def _note_failure(self, operation: Operation, error: Exception) -> Exception:
        self._failures[operation.path] = error
        if operation.is_wait:
            self._failed_waits.add(operation.path)
        return error

    def blamed_for(self, error: BaseException) -> set[str]:
        """The operations whose failures led to `error`."""
        chain = errors.chain_of(error)
        # A wait or a call that failed had its effect, so it is repeated only if nothing that
        # handled it failed in turn.
        nearest = errors.chain_of(error, ends=set(map(id, self._failures.values())))
        blamed = {
            path
            for path, failure in self._failures.items()
            if id(failure) in (nearest if path in self._failed_waits else chain)
        }
        deadlines = {p: each for p, each in self._failures.items() if isinstance(each, float)}
        causes = (trio.TooSlowError, self.tasks.cancelled)
        if deadlines and any(isinstance(each, causes) for each in chain.values()):
            last = next(reversed(deadlines.values()))
            blamed |= {path for path, deadline in deadlines.items() if deadline == last}
        return blamed


def _named_by(function: Any) -> list[Any]:
    function = getattr(function, "func", function)
    named = getattr(function, "__globals__", {}) | getattr(function, "__annotations__", {})
    return [*named.values(), *variables_of(function)]
