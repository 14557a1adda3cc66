"""What a workflow has done so far in its turn, for a replay to find.

Each row of `steps` is a record, a mark or a reading. A record's name is the operation's path, and
after a line break a note in JSON. A mark says that an event, a change or a text was stored.
A reading is what the run saw of the state: "NAME is" has its JSON, and "NAME follows OTHER" a patch
to that of another.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.state.states import State
from cellkeep.store_sqlite.values.stored import OpenWait, StoredRun

FORMAT = 3
# "waiting" is never stored here. It stands for a row of the open waits.
StepOutcome = Literal["returned", "raised", "timed out", "waiting"]
_OUTCOMES: tuple[StepOutcome, ...] = ("returned", "raised", "timed out")
_MARK = len(_OUTCOMES)
# The mark that says that a caller changed the run's input or state between two attempts.
INPUTS_CHANGED = "inputs changed"
# The reading that says which messages the run was given.
MESSAGES = "messages"
# When a turn ends for one of these, no failure of a step is to blame.
_NO_STEP_FAILED = ("aborted", "recovery_exhausted", "replay_diverged")
_TEXT = r'"(?:[^"\\]|\\.)*"'
_SEGMENT = re.compile(rf"({_TEXT})(?:@\w+|={_TEXT})?#\d+'*")


@attrs.frozen
class Record:
    outcome: StepOutcome
    result: Any
    note: dict[str, Any]
    # For its trace. It is not stored.
    started_at: float | None = None

    @property
    def has_result(self) -> bool:
        return self.outcome in ("returned", "raised")

    @property
    def was_cancelled(self) -> bool:
        return self.outcome == "timed out"

    @property
    def timed_out(self) -> bool:
        """It was cancelled by a timeout, and not by something such as a neighbour's failure."""
        return self.was_cancelled and not self.note.get("cancelled")

    @property
    def is_optional(self) -> bool:
        """It came after a failure that a retry forgot, so the retry may take another way."""
        return bool(self.note.get("optional"))

    def follows_all_writes(self, format: int) -> bool:
        """Whether all that its task wrote before it has surely been stored."""
        if not self.note.keys().isdisjoint(("optional", "refused", "added")):
            return False
        is_only_a_note = self.outcome == "waiting" and self.result == "step"
        return self.outcome == "returned" or (format > 2 and not is_only_a_note)


@attrs.frozen
class Journal:
    """`format` is the one that the turn began in."""

    records: dict[str, Record] = attrs.Factory(dict)
    marks: list[str] = attrs.Factory(list)
    reads: dict[str, State] = attrs.Factory(dict)
    waits: dict[str, OpenWait] = attrs.Factory(dict)
    format: int = FORMAT

    def positions(self) -> dict[str, float]:
        """A result is where it ended. What has none is where it began, as is an added step."""
        numbers = {"": -1} | {path: number for number, path in enumerate(self.records)}
        positions: dict[str, float] = {}
        for path, record in self.records.items():
            has_ended = record.has_result or record.timed_out
            earlier = record.note.get("added", None if has_ended else record.note.get("follows"))
            within = 0.5 + numbers[path] / (2 * len(numbers)) * ("added" in record.note)
            positions[path] = numbers[earlier] + within if earlier in numbers else numbers[path]
        return positions

    def required(self, positions: dict[str, float]) -> list[str]:
        """The paths that a replay must come to, in order. It skips what is inside a step."""
        paths = [
            path
            for path, record in self.records.items()
            if _SEGMENT.fullmatch(path)
            and "optional" not in record.note
            and ("added" not in record.note or record.has_result)
            and ("follows" in record.note or not record.note.get("cancelled"))
        ]
        return sorted(paths, key=positions.__getitem__)


def name_in(path: str) -> str:
    """The name of the operation itself. A path of another driver's has none."""
    return str(codec.decode(names[-1])) if (names := _SEGMENT.findall(path)) else path


def add(tx: Transaction, path: str, record: Record) -> None:
    row = _name(path, record.note), _OUTCOMES.index(record.outcome), codec.to_text(record.result)
    tx.write("INSERT INTO _ck_steps VALUES (?, ?, ?)", *row)


def add_marks(tx: Transaction, marks: Iterable[str]) -> None:
    add_reads(tx, [(mark, "") for mark in marks])


def add_reads(tx: Transaction, rows: Iterable[tuple[str, str]]) -> None:
    if rows:
        tx.write_many(f"INSERT INTO _ck_steps VALUES (?, {_MARK}, ?)", rows)


