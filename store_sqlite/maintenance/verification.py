"""Checking a folder: each file's integrity, what the promises imply about it, and the index."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import attrs

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, census, durable, index, marks
from cellkeep.store_sqlite.disk.connections import EmptiedError, connect
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, scan
from cellkeep.store_sqlite.maintenance.copies import Progress, reading
from cellkeep.store_sqlite.rules.transcript import message_log, tool_calls
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import events
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import StorageError
from cellkeep.store_sqlite.values.stored import StoredRun

_REBUILD = "Run `cellkeep verify --rebuild-index`."


@attrs.frozen
class Verified:
    sessions: int
    problems: list[str]


def verify(folder: Folder, progress: Progress, *, rebuild_index: bool = False) -> Verified:
    folder.require()
    if rebuild_index:
        with (
            folder.locked(),
            durable.storage_errors(folder.index_path),
            contextlib.closing(index.Index(folder)) as rebuilt,
        ):
            rebuilt.rebuild()
    paths, problems = sorted(folder.session_paths()), []
    for done, path in enumerate(paths, 1):
        # With a server running, a session may be deleted under our feet.
        problems += [problem for problem in check_session(folder, path) if path.exists()]
        progress(done, len(paths))
    if not folder.backup_seal.exists():
        problems += _check_index(folder, paths)
    return Verified(len(paths), problems)


def check_session(folder: Folder, path: Path) -> list[str]:
    try:
        with reading(path) as tx:
            found = [line for line in tx.values("PRAGMA integrity_check(3)") if line != "ok"]
            if not found:
                found = [*_check_log(tx), *_check_runs(tx), *_check_transcript(tx)]
                found += _check_artifacts(tx, path)
            if folder.session_path(tx.head.id) != path:
                found.append("its file has another session's name")
            return [f"{tx.head.id!r} ({path.name}): {problem}" for problem in found]
    except EmptiedError:
        return []
    except StorageError as error:
        return [error.message]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        return [f"{path} holds a record that cannot be read: {error}"]


def _check_log(tx: Transaction) -> Iterator[str]:
    expected, running, ended = tx.head.trimmed_seq + 1, None, set()
    for (body,) in tx.db.execute(
        "SELECT body FROM _ck_events WHERE seq >= ? ORDER BY seq", (expected,)
    ):
        event = load_event(body)
        if event.seq != expected:
            yield f"the log jumps from event {expected - 1} to {event.seq}"
        expected = event.seq + 1
        if event.run_id in ended:
            yield f"event {event.seq} is by run {event.run_id!r}, which had ended"
        if isinstance(event, events.RunStarted):
            if running is not None:
                yield f"run {event.run_id!r} started while {running!r} was running"
            running = event.run_id
        elif isinstance(event, events.RunFinished | events.RunTerminated):
            running = None
            if getattr(event, "status", None) != "suspended":
                ended.add(event.run_id)
    message_log.state_at(tx, tx.head.state_seq)  # It raises if a patch is lost, or does not fit.
    if expected != tx.head.seq + 1:
        yield f"the log ends at event {expected - 1}, not {tx.head.seq}"


def _check_runs(tx: Transaction) -> Iterator[str]:
    live = [run for run in tx.all(StoredRun, "SELECT body FROM _ck_runs") if run.live]
    wanted = {"active": "running", "paused": "suspended"}.get(tx.head.status)
    found = [(run.id, run.status) for run in live]
    if found != [(tx.head.run_id, wanted)] * bool(wanted):
        yield f"it is {tx.head.status}, and its live runs are {found}"
    if not live and (tx.value("SELECT 1 FROM _ck_queue") or tool_calls.open_calls(tx)):
        yield "it has queued input or open calls, and no live run"


def _check_transcript(tx: Transaction) -> Iterator[str]:
    messages = message_log.between(tx, 0, tx.head.message_count)
    if message_log.first_position(tx) + len(messages) != tx.head.message_count:
        yield f"some of its {tx.head.message_count} messages are missing"
    unanswered: set[str | None] = set()
    for message in messages:
        # A workflow's calls overlap, so only a user's message must come after every result.
        if message.role == "user" and unanswered:
            yield f"message {message.id!r} follows a call that has no result"
            unanswered.clear()
        if message.role == "tool" and message.call_id not in unanswered:
            yield f"message {message.id!r} is a result for no open call"
        unanswered.discard(message.call_id)
        unanswered.update(call.id for call in message.tool_calls)
    if unanswered != {call.id for call in tool_calls.open_calls(tx)}:
        yield "its open calls are not those that lack a result"


def _check_artifacts(tx: Transaction, path: Path) -> Iterator[str]:
    for artifact in artifacts.list_artifacts(tx).artifacts:
        if problem := _check_artifact(artifact, path):
            yield problem


def _check_artifact(artifact: Artifact, path: Path) -> str | None:
    for _ in range(blobs.LOOKS):
        try:
            blobs.open_checked(blobs.folder_for(path), artifact).close()
            return None
        except StorageError as error:
            problem = error.message
            if not blobs.is_missing(error):
                break
        with reading(path) as now:
            if artifact not in artifacts.list_artifacts(now).artifacts:
                return None
    return problem


def _check_index(folder: Folder, paths: list[Path]) -> list[str]:
    problems = []
    try:
        with (
            durable.storage_errors("the index"),
            contextlib.closing(connect(folder.index_path, read_only=True)) as db,
        ):
            if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
                return [f"The index is damaged. {_REBUILD}"]
            for path in paths:
                problems += _check_listing(db, folder, path)
    except StorageError:
        return [f"The index is missing or damaged. {_REBUILD}"]
    return problems + [census.loss_of(id) for id in census.take(folder).lost]


def _check_listing(db: sqlite3.Connection, folder: Folder, path: Path) -> list[str]:
    # Twice, because a live session can change between the two reads.
    for _ in range(2):
        try:
            row = IndexEntry.of(view := scan(path), view.wake_at)
        except StorageError:
            return []
        if marks.find(folder, row.id) is not None:
            return []
        listed = db.execute("SELECT wake_at FROM sessions WHERE id = ?", (row.id,)).fetchone()
        if listed and (row.wake_at is None or (listed[0] is not None and listed[0] <= row.wake_at)):
            return []
    return [f"{row.id!r} is not in the index, or would not be woken in time. {_REBUILD}"]
