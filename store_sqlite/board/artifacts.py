"""References to large things. The commit that adds a reference first makes its bytes durable."""

import hashlib
import io
import re
from pathlib import Path
from typing import Any

import attrs

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec, file_types
from cellkeep.store_sqlite.values.arguments import Name
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError, TooLargeError
from cellkeep.store_sqlite.values.events import ArtifactChanged
from cellkeep.store_sqlite.values.records import Part

READ_TOOL = "read_artifact"
BYTES = "application/octet-stream"
_PREVIEW_CHARACTERS = 1000
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}( *;[ -~]{0,200})?", re.ASCII)


@attrs.frozen
class Artifacts:
    """The session's artifacts, oldest first."""

    artifacts: tuple[Artifact, ...]


@attrs.frozen
class ArtifactRemoved:
    """Whether there was such an artifact."""

    removed: bool


@attrs.frozen
class EncodedResult:
    """A tool's result that is already JSON."""

    json: bytes


@attrs.frozen
class ResultWithFiles:
    value: Any
    files: tuple[tuple[Artifact, bytes], ...]


def add_artifact(
    tx: Transaction,
    data: bytes,
    *,
    media_type: str = BYTES,
    description: str | None = None,
    name: Name | None = None,
) -> Artifact:
    """Store bytes outside the session's file, and return a reference to them.

    A model may see only the `description`, so say there what the bytes hold and what they lack.
    """
    return attach(tx, describe_bytes(data, media_type, description, name), data)


def list_artifacts(tx: Transaction) -> Artifacts:
    """The artifacts that the session refers to."""
    return Artifacts(tuple(tx.all(Artifact, "SELECT body FROM _ck_artifacts ORDER BY rowid")))


def remove_artifact(tx: Transaction, artifact_id: str) -> ArtifactRemoved:
    """Drop a reference, unless a message needs it. The bytes go when the session next sleeps."""
    if tx.value("SELECT pinned FROM _ck_artifacts WHERE id = ?", artifact_id):
        raise InvalidRequestError(f"A message refers to the artifact {artifact_id!r}.")
    if removed := drop(tx, artifact_id):
        tx.emit(ArtifactChanged(run_id=tx.caller.run_id, artifact_id=artifact_id))
    return ArtifactRemoved(removed)


def checked_media_type(media_type: str) -> str:
    if not _MEDIA_TYPE.fullmatch(media_type := media_type.strip()):
        raise InvalidRequestError(f"{media_type!r:.100} is not a media type, such as image/png.")
    return media_type


def describe_bytes(
    data: bytes, media_type: str, description: str | None, name: str | None
) -> Artifact:
    return describe(hashlib.sha256(data).hexdigest(), len(data), media_type, description, name)


def file_of(data: bytes, media_type: str | None, name: str | None) -> tuple[Artifact, bytes]:
    """For a file that a model has made."""
    media_type = media_type or file_types.by_signature(data) or BYTES
    return describe_bytes(data, media_type, None, name), data


def part_for(artifact: Artifact) -> Part:
    return Part(
        type="file", artifact_id=artifact.id, media_type=artifact.media_type, name=artifact.name
    )


def describe(
    hash: str, size: int, media_type: str, description: str | None, name: str | None
) -> Artifact:
    media_type = checked_media_type(media_type)
    description = description or f"{size} bytes of {media_type}. Nothing here says what they hold."
    return Artifact(
        id=codec.digest(hash, media_type, description, name)[:24],
        hash=hash,
        media_type=media_type,
        size=size,
        description=description,
        name=name,
    )


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"The artifact is over the limit of {limit} bytes.")


def attach(tx: Transaction, artifact: Artifact, content: bytes | Path) -> Artifact:
    check_size(artifact.size, tx.env.limits.artifact_bytes)
    row = artifact.id, artifact.hash, codec.pack(artifact, _why_unreadable(artifact, content))
    if tx.write("INSERT OR IGNORE INTO _ck_artifacts VALUES (?, ?, 0, ?)", *row):
        tx.emit(
            ArtifactChanged(run_id=tx.caller.run_id, artifact_id=artifact.id, artifact=artifact)
        )
    # Even for a known reference: adding the bytes again mends a file that was lost.
    tx.blobs.append((artifact.hash, content))
    return artifact


