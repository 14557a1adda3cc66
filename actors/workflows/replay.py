"""Promise P13: which recorded step, if any, a call of `ctx.step` is.

After a crash a workflow starts again from the top, and each step must find its own record.
A step's *path* names it within the turn, and its idempotency key derives from that.

    "charge"#2          The second step of that name in the function's own task. Such steps come
                        in the same order every time, so a record whose function or plain arguments
                        differ shows that the code has changed.
    "charge"@DIGEST#1   A step in another task. Those come in any order, so the digest of its
                        arguments tells it from its neighbours. If nothing does, they are twins,
                        and nobody can know which result is whose.
    "charge"=KEY#1      A step with a key, which is all that it is known by.

A nested step's path begins with that of the step around it. The first release numbered all steps
of one name in their order of arrival, so the turns that it began go on being numbered that way.

Recorded steps return in their recorded order, so that what follows them happens in the same order
too. A step with no record waits while a record that looks like it is still awaited. If no task is
left that could come for that record, the code has changed. If one is left, as behind a limiter,
the step runs, and the replay fails later unless that task does come.

A wait or a call is a step too, with a name such as "ctx.sleep". While it is open it has a record
that says so, which a replay finds in the same way.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import attrs

from cellkeep.actors.workflows import fingerprints
from cellkeep.actors.workflows.awaited import PATIENCE_SECONDS, Awaited, likenesses, name_in
from cellkeep.actors.workflows.equal_sleeps import EqualSleeps
from cellkeep.actors.workflows.places import Place, Step
from cellkeep.actors.workflows.tasks import Tasks
from cellkeep.actors.workflows.twins import Twins
from cellkeep.store_sqlite.rules.journal import INPUTS_CHANGED, Journal, Record
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunFailedError

_LOOKS_CHANGED = "has no record, but the turn had already recorded a step like it, or got past it"
_GIVE_KEYS = "Give such steps each a key= of its own (_key= in ctx.call)."
_KEEP_THE_PAST = (
    "The code that a turn has passed must stay the same. If it has, keep what varies inside steps,"
    " or give the step a key=."
)


class Replay:
    def __init__(self, journal: Journal, tasks: Tasks) -> None:
        self.is_from_first_release = journal.is_from_first_release
        self.divergence: RunFailedError | None = None
        self.twins = Twins(tasks)
        self._tasks = tasks
        self._unclaimed = dict(journal.records)
        self._marks = Counter(journal.marks)
        self._uses: Counter[str] = Counter()
        self._last_to_end: Any = None
        self._equal_sleeps = EqualSleeps(journal.records)
        self._recorded_bases = {path.rpartition("#")[0] for path in journal.records}
        self._last_with_data = {
            (path.rpartition("#")[0], record.note.get("all")): path
            for path, record in journal.records.items()
        }
        self._awaited = Awaited({} if self.is_from_first_release else journal.records, tasks)
        self._last_path = next(reversed(journal.records), None)
        self._has_gone_on = False
        self._has_nursery_replayed = False
        self._is_out_of_patience = False
        self._waiting_tasks: set[Any] = set()
        # The steps that ran although a record like them was awaited, by what they have in common.
        self._doubts: dict[Hashable, Step] = {}
        # Once the function may have seen other things than before, order no longer proves that a
        # step is the same one. Then all the data in its arguments must match.
        self._compares_all_data = INPUTS_CHANGED in self._marks or any(
            record.note.get("reordered") for record in journal.records.values()
        )

    @property
    def is_behind(self) -> bool:
        """Whether an earlier attempt is known to have got further than this one has."""
        return self._last_path in self._unclaimed and not self._has_gone_on

    def take_mark(self, mark: str) -> bool:
        """Whether an earlier attempt stored the event or the change that `mark` names."""
        if is_stored := self._marks.get(mark, 0) > 0:
            self._marks[mark] -= 1
        return is_stored

    async def place(self, step: Step) -> Place:
        """Raises `RunFailedError` rather than guess. So does every later call."""
        place = await self._place(step) if self.divergence is None else None
        if self.divergence is not None:
            raise self.divergence
        assert place is not None
        self._has_gone_on |= place.record is None
        return place

    async def take_turn(self, path: str, record: Record) -> None:
        """Wait until the steps that returned before this one have done so again."""
        if self.is_from_first_release:
            return
        awaited = self._awaited
        if not self.is_alone:
            self._has_nursery_replayed = True
            with self._tasks.shield(), self.waiting():
                await awaited.wait_for_turn(path)
            self._compares_all_data |= awaited.first_before(path) is not None
        await self.let_the_last_task_act()
        # A failure may cancel neighbours before they come, and the function may skip a step.
        if self.is_alone or record.outcome != "returned":
            awaited.remove_before(path)
        awaited.remove(path)

    async def let_recorded_steps_go_first(self) -> None:
        if self._awaited and not self.is_alone:
            await self._wait_for_all_records()
            self._compares_all_data |= bool(self._awaited)

    async def let_the_last_task_act(self) -> None:
        last, self._last_to_end = self._last_to_end, self._tasks.current()
        if not self.is_alone or last not in (None, self._last_to_end):
            with self._tasks.shield():
                await self._tasks.settle()

    async def catch_up(self) -> None:
        """Wait until the tasks have come for their records, and so to their open waits."""
        if not self.is_alone:
            await self._wait_for_all_records()

    async def time_out_again(self, step: Step, path: str) -> NoReturn:
        """A step that timed out must do so again, or a success could follow its fallback."""
        if self._tasks.deadline() == math.inf:
            self._diverge(step, "timed out, and now has no timeout")
        self._awaited.timing_out.add(path)
        try:
            while True:
                await self._tasks.sleep(math.inf)
        finally:
            self._awaited.remove_before(path)
            self._awaited.remove(path)

    def check_doubts(self) -> None:
        """Call it when no other task is left, or none can go on."""
        for likeness, step in self._doubts.items():
            if self._awaited.has_like(likeness):
                self._diverge(
                    step, "has run, but a step like it was recorded before and never came"
                )
        self._doubts.clear()

    @property
    def is_alone(self) -> bool:
        return not self._tasks.has_children(self._tasks.top)

    async def _place(self, step: Step) -> Place:
        if self.is_from_first_release:
            return await self._in_order_of_arrival(step)
        if self.is_alone:
            self.check_doubts()
            if self._has_nursery_replayed:
                self._has_nursery_replayed = False
                self._awaited.remove_closed_nursery()
        plain = fingerprints.of_plain_arguments(step.function, step.arguments)
        if step.key is not None:
            place, is_known = self._by_key(step), False
        elif not step.is_beside:
            place, is_known = self._in_line(step, plain), False
        elif step.is_interchangeable:
            place, is_known = await self._among_equal_sleeps(step, plain), False
        else:
            place, is_known = self._side_by_side(step, plain)
        if place.record is None and not is_known:
            await self._check_is_new(step, plain)
        if place.record is not None and place.record.is_waiting:
            self._awaited.remove(place.path)
        if step.is_wait and step.key is None and not step.is_beside:
            self._check_wait_has_not_moved(step, place)
        if not self.is_alone:
            return attrs.evolve(place, note=place.note | {"beside": True})
        is_new_step = place.record is None and not step.is_wait
        if is_new_step and (follower := self._awaited.first_to_come()):
            return attrs.evolve(place, note=place.note | {"before": follower})
        return place

    def _in_line(self, step: Step, plain: str) -> Place:
        path = self._numbered(step.stem)
        note = {"plain": plain, "all": fingerprints.of_all_values(step.function, step.arguments)}
        # If this very call was recorded further on, the calls now come in another order.
        is_moved = self._last_with_data.get((step.stem, note["all"])) in self._unclaimed
        compared = "all" if self._compares_all_data or is_moved else "plain"
        while (record := self._unclaimed.get(path)) and record.note.get(compared) != note[compared]:
            if not record.is_optional:
                self._diverge(step, "was recorded with another function or other arguments")
            path += "'"  # It followed a failure that a retry has forgotten, so this is a new step.
        return self._at(path, note | {"reordered": True} if self._compares_all_data else note)

    def _check_wait_has_not_moved(self, step: Step, place: Place) -> None:
        """Waits look alike, so one that is added or removed would shift the records of the rest."""
        if (record := place.record) is None or record.is_waiting:
            if passed := self._awaited.first_in_line():
                self._diverge(step, f"now comes without {name_in(passed)}, which came before it")
            return
        is_in_line = not (record.is_optional or "beside" in record.note)
        if is_in_line and record.outcome == "returned" and not self._awaited.has_result(place.path):
            self._diverge(step, "was recorded at an earlier point of the function")

    def _by_key(self, step: Step) -> Place:
        base = f"{step.stem}={codec.to_text(codec.repair(str(step.key)))}"
        return self._among_equals(step, base, {}, was_begun=base in self._recorded_bases)

    async def _among_equal_sleeps(self, step: Step, plain: str) -> Place:
        base, origin = _base_by_data(step), self._tasks.origin()
        if self._equal_sleeps.may_belong_to_another(base, origin):
            # Not so long that the tasks which wait for this one lose their patience.
            with self._tasks.shield():
                await self._tasks.sleep(PATIENCE_SECONDS / 2)
        path, note = self._equal_sleeps.find(base, origin)
        return self._at(path, {"plain": plain, **note})

    def _side_by_side(self, step: Step, plain: str) -> tuple[Place, bool]:
        """Also say whether an earlier attempt began the step."""
        base = _base_by_data(step)
        was_begun = self._marks[f"begun {base}"] > 0
        is_known = was_begun or base in self._recorded_bases
        place = self._among_equals(step, base, {"plain": plain}, is_known)
        # Even a step that was cut off has used its idempotency key, which a twin must not get.
        # A wait does nothing before it has a record.
        if not (place.mark or was_begun or step.is_wait):
            place = attrs.evolve(place, mark=f"begun {base}")
        return place, was_begun

    def _among_equals(self, step: Step, base: str, note: dict[str, Any], was_begun: bool) -> Place:
        """The next place with this base. It has a mark if another task has made the same call."""
        kinship = self.twins.meet(base, step)
        is_twin, was_in_order = kinship == "twins", self._marks[f"in order {base}"] > 0
        if is_twin and step.is_wait:  # A replay is sure to come, so say it now.
            self._diverge(step, "runs side by side with one that nothing tells it from", _GIVE_KEYS)
        is_in_disorder = (
            self._compares_all_data or self._is_out_of_patience or self._awaited.has_skipped
        )
        has_lost_its_order = is_in_disorder and (was_in_order or (kinship and was_begun))
        if self._marks[f"twins {base}"] or (is_twin and was_begun) or has_lost_its_order:
            self._diverge(step, "ran side by side with one that nothing tells it from", _GIVE_KEYS)
        mark = f"{kinship} {base}" if is_twin or (kinship and not was_in_order) else None
        return attrs.evolve(self._at(self._numbered(base), note), mark=mark, is_twin=is_twin)

    async def _check_is_new(self, step: Step, plain: str) -> None:
        name, call, neighbour = likenesses(step.within, codec.to_text(step.name), plain)
        suspicious = [name, call] if step.key is None else []
        if not step.is_beside and self._tasks.deadline() < math.inf:
            suspicious.append(neighbour)  # Last time, the timeout may have struck between steps.
        if any(map(self._awaited.has_like, suspicious)) and not self.is_alone:
            await self._wait_for_all_records()
        for likeness in filter(self._awaited.has_like, suspicious):
            if self._is_stuck:
                self._diverge(step, _LOOKS_CHANGED)
            self._doubts.setdefault(likeness, step)

    async def wait_to_be_cancelled(self, step: Step, path: str) -> None:
        """Return if the step must run after all, because nothing cancels it this time."""
        try:
            while True:
                with self.waiting():
                    await self._tasks.sleep(PATIENCE_SECONDS)
                if await self._tasks.awaits_a_timeout():
                    continue
                # The neighbour that would cancel it may need the limiter that it holds.
                is_in_the_way = self._tasks.any_wants_a_lock()
                if is_in_the_way or not self._awaited.has_result_after(path):
                    return
                if self._is_stuck:
                    self._diverge(step, "was cancelled, and now nothing cancels it")
        except self._tasks.cancelled:
            self._awaited.remove_before(path)
            raise

    async def _wait_for_all_records(self) -> None:
        """Wait for as long as the replay makes progress. After one stall, nobody waits again."""
        while self._awaited and not self._is_out_of_patience:
            progress = self._awaited.progress
            # The wait must not use up the user's own timeout.
            left = max(0, self._tasks.deadline() - self._tasks.now())
            with self.waiting():
                await self._awaited.wait_for_all(min(PATIENCE_SECONDS, left / 10))
            self._is_out_of_patience |= progress == self._awaited.progress

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Meanwhile the calling task cannot come for any record."""
        self._waiting_tasks.add(task := self._tasks.current())
        try:
            yield
        finally:
            self._waiting_tasks.discard(task)

    @property
    def _is_stuck(self) -> bool:
        return self._tasks.all_wait(self._waiting_tasks)

    async def _in_order_of_arrival(self, step: Step) -> Place:
        path = self._numbered(step.stem)
        if step.is_beside and step.stem in self._recorded_bases:
            if self.twins.meet(step.stem, step):
                self._diverge(step, "ran side by side with one of the same name, before an upgrade")
            if path.endswith("#1"):
                await self._tasks.sleep(PATIENCE_SECONDS)
        return self._at(path, {})

    def _numbered(self, base: str) -> str:
        self._uses[base] += 1
        return f"{base}#{self._uses[base]}"

    def _at(self, path: str, note: dict[str, Any]) -> Place:
        return Place(path, note, self._unclaimed.pop(path, None))

    def _diverge(self, step: Step, why: str, advice: str = _KEEP_THE_PAST) -> NoReturn:
        self.divergence = self.divergence or RunFailedError(
            f"The step {step.name!r} {why}, so cellkeep cannot tell whether it has run. {advice}"
            " For this turn, check what happened; then put the old code back and retry, or start"
            " a new turn.",
            cause="replay_diverged",
        )
        raise self.divergence


def _base_by_data(step: Step) -> str:
    return f"{step.stem}@{fingerprints.of_all_values(step.function, step.arguments)}"
