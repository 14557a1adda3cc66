"""Messages and checkpoints. A message is stored once, in its event; the rest points at it."""

import operator
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values.errors import NotFoundError
from cellkeep.store_sqlite.values.events import MessageAdded
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.state.states import State, StoredState
from cellkeep.store_sqlite.values.stored import Draft

# The checkpoint that every session has: before its first message.
BEGINNING = 0
# From here on, finding a message by its id is worth the pages of an index.
_LONG_TRANSCRIPT = 500
_TYPE, _ARTIFACT_ID = operator.attrgetter("type"), operator.attrgetter("artifact_id")


def append(tx: Transaction, message: Message) -> int:
    seq = tx.emit(MessageAdded(run_id=message.run_id, message=message))
    tx.write("INSERT INTO _ck_messages VALUES (?, ?, ?)", tx.head.message_count, message.id, seq)
    tx.head.message_count += 1
    if tx.draft is not None and tx.draft.message_id == message.id:
        tx.draft = Draft(tx.draft.run_id, model_calls=tx.draft.model_calls)
    return seq


def append_history(
    tx: Transaction,
    messages: Iterable[Message],
    run_id: str | None,
    *,
    has_unique_ids: bool = False,
) -> None:
    """Append messages that were written elsewhere, and reserve their call ids."""
    renamed: dict[str | None, str] = {}
    stored = tx.head.message_count
    for message in messages:
        changes: dict[str, Any] = {"run_id": run_id}
        if not message.id or (not has_unique_ids and _is_among_first(tx, stored, message.id)):
            changes["id"] = tx.env.new_id()
        if calls := message.tool_calls:
            renamed |= {call.id: unique_call_id(tx, call.id) for call in calls}
            changes["tool_calls"] = tuple(attrs.evolve(c, id=renamed[c.id]) for c in calls)
        append(tx, attrs.evolve(message, call_id=renamed.get(message.call_id), **changes))


def _is_among_first(tx: Transaction, count: int, message_id: str) -> bool:
    if count >= _LONG_TRANSCRIPT:
        tx.db.execute("CREATE INDEX IF NOT EXISTS _ck_messages_by_id ON _ck_messages (id)")
    return bool(
        tx.value("SELECT 1 FROM _ck_messages WHERE position < ? AND id = ?", count, message_id)
    )


def has_files(message: Message) -> bool:
    return "file" in map(_TYPE, message.parts)


def refers_to_artifacts(message: Message) -> bool:
    return has_files(message) or bool(artifact_ids(message))


def with_artifacts(tx: Transaction, message: Message) -> Message:
    """Pin the artifacts that a message refers to, and fill in what its file parts leave out."""
    if message.artifact_id is not None:
        artifacts.pin(tx, message.artifact_id)
    if not has_files(message):
        return message
    parts = []
    for part in message.parts:
        if part.type == "file":
            artifact = artifacts.pin(tx, part.artifact_id or "")
            part = attrs.evolve(
                part, media_type=artifact.media_type, name=part.name or artifact.name
            )
        parts.append(part)
    return attrs.evolve(message, parts=tuple(parts))


def unique_call_id(tx: Transaction, wanted: str) -> str:
    """Reserve `wanted`, or a fresh id if it is missing or this session has used it."""
    call_id = wanted if len(wanted) <= 200 else ""
    while not (call_id and reserve_id(tx, call_id)):
        call_id = f"call_{tx.env.new_id()}"
    return call_id


def reserve_id(tx: Transaction, id: str) -> bool:
    """True only the first time that the session sees `id`."""
    return bool(tx.write("INSERT OR IGNORE INTO _ck_call_ids VALUES (?)", id))


MESSAGES_BETWEEN = (
    "SELECT body FROM _ck_messages JOIN _ck_events USING (seq)"
    " WHERE position >= ? AND position < ? ORDER BY position"
)


