"""Deleting sessions that have grown old."""

import functools

import trio

from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.observer import Observer
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules import deletion
from cellkeep.store_sqlite.values.errors import CellkeepError

_PERIOD_SECONDS = 3600


async def delete_old_sessions(kernel: Kernel, observer: Observer, days: float) -> None:
    """The index proposes, and each session decides. For a damaged file, the index decides."""
    age, platform = days * 86400, kernel.platform
    rule = functools.partial(deletion.delete, idle_for=age)
    while True:
        try:
            old = await kernel.storage.idle_since(platform.now() - age)
        except CellkeepError as error:
            old = []
            observer.pruning_failed(error)
        for session_id in old:
            if kernel.router is not None and not kernel.router.owns(session_id):
                continue
            try:
                if (await kernel.ask(session_id, rule, Lane.DELETE)).deleted:
                    observer.pruned(session_id)
            except CellkeepError as error:
                observer.pruning_failed(error)
        await trio.sleep(min(age, _PERIOD_SECONDS))
