"""Making the rows that hold a framework's own history.

A history mostly grows at its end, so a new version stores only what differs from the one before.
"""

import itertools

import attrs

from cellkeep.store_sqlite.rules.transcript.framework_history import Kind, Row

# A value in MessagePack starts with its lengths. That part is stored last, or nothing would match.
_HEADER = 16


@attrs.frozen
class Version:
    """A stored value. Reading it means reading `cost` bytes."""

    number: int
    data: bytes
    cost: int


def version_from(number: int, pieces: list[tuple[int, bytes]]) -> Version:
    turned = bytearray()
    for shared, body in pieces:
        turned[shared:] = body
    data = bytes(turned[-_HEADER:] + turned[:-_HEADER])
    return Version(number, data, sum(len(body) for _, body in pieces))


class RowMaker:
    """It numbers rows itself, since only the live run writes them."""

    def __init__(self, next_number: int) -> None:
        self._numbers = itertools.count(next_number)

    def row(
        self, space: str, name: str, kind: Kind, body: bytes, needs: tuple[int, ...] = ()
    ) -> Row:
        return Row(next(self._numbers), space, name, kind, body, needs)

    def value(
        self, space: str, name: str | None, data: bytes, before: Version | None
    ) -> tuple[Row, Version]:
        """A row with a `name` is a lasting head, and one without is a part."""
        number, kind = next(self._numbers), Kind.PART if name is None else Kind.LASTING_HEAD
        if before is not None:
            shared = _shared_after_the_header(data, before.data)
            cost = before.cost + len(data) - shared
            if shared > len(data) // 4 and cost < 2 * len(data):
                row = Row(
                    number, space, name, kind, _turned(data, shared), (before.number,), shared
                )
                return row, Version(number, data, cost)
        return Row(number, space, name, kind, _turned(data, 0)), Version(number, data, len(data))


def _turned(data: bytes, start: int) -> bytes:
    return data[_HEADER + start :] + data[:_HEADER]


def _shared_after_the_header(one: bytes, other: bytes) -> int:
    """A search by halves, which copies nothing."""
    view, same, block = memoryview(other), _HEADER, len(other) - _HEADER
    while block > 0:
        if same + block <= len(other) and one.startswith(view[same : same + block], same):
            same += block
        else:
            block //= 2
    return same - _HEADER
