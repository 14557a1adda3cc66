"""The `Store`. A node has one connection for its lease, one for each lane, and a few to read."""

import contextlib
import struct
from collections.abc import AsyncIterator, Collection, Sequence

import msgspec
from msgspec.structs import replace

from cellkeep.actors.cluster.postgres import bulk, lists, rows, schema
from cellkeep.actors.cluster.postgres.connection import Connection, Pool, without_password
from cellkeep.actors.cluster.store import LANES, Change, Roll, Stored, Written
from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.actors.runtime.ownership.members import ExpelledError, Member
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import NotFoundError, StorageError

_READERS = 3
# A connection that is silent for longer is replaced, in time to keep the lease.
_SECONDS_TO_RENEW, _SECONDS_TO_WRITE = 2, 3
_NO_SUCH_MEMBER = "23503"
_ROLL = """SELECT record, term, array_to_json(slots)::text,
    extract(epoch FROM expires_at - clock_timestamp())::float8,
    (SELECT count(*) FROM cellkeep_imports) FROM cellkeep_members ORDER BY term"""
_UPLOAD = """INSERT INTO cellkeep_artifacts AS known VALUES ($2, $3, $4, $5, $1)
    ON CONFLICT (id, hash, part) DO UPDATE SET uploader = $1 WHERE known.uploader IS NOT NULL"""
_WAKING = "SELECT id, wake_at FROM cellkeep_sessions WHERE slot = ANY($1) AND wake_at IS NOT NULL"
_WRITTEN = msgspec.json.Decoder(Written)


class PostgresStore:
    lease_seconds = schema.LEASE_SECONDS

    def __init__(self, url: str) -> None:
        self._url = url = url.strip()
        self.label = without_password(url)
        self._lease, self._readers = Connection(url), Pool(url, _READERS)
        self._lanes = [Connection(url) for _ in range(LANES)]
        self._own_address = ""

    async def open(self, *, may_create: bool) -> None:
        run, known = self._lease.run, 0
        try:
            ((is_there, encoding),) = await run(
                "SELECT to_regclass('cellkeep_cluster'), current_setting('server_encoding')"
            )
            if encoding not in (b"UTF8", b"SQL_ASCII"):
                raise StorageError(f"Its encoding is {encoding.decode()}, and must be UTF8.")
            if is_there:
                known = int.from_bytes((await run("SELECT version FROM cellkeep_cluster"))[0][0])
            elif not may_create:
                raise NotFoundError(f"The database ({self.label}) has no cluster.")
            if known > len(schema.MIGRATIONS):
                raise StorageError("A newer cellkeep has used it. Upgrade cellkeep.")
            for version in range(known, len(schema.MIGRATIONS)):
                await run(schema.migration_to(version + 1))
        except StorageError as error:
            why = error.details.get("why", error.message)
            message = f"Cannot use the cluster's database ({self.label}). {why}"
            raise StorageError(message, cause=error.cause, retryable=error.retryable) from None
        self._own_address = self._lease.own_address()

    def close(self) -> None:
        for connection in (self._lease, *self._lanes):
            connection.close()
        self._readers.close()

    def own_address(self) -> str:
        return self._own_address

    async def update(self, me: Member | None, *, joins: bool, may_expel: bool) -> Roll:
        run, roll = self._lease.run, Roll([], {}, 0)
        if me is not None:
            told = me.id, _array(me.slots), codec.to_text(replace(me, slots=frozenset()))
            update = "SELECT cellkeep_update($1, $2, $3, $4, $5)"
            if await run(update, *told, joins, may_expel, seconds=_SECONDS_TO_RENEW) != [[b"\1"]]:
                raise ExpelledError
        for record, term, slots, left, imports in await run(_ROLL, seconds=_SECONDS_TO_RENEW):
            member = codec.unpack(record, Member)
            held = frozenset(codec.decode(slots))
            roll.members.append(replace(member, term=int.from_bytes(term), slots=held))
            roll.seconds_left[member.id], roll.imports = _float(left), int.from_bytes(imports)
        if me is not None and me.id not in roll.seconds_left:
            raise ExpelledError
        return roll

    async def leave(self, member_id: str) -> None:
        await self._readers.run("DELETE FROM cellkeep_members WHERE id = $1", member_id)

    async def write(
        self, member_id: str, lane: int, number: int, changes: Sequence[Change]
    ) -> Written:
        given = member_id, lane, number, *rows.as_parameters(changes)
        write = "SELECT cellkeep_write($1, $2, $3, $4, $5)"
        ((answer,),) = await self._lanes[lane].run(write, *given, seconds=_SECONDS_TO_WRITE)
        if answer is None:
            raise ExpelledError
        return _WRITTEN.decode(answer)

    async def upload(
        self, member_id: str, session_id: str, hash: str, part: int, data: bytes
    ) -> None:
        try:
            await self._readers.run(_UPLOAD, member_id, session_id, hash, part, data, seconds=5)
        except StorageError as error:
            if error.details.get("state") == _NO_SUCH_MEMBER:
                raise ExpelledError from None
            raise

    async def load(self, session_id: str) -> Stored:
        return await rows.load(self._readers.run, session_id)

    async def artifact_part(self, session_id: str, hash: str, part: int) -> bytes | None:
        return await rows.artifact_part(self._readers.run, session_id, hash, part)

    async def waking(self, slots: Collection[int]) -> dict[str, float]:
        # Between two renewals, so it must not wait behind other reads.
        found = await self._lease.run(_WAKING, _array(slots), seconds=_SECONDS_TO_WRITE)
        return {id.decode(): _float(due) for id, due in found}

    async def listing(self, query: Query) -> Found:
        return await lists.page(self._readers.run, query)

    async def idle_since(self, time: float) -> list[str]:
        return await lists.idle_since(self._readers.run, time)

    async def waiting_for_others(self, agents: list[str]) -> dict[str, list[str]]:
        return await lists.waiting_for_others(self._readers.run, agents)

    async def has_imported(self, token: str) -> bool:
        return bool(await self._readers.run("SELECT FROM cellkeep_imports WHERE token = $1", token))

    @contextlib.asynccontextmanager
    async def importing(self, token: str) -> AsyncIterator[bulk.Importer]:
        async with bulk.transaction(self._url) as connection:
            await connection.run("SET LOCAL synchronous_commit = on")
            await connection.run("INSERT INTO cellkeep_imports VALUES ($1)", token)
            yield bulk.Importer(connection)

    @contextlib.asynccontextmanager
    async def snapshot(self) -> AsyncIterator[bulk.Snapshot]:
        async with bulk.transaction(self._url, "ISOLATION LEVEL REPEATABLE READ") as connection:
            yield bulk.Snapshot(connection)


def _array(numbers: Collection[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _float(value: bytes) -> float:
    return float(struct.unpack("!d", value)[0])
