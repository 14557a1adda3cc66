"""What a rule works on: the open transaction, and the session's head in memory."""

import contextlib
import functools
import re
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs
import msgspec

from cellkeep.store_sqlite.sandbox import Sandbox
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.activities import Activity, Tracing
from cellkeep.store_sqlite.values.cell_code import Addressed, CellCode, Socket
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.events import (
    Broadcast,
    NumberedEvent,
    StateChanged,
    event_from_wire,
)
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.records import TurnResult
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.state.states import StoredState
from cellkeep.store_sqlite.values.stored import Draft, Head, NewInput, Screened, StoredRun

T = TypeVar("T")
Screen = Callable[[NewInput], Screened]

# A session's *outlook* is what it waits for and owes. Most commits leave these tables alone, and
# need not read it again. So every write to them goes through `write` or `write_many`.
_OUTLOOK_TABLES = re.compile(
    r"_ck_(alarms|deliveries|questions|waits|work|outbox|queue)\b|DELETE FROM _ck_messages"
)
HEAD_COLUMNS = Head.__struct_fields__
head_row = msgspec.structs.astuple


@attrs.frozen
class Environment:
    """What the rules know of the process. The first agent is the default."""

    limits: Limits
    agents: tuple[str, ...]
    # Each agent and status for which there is a hook.
    hooks: frozenset[tuple[str, str]]
    new_id: Callable[[], str]
    cells: Mapping[str, CellCode] = attrs.Factory(dict)
    # The agents whose middleware sees input first, and a way to wait for it in a thread.
    screening_agents: frozenset[str] = frozenset()
    screen: Screen = attrs.field(default=lambda given: Screened(given.messages))
    tracing: Tracing = "off"
    # The agents that ask a model whenever they have no open call.
    loop_agents: frozenset[str] = frozenset()


# For reading a file that no runtime has open.
NO_PROCESS = Environment(Limits(), (), frozenset(), lambda: secrets.token_hex(8))


@attrs.frozen
class Caller:
    """Who asks. A session token gives a `subject`, and confines its bearer to an agent and a cell.

    `agent` is `None` only for a caller with no such token. It is empty if the token names no agent.
    """

    subject: str | None = None
    agent: str | None = None
    # Set when the request came over the network.
    remote: bool = False
    # Set when a run writes to a board.
    run_id: str | None = None
    run_session: str | None = None
    run_agent: str | None = None
    # Set if the run may make this write again, and it must land once.
    write_id: str | None = None
    # Such a run must know which of its calls only read.
    may_run_again: bool = False
    # It wants only the answer, so nothing is kept.
    is_trying_out: bool = False
    cell: str | None = None
    # What the back end signed into the token.
    claims: dict[str, Any] | None = None
    traceparent: str | None = None
    may_approve: bool = True
    # The id of the websocket that it came by.
    connection: str | None = None

    @property
    def has_session_token(self) -> bool:
        return self.agent is not None


ANYONE = Caller()


class TransactionLostError(Exception):
    """A method's SQL rolled the whole transaction back, as `INSERT OR ROLLBACK` does.

    The batch must start again, with `error` in `known_failures` as the outcome of `call`.
    """

    def __init__(self, call: object, error: CellkeepError) -> None:
        self.call = call
        self.error = error


class _UndoError(Exception):
    pass


