"""What another framework keeps from turn to turn, such as a graph's checkpoints.

The store does not read the bodies. Each row has a place in the transcript, so that a rewind, a
fork and retention treat it as they treat the messages there.
"""

import enum
from collections.abc import Iterable

import msgspec

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec


class Kind(enum.IntEnum):
    # It matters only to the rows that need it, or that have its name.
    PART = 0
    # The newest of these in a space is where the framework goes on from.
    HEAD = 1
    # A head that later turns use too.
    LASTING_HEAD = 2


class Row(msgspec.Struct, frozen=True):
    """If `shared` is not 0, the value starts with that many bytes of the first row it `needs`."""

    number: int
    space: str
    name: str | None
    kind: int
    body: bytes
    needs: tuple[int, ...] = ()
    shared: int = 0
    # The row belongs to every transcript that has at least this many messages.
    position: int = 0


_COLUMNS = "number, space, name, kind, body, needs, shared, position"
_CHAIN = """WITH RECURSIVE chain(needs, shared, body) AS (
    SELECT needs, shared, body FROM _ck_saved WHERE number = ?
    UNION ALL SELECT base.needs, base.shared, base.body FROM chain
    JOIN _ck_saved AS base ON base.number = json_extract(chain.needs, '$[0]') WHERE chain.shared)
    SELECT shared, body FROM chain"""
_DROP_UNREACHABLE = f"""WITH RECURSIVE kept(number) AS (
    SELECT number FROM _ck_saved WHERE position > ?1
    UNION SELECT max(number) FROM _ck_saved
        WHERE position <= ?1 AND kind = {Kind.LASTING_HEAD} GROUP BY space
    UNION SELECT needed.value FROM kept JOIN _ck_saved USING (number), json_each(needs) AS needed)
    DELETE FROM _ck_saved WHERE number NOT IN kept AND (name IS NULL OR (space, name) NOT IN
        (SELECT space, name FROM _ck_saved WHERE number IN kept AND name NOT NULL))"""


def add(tx: Transaction, rows: Iterable[Row], position: int | None = None) -> None:
    tx.write_many(
        f"INSERT INTO _ck_saved ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (
                *(row.number, row.space, row.name, row.kind, row.body),
                codec.to_text(row.needs) if row.needs else None,
                row.shared,
                row.position if position is None else position,
            )
            for row in rows
        ],
    )


def next_number(tx: Transaction) -> int:
    return (tx.value("SELECT max(number) FROM _ck_saved") or 0) + 1


def newest(tx: Transaction, space: str, up_to: int | None = None) -> Row | None:
    """The newest head of a space, among those at or before the position `up_to`."""
    if not tx.value("SELECT 1 FROM _ck_saved WHERE space = ? AND name NOT NULL LIMIT 1", space):
        return None
    # The "+" keeps SQLite off the index: reading backwards finds the row at once.
    where = "+space = ?1 AND kind AND (?2 IS NULL OR position <= ?2) ORDER BY number DESC LIMIT 1"
    return next(iter(_select(tx, where, space, up_to)), None)


def named(tx: Transaction, space: str, name: str) -> list[Row]:
    return _select(tx, "space = ? AND name = ? ORDER BY number", space, name)


def named_up_to(tx: Transaction, space: str, name: str, limit: int) -> list[Row]:
    """About `limit` rows: all those of `name`, and of the names just before it."""
    first = "SELECT name FROM _ck_saved WHERE space = ?1 AND name <= ?2 ORDER BY name DESC LIMIT ?3"
    where = f"space = ?1 AND name BETWEEN (SELECT min(name) FROM ({first})) AND ?2 ORDER BY number"
    return _select(tx, where, space, name, limit)


def heads(tx: Transaction, prefix: str) -> list[Row]:
    """The heads of every space that starts with `prefix`, by name from last to first."""
    return _select(tx, "kind AND instr(space, ?) = 1 ORDER BY name DESC", prefix)


def pieces(tx: Transaction, number: int) -> list[tuple[int, bytes]]:
    """The `shared` and `body` of each row that makes up a value, oldest first."""
    return tx.db.execute(_CHAIN, (number,)).fetchall()[::-1]


def drop_spaces(tx: Transaction, prefix: str) -> None:
    tx.write("DELETE FROM _ck_saved WHERE instr(space, ?) = 1", prefix)


def end_turn(tx: Transaction, count: int | None = None) -> None:
    """Rows that waited for a next message belong to the last one, since there will be no other.

    `count` is how many messages there were when the turn ended, if that was earlier.
    """
    settled = "SELECT number FROM _ck_saved WHERE position <= ?1 ORDER BY number DESC LIMIT 1"
    update = f"UPDATE _ck_saved SET position = ?1 WHERE number > coalesce(({settled}), 0)"
    tx.write(update, tx.head.message_count if count is None else count)


def up_to(tx: Transaction, position: int, dropped: int) -> tuple[Row, ...]:
    """For a fork, whose positions start after the `dropped` messages."""
    return tuple(
        msgspec.structs.replace(row, position=max(0, row.position - dropped))
        for row in _select(tx, "position <= ?", position if position else -1)
    )


def drop_after(tx: Transaction, position: int) -> None:
    tx.write("DELETE FROM _ck_saved WHERE position > ?", position if position else -1)


def trim(tx: Transaction, first_position: int) -> None:
    """Keep what a rewind can still reach."""
    tx.write(_DROP_UNREACHABLE, first_position)


def _select(tx: Transaction, where: str, *parameters: object) -> list[Row]:
    found = tx.db.execute(f"SELECT {_COLUMNS} FROM _ck_saved WHERE {where}", parameters)
    return [
        Row(number, space, name, kind, body, tuple(codec.decode(needs or "[]")), shared, position)
        for number, space, name, kind, body, needs, shared, position in found
    ]
