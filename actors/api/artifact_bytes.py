"""Artifacts' bytes, into and out of the folder of their session's owner."""

import io
from collections.abc import Awaitable, Callable
from typing import BinaryIO, TypeVar

import attrs
import trio

from cellkeep.actors.api import staged_files
from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.staged_files import Staged
from cellkeep.actors.runtime.interfaces import Kernel, Peer
from cellkeep.actors.runtime.ownership.forwarding import Handler, at_owner, route
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values.arguments import Count
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.store_sqlite.values.errors import StorageError, TooLargeError

T = TypeVar("T")
R = TypeVar("R")


@attrs.frozen
class ArtifactBytes:
    """The bytes that were asked for (base64 on the wire), and the whole artifact's size."""

    data: bytes
    size: int


async def read_artifact(
    call: Call, artifact_id: str, *, offset: Count = 0, length: Count | None = None
) -> ArtifactBytes:
    """Read an artifact, or a range of it. Its hash is checked first."""
    artifact, file = await _open_here(call.kernel, call.session_id, artifact_id)
    with file:
        size = max(0, min(artifact.size - offset, artifact.size if length is None else length))
        if call.caller.remote and size > call.kernel.limits.request_bytes:
            raise TooLargeError("That is too much for one answer. GET the artifact, or a range.")
        file.seek(min(offset, artifact.size))
        data = await call.kernel.platform.in_storage_thread(file.read, size)
    return ArtifactBytes(data, artifact.size)


@attrs.frozen
class Download:
    """`read` takes an offset and a size."""

    artifact: Artifact
    read: Callable[[int, int], Awaitable[bytes]]
    close: Callable[[], None]


async def begin_download(kernel: Kernel, session_id: str, artifact_id: str) -> Download:
    async def here() -> Download:
        artifact, file = await _open_here(kernel, session_id, artifact_id)

        async def read(offset: int, size: int) -> bytes:
            file.seek(offset, io.SEEK_SET)
            return await trio.to_thread.run_sync(file.read, size)

        return Download(artifact, read, file.close)

    async def there(peer: Peer) -> Download:
        found = await peer.call(_CHECK.name, session_id, [artifact_id], _CHECK.result.decode)
        return Download(
            found,
            lambda at, size: _read_part(kernel, session_id, found.hash, at, size),
            lambda: None,
        )

    return await route(kernel, session_id, here, there, repeatable=True)


async def check_artifact(kernel: Kernel, session_id: str, artifact_id: str) -> Artifact:
    artifact, file = await _open_here(kernel, session_id, artifact_id)
    file.close()
    return artifact


_CHECK = Handler(check_artifact)


@at_owner(repeatable=True)
async def _read_part(kernel: Kernel, session_id: str, hash: str, offset: int, size: int) -> bytes:
    async with kernel.storage.artifacts(session_id, [hash]) as folder:
        return await staged_files.read_chunk(kernel, folder / hash, offset, size)


@at_owner(repeatable=True)
async def attach_upload(
    kernel: Kernel, session_id: str, caller: Caller, artifact: Artifact, staged: Staged
) -> None:
    async with staged_files.at_hand(kernel, staged, [artifact.hash]) as folder:
        # The staged file must stay until the actor is done with it.
        with trio.CancelScope(shield=True):
            call, path = Call(kernel, session_id, caller), folder / artifact.hash
            await call.write(lambda tx: artifacts.attach(tx, artifact, path))


async def _open_here(kernel: Kernel, session_id: str, id: str) -> tuple[Artifact, BinaryIO]:
    async def open_checked(artifact: Artifact) -> tuple[Artifact, BinaryIO]:
        # Hashing a large file takes a while, and many at once would use up the storage threads.
        hashing = kernel.services.limiter("hashing", 8)
        async with kernel.storage.artifacts(session_id, [artifact.hash]) as folder, hashing:
            file = await kernel.platform.in_storage_thread(blobs.open_checked, folder, artifact)
        return artifact, file

    return await find_then_use_bytes(
        lambda: kernel.ask(session_id, lambda tx: artifacts.find(tx, id), Lane.REQUEST),
        open_checked,
    )


async def find_then_use_bytes(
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
