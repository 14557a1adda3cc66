"""LangGraph's checkpointer interface, on one run's session. Every write passes the run's fence."""

import builtins
import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START

from cellkeep.actors.frameworks.history_rows import RowMaker, Version
from cellkeep.actors.frameworks.langgraph import checkpoints
from cellkeep.actors.frameworks.langgraph.checkpoints import Encoder, ReadAhead, Stored
from cellkeep.actors.frameworks.link import Job, Link
from cellkeep.store_sqlite.rules.transcript import framework_history
from cellkeep.store_sqlite.rules.transcript.framework_history import Kind, Row
from cellkeep.store_sqlite.transaction import Transaction

T = TypeVar("T")
Writes = Sequence[tuple[str, Any]]


class Watcher(Protocol):
    """What else must happen when the graph saves. It returns work for the trio loop."""

    def saw(self, values: Mapping[str, Any]) -> None: ...

    def task_wrote(self, namespace: str, task_id: str, writes: Writes) -> Callable[[], None]: ...

    def wait_for_writes(self, namespace: str, step: int | None) -> None: ...


def space_of(agent: str, thread: str = "", namespace: str = "") -> str:
    """The session's own thread has no name here, so that a fork finds it too."""
    return f"langgraph\n{agent}\n{thread}\n{namespace}"