class Transaction(msgspec.Struct):
    """A *rule* is a plain function that takes one of these first.

    It reads and writes through `db`, and may change `head`. If it raises, all that it did is
    undone, and the other rules of its batch are not harmed.
    """

    db: sqlite3.Connection
    env: Environment
    now: float
    head: Head
    run: StoredRun | None
    draft: Draft | None = None
    # The state that was last read or written. It is the current one if its `seq` says so.
    state: StoredState | None = None
    # The digests of the newest model call's texts, if they are known to be stored.
    stored_texts: tuple[int, int] | None = None
    caller: Caller = ANYONE
    # Set by a request that can be asked again, so that the session need not wait for middleware.
    screen: Screen | None = None
    # Whether an earlier request of this batch changed anything.
    wrote: bool = False
    events: list[NumberedEvent] = msgspec.field(default_factory=list)
    # The hooks to call after the commit: an agent, and what its hook is given.
    closed: list[tuple[str, TurnResult]] = msgspec.field(default_factory=list)
    # Artifacts' bytes by hash, to be made durable before the commit.
    blobs: list[tuple[str, bytes | Path]] = msgspec.field(default_factory=list)
    # What cells' methods need. There is no sandbox on a connection that only reads.
    sandbox: Sandbox | None = None
    sockets: Sequence[Socket] = ()
    broadcasts: list[Broadcast | Addressed] = msgspec.field(default_factory=list)
    methods_called: int = 0
    known_failures: Mapping[object, CellkeepError] = msgspec.field(default_factory=dict)
    # For traces. A method that failed is undone, and is reported even so.
    activities: list[Activity] = msgspec.field(default_factory=list)
    failed_methods: list[Activity] = msgspec.field(default_factory=list)
    # About how many bytes subscribers are sent for `events`.
    event_bytes: int = 0
    # Whether the queue is known to have been empty, and whether `_OUTLOOK_TABLES` have changed.
    had_no_queue: bool = False
    has_changed_outlook: bool = False
    has_spent: bool = False
    _changes_undone: int = 0
    _depth: int = 0

    @property
    def changes(self) -> int:
        """A count that grows with each write to a table or the schema, and falls if undone."""
        to_schema = self.sandbox.schema_changes if self.sandbox else 0
        return self.db.total_changes + to_schema + len(self.blobs) - self._changes_undone

    def savepoint(self) -> "_Savepoint":
        """If the block raises, undo all that it did, unless the whole transaction is gone."""
        return _Savepoint(self)

    @property
    def live_run(self) -> StoredRun | None:
        return self.run if self.run is not None and self.run.live else None

    def emit(self, event: NumberedEvent, **in_the_file: Any) -> int:
        """Number a new event and store it. `in_the_file` adds or replaces fields there."""
        self.head.seq += 1
        # Nobody else has the event yet, and a copy would cost more than the row.
        object.__setattr__(event, "seq", self.head.seq)
        object.__setattr__(event, "time", round(self.now, 3))
        body = codec.pack(event, in_the_file)
        state = getattr(event, "state", None)
        self.event_bytes += state.most_bytes if isinstance(state, states.State) else len(body)
        self.db.execute("INSERT INTO _ck_events VALUES (?, ?)", (event.seq, body))
        # Subscribers must get what a later read would, with any lone surrogate replaced.
        self.events.append(load_event(body) if "\ufffd" in body and not in_the_file else event)
        return event.seq

    def for_another_session(self, rule: Callable[["Transaction"], T]) -> T:
        """Apply a rule that another session asks for. A backup must know if it changes anything."""
        before, answer = self.changes, rule(self)
        self.head.exchanges += self.changes != before
        return answer

    def try_out(self, rule: Callable[["Transaction"], T]) -> T:
        """Apply a rule for its answer, and keep nothing that it does."""
        with contextlib.suppress(_UndoError), self.savepoint():
            answer = rule(self)
            raise _UndoError
        return answer

    def only_read(self, rule: Callable[["Transaction"], T]) -> T:
        """Apply a rule that must change nothing. If it does, that is a bug, and is undone."""
        before = self.changes, self.head.version
        answer = rule(self)
        if (self.changes, self.head.version) != before:
            raise RuntimeError('An operation with the scope "read" wrote. Give it another scope.')
        return answer

    def value(self, sql: str, *parameters: Any) -> Any:
        try:
            row = self.db.execute(sql, parameters).fetchone()
        except UnicodeEncodeError:
            return self.value(sql, *codec.repair(parameters))
        return None if row is None else row[0]

    def values(self, sql: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.db.execute(sql, parameters).fetchall()]

    def one(self, kind: type[T], sql: str, *parameters: Any) -> T | None:
        body = self.value(sql, *parameters)
        return None if body is None else codec.unpack(body, kind)

    def all(self, kind: type[T], sql: str, *parameters: Any) -> list[T]:
        return [codec.unpack(body, kind) for body in self.values(sql, *parameters)]

    def write(self, sql: str, *parameters: Any) -> int:
        """Run a statement, and say how many rows it changed."""
        try:
            count = self.db.execute(sql, parameters).rowcount
        except UnicodeEncodeError:
            return self.write(sql, *codec.repair(parameters))
        if count and _bears_on_the_outlook(sql):
            self.has_changed_outlook = True
        return count

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.db.executemany(sql, rows)
        self.has_changed_outlook |= _bears_on_the_outlook(sql)


@functools.lru_cache(maxsize=512)
def _bears_on_the_outlook(sql: str) -> bool:
    return bool(_OUTLOOK_TABLES.search(sql))


class _Savepoint:
    """Users' code may leave no stack for an inner one to end with, so each has a name of its own.

    It is a class because a generator that was cut off would roll back whenever it was collected.
    """

    def __init__(self, tx: Transaction) -> None:
        self._tx, self._depth = tx, tx._depth
        self._before = head_row(tx.head), tx.run, tx.draft, tx.changes
        self._lists: list[list[Any]] = [
            tx.events,
            tx.closed,
            tx.blobs,
            tx.broadcasts,
            tx.activities,
        ]
        self._lengths = list(map(len, self._lists))

    def __enter__(self) -> None:
        self._execute("SAVEPOINT")
        self._tx._depth += 1

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        tx = self._tx
        tx._depth = self._depth
        if raised is not None:
            if not tx.db.in_transaction:
                return
            self._execute("ROLLBACK TO")
            head, tx.run, tx.draft, changes = self._before
            tx.head, tx.stored_texts = Head(*head), None
            for each, length in zip(self._lists, self._lengths, strict=True):
                del each[length:]
            tx._changes_undone += tx.changes - changes
        self._execute("RELEASE")

    def _execute(self, verb: str) -> None:
        self._tx.db.execute(f"{verb} part{self._depth}")


def load_event(body: str) -> Any:
    """A state that is stored as a patch is `None` here. `EventReader` fills it in."""
    return event_from_wire(codec.decode(body))


class EventReader:
    """Loads events in their order, each `state_changed` with its `State`."""

    def __init__(self) -> None:
        self.size = 0
        self._last: StoredState | None = None

    def needs(self, body: str) -> int | None:
        """The event whose `states.CHAIN` must be given to `load`, if any."""
        base = states.base_of(body)
        return None if self._last is not None and self._last.seq == base else base

    def load(self, body: str, chain: Iterable[str] = ()) -> Any:
        self.size += len(body)
        if not isinstance(event := load_event(body), StateChanged):
            return event
        self._last = functools.reduce(states.followed_by, [*chain, body], self._last)
        assert self._last is not None
        self.size += self._last.state.most_bytes * bool(self._last.debt)
        return attrs.evolve(event, state=self._last.state)
