"""The lists that span sessions: what is stored, with what each process knows of its awake ones."""

from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from cellkeep.actors.reports import failures, usage
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.listing import Query, SessionPage
from cellkeep.actors.runtime.ownership.forwarding import of_any_member
from cellkeep.store_sqlite.disk.index_entries import Summary
from cellkeep.store_sqlite.disk.usage_sums import UsageSums


class _Live(msgspec.Struct):
    # An awake session's entry in the index is as old as its wake.
    summaries: dict[str, Summary]
    awake: set[str]
    subscribers: dict[str, int]


async def live_sessions(host: Host, _: str, of: str) -> _Live:
    views = [actor.view for actor in host.pool.newest.values()]
    if of != "usage":
        views = [replace(view, usage=()) for view in views]
    return _Live(
        {view.head.id: Summary.of(view) for view in views if view.head.epoch is not None},
        set(host.pool.awake),
        {id: count for id, stream in list(host.streams.items()) if (count := len(stream.readers))},
    )


_LIVE = of_any_member(live_sessions)


async def answer(host: Host, query: Query) -> Any:
    router = host.router
    others = await router.ask_all(_LIVE.name, [query.of], _LIVE.result.decode) if router else {}
    live = await live_sessions(host, "", query.of)
    for other in others.values():
        for id, summary in other.summaries.items():
            known = live.summaries.get(id, summary)
            live.summaries[id] = max(summary, known, key=lambda each: each.entry.updated_at)
        live.awake |= other.awake
        live.subscribers |= other.subscribers
    page = await host.storage.listing(query, live.summaries)
    if isinstance(page, list):
        return await host.platform.in_storage_thread(failures.page, page, query)
    if isinstance(page, UsageSums):
        return await host.platform.in_storage_thread(usage.report, page, query)
    if not isinstance(page, SessionPage):
        return page
    infos = [
        attrs.evolve(
            each, awake=each.id in live.awake, subscribers=live.subscribers.get(each.id, 0)
        )
        for each in page.sessions
    ]
    return SessionPage(tuple(infos), page.next)
