"""The lists that span sessions. Each commit keeps their rows current."""

from typing import Any

from cellkeep.actors.cluster.postgres.rows import Run, labels_of
from cellkeep.actors.runtime.node import listing
from cellkeep.actors.runtime.node.listing import Found, Query
from cellkeep.store_sqlite.disk.index import LONGEST_BUDGET_SECONDS
from cellkeep.store_sqlite.disk.index_entries import IndexEntry, PendingInfo
from cellkeep.store_sqlite.disk.usage_sums import SUMS, Grain, UsageSums
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.session_ids import LEDGER_PREFIX

_SECONDS_TO_SUM = 30
_PASSES = """strpos(folded_id, $1) > 0 AND labels @> ARRAY(SELECT json_array_elements_text($2))
    AND ($3::text IS NULL OR status = $3 OR ($3 = 'failed' AND has_failed))
    AND ($4::text IS NULL OR agent = $4)"""
_SESSIONS = f"""SELECT entry, size FROM cellkeep_sessions
    WHERE {_PASSES} AND (updated_at, id) < ($6, $7) ORDER BY updated_at DESC, id DESC LIMIT $5"""
_PENDING = f"""SELECT body FROM cellkeep_pending AS call JOIN cellkeep_sessions USING (id)
    WHERE {_PASSES} AND (asked_at, call.id, seq) > ($6, $7, $8)
    ORDER BY asked_at, call.id, seq LIMIT $5"""
_COUNT = f"SELECT count(*) FROM cellkeep_pending JOIN cellkeep_sessions USING (id) WHERE {_PASSES}"
_FAILURES = f"""SELECT body FROM cellkeep_failures JOIN cellkeep_sessions USING (id)
    WHERE {_PASSES} AND failed_at >= $5"""
_USAGE = f"""SELECT json_build_array(who, span, what, {SUMS})::text FROM (
        SELECT *, CASE WHEN $1 = 1 THEN id ELSE '' END AS who, hour / $2 * $2 AS span
        FROM cellkeep_usage WHERE hour >= $3) AS spent GROUP BY who, span, what"""
_OWNERS = """SELECT id, label, parent FROM cellkeep_sessions
    LEFT JOIN unnest(labels) AS label ON starts_with(label, $1)
    WHERE label IS NOT NULL OR parent IS NOT NULL"""
_IDLE = """SELECT id FROM cellkeep_sessions
    WHERE updated_at < $1 AND wake_at IS NULL AND status != 'paused'
    AND (strpos(id, $2) != 1 OR updated_at < $3)"""
_WAITING = """SELECT agent, id FROM cellkeep_sessions WHERE status IN ('active', 'paused')
    AND agent NOT IN (SELECT json_array_elements_text($1)) ORDER BY id"""


async def page(run: Run, query: Query) -> Found:
    if query.of == "usage":
        return await _usage(run, query.grain)
    labels = codec.to_text(labels_of(query.labels))
    filters = _as_text(query.search.lower(), labels, query.status, query.agent)
    if query.of == "failures":
        rows = await run(_FAILURES, *filters, query.since, seconds=_SECONDS_TO_SUM)
        return [codec.unpack(body, FailureInfo) for (body,) in rows]
    if query.of == "pending":
        after = _as_text(*listing.pending_position(query))
        rows = await run(_PENDING, *filters, query.limit + 1, *after)
        ((count,),) = await run(_COUNT, *filters)
        calls = [codec.unpack(body, PendingInfo) for (body,) in rows]
        return listing.page_of_calls(calls, query.limit, int.from_bytes(count))
    before = _as_text(*listing.session_position(query))
    rows = await run(_SESSIONS, *filters, query.limit + 1, *before)
    infos = [listing.describe(codec.unpack(e, IndexEntry), int.from_bytes(n)) for e, n in rows]
    return listing.page_of_sessions(infos, query.limit)


async def _usage(run: Run, grain: Grain) -> UsageSums:
    given = int(grain.label is not None), grain.hours, grain.first
    rows = await run(_USAGE, *given, seconds=_SECONDS_TO_SUM)
    sums = UsageSums([codec.decode(row) for (row,) in rows])
    if grain.label is not None:
        start = labels_of({grain.label: ""})[0].removesuffix('""]')
        for id, label, parent in await run(_OWNERS, start, seconds=_SECONDS_TO_SUM):
            sums.owners[id.decode()] = label and codec.decode(label)[1], parent and parent.decode()
    return sums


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
