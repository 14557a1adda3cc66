"""A connection to Postgres on trio, through libpq. It runs one statement at a time."""

import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator
from typing import Any

import trio

from cellkeep.actors import extras
from cellkeep.actors.cluster.store import UnreachableError
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import InvalidRequestError, StorageError

Rows = list[list[Any]]
Parameter = bytes | str | float | None

_SECONDS_TO_CONNECT = 3
# A large statement gets longer, as if its bytes moved no faster than this.
_BYTES_A_SECOND = 1024 * 1024
# The classes of SQLSTATE that are about the connection or the server, and a write to a standby.
_OUTAGES = (b"08", b"40", b"57", b"25006", b"53300")


def without_password(url: str) -> str:
    psycopg = extras.require("psycopg", "postgres")
    try:
        settings = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:  # Its words may quote the password.
        settings = {}
    # Such an address was split at a character of its password.
    place = "".join(str(settings.get(name, "")) for name in ("host", "dbname"))
    if not settings or "@" in place or str(settings.get("port", "")).strip("0123456789,"):
        raise InvalidRequestError(
            "The cluster's address is not one like postgresql://user:password@host/database."
            " In a password, write / as %2F, @ as %40 and % as %25."
        )
    public = {name: text for name, text in settings.items() if not name.endswith("password")}
    return str(psycopg.conninfo.make_conninfo(**public))


class Connection:
    """It connects when it is first used, and again after a failure or a cancellation."""

    def __init__(self, url: str) -> None:
        self._url, self._psycopg = url, extras.require("psycopg", "postgres")
        self._connection: Any = None
        self._descriptor = -1

    def fileno(self) -> int:
        return self._descriptor

    def own_address(self) -> str:
        with socket.socket(fileno=os.dup(self._descriptor)) as copy:
            return "127.0.0.1" if copy.family == socket.AF_UNIX else str(copy.getsockname()[0])

    async def run(self, statement: str, *parameters: Parameter, seconds: float = 30) -> Rows:
        """Every value comes as bytes, in Postgres's binary form. `seconds` bounds any silence."""
        try:
            if self._connection is None:
                await self._connect()
            result = await self._exchange(statement, parameters, seconds)
        except BaseException as error:
            self.close()
            if isinstance(error, self._psycopg.Error | trio.TooSlowError | OSError):
                raise _unreachable(str(error) or "It did not answer in time.") from None
            raise
        if result.status == self._psycopg.pq.ExecStatus.FATAL_ERROR:
            raise self._failure(result)
        columns = range(result.nfields)
        return [[result.get_value(row, at) for at in columns] for row in range(result.ntuples)]

    async def _connect(self) -> None:
        connect = functools.partial(
            self._psycopg.connect,
            self._url,
            autocommit=True,
            connect_timeout=_SECONDS_TO_CONNECT,
            client_encoding="utf8",
            fallback_application_name="cellkeep",
        )
        self._connection = await trio.to_thread.run_sync(connect, abandon_on_cancel=True)
        self._connection.pgconn.nonblocking = 1
        self._descriptor = self._connection.pgconn.socket
        keep_from_children(self)

    async def _exchange(self, text: str, parameters: tuple[Parameter, ...], seconds: float) -> Any:
        pq, descriptor = self._connection.pgconn, self._descriptor
        values = [p if p is None or isinstance(p, bytes) else str(p).encode() for p in parameters]
        formats = [isinstance(each, bytes) for each in parameters]
        seconds += sum(len(value or b"") for value in values) / _BYTES_A_SECOND
        pq.send_query_params(text.encode(), values, None, formats, 1)
        last = None
        with trio.fail_after(seconds) as patience:
            while pq.flush():
                await trio.lowlevel.wait_writable(descriptor)
            while True:
                while pq.is_busy():
                    await trio.lowlevel.wait_readable(descriptor)
                    pq.consume_input()
                    patience.relative_deadline = seconds
                if (result := pq.get_result()) is None:
                    return last
                last = result

    def _failure(self, result: Any) -> StorageError:
        field = self._psycopg.pq.DiagnosticField
        state = result.error_field(field.SQLSTATE) or b"08"
        why = (result.error_field(field.MESSAGE_PRIMARY) or b"").decode(errors="replace")
        if state.startswith(_OUTAGES):
            self.close()
            return _unreachable(why)
        message = "The cluster's database has refused. The server's log says why."
        return StorageError(message, cause="cluster_refused", why=why, state=state.decode())

    def close(self) -> None:
        connection, self._connection, self._descriptor = self._connection, None, -1
        if connection is not None:
            connection.close()


def _unreachable(why: str) -> UnreachableError:
    """Callers are not told `why`, which names hosts and users."""
    message = "This node cannot reach the cluster's database. Try again shortly."
    why = " ".join(why.split())
    return UnreachableError(message, cause="cluster_unreachable", retryable=True, why=why)


class Pool:
    def __init__(self, url: str, size: int) -> None:
        self._all = [Connection(url) for _ in range(size)]
        self._free, self._turns = self._all[:], trio.Semaphore(size)

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        async with self._turns:
            try:
                yield (connection := self._free.pop())
            finally:
                self._free.append(connection)

    async def run(self, statement: str, *parameters: Parameter, seconds: float = 30) -> Rows:
        async with self.connection() as connection:
            return await connection.run(statement, *parameters, seconds=seconds)

    def close(self) -> None:
        for connection in self._all:
            connection.close()
