"""A graph's checkpoints and pending writes, as rows of the session's file and back.

A checkpoint's row holds its small values, and names a row for each large one. So a value that has
not changed is not stored again, and one that has grown is stored as the difference.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import msgspec
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointMetadata, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START

from cellkeep.actors.frameworks.framework_run import unstorable
from cellkeep.actors.frameworks.history_rows import RowMaker, Version, version_from
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.rules.transcript.framework_history import Kind, Row
from cellkeep.store_sqlite.transaction import Transaction

_INLINE_BYTES = 200

Typed = tuple[str, bytes]


class Body(msgspec.Struct, array_like=True):
    """Each value is a type's name with either the bytes, or the number of their row."""

    parent_id: str | None
    checkpoint: Typed
    metadata: Typed
    values: dict[str, tuple[str, bytes | int]]


class Writes(msgspec.Struct, array_like=True):
    task_id: str
    task_path: str
    # An index, a channel, and a typed value.
    each: list[tuple[int, str, str, bytes]]


_BODY, _WRITES = msgspec.msgpack.Decoder(Body), msgspec.msgpack.Decoder(Writes)


@attrs.frozen
class Stored:
    """One checkpoint, with nothing of the user's decoded yet."""

    row: Row
    body: Body
    versions: dict[int, Version]
    write_rows: Sequence[Row] = ()

    def typed(self, channel: str) -> Typed:
        kind, value = self.body.values[channel]
        return kind, self.versions[value].data if isinstance(value, int) else value

    def version_of(self, channel: str) -> Version | None:
        return self.versions.get(_number_in(self.body.values, channel))

    def writes(
        self, serde: SerializerProtocol, channels: Collection[str] | None = None
    ) -> list[PendingWrite]:
        found: dict[tuple[str, int], tuple[str, str, Typed]] = {}
        for writes in (_WRITES.decode(row.body) for row in self.write_rows):
            for index, channel, kind, data in writes.each:
                # A task's result stands, but its errors, interrupts and answers are replaced.
                if index < 0 or (writes.task_id, index) not in found:
                    found[writes.task_id, index] = writes.task_path, channel, (kind, data)
        ordered = sorted(found.items(), key=lambda item: (item[1][0], item[0]))
        return [
            (task_id, channel, serde.loads_typed(typed))
            for (task_id, _), (_, channel, typed) in ordered
            if channels is None or channel in channels
        ]


def read(tx: Transaction, space: str, id: str | None, known: Stored | None = None) -> Stored | None:
    """The checkpoint `id`, or else the newest. If that is `known`, its values are not read."""
    if id is None:
        id = newest.name if (newest := framework_history.newest(tx, space)) else ""
    is_known = known is not None and known.row.name == id
    stored = _stored(tx, framework_history.named(tx, space, id or ""), () if is_known else None)
    return (
        attrs.evolve(stored, versions=known.versions) if stored and known and is_known else stored
    )


def newest_with_its_input(tx: Transaction, stored: Stored | None) -> Stored | None:
    """A checkpoint that has only been given its input loses that if it is given more."""
    while stored is not None and START in stored.body.values:
        stored = _stored(
            tx, framework_history.named(tx, stored.row.space, stored.body.parent_id or ""), ()
        )
    return stored


@attrs.frozen
class ReadAhead:
    """What a graph asks for as it starts."""

    newest: Stored | None
    lineage: list[Stored] | None


def read_ahead(
    tx: Transaction, space: str, delta_channels: Collection[str], known: Stored | None
) -> ReadAhead:
    if (newest := read(tx, space, None, known)) is None:
        return ReadAhead(None, None)
    lacking = [channel for channel in delta_channels if channel not in newest.body.values]
    return ReadAhead(
        newest, read_lineage(tx, space, newest.row.name or "", lacking) if lacking else None
    )


