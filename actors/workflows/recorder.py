"""Doing a step, a wait or a call once: running it and recording its end, or repeating that."""

import functools
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from cellkeep.actors.tools.context import Invocation
from cellkeep.actors.workflows import exceptions
from cellkeep.actors.workflows.places import Place, Step
from cellkeep.actors.workflows.position import Position, position
from cellkeep.actors.workflows.readings import Readings
from cellkeep.actors.workflows.replay import Replay
from cellkeep.actors.workflows.speech import Speech
from cellkeep.actors.workflows.tasks import Event, Tasks
from cellkeep.actors.workflows.waiters import Waiters
from cellkeep.store_sqlite.rules import steps, waiting
from cellkeep.store_sqlite.rules.journal import Journal, Record
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.limits import checked_for_storing

# What a step does when it has no record of having ended.
Work = Callable[[Place], Awaitable[Any]]


class Recorder:
    def __init__(self, tasks: Tasks, journal: Journal) -> None:
        self.tasks, self.port = tasks, tasks.port
        self.journal = journal
        self.replay = Replay(journal, tasks)
        self.readings = Readings(journal.readings)
        self.speech = Speech(tasks, self.replay)
        self.waiters = Waiters(tasks, self.replay, lambda: self.take_unstored(with_text=True))
        key = codec.digest(self.port.session_id, self.port.run.turn_id)
        # The function's own, outside any step.
        self.invocation = Invocation.begin(self.port, key)
        self._top = Position(tasks, self.invocation, None)
        # The names of the steps that have begun and not ended.
        self.working = Counter[str]()
        self._last_recorded: Event | None = None
        # Each step that failed in this attempt, with its exception, or the deadline that it passed.
        self._failures: dict[str, Exception | float] = {}
        self._failed_waits: set[str] = set()

    def begin(self) -> None:
        """Call it in the task that runs the function."""
        self._top = attrs.evolve(self._top, owner=self.tasks.current())
        position.set(self._top)

    @property
    def here(self) -> Position:
        known = position.get()
        return known if known is not None and known.tasks is self.tasks else self._top

    @property
    def is_beside(self) -> bool:
        return self.tasks.is_beside(self.here.owner)

    async def take(self, step: Step, work: Work) -> Any:
        here, path, has_result = self.here, None, True
        step = attrs.evolve(step, follows=here.follows) if step.is_beside else step
        self.waiters.under_way += 1
        self.working[step.name] += not step.is_wait
        try:
            await self.tasks.let_new_tasks_start()
            place = await self.replay.place(step)
            path, record = place.path, place.record
            # Sleeps that may stand in for each other must lead to the same position.
            after = path.rpartition("#")[0] if step.is_interchangeable else path
            outcome = f"{after} failed"
            if (
                record is None
                or record.is_waiting
                or await self._must_run_again(step, path, record)
            ):
                result = await self._run(step, place, work)
            else:
                result = await self._repeat(step, path, record)
            outcome = after
            return result
        except self.tasks.cancelled:
            has_result = False
            raise
        finally:
            self.waiters.under_way -= 1
            self.working[step.name] -= not step.is_wait
            self.waiters.release(path or "")
            if path is not None:
                self.replay.twins.note_end(path)
                follows = self.replay.twins.ends if has_result else here.follows
                task = self.tasks.current()
                position.set(attrs.evolve(here, after=outcome, follows=follows, task=task))

    def enter(self, step: Step, path: str, around: Position) -> None:
        """Begin an attempt at a step. What an earlier one asked for is dropped."""
        if (inside := self.here) is not around:
            inside.invocation.is_open = False
        invocation = Invocation.begin(self.port, codec.digest(self.invocation.key, path))
        owner, enclosing = self.tasks.current(), (*around.enclosing, path)
        position.set(
            Position(
                self.tasks, invocation, owner, path, enclosing=enclosing, may_retry=step.may_retry
            )
        )

    def take_unstored(self, *, with_text: bool) -> waiting.Unstored:
        effects, self.invocation.effects = self.invocation.effects, steps.Effects()
        written, marks = self.speech.take() if with_text else (None, [])
        effects.marks += marks
        return waiting.Unstored(effects, self.readings.take_outermost(), written)

    async def begin_wait(self, rule: Callable[..., None], *arguments: Any) -> None:
        """Commit a wait with what `take_unstored` gave, which no cancellation may lose."""
        with self.tasks.shield():
            await self.tasks.commit(rule, *arguments)
        self._catch_up_with_state(self.invocation)

    def _catch_up_with_state(self, invocation: Invocation) -> None:
        view = self.port.view
        invocation.state_json, invocation.version = view.state_json, view.head.version

    def blamed_for(self, error: BaseException) -> set[str]:
        """The steps whose failures led to `error`."""
        chain = exceptions.chain_of(error)
        # A wait or a call that failed had its effect, so it is repeated only if nothing that
        # handled it failed in turn.
        nearest = exceptions.chain_of(error, ends=set(map(id, self._failures.values())))
        blamed = {
            path
            for path, failure in self._failures.items()
            if id(failure) in (nearest if path in self._failed_waits else chain)
        }
        deadlines = {p: each for p, each in self._failures.items() if isinstance(each, float)}
        if deadlines and any(isinstance(each, trio.TooSlowError) for each in chain.values()):
            last = next(reversed(deadlines.values()))
            blamed |= {path for path, deadline in deadlines.items() if deadline == last}
        return blamed

    def _note_failure(self, step: Step, path: str, error: Exception) -> None:
        self._failures[path] = error
        if step.is_wait:
            self._failed_waits.add(path)

    async def _run(self, step: Step, place: Place, work: Work) -> Any:
        port, tasks, around, path = self.port, self.tasks, self.here, place.path
        if place.is_twin:
            port.log.warning(
                "Steps %r run side by side with the same arguments. Give each a key.", step.name
            )
        if place.mark is not None:
            await tasks.commit(steps.record_mark, place.mark)
        self.enter(step, path, around)
        deadline = tasks.deadline()
        end = functools.partial(self._record, step, place, port.kernel.platform.now())
        try:
            result = await work(place)
            if not step.is_wait:
                result = checked_for_storing(
                    result, f"The result of step {path}", port.kernel.limits
                )
        except tasks.cancelled:
            is_late = -math.inf < deadline <= tasks.now()
            port.work_log.end_step(path, "timed out" if is_late else "cancelled")
            if port.is_live and is_late:
                self._failures[path] = deadline
                await end(Record("timed out", None, {}))
            elif port.is_live:
                await end(Record("timed out", None, {"cancelled": True}))
            raise
        except Exception as error:
            port.work_log.end_step(path, "error", error=error)
            if error is not self.replay.divergence:
                self._note_failure(step, path, error)
                note = {"wait": True} if step.is_wait else {}
                await end(Record("raised", exceptions.remember(error), note))
                if step.is_wait:
                    self._catch_up_with_state(around.invocation)
            raise
        finally:
            self.here.invocation.is_open = False
        port.work_log.end_step(path, "ok", result)
        outer = around.invocation
        earlier, outer.effects = outer.effects, steps.Effects()
        effects = earlier + self.here.invocation.effects
        await end(Record("returned", result, {}), effects)
        self._catch_up_with_state(outer)
        return result

    async def _record(
        self,
        step: Step,
        place: Place,
        began: float,
        record: Record,
        effects: steps.Effects | None = None,
    ) -> None:
        tasks, note = self.tasks, place.note | record.note
        if place.record is not None and record.outcome == "timed out":
            note |= {k: v for k, v in place.record.note.items() if k in ("had_started", "ending")}
        if text := self.speech.end_step(place.path):
            note["text"] = text
        record = attrs.evolve(record, note=note, started_at=began)
        readings = self.readings.take_for(place.path)
        may_wait = step.is_wait or step.may_retry or place.path in self.journal.waits
        rule = waiting.record_end if may_wait else steps.record_step
        previous, own = self._last_recorded, tasks.event()
        self._last_recorded = own
        # The step has ended. A timeout that struck now would take another way than its replay.
        with tasks.shield():
            try:
                name = None if step.is_wait else step.name
                await tasks.commit(rule, place.path, name, record, effects, readings)
                # Steps must return in their recorded order now, as they will in a replay.
                await self.replay.let_recorded_steps_go_first()
                if previous is not None and not previous.is_set():
                    await tasks.wait(previous)
                if record.outcome != "timed out":
                    await self.replay.let_the_last_task_act()
            finally:
                own.set()

    async def _must_run_again(self, step: Step, path: str, record: Record) -> bool:
        if record.was_cancelled:
            try:
                await self.replay.wait_to_be_cancelled(step, path)
            except self.tasks.cancelled:
                if self.port.is_live:
                    await self._write_text_again(path, record)
                raise
        return record.was_cancelled

    async def _write_text_again(self, path: str, record: Record) -> None:
        with self.tasks.shield():
            await self.speech.repeat_step(path, self.here.enclosing, record.note.get("text", ""))
            await self.tasks.checkpoint()

    async def _repeat(self, step: Step, path: str, record: Record) -> Any:
        await self._write_text_again(path, record)
        if record.outcome == "timed out":
            self._failures[path] = self.tasks.deadline()
            await self.replay.time_out_again(step, path)
        await self.replay.take_turn(path, record)
        if record.outcome == "raised":
            self._note_failure(step, path, error := exceptions.recall(*record.result))
            raise error
        is_in_line = not (step.is_beside or self.tasks.has_children(self.here.owner))
        took_changes = not (record.is_optional or record.note.get("refused"))
        if (is_in_line or self.replay.is_from_first_release) and took_changes:
            self.here.invocation.effects = steps.Effects()  # They landed with it the first time.
        return record.result
