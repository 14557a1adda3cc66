"""Reading a data folder from asyncio, whether or not a server has it.

Each read opens a file read-only for one short transaction, so it takes no lock that a server
waits for and never holds a log back.
"""

import asyncio
import contextlib
import functools
import math
import os
from collections.abc import AsyncIterator
from pathlib import Path

import aiosqlite

from cellkeep.store_sqlite.disk import census, connections, durable, index, marks, schema
from cellkeep.store_sqlite.disk.connections import LOAD_HEAD
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index_entries import Filters, IndexEntry, entry_from
from cellkeep.store_sqlite.disk.session_file import AT_ONCE, View
from cellkeep.store_sqlite.rules.reads import EVENTS_AFTER
from cellkeep.store_sqlite.rules.transcript.message_log import MESSAGES_BETWEEN
from cellkeep.store_sqlite.transaction import EventReader, load_event
from cellkeep.store_sqlite.values.cursors import parse_cursor
from cellkeep.store_sqlite.values.errors import NotFoundError, StorageError
from cellkeep.store_sqlite.values.events import MessageAdded, NumberedEvent, with_its_state
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.session_ids import check_session_id
from cellkeep.store_sqlite.values.state import states
from cellkeep.store_sqlite.values.stored import Head

_PAGE = 500
_POLL_SECONDS = 0.1


class Archive:
    """A read-only view of a data folder. `open_archive` makes one."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    async def sessions(self, search: str = "") -> list[IndexEntry]:
        """The sessions whose id contains `search`, the most recently written first."""
        filters, marked = Filters(search=search), await asyncio.to_thread(marks.read, self._folder)
        async with _reading(self._folder.index_path) as db:
            found = await db.execute_fetchall(*index.page_query((math.inf, ""), filters, -1))
        listed = {row.id: row for row in map(entry_from, found)}
        listed |= {id: IndexEntry.of(View(Head(id)), AT_ONCE) for id in marked}
        rows = []
        for row in filter(filters.admit, listed.values()):
            with contextlib.suppress(NotFoundError, StorageError):
                if row.wake_at == AT_ONCE:  # It is awake, so its row is out of date.
                    async with self._session(row.id) as (_, head):
                        row = IndexEntry.of(View(head), None)
                rows.append(row)
        return sorted(rows, key=lambda row: row.updated_at, reverse=True)

    async def messages(self, session_id: str) -> list[Message]:
        """A session's transcript."""
        return (await self._transcript(session_id))[0]

    async def follow_messages(self, session_id: str) -> AsyncIterator[Message]:
        """The transcript, and then each new message without end."""
        messages, cursor = await self._transcript(session_id)
        for message in messages:
            yield message
        async for event in self.events(session_id, cursor, follow=True):
            if isinstance(event, MessageAdded):
                yield event.message

    async def events(
        self, session_id: str, after: str | int | None = None, *, follow: bool = False
    ) -> AsyncIterator[NumberedEvent]:
        """The stored events after a cursor. With `follow`, it then waits for more."""
        epoch, seq = parse_cursor(after)
        while True:
            async with self._session(session_id) as (db, head):
                if epoch not in (None, head.epoch) or seq > head.seq or 0 < seq < head.trimmed_seq:
                    raise NotFoundError(f"The session {session_id!r} no longer has that cursor.")
                epoch, seq = head.epoch, max(seq, head.trimmed_seq)
                page, reader = [], EventReader()
                for (body,) in await db.execute_fetchall(EVENTS_AFTER, (seq, _PAGE)):
                    base = reader.needs(body)
                    chain = await db.execute_fetchall(states.CHAIN, (base,)) if base else ()
                    page.append(reader.load(body, [each for (each,) in chain]))
            while page:
                seq += 1
                yield with_its_state(page.pop(0))
            if seq >= head.seq:
                if not follow:
                    return
                await asyncio.sleep(_POLL_SECONDS)

    async def _transcript(self, session_id: str) -> tuple[list[Message], str]:
        async with self._session(session_id) as (db, head):
            rows = await db.execute_fetchall(MESSAGES_BETWEEN, (0, head.message_count))
        return [load_event(body).message for (body,) in rows], f"{head.epoch}:{head.seq}"

    @contextlib.asynccontextmanager
    async def _session(self, session_id: str) -> AsyncIterator[tuple[aiosqlite.Connection, Head]]:
        path = self._folder.session_path(check_session_id(session_id))
        if not path.exists():
            if await asyncio.to_thread(census.is_lost, self._folder, session_id):
                raise StorageError(census.loss_of(session_id), cause="damaged")
            raise NotFoundError(f"There is no session {session_id!r}.")
        async with _reading(path) as db:
            ((application_id, version),) = await db.execute_fetchall(schema.READ_MARKS)
            schema.check_format(application_id, version, str(path))
            for statement in schema.as_current_format(version):
                await db.execute(statement)
            if (row := next(iter(await db.execute_fetchall(LOAD_HEAD)), None)) is None:
                raise NotFoundError(f"There is no session {session_id!r}.")
            yield db, Head(*row)


@contextlib.asynccontextmanager
async def _reading(path: Path) -> AsyncIterator[aiosqlite.Connection]:
    connect = functools.partial(connections.connect, path, read_only=True)
    with durable.storage_errors(path):
        async with aiosqlite.Connection(connect, iter_chunk_size=_PAGE) as db:
            await db.execute("BEGIN")
            yield db


@contextlib.asynccontextmanager
async def open_archive(path: str | os.PathLike[str]) -> AsyncIterator[Archive]:
    """Read the data folder at `path` without taking it."""
    folder = Folder.at(path)
    folder.require()
    yield Archive(folder)
