"""Copying a session, as it was at a checkpoint, into a new one."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from msgspec import UNSET

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.cells import tables
from cellkeep.store_sqlite.rules import notes, runs, saved, state, transcript
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError
from cellkeep.store_sqlite.values.records import Message

# A fork copies the newest checkpoints whose states fit in this together.
_EARLIER_STATES_BYTES = 8 * 1024 * 1024
_MOST_ANNOUNCED_EVENTS = 1000
_MESSAGES_BETWEEN_RESTS = 50


@attrs.frozen
class Forked:
    """The new session's id, and how many messages it starts with."""

    id: str
    message_count: int


@attrs.frozen
class SessionCopy:
    """What a fork carries over."""

    # As they are stored: thousands of live objects would make the garbage collector pause.
    messages: tuple[str, ...]
    # Each checkpoint's message count and state, so that the fork can be rewound too.
    checkpoints: tuple[tuple[int, Any], ...]
    state: Any
    agent: str | None
    artifacts: tuple[Artifact, ...]
    tables: tables.TablesCopy | None
    notes: tuple[notes.Note, ...]
    labels: str
    saved: tuple[saved.Row, ...]


def read_copy(tx: Transaction, checkpoint_id: int | None) -> SessionCopy:
    if tx.head.epoch is None:
        raise NotFoundError(f"There is no session {tx.head.id!r} to fork.")
    count, state_seq = tx.head.message_count, tx.head.state_seq
    if checkpoint_id is None and tx.value("SELECT 1 FROM _ck_open_calls"):
        # Mid-step, the end of the transcript has calls without results.
        checkpoint_id = tx.head.checkpoint_id
    if checkpoint_id is not None:
        count, state_seq = transcript.locate(tx, checkpoint_id)
    messages = tx.values(transcript.MESSAGES_BETWEEN, 0, count)
    dropped = count - len(messages)
    return SessionCopy(
        tuple(messages),
        _checkpoints_before(tx, count, dropped),
        transcript.state_at(tx, state_seq),
        tx.head.agent,
        artifacts.list_artifacts(tx).artifacts,
        tables.read_copy(tx),
        tuple((key, max(0, at - dropped), body) for key, at, body in notes.up_to(tx, count)),
        tx.head.labels,
        saved.up_to(tx, count, dropped),
    )


def _checkpoints_before(tx: Transaction, count: int, dropped: int) -> tuple[tuple[int, Any], ...]:
    query = (
        "SELECT message_count, state_seq FROM _ck_checkpoints WHERE message_count < ? ORDER BY id"
    )
    newest_at_each_count = dict(tx.db.execute(query, (count,)))
    kept: list[tuple[int, Any]] = []
    states: dict[int, Any] = {}
    room = _EARLIER_STATES_BYTES
    for at, seq in reversed(newest_at_each_count.items()):
        if seq not in states:
            states[seq] = transcript.state_at(tx, seq)
            if (room := room - len(codec.encode(states[seq]))) < 0:
                break
        kept.append((max(0, at - dropped), states[seq]))
    return tuple(reversed(kept))


def write_copy(tx: Transaction, copy: SessionCopy, source_blobs: Path) -> Forked:
    if tx.head.epoch is not None or tx.wrote:
        raise InvalidRequestError(
            f"The session {tx.head.id!r} already exists. Fork to a new id.", cause="session_exists"
        )
    tx.head.agent, tx.head.labels = copy.agent, copy.labels
    if copy.tables is not None:
        tables.write_copy(tx, copy.tables)
    for artifact in copy.artifacts:
        artifacts.attach(tx, artifact, source_blobs / artifact.hash)
    for note in copy.notes:
        notes.store(tx, note)
    saved.add(tx, copy.saved)
    messages = copy.messages
    held: Any = UNSET
    for count, then in (*copy.checkpoints, (len(messages), copy.state)):
        if then is not held:
            state.store(tx, held := then, None)
        _append(tx, messages[tx.head.message_count : count])
        if messages:
            transcript.checkpoint(tx, "step" if count < len(messages) else "input")
    if messages:
        runs.set_session_status(tx, "completed")
    return Forked(tx.head.id, tx.head.message_count)


def _append(tx: Transaction, bodies: tuple[str, ...]) -> None:
    def each_message() -> Iterator[Message]:
        for number, body in enumerate(bodies, 1):
            if number % _MESSAGES_BETWEEN_RESTS == 0:
                # Beside a thread that never rests, a request waits for the GIL at every query.
                time.sleep(0.001)
            if len(tx.events) > _MOST_ANNOUNCED_EVENTS:
                tx.events.clear()  # A subscriber sees the gap, and reads the file.
            yield transcript.with_artifacts(tx, load_event(body).message)

    transcript.append_history(tx, each_message(), None, has_unique_ids=True)