def _why_unreadable(artifact: Artifact, content: bytes | Path) -> dict[str, str] | None:
    """Any bytes may be stored. They are at hand only now, and a message may name them later."""
    if file_types.may_be_text(artifact.media_type):
        try:
            file = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
            with file:
                file_types.read_text(file, artifact.media_type)
        except OSError:
            pass  # The commit fails for a file that is lost, and says so.
        except file_types.UnreadableTextError as error:
            return {"unreadable": str(error)}
    return None


def check_is_readable(tx: Transaction, artifact_id: str) -> None:
    query = "SELECT json_extract(body, '$.unreadable') FROM _ck_artifacts WHERE id = ?"
    if why := tx.value(query, artifact_id):
        name = find(tx, artifact_id).name or artifact_id
        raise InvalidRequestError(f"The file {name!r} {why}", cause="unreadable_text")


def when_added(tx: Transaction) -> dict[str, int]:
    """The event that added each, or the newest that retention has dropped."""
    query = """SELECT json_extract(body, '$.artifact_id'), max(seq) FROM _ck_events WHERE seq > ?
        AND instr(body, '"artifact_changed"') AND json_extract(body, '$.type') = 'artifact_changed'
        GROUP BY 1"""
    known = dict.fromkeys(tx.values("SELECT id FROM _ck_artifacts"), tx.head.trimmed_seq)
    return known and known | dict(tx.db.execute(query, (tx.head.trimmed_seq,)))


def drop(tx: Transaction, artifact_id: str) -> bool:
    dropped = tx.write("DELETE FROM _ck_artifacts WHERE id = ?", artifact_id)
    # A file that Litestream once replicated has the bytes inside it too.
    tx.write("DELETE FROM _ck_artifact_copies WHERE hash NOT IN (SELECT hash FROM _ck_artifacts)")
    return bool(dropped)


def find(tx: Transaction, artifact_id: str) -> Artifact:
    artifact = tx.one(Artifact, "SELECT body FROM _ck_artifacts WHERE id = ?", artifact_id)
    if artifact is None:
        raise NotFoundError(f"The session {tx.head.id!r} has no artifact {artifact_id!r:.100}.")
    return artifact


def pin(tx: Transaction, artifact_id: str) -> Artifact:
    """A message refers to it from now on."""
    tx.write("UPDATE _ck_artifacts SET pinned = 1 WHERE id = ?", artifact_id)
    return find(tx, artifact_id)


def hashes(tx: Transaction) -> set[str]:
    return set(tx.values("SELECT hash FROM _ck_artifacts"))


def spill(tx: Transaction, tool: str, result: Any) -> tuple[Any, str | None]:
    """Turn a tool's result into an artifact if it is too large to keep inline."""
    limits, is_text = tx.env.limits, isinstance(result, str)
    if is_encoded := isinstance(result, EncodedResult):
        data = result.json
    else:
        data = result.encode() if is_text else codec.encode(result)
    if len(data) <= limits.inline_result_bytes or tool == READ_TOOL:
        return codec.decode(data) if is_encoded else result, None
    shown = min(_PREVIEW_CHARACTERS, limits.inline_result_bytes // 4)
    preview, kept = data[:shown].decode(errors="ignore"), data[: limits.artifact_bytes]
    lost = f" Only its first {len(kept)} bytes could be kept." if len(kept) < len(data) else ""
    description = (
        f"The result of {tool}: {len(data)} bytes of {'text' if is_text else 'JSON'}.{lost}"
        f" The preview is its first {shown} bytes, not a summary. {READ_TOOL} fetches the rest."
    )
    media_type = "text/plain; charset=utf-8" if is_text else "application/json"
    artifact = attach(tx, describe_bytes(kept, media_type, description, None), kept)
    return {"artifact": codec.copy(artifact), "preview": preview}, artifact.id
