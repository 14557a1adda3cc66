"""Bytes that wait in one process's staging folder for a session that another process may have."""

import contextlib
import secrets
import shutil
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import msgspec
import trio

from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.ownership.forwarding import LinkLostError, of_any_member
from cellkeep.store_sqlite.disk import blobs
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.errors import WrongNodeError

CHUNK_BYTES = 1024 * 1024


class Staged(msgspec.Struct, frozen=True):
    """A folder with a file for each hash."""

    member: str | None
    name: str

    def path_for(self, kernel: Kernel) -> Path:
        # It has no member if it is from before the folder was shared.
        return (kernel.folder if self.member else Folder(kernel.folder.root)).staging / self.name


@contextlib.asynccontextmanager
async def staging(kernel: Kernel) -> AsyncIterator[Staged]:
    staged = Staged(kernel.router.member_id if kernel.router else None, secrets.token_hex(16))
    try:
        yield staged
    finally:
        if (path := staged.path_for(kernel)).exists():
            with trio.CancelScope(shield=True):
                await kernel.platform.in_storage_thread(shutil.rmtree, path, True)


@contextlib.asynccontextmanager
async def at_hand(kernel: Kernel, staged: Staged, hashes: Iterable[str]) -> AsyncIterator[Path]:
    """The folder itself, or a copy of it from the member that has it."""
    if kernel.router is None or staged.member is None or staged.path_for(kernel).exists():
        yield staged.path_for(kernel)
        return
    async with staging(kernel) as copy:
        for hash in sorted(set(hashes)):
            with contextlib.closing(blobs.Upload(copy.path_for(kernel))) as incoming:
                while chunk := await _fetch(kernel, staged, hash, incoming.size):
                    await kernel.platform.in_storage_thread(incoming.write, chunk)
                await kernel.platform.in_storage_thread(incoming.finish)
        yield copy.path_for(kernel)


async def _fetch(kernel: Kernel, staged: Staged, hash: str, offset: int) -> bytes:
    assert kernel.router is not None
    peer, wanted = kernel.router.peer(staged.member or ""), [staged.name, hash, offset]
    try:
        chunk: bytes = await peer.call(_READ.name, "", wanted, _READ.result.decode)
    except LinkLostError:
        raise WrongNodeError("The process that has the bytes is out of reach.") from None
    return chunk


async def read_staged(kernel: Kernel, _: str, name: str, hash: str, offset: int) -> bytes:
    return await read_chunk(kernel, kernel.folder.staging / name / hash, offset, CHUNK_BYTES)


async def read_chunk(kernel: Kernel, path: Path, offset: int, size: int) -> bytes:
    return await kernel.platform.in_storage_thread(blobs.read_range, path, offset, size)


_READ = of_any_member(read_staged)
