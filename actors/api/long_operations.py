"""Operations that take more than one transaction."""

import secrets
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

import attrs
import trio
from msgspec.structs import replace

from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs
from cellkeep.store_sqlite.rules.transcript import forks
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import StorageError, TooLargeError
from cellkeep.store_sqlite.values.session_ids import check_session_id

T = TypeVar("T")
R = TypeVar("R")


async def fork(call: Call, to: str, *, checkpoint_id: Count | None = None) -> forks.Forked:
    """Copy the messages and state, now or as at a checkpoint, into the new session `to`.

    Checkpoints, artifacts and a cell's tables are copied too, the tables as they are now. Alarms,
    runs and other shared state are not. Raises `InvalidRequestError` if `to` exists, and
    `NotFoundError` if this session does not.
    """
    target = replace(call, session_id=check_session_id(to))
    in_thread = call.kernel.platform.in_storage_thread
    held = call.kernel.folder.staging / secrets.token_hex(16)

    async def hold_bytes(copy: forks.SessionCopy) -> forks.SessionCopy:
        if copy.artifacts:
            await in_thread(blobs.hold, _blobs_of(call), copy.artifacts, held)
        return copy

    try:
        copy = await _find_then_use_bytes(
            lambda: call.write(lambda tx: forks.read_copy(tx, checkpoint_id)), hold_bytes
        )
        # The held files must stay until the actor is done with them.
        with trio.CancelScope(shield=bool(copy.artifacts)):
            forked = await target.write(lambda tx: forks.write_copy(tx, copy, held))
    finally:
        if held.exists():
            with trio.CancelScope(shield=True):
                await in_thread(lambda: shutil.rmtree(held, ignore_errors=True))
    return forked


@attrs.frozen
class ArtifactBytes:
    """The bytes that were asked for (base64 on the wire), and the whole artifact's size."""

    data: bytes
    size: int


async def read_artifact(
    call: Call, artifact_id: str, *, offset: Count = 0, length: Count | None = None
) -> ArtifactBytes:
    """Read an artifact, or a range of it. Its hash is checked first."""
    artifact, file = await open_artifact(call, artifact_id)
    with file:
        size = max(0, min(artifact.size - offset, artifact.size if length is None else length))
        if call.caller.remote and size > call.kernel.limits.request_bytes:
            raise TooLargeError("That is too much for one answer. GET the artifact, or a range.")
        file.seek(min(offset, artifact.size))
        data = await call.kernel.platform.in_storage_thread(file.read, size)
    return ArtifactBytes(data, artifact.size)


async def open_artifact(call: Call, artifact_id: str) -> tuple[Artifact, BinaryIO]:
    kernel = call.kernel

    async def open_checked(artifact: Artifact) -> tuple[Artifact, BinaryIO]:
        # Hashing a large file takes a while, and many at once would use up the storage threads.
        async with kernel.services.limiter("hashing", 8):
            return artifact, await kernel.platform.in_storage_thread(
                blobs.open_checked, _blobs_of(call), artifact
            )

    return await _find_then_use_bytes(
        lambda: kernel.ask(
            call.session_id, lambda tx: artifacts.find(tx, artifact_id), Lane.REQUEST
        ),
        open_checked,
    )


async def _find_then_use_bytes(
    find: Callable[[], Awaitable[T]], use: Callable[[T], Awaitable[R]]
) -> R:
    """Look again if the bytes are gone, since their artifact may have been removed meanwhile."""
    for _ in range(blobs.LOOKS - 1):
        found = await find()
        try:
            return await use(found)
        except StorageError as error:
            if not blobs.is_missing(error):
                raise
    return await use(await find())


def _blobs_of(call: Call) -> Path:
    return blobs.folder_for(call.kernel.folder.session_path(call.session_id))
