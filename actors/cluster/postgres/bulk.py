"""Whole folders in and out, each in one transaction on a connection of its own."""

import contextlib
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from cellkeep.actors.cluster import artifact_parts
from cellkeep.actors.cluster.postgres import rows
from cellkeep.actors.cluster.postgres.connection import Connection
from cellkeep.actors.cluster.store import Change, Stored
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.values.errors import InvalidRequestError

_ADD_PART = """INSERT INTO cellkeep_artifacts VALUES ($1, $2, $3, $4)
    ON CONFLICT (id, hash, part) DO UPDATE SET uploader = NULL"""


@contextlib.asynccontextmanager
async def transaction(url: str, kind: str = "") -> AsyncIterator[Connection]:
    """Any failure ends it, since the connection would go on outside it."""
    with contextlib.closing(Connection(url)) as connection:
        await connection.run(f"BEGIN {kind}")
        yield connection
        await connection.run("COMMIT", seconds=600)


class Importer:
    def __init__(self, connection: Connection) -> None:
        self._run, self._platform = connection.run, Platform()

    async def add(self, change: Change, artifacts: Collection[Path]) -> None:
        apply = "SELECT FROM unnest(cellkeep_apply($1, $2))"
        if await self._run(apply, *rows.as_parameters([change])):
            raise InvalidRequestError(
                f"The cluster already has a session {change.id!r}, so nothing was brought in from"
                " the data folder. Delete one of the two, or give this node an empty folder.",
                cause="session_exists",
            )
        for path in artifacts:
            async for part, data in artifact_parts.read(path, self._platform):
                await self._run(_ADD_PART, change.id, path.name, part, data)

    async def add_used_ids(self, key: str, used: bytes) -> None:
        await self._run("INSERT INTO cellkeep_used_ids VALUES ($1, $2)", key, used)


class Snapshot:
    def __init__(self, connection: Connection) -> None:
        self._run = connection.run

    async def ids(self) -> list[str]:
        return [id.decode() for (id,) in await self._run("SELECT id FROM cellkeep_sessions")]

    async def load(self, session_id: str) -> Stored:
        return await rows.load(self._run, session_id)

    async def artifact_part(self, session_id: str, hash: str, part: int) -> bytes | None:
        return await rows.artifact_part(self._run, session_id, hash, part)

    async def used_ids(self) -> AsyncIterator[tuple[str, bytes]]:
        for key, body in await self._run("SELECT key, body FROM cellkeep_used_ids"):
            yield key.decode(), body
