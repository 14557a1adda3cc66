"""Copying a session, as it was at a checkpoint, into a new one."""

from pathlib import Path
from typing import Any

import attrs

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.board.records import Artifact
from cellkeep.store_sqlite.errors import InvalidRequestError, NotFoundError
from cellkeep.store_sqlite.records import Message
from cellkeep.store_sqlite.rules import runs, state, transcript
from cellkeep.store_sqlite.transaction import Transaction


@attrs.frozen
class Forked:
    """The new session's id, and how many messages it starts with."""

    id: str
    message_count: int


@attrs.frozen
class Cutting:
    """What a fork carries over."""

    messages: tuple[Message, ...]
    state: Any
    agent: str | None
    artifacts: tuple[Artifact, ...]


def cut(tx: Transaction, checkpoint_id: int | None) -> Cutting:
    if tx.head.epoch is None:
        raise NotFoundError(f"There is no session {tx.head.id!r} to fork.")
    count, state_seq = tx.head.message_count, tx.head.state_seq
    if checkpoint_id is None and tx.value("SELECT 1 FROM open_calls"):
        # Mid-step, the end of the transcript has calls without results.
        checkpoint_id = tx.head.checkpoint_id
    if checkpoint_id is not None:
        count, state_seq = transcript.locate(tx, checkpoint_id)
    return Cutting(
        tuple(transcript.between(tx, 0, count)),
        transcript.state_at(tx, state_seq),
        tx.head.agent,
        artifacts.list_artifacts(tx).artifacts,
    )


def plant(tx: Transaction, cutting: Cutting, source_blobs: Path) -> Forked:
    if tx.head.epoch is not None or tx.wrote:
        raise InvalidRequestError(
            f"The session {tx.head.id!r} already exists. Fork to a new id.", cause="session_exists"
        )
    tx.head.agent = cutting.agent
    state.store(tx, cutting.state, None)
    for artifact in cutting.artifacts:
        artifacts.attach(tx, artifact, source_blobs / artifact.hash)
    messages = tuple(transcript.with_artifacts(tx, message) for message in cutting.messages)
    transcript.append_history(tx, messages, None)
    if cutting.messages:
        transcript.checkpoint(tx, "input")
        runs.set_session_status(tx, "completed")
    return Forked(tx.head.id, tx.head.message_count)
