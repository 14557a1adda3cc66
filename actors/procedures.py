"""Operations that take more than one transaction."""

import attrs

from cellkeep.actors.operation import Call
from cellkeep.store_sqlite.disk.folder import check_session_id
from cellkeep.store_sqlite.rules import forks
from cellkeep.store_sqlite.rules.arguments import Count


async def fork(call: Call, to: str, *, checkpoint_id: Count | None = None) -> forks.Forked:
    """Copy the messages and state, now or as at a checkpoint, into the new session `to`."""
    target = attrs.evolve(call, session_id=check_session_id(to))
    cutting = await call.write(lambda tx: forks.cut(tx, checkpoint_id))
    return await target.write(lambda tx: forks.plant(tx, cutting))
