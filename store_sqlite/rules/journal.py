"""What a workflow has done so far in its turn, for a replay to find.

Each row of `steps` is a step's record or a mark. A record's name is the step's path, and after a
line break a note in JSON. A mark says that an event or a change outside any step was stored. A mark
that has a text is a reading: what the run saw when it read the state.
"""

from typing import Any, Literal

import attrs

from cellkeep.store_sqlite.rules import open_waits
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import OpenWait, StoredRun

# "waiting" is never stored here. It stands for a row of the open waits.
StepOutcome = Literal["returned", "raised", "timed out", "waiting"]
_OUTCOMES: tuple[StepOutcome, ...] = ("returned", "raised", "timed out")
_MARK = len(_OUTCOMES)
# The mark that says that a caller changed the run's input or state between two attempts.
INPUTS_CHANGED = "inputs changed"
# When a turn ends for one of these, no failure of a step is to blame.
_NO_STEP_FAILED = ("aborted", "recovery_exhausted", "replay_diverged")


@attrs.frozen
class Record:
    outcome: StepOutcome
    result: Any
    note: dict[str, Any]
    # For its trace. It is not stored.
    started_at: float | None = None

    @property
    def is_optional(self) -> bool:
        """It came after a failure that a retry forgot, so the retry may take another way."""
        return bool(self.note.get("optional"))

    @property
    def comes_before(self) -> str | None:
        """For a step that new code put into the part already passed: the path that follows it."""
        return self.note.get("before")

    @property
    def is_waiting(self) -> bool:
        """It is a wait, a call or a step's backoff that has not ended. `result` is its kind."""
        return self.outcome == "waiting"

    @property
    def was_cancelled(self) -> bool:
        """It was cut short by something other than a timeout, such as a neighbour's failure."""
        return bool(self.note.get("cancelled"))


@attrs.frozen
class Journal:
    records: dict[str, Record] = attrs.Factory(dict)
    marks: list[str] = attrs.Factory(list)
    readings: dict[str, str] = attrs.Factory(dict)
    waits: dict[str, OpenWait] = attrs.Factory(dict)
    is_from_first_release: bool = False


def add(tx: Transaction, path: str, record: Record) -> None:
    row = _name(path, record.note), _OUTCOMES.index(record.outcome), codec.to_text(record.result)
    tx.write("INSERT INTO _ck_steps VALUES (?, ?, ?)", *row)


def add_marks(tx: Transaction, marks: list[str]) -> None:
    tx.db.executemany("INSERT INTO _ck_steps VALUES (?, ?, '')", [(mark, _MARK) for mark in marks])


def add_readings(tx: Transaction, readings: dict[str, str]) -> None:
    rows = [(name, _MARK, text) for name, text in readings.items()]
    tx.db.executemany("INSERT INTO _ck_steps VALUES (?, ?, ?)", rows)


def may_be_replayed(tx: Transaction) -> bool:
    is_unfinished = tx.run is not None and tx.run.status != "completed"
    return is_unfinished and bool(tx.value("SELECT 1 FROM _ck_steps LIMIT 1"))


def read(tx: Transaction, run: StoredRun) -> Journal:
    journal = Journal(is_from_first_release=not run.knows_steps_apart)
    for name, code, result in tx.db.execute(
        "SELECT name, raised, result FROM _ck_steps ORDER BY rowid"
    ):
        if code == _MARK and result:
            journal.readings[name] = result
        elif code == _MARK:
            journal.marks.append(name)
        else:
            path, note = _split(name)
            journal.records.pop(path, None)  # A step that was cancelled may have run again.
            journal.records[path] = Record(_OUTCOMES[code], codec.decode(result), note)
    for wait in open_waits.all_open(tx):
        journal.waits[wait.path] = wait
        journal.records.pop(wait.path, None)
        journal.records[wait.path] = Record("waiting", wait.kind, wait.note)
    return attrs.evolve(journal, records=_in_the_order_of_the_code(journal.records))


def _in_the_order_of_the_code(records: dict[str, Record]) -> dict[str, Record]:
    if not any(record.comes_before for record in records.values()):
        return records
    numbers = {path: number for number, path in enumerate(records)}

    def place(path: str) -> tuple[int, bool]:
        follower = records[path].comes_before
        return (numbers[follower], False) if follower in numbers else (numbers[path], True)

    return {path: records[path] for path in sorted(records, key=place)}


def blame(tx: Transaction, paths: set[str]) -> None:
    """Note the failures that the run is about to end with."""
    for rowid, path, note, _ in _failures(tx):
        if path in paths:
            _annotate(tx, rowid, path, note | {"fatal": True})


def prepare_another_try(tx: Transaction, ended: StoredRun, has_new_input: bool) -> None:
    """A caller has asked to retry or resume the turn."""
    if not tx.value("SELECT 1 FROM _ck_steps"):
        return
    is_state_edited = tx.head.state_seq > (ended.end_seq or 0)
    if is_state_edited:  # Most likely to mend the turn, so the run must see it.
        tx.write("DELETE FROM _ck_steps WHERE raised = ? AND result != ''", _MARK)
    if is_state_edited or has_new_input:
        add_marks(tx, [INPUTS_CHANGED])
    if ended.error is not None and ended.error.cause not in _NO_STEP_FAILED:
        _forget_failures(tx, ended)


def _forget_failures(tx: Transaction, ended: StoredRun) -> None:
    """The failures that ended the turn must not be replayed.

    One that the run caught and got past stays, or its fallback could be followed by a success.
    """
    last_success = tx.value("SELECT max(rowid) FROM _ck_steps WHERE raised = 0") or 0
    # The first release blamed no step, so there the run's error must point it out.
    error = "" if ended.error is None or ended.knows_steps_apart else ended.error.message
    failures = _failures(tx)
    fatal = {path: text for _, path, note, text in failures if note.get("fatal")}
    forgotten = [
        rowid
        for rowid, path, note, text in failures
        # A wait or a call has had its effect, so it is repeated only if it is to blame.
        if (rowid > last_success and not (note.get("had_started") or note.get("wait")))
        or (error and error.partition(": ")[2] == text)
        # A fatal failure, or the one in a nested step that it came from.
        or any(f'{path}"'.startswith(f'{outer}"') and text == fatal[outer] for outer in fatal)
    ]
    if not forgotten:
        return
    tx.db.executemany("DELETE FROM _ck_steps WHERE rowid = ?", [(rowid,) for rowid in forgotten])
    later = "SELECT rowid, name FROM _ck_steps WHERE rowid > ? AND raised != ?"
    for rowid, name in tx.db.execute(later, (min(forgotten), _MARK)).fetchall():
        path, note = _split(name)
        _annotate(tx, rowid, path, note | {"optional": True})


def _failures(tx: Transaction) -> list[tuple[int, str, dict[str, Any], str | None]]:
    query = "SELECT rowid, name, json_extract(result, '$[1]') FROM _ck_steps WHERE raised IN (1, 2)"
    return [(rowid, *_split(name), text) for rowid, name, text in tx.db.execute(query)]


def _annotate(tx: Transaction, rowid: int, path: str, note: dict[str, Any]) -> None:
    tx.write("UPDATE _ck_steps SET name = ? WHERE rowid = ?", _name(path, note), rowid)


def _name(path: str, note: dict[str, Any]) -> str:
    return f"{path}\n{codec.to_text(note)}" if note else path


def _split(name: str) -> tuple[str, dict[str, Any]]:
    path, _, note = name.partition("\n")
    return path, codec.decode(note or "{}")
