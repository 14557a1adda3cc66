"""The lists that span sessions. Each commit keeps their rows current."""

from typing import Any

from cellkeep.actors.cluster.postgres.rows import Run, labels_of
from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.node.listing import PendingPage, Query, SessionPage
from cellkeep.store_sqlite.disk.index import LONGEST_BUDGET_SECONDS
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, PendingInfo
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX

_PASSES = """strpos(folded_id, $1) > 0 AND labels @> ARRAY(SELECT json_array_elements_text($2))
    AND ($3::text IS NULL OR status = $3 OR ($3 = 'failed' AND has_failed))
    AND ($4::text IS NULL OR agent = $4)"""
_SESSIONS = f"""SELECT entry, size FROM cellkeep_sessions
    WHERE {_PASSES} AND (updated_at, id) < ($6, $7) ORDER BY updated_at DESC, id DESC LIMIT $5"""
_PENDING = f"""SELECT body FROM cellkeep_pending AS call JOIN cellkeep_sessions USING (id)
    WHERE {_PASSES} AND (asked_at, call.id, seq) > ($6, $7, $8)
    ORDER BY asked_at, call.id, seq LIMIT $5"""
_IDLE = """SELECT id FROM cellkeep_sessions
    WHERE updated_at < $1 AND wake_at IS NULL AND status != 'paused'
    AND (strpos(id, $2) != 1 OR updated_at < $3)"""
_WAITING = """SELECT agent, id FROM cellkeep_sessions WHERE status IN ('active', 'paused')
    AND agent NOT IN (SELECT json_array_elements_text($1)) ORDER BY id"""


async def page(run: Run, query: Query) -> SessionPage | PendingPage:
    labels = codec.to_text(labels_of(query.labels))
    filters = query.search.lower(), labels, query.status, query.agent, query.limit + 1
    if query.of == "pending":
        rows = await run(_PENDING, *_as_text(*filters, *listing.pending_position(query)))
        return listing.page_of_calls(
            [codec.unpack(row[0], PendingInfo) for row in rows], query.limit
        )
    rows = await run(_SESSIONS, *_as_text(*filters, *listing.session_position(query)))
    infos = [listing.describe(codec.unpack(e, IndexEntry), int.from_bytes(n)) for e, n in rows]
    return listing.page_of_sessions(infos, query.limit)


def _as_text(*values: Any) -> list[Any]:
    """A NUL would end the text early. No id has it, nor the character that stands in for it."""
    return [each.replace("\0", "\1") if isinstance(each, str) else each for each in values]


async def idle_since(run: Run, time: float) -> list[str]:
    rows = await run(_IDLE, time, LEDGER_PREFIX, time - LONGEST_BUDGET_SECONDS)
    return [id.decode() for (id,) in rows]


async def waiting_for_others(run: Run, agents: list[str]) -> dict[str, list[str]]:
    waiting: dict[str, list[str]] = {}
    for agent, id in await run(_WAITING, codec.to_text(agents)):
        waiting.setdefault(agent.decode(), []).append(id.decode())
    return waiting