def between(tx: Transaction, start: int, end: int) -> list[Message]:
    return [load_event(body).message for body in tx.values(MESSAGES_BETWEEN, start, end)]


def first_position(tx: Transaction) -> int:
    """Retention may have dropped the messages before it."""
    first: int | None = tx.value("SELECT min(position) FROM _ck_messages")
    return tx.head.message_count if first is None else first


def artifact_ids(message: Message) -> list[str]:
    return list(filter(None, map(_ARTIFACT_ID, (message, *message.parts))))


def position_of(tx: Transaction, message_id: str) -> int:
    position: int | None = tx.value(
        "SELECT position FROM _ck_messages WHERE id = ? ORDER BY position DESC LIMIT 1", message_id
    )
    if position is None:
        raise NotFoundError(f"This session has no message {message_id!r}.")
    return position


def recent(tx: Transaction, count: int) -> tuple[int, list[Message]]:
    """The last `count` messages, and more if it takes more to include a user's; and their start."""
    first = first_position(tx)
    start = max(first, tx.head.message_count - count)
    messages = between(tx, start, tx.head.message_count)
    while start > first and not any(message.role == "user" for message in messages):
        start, end = max(first, start - 50), start
        messages[:0] = between(tx, start, end)
    return start, messages


def file_sizes(tx: Transaction, messages: list[Message]) -> dict[str, int]:
    """The size of each attached file, by artifact id."""
    ids = {part.artifact_id for message in messages for part in message.parts}
    query = "SELECT json_extract(body, '$.size') FROM _ck_artifacts WHERE id = ?"
    return {id: tx.value(query, id) or 0 for id in ids if id}


def checkpoint(tx: Transaction, kind: Literal["input", "step", "truncate"]) -> None:
    head = tx.head
    head.checkpoint_id += 1
    tx.write(
        "INSERT INTO _ck_checkpoints VALUES (?, ?, ?, ?, ?, ?)",
        head.checkpoint_id,
        head.run_id,
        kind,
        head.message_count,
        head.state_seq,
        round(tx.now, 3),
    )


def locate(tx: Transaction, checkpoint_id: int) -> tuple[int, int]:
    """A checkpoint's message count, and the event that holds its state."""
    if checkpoint_id == BEGINNING:
        if (state_seq := _first_state(tx)) is None:
            raise NotFoundError("Retention has dropped the state that this session began with.")
        return 0, state_seq
    row: tuple[int, int] | None = tx.db.execute(
        "SELECT message_count, state_seq FROM _ck_checkpoints WHERE id = ?", (checkpoint_id,)
    ).fetchone()
    if row is None:
        raise NotFoundError(
            f"This session has no checkpoint {checkpoint_id}. `checkpoints` lists the ones it has."
        )
    return row


def keep_beginning(tx: Transaction) -> None:
    """Give the beginning a row of its own, before retention drops the checkpoint that shows it."""
    if (state_seq := _first_state(tx)) is not None and tx.head.checkpoint_id:
        row = BEGINNING, state_seq, tx.now
        tx.write(
            "INSERT OR IGNORE INTO _ck_checkpoints VALUES (?, NULL, 'truncate', 0, ?, ?)", *row
        )


def _first_state(tx: Transaction) -> int | None:
    """The event with the state before the first message, if the session still has it."""
    first = tx.db.execute(
        "SELECT id, message_count, state_seq FROM _ck_checkpoints ORDER BY id LIMIT 1"
    )
    id, message_count, state_seq = first.fetchone() or (0, 0, 0)
    return state_seq if id <= 1 or message_count == 0 or state_seq == 0 else None


def state_at(tx: Transaction, state_seq: int) -> Any:
    return stored_state(tx, state_seq).state.value()


def stored_state(tx: Transaction, state_seq: int) -> StoredState:
    if not state_seq:
        return StoredState(0, State())
    return states.from_chain(tx.values(states.CHAIN, state_seq))
