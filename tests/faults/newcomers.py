"""A load of new sessions, each with one write that must be kept once it is acknowledged."""

import collections
import contextlib

import trio

from cellkeep import CellkeepError


class Newcomers:
    """Short-lived sessions, which exercise first images, artifacts, the index and deletion."""

    def __init__(self):
        self.acknowledged = collections.defaultdict(dict)

    async def arrive(self, client, dice, numbers, pause=0):
        for number in numbers:
            session, data = client.session(f"new {number}"), dice.randbytes(dice.randrange(9000))
            with contextlib.suppress(CellkeepError):
                await self.visit(client, session, data, dice)
            await trio.sleep(pause)

    async def visit(self, client, session, data, dice):
        kind = dice.choice(["state", "artifact", "fork", "alarm", "deleted"])
        if kind == "alarm":
            await session.set_alarm("a", "ring", delay=1, agent="talker")
        elif kind in ("artifact", "fork"):
            data = (await session.add_artifact(data)).id, data
            if kind == "fork":
                session = client.session((await session.fork(f"{session.id} fork")).id)
        else:
            await session.save_state(data := session.id, 0)
            if kind == "deleted":
                await session.delete()
        self.acknowledged[kind][session.id] = data

    async def losses(self, client):
        """Alarms come first, and are read from the list, because a request would wake them."""
        lost = []
        with trio.move_on_after(10):
            while lost := await self.silent_alarms(client):
                await trio.sleep(0.2)
        for kind in ("state", "artifact", "fork", "deleted"):
            for id, data in self.acknowledged[kind].items():
                with contextlib.suppress(CellkeepError):
                    if await self.is_kept(client.session(id), kind, data):
                        continue
                lost.append(f"the {kind} of {id}")
        return lost

    async def silent_alarms(self, client):
        listed, page = [], None
        while page is None or page.next:
            page = await client.sessions(after=page and page.next, limit=1000)
            listed += page.sessions
        rung = {each.id for each in listed if each.message_count == 2}
        return [f"the alarm of {id}" for id in self.acknowledged["alarm"].keys() - rung]

    async def is_kept(self, session, kind, data):
        if kind in ("artifact", "fork"):
            return (await session.read_artifact(data[0])).data == data[1]
        return (await session.snapshot()).state == (data if kind == "state" else {})
