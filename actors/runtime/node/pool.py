"""The awake sessions' actors. There is a limit on them, because each holds its file open."""

import resource

import trio

from cellkeep.actors.runtime.node.dependencies import Dependencies
from cellkeep.actors.runtime.session.actor import Actor
from cellkeep.actors.runtime.session.mailbox import closed_error
from cellkeep.actors.runtime.session.notifier import Notifier
from cellkeep.store_sqlite.values.errors import OverloadedError, WrongNodeError
from cellkeep.store_sqlite.values.session_ids import family_of, is_child

# The file, its log, the log's index, two that hold locks, and a connection for its run.
_DESCRIPTORS_PER_SESSION = 6
# Beyond the limit, for urgent requests.
_SPARE_SLOTS = 2
_MANY = 16


def spare_descriptors() -> int:
    """Half go to sessions and half to connections."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(16, (limit if limit > 0 else 2**20) - 48) // 2


class Pool:
    def __init__(self, shared: Dependencies) -> None:
        self._shared = shared
        self.size = shared.kernel.limits.awake_sessions or min(
            2048, spare_descriptors() // _DESCRIPTORS_PER_SESSION
        )
        # Notified whenever an actor may have run out of work.
        self.rests = Notifier()
        # The actors that take requests. The least recently asked comes first.
        self.awake: dict[str, Actor] = {}
        # Each session's newest actor, even if it is on its way to sleep.
        self.newest: dict[str, Actor] = {}
        self._slots = trio.Semaphore(self.size + _SPARE_SLOTS)
        self.is_closed = False

    def actor_for(self, session_id: str, is_urgent: bool) -> Actor:
        """The session's actor, which is started if there is none."""
        if self.is_closed:
            raise closed_error()
        if (actor := self.awake.pop(session_id, None)) is None:
            if (router := self._shared.kernel.router) and not router.owns(session_id):
                raise WrongNodeError(f"The session {session_id!r} has moved to another process.")
            self._make_room(is_urgent)
            actor = Actor(self._shared, self, session_id)
            self._shared.tasks.start(self._keep, actor, self.newest.get(session_id))
            self.newest[session_id] = actor
        self.awake[session_id] = actor
        return actor

    @property
    def is_crowded(self) -> bool:
        return len(self.awake) > self.size

    @property
    def has_many_awake(self) -> bool:
        return len(self.awake) > _MANY

    def room_for_children(self, session_id: str) -> int:
        """A family may have a quarter of the slots, and all families together may have half.

        Each may always have one, so that no family waits on the others.
        """
        family = family_of(session_id)
        working = [id for id, actor in self.awake.items() if is_child(id) and actor.has_work]
        own = sum(family_of(id) == family for id in working if id != session_id)
        room = min(self.size // 4 - own, self.size // 2 - len(working))
        return max(room, int(own == 0))

    def in_use(self) -> set[str]:
        return self.newest.keys() | self._shared.hooks.sessions

    def at_work(self) -> list[str]:
        """The sessions in which closing would cut something off."""
        busy = [session_id for session_id, actor in self.awake.items() if not actor.is_at_rest]
        return [*busy, *self._shared.hooks.sessions]

    def close_families(self, families: set[str]) -> list[trio.Event]:
        """Stop their runs. The events are set as their files close."""
        for actor in [each for id, each in self.awake.items() if family_of(id) in families]:
            actor.shut_down()
        return [each.ended for id, each in self.newest.items() if family_of(id) in families]

    def note_rest(self) -> None:
        if self.rests.waiting:
            self.rests.notify()

    def retire(self, session_id: str) -> None:
        del self.awake[session_id]

    def close(self) -> None:
        self.is_closed = True

    async def shut_down(self) -> None:
        """Stop every run, and return once every file is closed."""
        self.close()
        for actor in list(self.awake.values()):
            actor.shut_down()
        for actor in list(self.newest.values()):
            await actor.ended.wait()

    def _make_room(self, is_urgent: bool) -> None:
        if len(self.awake) < self.size:
            return
        idle = next((actor for actor in self.awake.values() if actor.is_idle), None)
        if idle is not None:
            idle.sleep()
        elif not is_urgent:
            raise OverloadedError(
                f"All {self.size} awake sessions are busy. Try again shortly.",
                cause="too_many_sessions",
            )

    async def _keep(self, actor: Actor, predecessor: Actor | None) -> None:
        try:
            if predecessor is not None:
                await predecessor.ended.wait()
                predecessor = None
            async with self._slots:
                await actor.live()
        finally:
            actor.end()
            if self.newest.get(actor.session_id) is actor:
                del self.newest[actor.session_id]
