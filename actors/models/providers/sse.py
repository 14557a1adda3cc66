"""Server-sent events, as the HTML standard defines them, down to each event's data.

httpx has a reader too. It does per line what this does per piece, and costs five times as much.
"""

from cellkeep.store_sqlite.values.errors import ModelError

_LARGEST_EVENT = 64 * 1024 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventData:
    def __init__(self) -> None:
        self._unended = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._is_first_line = True
        self._ended_in_return = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        if not piece:
            return []
        if self._ended_in_return:
            piece = piece.removeprefix(b"\n")
        self._ended_in_return = piece.endswith(b"\r")
        if (size := self._size + len(piece)) > _LARGEST_EVENT:
            raise ModelError("The model's server sent an event of over 64 MB.", cause="malformed")
        lines = piece.splitlines()
        rest = b"" if piece.endswith((b"\n", b"\r")) or not lines else lines.pop()
        if lines and (self._unended or self._is_first_line):
            lines[0] = bytes(self._unended + lines[0])
            if self._is_first_line:
                lines[0] = lines[0].removeprefix(_BYTE_ORDER_MARK)
            self._unended, self._is_first_line = bytearray(), False
        self._unended += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line:
                events += [b"\n".join(self._data)] if self._data else []
                self._data, size = [], len(rest)
        self._size = size
        return events