class SessionSaver(BaseCheckpointSaver[int]):
    """LangGraph may make a shallow copy of it, so its state is all in containers."""

    def __init__(
        self,
        link: Link,
        row_maker: RowMaker,
        watcher: Watcher,
        serde: SerializerProtocol | None,
        read_ahead: ReadAhead,
        runs_code_next: Callable[[Checkpoint], bool],
    ) -> None:
        super().__init__(serde=serde)
        self._link, self._row_maker, self._watcher = link, row_maker, watcher
        self._agent, self._session_id = link.port.run.agent, link.port.session_id
        self._lock = threading.Lock()
        self._last_seen: dict[str, Stored] = {}
        self._snapshots: dict[str, dict[str, Version]] = {}
        # What the run read as it began, until it first writes.
        self._read_ahead = {space_of(self._agent): read_ahead}
        self._runs_code_next = runs_code_next
        # The spaces in which a node has finished since the last checkpoint.
        self._has_news: set[str] = set()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._as_tuple(self._link.call_from_thread(self._reading_one(config)))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        space = self._space(config)
        if space in self._read_ahead and get_checkpoint_id(config) is None:
            return self._as_tuple(self._read_ahead[space].newest)
        return self._as_tuple(await self._link.call(self._reading_one(config)))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # LangGraph saves from a pool of threads, so this may overtake the writes that it holds.
        # A crash between the two would leave their messages out of the transcript for good.
        if metadata.get("source") == "loop":
            self._watcher.wait_for_writes(_namespace_of(config), metadata.get("step"))
        if self._stage_checkpoint(config, checkpoint, metadata, new_versions):
            self._link.call_from_thread(self._link.commit)
        if self._may_move(config, metadata):
            self._link.call_from_thread(self._stand_aside)
        return self._config(self._space(config), checkpoint["id"])

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._stage_checkpoint(config, checkpoint, metadata, new_versions):
            await self._link.call(self._link.commit)
        if self._may_move(config, metadata):
            await self._link.call(self._stand_aside)
        return self._config(self._space(config), checkpoint["id"])

    def _may_move(self, config: RunnableConfig, metadata: CheckpointMetadata) -> bool:
        """Only at a checkpoint of the outermost graph is no node at work."""
        is_between_nodes = metadata.get("source") == "loop" and not _namespace_of(config)
        return self._link.port.must_yield and is_between_nodes

    async def _stand_aside(self) -> None:
        await self._link.commit()
        self._link.port.must_not_move = False
        await self._link.port.stand_aside()

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        """They join the commit of the checkpoint that follows, unless that is slow to come."""
        space, is_input = self._space(config), task_path.endswith(START)
        with self._lock:
            self._read_ahead.clear()
            if is_input:
                self._watcher.saw(dict(writes))
            mirror = self._watcher.task_wrote(
                _namespace_of(config), task_id, () if is_input else writes
            )
            encoder = Encoder(self._row_maker, self.serde, space)
            row = encoder.writes(get_checkpoint_id(config) or "", writes, task_id, task_path)
            if not is_input:
                self._has_news.add(space)
            self._link.post_write(self._stage_together, mirror, row)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self._link.call_from_thread(self._deleting(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._link.call(self._deleting(thread_id))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """As the base class has it, but with one read rather than one for each ancestor."""
        space, id = self._space(config), get_checkpoint_id(config) or ""
        rule = functools.partial(checkpoints.read_lineage, space=space, id=id, channels=channels)
        ahead = self._read_ahead.get(space)
        if ahead and ahead.newest and ahead.newest.row.name == id and ahead.lineage is not None:
            lineage = ahead.lineage
        else:
            lineage = await self._link.call(self._reading(rule))
        histories: dict[str, DeltaChannelHistory] = {}
        for channel in channels:
            has_value = (n for n, stored in enumerate(lineage) if channel in stored.body.values)
            since_seed = lineage[: next(has_value, len(lineage)) + 1][::-1]
            writes = [w for stored in since_seed for w in stored.writes(self.serde, [channel])]
            histories[channel] = history = DeltaChannelHistory(writes=writes)
            if since_seed and channel in since_seed[0].body.values:
                history["seed"] = self.serde.loads_typed(since_seed[0].typed(channel))
                if (version := since_seed[0].version_of(channel)) is not None:
                    self._snapshots.setdefault(space, {})[channel] = version
        return histories

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        reading = self._reading_many(config, filter, before, limit)
        for stored in self._link.call_from_thread(reading):
            yield self._decoded(stored)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for stored in await self._link.call(self._reading_many(config, filter, before, limit)):
            yield self._decoded(stored)

    def _stage_checkpoint(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
    ) -> bool:
        """Say whether it must be on disk before the graph goes on.

        Mere input is there already. And a tool's start, like the graph's end, is a commit anyway.
        """
        space = self._space(config)
        # A subgraph's namespace names its task, unless the subgraph has a memory of its own.
        kind = Kind.HEAD if ":" in _namespace_of(config) else Kind.LASTING_HEAD
        metadata = get_checkpoint_metadata(config, metadata)
        with self._lock:
            self._read_ahead.clear()
            if _namespace_of(config):
                self._watcher.saw(checkpoint["channel_values"])
            encoder = Encoder(self._row_maker, self.serde, space, self._snapshots.get(space, {}))
            rows, self._last_seen[space] = encoder.checkpoint(
                checkpoint,
                metadata,
                changed,
                get_checkpoint_id(config),
                self._last_seen.get(space),
                kind,
            )
            self._link.post_write(self._link.stage_rows, rows)
            if space == space_of(self._agent):
                self._link.port.memory[space] = self._last_seen[space]
            has_news = space in self._has_news
            self._has_news.discard(space)
        return has_news and bool(_namespace_of(config) or self._runs_code_next(checkpoint))

    def _stage_together(self, mirror: Callable[[], None], row: Row) -> None:
        mirror()
        self._link.stage_rows([row])

    def _reading(self, rule: Callable[[Transaction], T]) -> Job[T]:
        async def read() -> T:
            await self._link.commit()
            return await self._link.port.read(rule)

        return read

    def _reading_one(self, config: RunnableConfig) -> Job[Stored | None]:
        space, id = self._space(config), get_checkpoint_id(config)
        return self._reading(lambda tx: checkpoints.read(tx, space, id))

    def _reading_many(
        self,
        config: RunnableConfig | None,
        wanted: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Job[Sequence[Stored]]:
        prefix = self._space(config) if config else space_of(self._agent).removesuffix("\n")
        is_one_space = config is not None and "checkpoint_ns" in config["configurable"]
        id, end = config and get_checkpoint_id(config), before and get_checkpoint_id(before)

        def read(tx: Transaction) -> Sequence[Stored]:
            found: builtins.list[Stored] = []
            for row in framework_history.heads(tx, prefix):
                if limit is not None and len(found) >= limit:
                    break
                is_elsewhere = (is_one_space and row.space != prefix) or (id and id != row.name)
                if is_elsewhere or (end and str(row.name) >= str(end)):
                    continue
                stored = checkpoints.read(tx, row.space, row.name)
                assert stored is not None
                metadata = self.serde.loads_typed(stored.body.metadata)
                if all(metadata.get(key) == value for key, value in (wanted or {}).items()):
                    found.append(stored)
            return found

        return self._reading(read)

    def _deleting(self, thread_id: str) -> Job[None]:
        async def delete() -> None:
            await self._link.commit()
            self._read_ahead.clear()
            self._last_seen.clear()
            self._snapshots.clear()
            prefix = self._space({"configurable": {"thread_id": thread_id}})
            await self._link.commit(lambda tx: framework_history.drop_spaces(tx, prefix))

        return delete

    def _as_tuple(self, stored: Stored | None) -> CheckpointTuple | None:
        if stored is None:
            return None
        self._last_seen[stored.row.space] = stored
        return self._decoded(stored)

    def _decoded(self, stored: Stored) -> CheckpointTuple:
        body, row, load = stored.body, stored.row, self.serde.loads_typed
        values = {channel: load(stored.typed(channel)) for channel in body.values}
        return CheckpointTuple(
            self._config(row.space, row.name),
            load(body.checkpoint) | {"id": row.name, "channel_values": values},
            load(body.metadata),
            self._config(row.space, body.parent_id) if body.parent_id else None,
            stored.writes(self.serde),
        )

    def _space(self, config: RunnableConfig) -> str:
        thread = str(config["configurable"]["thread_id"])
        thread = "" if thread == self._session_id else thread
        return space_of(self._agent, thread, _namespace_of(config))

    def _config(self, space: str, checkpoint_id: str | None) -> RunnableConfig:
        *_, thread, namespace = space.split("\n", 3)
        place = {"thread_id": thread or self._session_id, "checkpoint_ns": namespace}
        return {"configurable": place | {"checkpoint_id": checkpoint_id}}


def _namespace_of(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))
