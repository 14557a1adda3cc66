"""A fork: one transaction to read a session, and one to write the new one, wherever that is."""

import trio

from cellkeep.actors.api import staged_files
from cellkeep.actors.api.artifact_bytes import find_then_use_bytes
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.staged_files import Staged
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.ownership.forwarding import at_owner
from cellkeep.store_sqlite.disk import blobs
from cellkeep.store_sqlite.rules.transcript import forks
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.session_ids import check_session_id


async def fork(call: Call, to: str, *, checkpoint_id: Count | None = None) -> forks.Forked:
    """Copy the messages and state, now or as at a checkpoint, into the new session `to`.

    Checkpoints, artifacts and a cell's tables are copied too, the tables as they are now. Alarms,
    runs and other shared state are not. Raises `InvalidRequestError` if `to` exists, and
    `NotFoundError` if this session does not.
    """
    kernel, to = call.kernel, check_session_id(to)

    async def hold_bytes(copy: forks.SessionCopy) -> forks.SessionCopy:
        if copy.artifacts:
            hashes = {each.hash for each in copy.artifacts}
            async with kernel.storage.artifacts(call.session_id, hashes) as source:
                target = held.path_for(kernel)
                await kernel.platform.in_storage_thread(blobs.hold, source, copy.artifacts, target)
        return copy

    async with staged_files.staging(kernel) as held:
        copy = await find_then_use_bytes(
            lambda: call.write(lambda tx: forks.read_copy(tx, checkpoint_id)), hold_bytes
        )
        return await _write_fork(kernel, to, call.caller, copy, held)


@at_owner(repeatable=False)
async def _write_fork(
    kernel: Kernel, session_id: str, caller: Caller, copy: forks.SessionCopy, held: Staged
) -> forks.Forked:
    async with staged_files.at_hand(kernel, held, (each.hash for each in copy.artifacts)) as folder:
        # The held files must stay until the actor is done with them.
        with trio.CancelScope(shield=bool(copy.artifacts)):
            call = Call(kernel, session_id, caller)
            forked = await call.write(lambda tx: forks.write_copy(tx, copy, folder))
    return forked