def read_lineage(tx: Transaction, space: str, id: str, channels: Sequence[str]) -> list[Stored]:
    """The ancestors of `id`, nearest first, until each of `channels` has had a value."""
    lineage: list[Stored] = []
    rows: dict[str | None, list[Row]] = {}
    wanted = set(channels)
    next_id: str | None = id
    while next_id is not None and wanted:
        if next_id not in rows:
            rows = {}
            for row in framework_history.named_up_to(tx, space, next_id, 500):
                rows.setdefault(row.name, []).append(row)
        if (stored := _stored(tx, rows.get(next_id, []), () if next_id == id else wanted)) is None:
            break
        if next_id != id:
            lineage.append(stored)
            wanted -= stored.body.values.keys()
        next_id = stored.body.parent_id
    return lineage


def _stored(tx: Transaction, rows: list[Row], channels: Collection[str] | None) -> Stored | None:
    head = next((row for row in reversed(rows) if row.kind != Kind.PART), None)
    if head is None:
        return None
    body = _BODY.decode(head.body)
    versions = {
        value: version_from(value, framework_history.pieces(tx, value))
        for channel, (_, value) in body.values.items()
        if isinstance(value, int) and (channels is None or channel in channels)
    }
    return Stored(head, body, versions, [row for row in rows if row.kind == Kind.PART])


@attrs.frozen
class Encoder:
    row_maker: RowMaker
    serde: SerializerProtocol
    space: str
    # Each `DeltaChannel`'s last snapshot, which the checkpoints since then do not hold.
    snapshots: Mapping[str, Version] = attrs.Factory(dict)

    def checkpoint(
        self,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: Collection[str],
        parent_id: str | None,
        before: Stored | None,
        kind: Kind,
    ) -> tuple[list[Row], Stored]:
        """`before` is the last checkpoint of this space that the run has seen."""
        rows: list[Row] = []
        values: dict[str, tuple[str, bytes | int]] = {}
        versions: dict[int, Version] = {}
        earlier = before.body.values if before else {}
        is_parent = before is not None and before.row.name == parent_id
        for channel, value in checkpoint["channel_values"].items():
            base = before.version_of(channel) if before else None
            if is_parent and channel in earlier and channel not in changed:
                values[channel] = earlier[channel]
            elif len((typed := self._typed(channel, value))[1]) <= _INLINE_BYTES:
                values[channel], base = typed, None
            else:
                base = base or self.snapshots.get(channel)
                row, base = self.row_maker.value(self.space, None, typed[1], base)
                rows.append(row)
                values[channel] = typed[0], row.number
            if base is not None:
                versions[base.number] = base
        needs = list(versions)
        if before is not None and is_parent and metadata.get("counters_since_delta_snapshot"):
            needs.append(before.row.number)  # A `DeltaChannel` is rebuilt from its ancestors.
        rest = {
            name: value
            for name, value in checkpoint.items()
            if name not in ("channel_values", "id")
        }
        body = Body(
            parent_id, self.serde.dumps_typed(rest), self.serde.dumps_typed(metadata), values
        )
        data = msgspec.msgpack.encode(body)
        rows.append(self.row_maker.row(self.space, checkpoint["id"], kind, data, tuple(needs)))
        return rows, Stored(rows[-1], body, versions)

    def writes(
        self, checkpoint_id: str, writes: Iterable[tuple[str, Any]], task_id: str, task_path: str
    ) -> Row:
        each = [
            (WRITES_IDX_MAP.get(channel, index), channel, *self._typed(channel, value))
            for index, (channel, value) in enumerate(writes)
        ]
        data = msgspec.msgpack.encode(Writes(task_id, task_path, each))
        return self.row_maker.row(self.space, checkpoint_id, Kind.PART, data)

    def _typed(self, channel: str, value: Any) -> Typed:
        try:
            return self.serde.dumps_typed(value)
        except (TypeError, ValueError) as error:
            advice = "Keep data in the state, and pass clients and connections in the context."
            raise unstorable(f"The graph's {channel!r}", error, advice) from error


def _number_in(values: Mapping[str, tuple[str, bytes | int]], channel: str) -> int:
    _, value = values.get(channel, ("", b""))
    return value if isinstance(value, int) else 0
