"""Workflows of many shapes, which commit 6d2001e left waiting in `waiting-2.zip`.

    PYTHONPATH=CHECKOUT python tests/formats/waiting_sample.py

Never write it again, and leave these functions as they are: their records are found by them.
"""

import asyncio
import contextlib
import dataclasses
import decimal
import functools
import json
import shutil
import tempfile
from pathlib import Path

import trio

from cellkeep import Agent, Cell, testing, tool

DAY = 86400
effects = []
# While this is set, work stops halfway.
holding = []
till = Cell("till", ["CREATE TABLE entries (label TEXT)"])


@till.method
def book(ctx, label: str) -> int:
    ctx.sql("INSERT INTO entries VALUES (?)", label)
    return ctx.sql("SELECT count(*) FROM entries")[0][0]


@dataclasses.dataclass(frozen=True)
class Order:
    id: str
    price: decimal.Decimal = decimal.Decimal("1.50")


class DeclinedError(Exception):
    def __init__(self, amount):
        super().__init__("Declined.")
        self.amount = amount


@tool(approval=True)
async def grant(who: str, tags: list[str]) -> tuple[str, int]:
    effects.append(f"{who} granted")
    return who, len(tags)


async def all_of(is_asyncio, functions):
    if is_asyncio:
        return await asyncio.gather(*(function() for function in functions))
    results = [None] * len(functions)

    async def one(at):
        results[at] = await functions[at]()

    async with trio.open_nursery() as nursery:
        for at in range(len(functions)):
            nursery.start_soon(one, at)
    return results


class Shapes:
    def __init__(self, ctx, is_asyncio):
        self.ctx, self.is_asyncio = ctx, is_asyncio
        self.sleep = asyncio.sleep if is_asyncio else trio.sleep

    def each(self, function, items="abc"):
        return all_of(self.is_asyncio, [functools.partial(function, item) for item in items])

    async def act(self, what, result=None):
        effects.append(f"{self.ctx.session_id} {what}")
        return result

    def note(self, what):
        self.ctx.update_state(lambda state: {"notes": [*state.get("notes", []), what]})
        self.ctx.emit("noted", what)

    async def in_line(self):
        async def decline():
            await self.act("decline")
            raise DeclinedError(decimal.Decimal(5))

        before = self.ctx.state.get("notes", [])
        order = await self.ctx.step("load", self.act, "load", Order("1"))
        self.note("loaded")
        await self.ctx.text("[once]")
        try:
            await self.ctx.step("charge", decline)
        except DeclinedError as error:
            amount = str(error.amount)
        await self.ctx.sleep(DAY + len(effects) / 1000)
        later = await self.ctx.step("load", self.act, "reload", Order("2"))
        return [before, order["price"], amount, later["id"]]

    async def side_by_side(self):
        done = 0

        async def serve(name):
            async def charge():
                nonlocal done
                done += 1
                return await self.act(f"closure {name}", name)

            self.note(f"{name} begun")
            got = [
                await self.ctx.step("charge", charge),
                await self.ctx.step("send", self.act, f"send {name}", Order(name)),
                await self.ctx.step("keyed", self.act, f"keyed {name}", name, key=name),
            ]
            self.note(f"{name} served")
            await self.ctx.text(f"[{name}]")
            await self.ctx.sleep(DAY)
            await self.ctx.step("remind", self.act, f"remind {name}")
            return [got[0], got[1]["id"], got[2]]

        return await self.each(serve)

    async def equal_sleeps(self):
        async def nap(name):
            for round in range(3):
                await self.ctx.sleep(1000)
                await self.ctx.step("woke", self.act, f"woke {name} {round}")
            await self.ctx.sleep(DAY)

        return await self.each(nap)

    async def calls(self):
        return await self.each(
            lambda name: self.ctx.call(grant, who=f"{self.ctx.session_id} {name}", tags={"x", "y"})
        )

    async def signals(self):
        first = await self.ctx.wait_for("early")
        with contextlib.suppress(TimeoutError):
            await self.ctx.wait_for("never", timeout=10)
        return [first, *await self.each(self.ctx.wait_for, ["a", "b"])]

    async def retries(self):
        async def flaky(name):
            if holding:
                raise OSError("Not yet.")
            return await self.act(f"flaky {name}", name)

        return await self.each(
            lambda name: self.ctx.step("flaky", flaky, name, retries=1, backoff=DAY)
        )

    async def boards(self):
        for month in range(3):
            await book(self.ctx.board(f"till of {self.ctx.session_id}"), f"month {month}")
            await book(self.ctx, f"month {month}")
            await self.ctx.sleep(DAY if month == 1 else 100)
        return [
            await book(self.ctx.board(f"till of {self.ctx.session_id}"), "last"),
            await book(self.ctx, "last"),
        ]

    async def cut_off(self):
        limiter = (asyncio if self.is_asyncio else trio).Semaphore(2)

        async def ship(name):
            while holding and name in "cd":
                await self.sleep(DAY)
            return await self.act(f"ship {name}", name)

        async def serve(name):
            await self.sleep("abcde".index(name) / 100)
            async with limiter:
                return await self.ctx.step("ship", ship, name)

        return await self.each(serve, "abcde")


SHAPES = [
    "in_line",
    "side_by_side",
    "equal_sleeps",
    "calls",
    "signals",
    "retries",
    "boards",
    "cut_off",
]


async def on_trio(ctx, input):
    return await getattr(Shapes(ctx, False), input)()


async def on_asyncio(ctx, input):
    return await getattr(Shapes(ctx, True), input)()


AGENTS = [
    Agent("trio", run=on_trio, tools=[grant]),
    Agent("asyncio", run=on_asyncio, tools=[grant], asyncio=True),
]


async def begin(runtime, shapes):
    for shape in shapes:
        for agent in AGENTS:
            session = runtime.session(f"{agent.name} {shape}")
            await session.execute(shape, agent=agent.name, run_id="turn")
            await session.signal("early", 1)


async def fill(folder):
    holding.append(True)
    async with testing.open_test_runtime(AGENTS, cells=[till], path=folder / "data") as runtime:
        await begin(runtime, SHAPES[:-1])
        await runtime.skip(1500)
        await begin(runtime, SHAPES[-1:])
        await runtime.skip(5)
    (folder / "effects.json").write_text(json.dumps(effects))


if __name__ == "__main__":
    target = Path(__file__).with_name("waiting-2")
    assert not target.with_suffix(".zip").exists(), "This format already has its sample."
    with tempfile.TemporaryDirectory() as scratch:
        testing.run(fill, Path(scratch))
        shutil.make_archive(target, "zip", scratch)
