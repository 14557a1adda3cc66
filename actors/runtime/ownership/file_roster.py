"""The roster of processes that share a folder. The system frees a process's locks when it dies."""

import contextlib
import io
import os
import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cellkeep.actors.runtime.ownership import networks
from cellkeep.actors.runtime.ownership.members import Member, check_all_speak_alike
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder


class FileRoster:
    """A member is alive while it holds `ID.lock`, and has the slots whose files it holds."""

    # Each costs its owner a descriptor.
    slot_count = 64
    seconds_between_rounds = 0.25
    doubt = None
    imports = 0

    def __init__(self, folder: Folder, platform: Platform) -> None:
        self._folder, self._platform = folder, platform
        self._alive: io.FileIO | None = None
        self._slots: dict[int, io.FileIO] = {}
        self._published: Member | None = None
        self._term = 0

    async def join(self, me: Member) -> list[Member]:
        return await self._platform.in_storage_thread(self._join, me)

    def _join(self, me: Member) -> list[Member]:
        with durable.storage_errors(self._folder.members):
            check_all_speak_alike(others := self._read(me.id))
            self._term = 1 + max((other.term for other in others), default=0)
            self._alive = durable.wait_for_lock(self._folder.members / f"{me.id}.lock")
        return self._update(me)

    async def update(self, me: Member) -> list[Member]:
        return await self._platform.in_storage_thread(self._update, me)

    def _update(self, me: Member) -> list[Member]:
        with durable.storage_errors(self._folder.members):
            self._publish(me)
            for slot in self._slots.keys() - me.slots:
                self._slots.pop(slot).close()
            for slot in me.slots - self._slots.keys():
                if lock := durable.lock_file(self._folder.members / f"slot-{slot}"):
                    self._slots[slot] = lock
            return [self._publish(me), *self._read(me.id)]

    def _publish(self, me: Member) -> Member:
        me = replace(me, term=self._term, slots=me.slots.intersection(self._slots))
        if me != self._published:
            staged = self._folder.members / f"{me.id}.tmp"
            with open(staged, "wb", opener=durable.private_opener) as file:
                file.write(msgspec.json.encode(me))
            staged.rename(staged.with_suffix(".json"))
            self._published = me
        return me

    def _read(self, own_id: str) -> list[Member]:
        found = []
        for name in sorted(os.listdir(self._folder.members)):
            if name.endswith(".json") and name != f"{own_id}.json":
                with contextlib.suppress(FileNotFoundError):
                    found += self._if_alive(self._folder.members / name)
        return found

    def _if_alive(self, record: Path) -> list[Member]:
        member = msgspec.json.decode(record.read_bytes(), type=Member)
        if (
            probe := durable.lock_file(lock := record.with_suffix(".lock"), is_shared=True)
        ) is None:
            return [member]
        with probe:
            networks.remove_socket_of(member)
            record.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)
            shutil.rmtree(Folder(self._folder.root, record.stem).staging, ignore_errors=True)
        return []

    async def say_goodbye(self) -> None:
        """The others see the locks go."""

    def leave(self) -> None:
        for lock in filter(None, [self._alive, *self._slots.values()]):
            lock.close()
        self._slots.clear()
