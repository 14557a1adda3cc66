"""One session's file, and the batch of requests that shares a transaction on it."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs, connections, deleted_ids, durable, schema
from cellkeep.store_sqlite.rules import given_up, state
from cellkeep.store_sqlite.rules.delivery import outbox, undelivered
from cellkeep.store_sqlite.rules.runs import usage_log
from cellkeep.store_sqlite.rules.transcript import retention
from cellkeep.store_sqlite.rules.waits import timers
from cellkeep.store_sqlite.sandbox import Sandbox
from cellkeep.store_sqlite.transaction import (
    ANYONE,
    HEAD_COLUMNS,
    Environment,
    Transaction,
    TransactionLostError,
    head_row,
)
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Activity
from cellkeep.store_sqlite.values.cell_code import Addressed, Socket
from cellkeep.store_sqlite.values.errors import CellkeepError, StorageError
from cellkeep.store_sqlite.values.events import Broadcast, CallAnswered, CallPending, NumberedEvent
from cellkeep.store_sqlite.values.records import TurnResult
from cellkeep.store_sqlite.values.spent import UsageRow
from cellkeep.store_sqlite.values.state.states import State, StoredState
from cellkeep.store_sqlite.values.stored import Draft, Head, Question, StoredRun

Rule = Callable[[Transaction], Any]

# As a time to wake: as soon as the runtime starts.
AT_ONCE = 0.0

_SAVE_HEAD = (
    f"REPLACE INTO _ck_session (rowid, {', '.join(HEAD_COLUMNS)})"
    f" VALUES (1{', ?' * len(HEAD_COLUMNS)})"
)
OUTLOOK = f"""SELECT ({timers.NEXT_DUE}), EXISTS (SELECT 1 FROM {outbox.NOT_HELD}),
    EXISTS (SELECT 1 FROM _ck_deliveries WHERE holds NOT NULL),
    EXISTS (SELECT 1 FROM {undelivered.PARKED}),
    (SELECT group_concat(child, '/') FROM _ck_open_calls),
    (SELECT min(position) FROM _ck_messages), EXISTS (SELECT 1 FROM _ck_queue)"""
_ABOUT_QUESTIONS = {CallPending, CallAnswered}
# A sub-agent's questions are its parent's too, and are listed there.
_INBOX = """SELECT body FROM _ck_questions WHERE is_open AND (
    SELECT json_extract(body, '$.parent') IS NULL FROM _ck_runs WHERE id = ?) ORDER BY rowid"""


class View(msgspec.Struct, frozen=True):
    """The session as of its last commit: all that its actor needs between batches."""

    head: Head
    run: StoredRun | None = None
    stored_state: StoredState = msgspec.field(default_factory=lambda: StoredState(0, State()))
    due: float | None = None
    has_outgoing: bool = False
    # It has other envelopes, which wait for their next try or for an operator.
    has_held_outgoing: bool = False
    children: frozenset[str] = frozenset()
    # Retention has dropped the messages before it.
    first_position: int = 0
    has_messages: bool = False
    has_queued_input: bool = False
    inbox: tuple[Question, ...] = ()
    failures: tuple[given_up.FailureInfo, ...] = ()
    usage: tuple[UsageRow, ...] = ()

    @property
    def state(self) -> State:
        return self.stored_state.state

    @property
    def can_be_removed(self) -> bool:
        return bool(self.head.deleting) and not (self.has_outgoing or self.has_held_outgoing)

    @property
    def wake_at(self) -> float | None:
        """When the session must next be awake, even if nobody asks it anything."""
        has_work = self.head.status == "active" or self.has_outgoing or self.can_be_removed
        return AT_ONCE if has_work else self.due


class Batch(msgspec.Struct, frozen=True):
    """What a batch did. Each answer is a rule's result, or the exception that it raised."""

    answers: list[Any]
    events: list[NumberedEvent]
    closed: list[tuple[str, TurnResult]]
    view: View
    wrote: bool
    blobs: Sequence[tuple[str, bytes | Path]] = ()
    broadcasts: Sequence[Broadcast | Addressed] = ()
    activities: Sequence[Activity] = ()
    event_bytes: int = 0
    stored_texts: tuple[int, int] | None = None


