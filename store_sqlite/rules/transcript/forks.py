"""Copying a session, as it was at a checkpoint, into a new one."""

import bisect
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from msgspec import UNSET
from msgspec.structs import replace

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.cells import tables
from cellkeep.store_sqlite.rules import state
from cellkeep.store_sqlite.rules.runs import handoffs, run_table
from cellkeep.store_sqlite.rules.transcript import (
    framework_history,
    message_log,
    middleware_memory,
    tool_calls,
)
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError
from cellkeep.store_sqlite.values.events import MessageAdded
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import OpenCall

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
    notes: tuple[middleware_memory.Note, ...]
    labels: str
    saved: tuple[framework_history.Row, ...]
    # How many messages came before each artifact, and each key that no rewind undoes.
    artifact_positions: dict[str, int]
    key_positions: dict[str, int]
    handed: list[handoffs.Handoff]


def read_copy(tx: Transaction, checkpoint_id: int | None) -> SessionCopy:
    if tx.head.epoch is None:
        raise NotFoundError(f"There is no session {tx.head.id!r} to fork.")
    count, state_seq = tx.head.message_count, tx.head.state_seq
    is_earlier = checkpoint_id is not None
    closings: list[str] = []
    if checkpoint_id is not None:
        count, state_seq = message_log.locate(tx, checkpoint_id)
    elif calls := tool_calls.open_calls(tx):
        count, closings = _in_mid_step(tx, calls)
    messages = tx.values(message_log.MESSAGES_BETWEEN, 0, count)
    dropped = count - len(messages)
    seqs = tx.values("SELECT seq FROM _ck_messages WHERE position < ? ORDER BY position", count)
    added, then = artifacts.when_added(tx), message_log.state_at(tx, state_seq)
    # Whoever gets a fork at a checkpoint must not read later uploads.
    until = max([state_seq, *seqs[-1:]]) if is_earlier else tx.head.seq
    positions = {id: bisect.bisect(seqs, seq) for id, seq in added.items() if seq <= until}
    if doubtful := [
        id for id, seq in added.items() if seq == tx.head.trimmed_seq and id not in positions
    ]:
        named = "".join([*messages, codec.to_text(then)])
        positions |= {id: 0 for id in doubtful if id in named}
    keys = state.kept_keys(tx, 0).items()
    handed, agent = handoffs.as_of(tx, count)
    return SessionCopy(
        (*messages, *closings),
        _checkpoints_before(tx, count, dropped),
        then,
        agent,
        tuple(each for each in artifacts.list_artifacts(tx).artifacts if each.id in positions),
        tables.read_copy(tx),
        tuple(
            (key, max(0, at - dropped), body)
            for key, at, body in middleware_memory.up_to(tx, count)
        ),
        tx.head.labels,
        framework_history.up_to(tx, count, dropped),
        {id: 0 if added[id] == tx.head.trimmed_seq else at for id, at in positions.items()},
        {key: bisect.bisect(seqs, seq) for key, seq in keys if seq <= state_seq},
        [replace(each, position=max(0, each.position - dropped)) for each in handed],
    )


def _in_mid_step(tx: Transaction, calls: list[OpenCall]) -> tuple[int, list[str]]:
    """How many messages to copy, and results for their open calls.

    A step that has done nothing is left out. Any other must show, or the copy would do it again.
    """
    before, _ = message_log.locate(tx, tx.head.checkpoint_id)
    since = message_log.between(tx, before, tx.head.message_count)
    has_a_result = any(message.role == "tool" for message in since)
    if not (has_a_result or any(call.may_have_happened for call in calls)):
        return before, []
    closings = []
    for call in calls:
        outcome, result = tool_calls.cut_off(call, "the session was forked")
        closing = Message(
            id=tx.env.new_id(),
            role="tool",
            call_id=call.id,
            name=call.name,
            result=result,
            outcome=outcome,
        )
        closings.append(codec.pack(MessageAdded(message=closing)))
    return tx.head.message_count, closings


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
            states[seq] = message_log.state_at(tx, seq)
            if (room := room - len(codec.encode(states[seq]))) < 0:
                break
        kept.append((max(0, at - dropped), states[seq]))
    return tuple(reversed(kept))


def write_copy(tx: Transaction, copy: SessionCopy, source_blobs: Path) -> Forked:
    if tx.head.epoch is not None or tx.wrote:
        raise InvalidRequestError(
            f"The session {tx.head.id!r} already exists. Fork to a new id.", cause="session_exists"
        )
    tx.head.labels = copy.labels
    handoffs.store(tx, copy.handed, copy.agent)
    if copy.tables is not None:
        tables.write_copy(tx, copy.tables)
    for note in copy.notes:
        middleware_memory.store(tx, note)
    framework_history.add(tx, copy.saved)
    messages = copy.messages
    held: Any = UNSET
    for count, then in (*copy.checkpoints, (len(messages), copy.state)):
        start, end = tx.head.message_count, count if count < len(messages) else math.inf
        for artifact in copy.artifacts:
            if start <= copy.artifact_positions[artifact.id] < end:
                artifacts.attach(tx, artifact, source_blobs / artifact.hash)
        if then is not held:
            state.store(tx, held := then, None)
        state.keep(tx, [key for key, at in copy.key_positions.items() if start <= at < end])
        _append(tx, messages[tx.head.message_count : count])
        if messages:
            message_log.checkpoint(tx, "step" if count < len(messages) else "input")
    if messages:
        run_table.set_session_status(tx, "completed")
    return Forked(tx.head.id, tx.head.message_count)


def _append(tx: Transaction, bodies: tuple[str, ...]) -> None:
    def each_message() -> Iterator[Message]:
        for number, body in enumerate(bodies, 1):
            if number % _MESSAGES_BETWEEN_RESTS == 0:
                # Beside a thread that never rests, a request waits for the GIL at every query.
                time.sleep(0.001)
            if len(tx.events) > _MOST_ANNOUNCED_EVENTS:
                tx.events.clear()  # A subscriber sees the gap, and reads the file.
            yield message_log.with_artifacts(tx, load_event(body).message)

    message_log.append_history(tx, each_message(), None, has_unique_ids=True)
