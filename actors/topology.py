"""Where a runtime's sessions are kept, and which other processes share them."""

import secrets
import socket

import attrs

from cellkeep.actors.runtime.node.folder_storage import FolderStorage
from cellkeep.actors.runtime.node.host import Host, Membership
from cellkeep.actors.runtime.node.storage import Storage
from cellkeep.actors.runtime.platform import Platform
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.values.limits import Limits


@attrs.frozen
class Topology:
    """`worker` is set by `cellkeep serve`, which lets a new process replace one of that number."""

    folder: Folder
    sync: bool = attrs.field(default=True, kw_only=True)
    shared: bool = attrs.field(default=False, kw_only=True)
    cluster: str | None = attrs.field(default=None, kw_only=True, repr=False)
    advertise: str | None = attrs.field(default=None, kw_only=True)
    worker: int | None = attrs.field(default=None, kw_only=True)
    # The interface and the URL of a server on whose port other nodes can reach this one.
    server: tuple[str, str] | None = attrs.field(default=None, kw_only=True)

    def parts(self, platform: Platform, limits: Limits) -> tuple[Storage, Membership | None]:
        if self.cluster is not None:
            return self._in_a_cluster(self.cluster, platform, limits)
        if not self.shared:
            return FolderStorage(self.folder, platform, sync=self.sync), None
        if self.worker is None:
            self._keep_out_of_a_server()
        folder = Folder(self.folder.root, secrets.token_hex(8))
        storage = FolderStorage(folder, platform, sync=self.sync)
        return storage, self._by_file_locks(folder.member, platform)

    async def begin_to_share(self, host: Host) -> None:
        """For a process that is about to hand its sessions to a new one."""
        if host.membership is None and isinstance(host.storage, FolderStorage):
            host.storage.begin_to_share()
            await host.share(self._by_file_locks(secrets.token_hex(8), host.platform))

    def _keep_out_of_a_server(self) -> None:
        """It would take a share of the sessions, and might lack their agents."""
        if (lock := self.folder.supervised(only_to_look=True)) is None:
            raise self.folder.in_use()
        lock.close()

    def _in_a_cluster(
        self, url: str, platform: Platform, limits: Limits
    ) -> tuple[Storage, Membership]:
        from cellkeep.actors.cluster.http_links import HttpLinks
        from cellkeep.actors.cluster.postgres.postgres_store import PostgresStore
        from cellkeep.actors.cluster.storage import ClusterStorage
        from cellkeep.actors.runtime.ownership.sharing import Sharing

        store, name = PostgresStore(url), (member_id := secrets.token_hex(8))
        if self.server is not None:
            name = f"{socket.gethostname()} {self.advertise or self.server[1]} {self.worker}"
        storage = ClusterStorage(self.folder, member_id, store, platform, limits.cache_bytes)
        links = HttpLinks(store, self.advertise, self.server)
        return storage, Sharing(storage.lease, links, member_id, name)

    def _by_file_locks(self, member_id: str, platform: Platform) -> Membership:
        # One process has no need of these.
        from cellkeep.actors.runtime.ownership.file_roster import FileRoster
        from cellkeep.actors.runtime.ownership.networks import UnixSockets
        from cellkeep.actors.runtime.ownership.sharing import Sharing

        name = member_id if self.worker is None else f"worker {self.worker}"
        return Sharing(FileRoster(self.folder, platform), UnixSockets(), member_id, name)
