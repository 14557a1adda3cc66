"""One process among several: its roster, its slots and its router, from start to end."""

import contextlib
import secrets

import trio
from msgspec.structs import replace

from cellkeep.actors.background import open_background
from cellkeep.actors.runtime.node.host import Host
from cellkeep.actors.runtime.node.kernel_tasks import Tasks
from cellkeep.actors.runtime.ownership.members import Member, Roster
from cellkeep.actors.runtime.ownership.networks import Network
from cellkeep.actors.runtime.ownership.router import Router
from cellkeep.actors.runtime.ownership.slots import Slots
from cellkeep.store_sqlite.values.errors import CellkeepError

# A member that is frozen does not give up its slots, and must not keep another from starting.
_SECONDS_FOR_A_SHARE = 1.0
_SECONDS_FOR_GOODBYE = 2.0


class Sharing:
    """A `Membership`."""

    def __init__(self, roster: Roster, network: Network, member_id: str, name: str) -> None:
        self._roster, self._network = roster, network
        self._me = Member(
            id=member_id, name=name, secret=secrets.token_hex(32), certificate=network.certificate
        )
        self._life = trio.CancelScope()
        self.router: Router

    async def begin(self, host: Host, tasks: Tasks, *, has_all: bool) -> None:
        slots = Slots(host, self._roster, self._me)
        self.router = Router(host, slots, self._network)

        async def run(task_status: trio.TaskStatus[None]) -> None:
            with self._life:
                async with open_background() as nursery:
                    slots.me = replace(slots.me, address=await nursery.start(self.router.run))
                    await slots.join(has_all=has_all)
                    host.router = self.router
                    task_status.started()
                    await slots.run()

        await tasks.start_and_wait(run)
        with trio.move_on_after(_SECONDS_FOR_A_SHARE):
            await slots.until_it_has_its_share()

    async def hand_over(self) -> bool:
        slots = self.router.slots
        await slots.leave()
        await self.router.part()
        return slots.has_nothing and slots.has_heirs

    async def finish(self) -> None:
        self.router.close()
        await trio.sleep(0.02)  # For the last answers to leave.
        self._life.cancel()
        with trio.move_on_after(_SECONDS_FOR_GOODBYE), contextlib.suppress(CellkeepError):
            await self._roster.say_goodbye()

    def end(self) -> None:
        self._roster.leave()