def first_key_for(tx: Transaction, path: str, request: object, key: str) -> str:
    """The key under which a sub-agent first got this request at `path`. By default it is `key`."""
    mark = f"sub-agent {codec.digest(path, request)} "
    query = "SELECT name FROM _ck_steps WHERE raised = ? AND substr(name, 1, ?) = ?"
    if (known := tx.value(query, _MARK, len(mark), mark)) is None:
        add_marks(tx, [known := mark + key])
    return str(known).removeprefix(mark)


def clear(tx: Transaction) -> None:
    tx.write("DELETE FROM _ck_steps WHERE 1")


def check_is_no_workflow_s(tx: Transaction) -> None:
    """For another kind of driver, which would end the turn without the rest of its work."""
    marks = "SELECT 1 FROM _ck_steps WHERE raised = ? AND name != ?"
    if wait_table.any_is_open(tx) or tx.value(marks, _MARK, INPUTS_CHANGED):
        raise RunFailedError(
            "This turn began in a workflow, and its agent is no longer one. Put the old code back"
            " and retry, or start a new turn.",
            cause="replay_diverged",
        )


def has_result(tx: Transaction, path: str) -> bool:
    query = "SELECT 1 FROM _ck_steps WHERE raised < 2 AND instr(name || char(10), ?) = 1"
    return bool(tx.value(query, f"{path}\n"))


def may_be_replayed(tx: Transaction) -> bool:
    is_unfinished = tx.run is not None and tx.run.status != "completed"
    return is_unfinished and bool(tx.value("SELECT 1 FROM _ck_steps LIMIT 1"))


def read(tx: Transaction, run: StoredRun) -> Journal:
    journal = Journal(format=run.began_in)
    for name, code, result in tx.db.execute(
        "SELECT name, raised, result FROM _ck_steps ORDER BY rowid"
    ):
        if code == _MARK and result:
            name, _, earlier = name.removesuffix(" is").partition(" follows ")
            text = result.encode()
            journal.reads[name] = journal.reads[earlier].patched(text) if earlier else State(text)
        elif code == _MARK:
            journal.marks.append(name)
        else:
            path, note = _split(name)
            journal.records.pop(path, None)  # A step that was cancelled may have run again.
            journal.records[path] = Record(_OUTCOMES[code], codec.decode(result), note)
    for wait in wait_table.all_open(tx):
        journal.waits[wait.path] = wait
        # A step that was cancelled is so again, even if its thread went on to a result.
        if not (wait.path in journal.records and "late" in wait.note):
            journal.records.pop(wait.path, None)
            journal.records[wait.path] = Record("waiting", wait.kind, wait.note)
    return journal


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
    was_stale = ended.error is not None and ended.error.code == "state_concurrency_conflict"
    if is_state_edited or was_stale:  # The run must see the new state, to get any further.
        forget = "DELETE FROM _ck_steps WHERE raised = ? AND result != '' AND name != ?"
        tx.write(forget, _MARK, f"{MESSAGES} is")
    if has_new_input:
        tx.write("DELETE FROM _ck_steps WHERE name = ?", f"{MESSAGES} is")
    if is_state_edited or has_new_input:
        add_marks(tx, [INPUTS_CHANGED])
    if ended.error is not None and ended.error.cause not in _NO_STEP_FAILED:
        _forget_failures(tx, ended)


def _forget_failures(tx: Transaction, ended: StoredRun) -> None:
    """The failures that ended the turn must not be replayed.

    One that the run caught and got past stays, or its fallback could be followed by a success.
    """
    last_success = tx.value("SELECT max(rowid) FROM _ck_steps WHERE raised = 0") or 0
    # Format 1 blamed no step, so there the run's error must point it out.
    error = "" if ended.error is None or ended.began_in > 1 else ended.error.message
    failures = _failures(tx)
    fatal = {path: text for _, path, note, text in failures if note.get("fatal")}
    forgotten = {
        rowid: path
        for rowid, path, note, text in failures
        # A wait or a call has had its effect, so it is repeated only if it is to blame.
        if (rowid > last_success and not (note.get("had_started") or note.get("wait")))
        or (error and error.partition(": ")[2] == text)
        # A fatal failure, or the one in a nested step that it came from.
        or any(f'{path}"'.startswith(f'{outer}"') and text == fatal[outer] for outer in fatal)
    }
    if not forgotten:
        return
    tx.write_many("DELETE FROM _ck_steps WHERE rowid = ?", [(rowid,) for rowid in forgotten])
    # Such a step has its say again.
    its_marks = "DELETE FROM _ck_steps WHERE raised = ? AND instr(name, ?) = 1"
    tx.write_many(its_marks, [(_MARK, f"in {path} ") for path in forgotten.values()])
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
