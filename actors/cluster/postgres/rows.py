"""A session's rows in Postgres: writing changes, and reading it back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from cellkeep.actors.cluster.postgres.connection import Rows
from cellkeep.actors.cluster.store import SLOTS, Change, Stored
from cellkeep.store_sqlite.disk import deleted_ids
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.session_ids import slot_of

Run = Callable[..., Awaitable[Rows]]

_LOAD = """SELECT 'log', body, version FROM cellkeep_log WHERE id = $1
    UNION ALL SELECT 'used', body, 0 FROM cellkeep_used_ids WHERE key = $2
    UNION ALL (SELECT 'artifact', '', 0 FROM cellkeep_artifacts WHERE id = $1 LIMIT 1)
    ORDER BY version"""
_PART = "SELECT body FROM cellkeep_artifacts WHERE id = $1 AND hash = $2 AND part = $3"


def as_parameters(changes: Sequence[Change]) -> tuple[str, bytes]:
    """For `cellkeep_apply`."""
    found, start = [], 1
    for change in changes:
        found.append(_fields_of(change) | {"start": start, "length": len(change.body)})
        start += len(change.body)
    return codec.to_text(found), b"".join([change.body for change in changes])


def labels_of(labels: Mapping[str, str]) -> list[str]:
    """As JSON, like every user's text here, since Postgres's own text cannot hold a NUL."""
    return [codec.to_text(label) for label in labels.items()]


def _fields_of(change: Change) -> dict[str, Any]:
    fields: dict[str, Any] = {"id": change.id, "kind": change.kind, "version": change.version}
    if change.kind == "delete":
        key = deleted_ids.key_of(change.id)
        return fields | {"key": key, "pending": [], "failures": [], "kept": []}
    if (entry := change.entry) is not None:
        fields |= {
            "status": entry.status,
            "agent": entry.agent,
            "parent": entry.parent,
            "has_failed": entry.status == "failed" or entry.failed_turns > 0,
            "updated_at": entry.updated_at,
            "wake_at": entry.wake_at,
            "labels": labels_of(entry.labels),
            "size": change.size,
            "entry": codec.pack(entry),
        }
    if change.version == 0:
        fields |= {"slot": slot_of(change.id, SLOTS), "folded_id": change.id.lower()}
    if change.pending is not None:
        fields["pending"] = [
            {"seq": call.seq, "asked_at": call.asked_at, "body": codec.pack(call)}
            for call in change.pending
        ]
    if change.failures is not None:
        fields["failures"] = [
            {"failed_at": each.failed_at, "body": codec.pack(each)} for each in change.failures
        ]
    if change.usage:
        fields["usage"] = change.usage
    if change.uploaded:
        fields["uploaded"] = change.uploaded
    if change.kept is not None:
        fields["kept"] = change.kept
    return fields


async def load(run: Run, session_id: str) -> Stored:
    stored = Stored(0, [], False, [])
    for kind, body, version in await run(
        _LOAD, session_id, deleted_ids.key_of(session_id), seconds=5
    ):
        stored.version = int.from_bytes(version)
        stored.has_artifacts |= kind == b"artifact"
        if kind != b"artifact":
            (stored.log if kind == b"log" else stored.used_ids).append(body)
    return stored


async def artifact_part(run: Run, session_id: str, hash: str, part: int) -> bytes | None:
    return next((bytes(body or b"") for (body,) in await run(_PART, session_id, hash, part)), None)