def read_inbox(db: sqlite3.Connection, head: Head) -> tuple[Question, ...]:
    """The session's calls that wait for an answer."""
    return tuple(codec.unpack(body, Question) for (body,) in db.execute(_INBOX, (head.run_id,)))


class SessionFile:
    """Not thread-safe: its owner makes one call at a time, from any thread.

    Until its first write commits, a session is a database in memory. So a read or a refusal
    leaves no file, and a file is never seen half made.
    """

    def __init__(self, path: Path, session_id: str, env: Environment, *, sync: bool = True) -> None:
        self._path, self._path_as_text = path, str(path)
        self._env = env
        self._sync = sync
        self._has_retention = bool(env.limits.keep_messages or env.limits.keep_events)
        self._name = f"the file of session {session_id!r} ({path.name})"
        self._storage_errors = durable.storage_errors(self._name)
        self._db: sqlite3.Connection | None = None
        self._sandbox: Sandbox | None = None
        self._is_exclusive = False
        self._is_outdated = False
        self._stored_texts: tuple[int, int] | None = None
        self._see(View(Head(session_id)))

    def _see(self, view: View) -> None:
        self.view, self.exists = view, view.head.epoch is not None

    def is_quick(self) -> bool:
        """Whether `apply` has nothing to open, no other's lock to wait for, and little to drop."""
        if self._db is None:
            return False
        return not self._has_retention or not retention.has_much_to_drop(
            self._env.limits, self.view.head, self.view.first_position
        )

    def open(self, *, may_write: bool = True) -> None:
        """Connect, and load the view. A file of an older format is migrated, in one commit."""
        with self._storage_errors:
            try:
                size = self._path.stat().st_size
            except FileNotFoundError:
                db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                self._use(db).deserialize(schema.template())
                self._recall(db)
                connections.configure_for_rules(db, self._env)
                return
            if size == 0:
                raise StorageError(f"{self._name} is empty, so it is damaged.", cause="damaged")
            db = self._connect()
            self._is_outdated = connections.read_format(db, self._path) < schema.FORMAT_VERSION
            if self._is_outdated:
                self._begin(db)
            self._load_view(db)
            if self._is_outdated:
                db.execute("COMMIT" if may_write else "ROLLBACK")
                self._is_outdated = not may_write

    def _recall(self, db: sqlite3.Connection) -> None:
        deleted_ids.recall(db, self._path, self.view.head.id)

    def _load_view(self, db: sqlite3.Connection) -> None:
        try:
            head = connections.read_head(db, self._path)
        except connections.EmptiedError:
            raise StorageError(f"{self._name} has no session row.", cause="damaged") from None
        if head.id != self.view.head.id:
            raise StorageError(f"{self._name} holds another session.", cause="damaged")
        tx = Transaction(db, self._env, 0, head, None)
        try:
            tx.run = tx.one(StoredRun, "SELECT body FROM _ck_runs WHERE id = ?", head.run_id)
            self._see(self._view_of(tx, is_first=True))
        except (msgspec.DecodeError, TypeError) as error:
            raise StorageError(f"{self._name} is damaged ({error}).", cause="damaged") from None

    def _connect(self) -> sqlite3.Connection:
        self._check_is_there()
        db, self._is_exclusive = connections.connect_as_owner(self._path)
        connections.configure(self._use(db), self._env, sync=self._sync)
        return db

    def _check_is_there(self) -> None:
        if not os.access(self._path_as_text, os.F_OK):  # It was removed while it was awake.
            raise StorageError(f"{self._name} is gone. Restore it, or delete it.", cause="damaged")

    def _use(self, db: sqlite3.Connection) -> sqlite3.Connection:
        self._db = db
        if self._env.cells:
            self._sandbox = Sandbox(db, self._env.limits, self._is_disk_full)
        return db

    def _is_disk_full(self) -> bool:
        return self.exists and durable.is_full(self._path.parent)

    def _begin(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN")
        if self._is_outdated:
            schema.migrate(db)

    def apply(
        self,
        rules: Sequence[Rule],
        now: float,
        draft: Draft | None = None,
        sockets: Sequence[Socket] = (),
    ) -> Batch:
        """Run each rule, undoing any that fails. If the batch `wrote`, `commit` must follow."""
        known_failures: dict[object, CellkeepError] = {}
        with self._storage_errors:
            db = self._db or self._connect()
            while True:
                tx = Transaction(
                    db, self._env, now, Head(*head_row(self.view.head)), self.view.run, draft
                )
                tx.sandbox, tx.sockets, tx.known_failures = self._sandbox, sockets, known_failures
                tx.state, tx.had_no_queue = self.view.stored_state, not self.view.has_queued_input
                tx.stored_texts = self._stored_texts
                self._begin(db)
                try:
                    if len(rules) == 1:
                        return self._finish(tx, [self._attempt(tx, rules[0], True)])
                    return self._finish(tx, [self._attempt(tx, rule, False) for rule in rules])
                except TransactionLostError as lost:
                    known_failures[lost.call] = lost.error

    def _finish(self, tx: Transaction, answers: list[Any]) -> Batch:
        activities = tx.activities + tx.failed_methods
        if self._sandbox is not None and not tx.methods_called:
            self._sandbox.lift_size_limit()
        if not tx.wrote:
            tx.db.execute("ROLLBACK")
            return Batch(answers, [], [], self.view, False, (), tx.broadcasts, activities)
        if self._has_retention:
            retention.trim(tx)
        tx.head.epoch = tx.head.epoch or self._env.new_id()
        # Backups know a commit by its time, so two within one tick of the clock must differ.
        is_a_tie = 0 <= (last := tx.head.updated_at) - tx.now < 0.001
        tx.head.updated_at = math.nextafter(last, math.inf) if is_a_tie else tx.now
        tx.db.execute(_SAVE_HEAD, head_row(tx.head))
        view = self._view_of(tx)
        return Batch(
            answers,
            tx.events,
            tx.closed,
            view,
            True,
            tx.blobs,
            tx.broadcasts,
            activities,
            tx.event_bytes,
            tx.stored_texts,
        )

    def try_out(self, rules: Sequence[Rule], now: float, sockets: Sequence[Socket]) -> list[Batch]:
        """Open the file, see what each rule would do by itself, keep none of it, and close."""
        batches = []
        with contextlib.closing(self), self._storage_errors:
            self.open(may_write=False)
            for rule in rules:
                batches.append(self.apply([rule], now, None, sockets))
                if self._db is not None and self._db.in_transaction:
                    self._db.execute("ROLLBACK")
        return batches

    def _attempt(self, tx: Transaction, rule: Rule, is_alone: bool) -> Any:
        tx.caller, tx.screen = ANYONE, None
        before = tx.changes, head_row(tx.head)
        try:
            if is_alone:
                answer = rule(tx)
            else:
                with tx.savepoint():
                    answer = rule(tx)
        except Exception as error:
            # A full disk rolls back the whole transaction, so the whole batch must fail.
            if not tx.db.in_transaction:
                raise
            if is_alone:  # `_finish` rolls back the rest.
                tx.broadcasts, tx.activities = [], []
            return self._explain(error)
        tx.wrote = tx.wrote or (tx.changes, head_row(tx.head)) != before
        return answer

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, msgspec.DecodeError):
            return StorageError(f"{self._name} is damaged ({error}).", cause="damaged")
        if isinstance(error, sqlite3.Error):
            return durable.storage_error(error, self._name)
        return error

    def _view_of(self, tx: Transaction, *, is_first: bool = False) -> View:
        last = self.view
        has_no_first = tx.head.message_count and not last.has_messages
        usage = usage_log.read(tx, None if is_first else last.usage)
        may_have_failures = last.failures or tx.head.status == "failed" or tx.head.failed_turns
        is_same = not (tx.has_changed_outlook or last.children or has_no_first or may_have_failures)
        if is_same and not is_first:
            return replace(
                last, head=tx.head, run=tx.run, stored_state=state.stored(tx), usage=usage
            )
        outlook = tx.db.execute(OUTLOOK).fetchone()
        due, owes, holds, has_parked, children, first_position, has_queued = outlook
        inbox = self.view.inbox
        if is_first or not _ABOUT_QUESTIONS.isdisjoint(map(type, tx.events)):
            inbox = read_inbox(tx.db, tx.head)
        children = frozenset(children.split("/") if children else ())
        return View(
            tx.head,
            tx.run,
            state.stored(tx),
            due,
            bool(owes),
            bool(holds),
            children,
            first_position or 0,
            first_position is not None,
            bool(has_queued),
            inbox,
            given_up.failures(tx, has_parked),
            usage,
        )

    def commit(self, batch: Batch) -> None:
        """Make the batch durable. After a failure here only `close` may follow."""
        assert self._db is not None
        assert self._db.in_transaction
        for hash, content in batch.blobs:
            with durable.storage_errors(f"the artifacts of {self._name}"):
                blobs.place(blobs.folder_for(self._path), hash, content)
        try:
            # `execute` would give up the GIL, and fight to get it back, four more times.
            self._db.commit()
            if not (self.exists or self._path.exists()):
                self._write_first_image(self._db)
        except (sqlite3.Error, OSError) as error:
            reason = durable.storage_error(error, self._name)
            raise StorageError(
                f"{reason.message} The write may or may not have been kept: read the session,"
                " or send the same request again with the same run_id or request_id.",
                cause=reason.cause,
                retryable=reason.retryable,
                outcome_unknown=True,
            ) from error
        self._check_is_there()
        self._see(batch.view)
        self._stored_texts = batch.stored_texts
        if self._db is None and batch.view.head.status == "active":
            # The run's next batch need then not go to a thread. If this fails, it says why.
            try:
                self._connect()
            except (sqlite3.Error, OSError):
                self.close()
        if self._is_exclusive:
            self.close()  # There is room again, so the next connection can be an ordinary one.

    def _write_first_image(self, memory: sqlite3.Connection) -> None:
        image = bytearray(memory.serialize())
        self.close()
        image[18:20] = b"\x02\x02"  # The header's file format versions: 2 means WAL.
        # A log left by a deleted namesake would be replayed into the new file.
        durable.remove_database(self._path)
        durable.write_new_file(self._path, image, sync=self._sync)

    def tidy_up_and_close(self) -> None:
        """Remove the bytes that no artifact refers to: dropped ones, and what a crash left."""
        folder = blobs.folder_for(self._path)
        with self._storage_errors:
            if folder.exists():
                tx = Transaction(self._db or self._connect(), self._env, 0, self.view.head, None)
                blobs.sweep(folder, artifacts.hashes(tx))
        self.close()

    def close(self) -> None:
        db, self._db, self._sandbox, self._stored_texts = self._db, None, None, None
        if db is not None:
            with contextlib.suppress(sqlite3.Error):
                db.close()

    def remove(self) -> None:
        used, session_id = self.ids_to_remember(), self.view.head.id
        with self._storage_errors:
            is_remembered = deleted_ids.remember(used, self._path, session_id)
            self.remove_files()
            durable.sync_path(self._path.parent)
            if not is_remembered:  # The removal has made room.
                deleted_ids.remember(used, self._path, session_id)

    def ids_to_remember(self) -> bytes:
        """A sub-agent's ids are its parent's, which cannot repeat them."""
        if not self.exists or self.view.head.parent is not None:
            return b""
        with self._storage_errors:
            return deleted_ids.used_in(self._db or self._connect(), self.view.head.id)

    def remove_files(self) -> None:
        with self._storage_errors:
            self.close()
            with connections.WHILE_OPENING:
                durable.remove_database(self._path)
            blobs.sweep(blobs.folder_for(self._path), set())
        self._see(View(Head(self.view.head.id)))
