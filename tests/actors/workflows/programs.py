"""Workflows drawn from a seed. A program is a tree of tuples, and `Player` plays one."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import functools
import itertools
import random
import uuid

import trio

from cellkeep import Cell, CellContext, ToolContext, tool

till = Cell("till", ["CREATE TABLE entries (label TEXT)"])


@till.method
def book(ctx: CellContext, label: str) -> None:
    ctx.sql("INSERT INTO entries VALUES (?)", label)


@till.method
def booked(ctx: CellContext) -> list[str]:
    return sorted(row[0] for row in ctx.sql("SELECT label FROM entries"))


@dataclasses.dataclass
class Line:
    price: decimal.Decimal
    sizes: tuple[int, ...]


VALUES = [
    decimal.Decimal("19.99"),
    (1, "two"),
    {7: b"\xff"},
    datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC),
    uuid.UUID(int=7),
    [Line(decimal.Decimal(1), (2, 3))],
    frozenset([1.5]),
    None,
]
LEAVES = ["step"] * 4 + ["failure", "flaky", "nested", "sleep", "timeout", "signal", "race"]
LEAVES += ["change"] * 2 + ["read", "event", "text", "fact", "count", "book", "booked", "call"]


def draw(seed, least=6, most=9):
    """Few names, so that only the rule of identity keeps the steps apart."""
    dice, numbers = random.Random(seed), itertools.count()

    def block(depth, least=1):
        return [node(depth) for _ in range(dice.randint(least, 3))]

    def node(depth):
        label, luck = f"n{next(numbers)}", dice.random()
        if depth < 2 and luck < 0.15:
            return "loop", label, block(depth + 1)
        if depth < 2 and luck < 0.4:
            tasks = [block(depth + 1) for _ in range(dice.randint(2, 3))]
            return "tasks", label, tasks, dice.choice([1, 2, 9, 9, 9])
        return dice.choice(LEAVES), label, dice.randrange(len(VALUES))

    while not least <= len(list(leaves_of(program := block(0, least=3)))) <= most:
        pass
    return program


def leaves_of(block):
    for node in block:
        if node[0] == "tasks":
            for task in node[2]:
                yield from leaves_of(task)
        else:
            yield from leaves_of(node[2] * 2) if node[0] == "loop" else [node]


class DeclinedError(Exception):
    pass


@tool(on_crash="rerun")
async def quote(ctx: ToolContext, label: str, value: int):
    ctx.deps.did(label, ctx.idempotency_key)
    return VALUES[value]


class World:
    """The outside: what was done, by idempotency key, and how often after it was known."""

    def __init__(self):
        self.effects, self.known, self.repeated = {}, set(), []
        self.flaked = collections.Counter()

    def heard_of(self, label):
        self.known.update([label] * (label in self.effects.values()))

    def did(self, label, key):
        assert self.effects.setdefault(key, label) == label, "Two steps share a key."
        if label in self.known:
            self.repeated.append(label)


class Player:
    """`pause` is awaited before each leaf, with that leaf's label."""

    def __init__(self, on, ctx, pause):
        self.on, self.ctx, self.world, self.pause = on, ctx, ctx.deps, pause

    async def play(self, block, round="", is_beside=False):
        seen = []
        for kind, label, *rest in block:
            if kind not in ("loop", "tasks"):
                await self.pause(self.ctx, label + round)
            self.is_beside = is_beside
            seen.append(await getattr(self, kind)(label + round, *rest))
        return seen

    async def loop(self, label, block):
        is_beside, round = self.is_beside, label.lstrip("n0123456789")
        return [await self.play(block, f"{round}.{n}", is_beside) for n in range(2)]

    async def tasks(self, label, blocks, at_once):
        is_asyncio = self.on.sleep is asyncio.sleep
        limiter, round = (
            (asyncio if is_asyncio else trio).Semaphore(at_once),
            label.lstrip("n0123456789"),
        )

        async def one(block):
            async with limiter:
                return await self.play(block, round, is_beside=True)

        return list(await self.on.all_of(*(functools.partial(one, each) for each in blocks)))

    async def twins(self, label, _=None):
        await self.on.all_of(*[functools.partial(self.ctx.step, "twin", int)] * 2)

    async def act(self, label, value=-1, *_):
        self.world.did(label, self.ctx.idempotency_key)
        await self.on.sleep(0)
        return VALUES[value]

    async def step(self, label, value, *more):
        result = await self.ctx.step("act", self.act, label, value, *more)
        self.world.heard_of(label)
        return result

    async def failure(self, label, value):
        async def fail(label):
            await self.act(label)
            raise DeclinedError(VALUES[value]) from OSError(value, "Why.")

        try:
            await self.ctx.step("act", fail, label)
        except DeclinedError as error:
            return error.args, error.__cause__.errno, await self.step(f"{label} handled", value)

    async def flaky(self, label, value):
        async def fail_at_first(label):
            self.world.flaked[label] += 1
            if self.world.flaked[label] == 1:
                raise OSError
            self.ctx.update_state(lambda state: state.setdefault("done", []).append(label))
            return await self.act(label, value)

        return await self.ctx.step("flaky", fail_at_first, label, retries=1, backoff=100)

    async def nested(self, label, value):
        async def outer(label):
            await self.change(f"{label} before", value)
            result = await self.step(f"{label} inner", value)
            await self.change(f"{label} after", value)
            return result

        return await self.ctx.step("outer", outer, label)

    async def sleep(self, label, _):
        await self.ctx.sleep(100, key=label if self.is_beside else None)

    async def timeout(self, label, _):
        try:
            await self.ctx.wait_for(f"never {label}", timeout=100)
        except TimeoutError:
            return "late"

    async def signal(self, label, value):
        await self.ctx.board().signal(label, value)
        return await self.ctx.wait_for(label)

    async def race(self, label, _):
        rivals = [functools.partial(self.ctx.wait_for, f"never {label}")]
        rivals += [functools.partial(self.ctx.sleep, 100, key=label)]
        return await self.on.first_of(*rivals)

    async def change(self, label, _):
        noise = uuid.uuid4()  # What a change captures may vary.
        self.ctx.update_state(lambda state: noise and state.setdefault("done", []).append(label))

    async def read(self, label, value):
        """A step's arguments are checked, so a replay that read anything else would fail."""
        is_beside, done = self.is_beside, sorted(self.ctx.state.get("done", []))
        await self.step(label, value, done)
        return None if is_beside else done

    async def event(self, label, _):
        self.ctx.emit("noted", label)

    async def text(self, label, _):
        await self.ctx.text(f"[{label}]")

    async def fact(self, label, _):
        await self.ctx.board("shared").add_fact(label, True)

    async def count(self, label, value):
        await self.step(label, value)  # What follows is told from its neighbours by this.
        await self.ctx.board("shared").update_document("count", lambda count: (count or 0) + 1)

    async def book(self, label, _):
        await book(self.ctx.board("till"), label)

    async def booked(self, label, value):
        is_beside = self.is_beside
        await self.step(f"{label} first", value)
        await self.step(label, value, labels := await booked(self.ctx.board("till")))
        return None if is_beside else labels

    async def call(self, label, value):
        result = await self.ctx.call(quote, label=label, value=value)
        self.world.heard_of(label)
        return result
