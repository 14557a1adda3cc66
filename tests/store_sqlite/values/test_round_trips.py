"""A value comes back as it went in, or is refused by name."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import math
import pathlib
import random
import threading
import uuid
import zoneinfo
from typing import Annotated, Any, NamedTuple, TypedDict

import attrs
import msgspec
import pytest

from cellkeep import Agent, Cell, InvalidRequestError, MethodError, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, stored_events


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    when: datetime.date


@dataclasses.dataclass
class Box:
    inside: Any


@attrs.frozen
class ForwardedSends:
    inside: Any


class Crate(msgspec.Struct):
    inside: Any


class Priced(TypedDict):
    price: decimal.Decimal


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    price: decimal.Decimal
    sizes: tuple[int, ...]


# Each with a hint that rebuilds it from JSON.
HINTED = [
    (int, 2**70), (float, -0.0), (bool, True), (str, "Zoë $"), (bytes, b"\xff\0"),
    (decimal.Decimal, decimal.Decimal("19.990")), (uuid.UUID, uuid.UUID(int=7)), (Colour, Colour.RED),
    (datetime.datetime, datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)),
    (datetime.date, datetime.date(2030, 1, 1)), (datetime.timedelta, datetime.timedelta(3, 4)),
    (pathlib.Path, pathlib.Path("a/b")), (ipaddress.IPv4Address, ipaddress.ip_address("192.0.2.1")),
    (Point, Point(1, datetime.date(2030, 1, 1))), (Line, Line(decimal.Decimal(1), (2, 3))),
    (Priced, {"price": decimal.Decimal(1)}), (frozenset[int], frozenset([1, 2])),
]  # fmt: skip
OTHERS = [
    None, math.inf, "\ud800", bytearray(b"a"), 1j, range(3), fractions.Fraction(1, 3), {"$": "tuple"},
    {"$exact": 1}, datetime.datetime(2030, 11, 3, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.deque([1], maxlen=2),
    collections.defaultdict(list, a=[1]),
]  # fmt: skip


def hinted(dice, depth=3):
    if not depth or dice.random() < 0.3:
        return dice.choice(HINTED)
    (hint, value), (other_hint, other) = hinted(dice, depth - 1), hinted(dice, depth - 1)
    return dice.choice(
        [
            (list[hint], [value, value]),
            (tuple[hint, other_hint], (value, other)),
            (dict[int, hint], {7: value}),
            (dict[str, hint], {"b": value, "a": value}),
        ]
    )


def anything(dice, depth=3):
    if not depth or dice.random() < 0.2:
        return dice.choice([*OTHERS, *(value for _, value in HINTED)])
    one, other = anything(dice, depth - 1), anything(dice, depth - 1)
    return dice.choice(
        [
            [one, other],
            (one,),
            {1: one, (2, 3): other},
            {"k": one},
            Box(one),
            ForwardedSends(one),
            Crate(one),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
async def test_any_data_comes_back_from_a_step_the_first_time_and_in_a_replay(
    on_either, autojump_clock, seed
):
    async def flow(ctx, input):
        seen.append([await ctx.step("make", values.__getitem__, at) for at in range(len(values))])
        await ctx.sleep(100)

    dice, seen = random.Random(seed), []
    values = [anything(dice) for _ in range(25)]
    async with open_test_runtime([Agent("flow", run=flow, asyncio=on_either)]) as runtime:
        assert (await finish(runtime.session("s"))).error is None
    assert list(map(ascii, seen)) == [ascii(values)] * 2


@pytest.fixture(params=[False, True], ids=["trio", "asyncio"])
def on_either(request):
    return request.param


@pytest.mark.parametrize("seed", range(30))
async def test_a_hint_rebuilds_a_value_in_methods_sends_calls_and_outputs(autojump_clock, seed):
    hint, value = hinted(random.Random(seed))
    cell, seen = Cell("echo"), []

    def same(ctx, given: hint) -> hint:
        seen.append(given)
        return given

    def untold(ctx):
        return value

    def relay(ctx) -> None:
        ctx.send("other", method, given=value)

    @tool
    def echo(given: hint) -> hint:
        seen.append(given)
        return given

    @tool
    def give():
        return value

    async def flow(ctx, input):
        got = [
            await ctx.call(echo, given=value),
            await ctx.call(give),
            await ctx.call(method, given=value),
        ]
        seen.extend([*got, await method(ctx.board("board"), value)])
        await ctx.sleep(100)
        return value

    method, untold, relay = map(cell.method, (same, untold, relay))
    agent = Agent("flow", run=flow, tools=[echo, give, method.as_tool()], output=hint)
    async with open_test_runtime([agent], cells=[cell]) as runtime:
        session = runtime.session("s")
        await relay(session)
        seen += [await method(session, value), await untold(session)]
        seen.append((await finish(session)).output_as(hint))
    assert (len(seen), set(map(repr, seen))) == (16, {repr(value)})


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"a": [(1, 2)]}, "tuple at ['a'][0]"), ({7: 1}, "int key 7"), ([decimal.Decimal(1)], "Decimal"),
        ({"a": Colour.RED}, "Colour"), ({"a": {1}}, "set"), ([b"a"], "bytes"), ([Box(1)], "Box"),
        ([datetime.date(2030, 1, 1)], "date"), ([math.nan], "nan"), ([object()], "object"),
    ],
)  # fmt: skip
async def test_what_json_would_change_is_refused_by_name(autojump_clock, value, named):
    cell = Cell("cell")
    take = cell.method(_take)
    async with open_test_runtime([scripted("hi")], cells=[cell]) as runtime:
        await finish(session := runtime.session("s"))
        before = await session.snapshot()
        for attempt in (
            lambda: session.save_state(value, before.version),
            lambda: session.signal("go", value),
            lambda: session.add_fact("a", value, author="me"),
            lambda: session.write_document("a", value, 0),
            lambda: take(session, value),
        ):
            with pytest.raises(InvalidRequestError) as refusal:
                await attempt()
            assert named in refusal.value.message
        assert await session.snapshot() == before


def _take(ctx, anything) -> None:
    ctx.emit("taken")


class Client:
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [(lambda: {"a": [threading.Lock()]}, "lock, at ['a'][0]"), (lambda: Box(Client()), "Client, at .inside"), (lambda: iter([]), "list_iterator"), (lambda: print, "builtin_function")],
)  # fmt: skip
async def test_a_step_s_result_that_is_no_data_is_refused_by_name(autojump_clock, make, named):
    async def flow(ctx, input):
        await ctx.step("make", make)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert named in (await finish(runtime.session("s"))).error.message


async def test_a_class_may_move_and_gain_fields_while_a_run_waits(autojump_clock):
    async def flow(ctx, input):
        def load() -> kinds[-1]:
            return kinds[-1](7)

        order = await ctx.step("load", load)
        await ctx.wait_for("go")
        return [type(order).__module__, order.id, order.notes]

    kinds = [dataclasses.make_dataclass("Order", ["id"], namespace={"__module__": "old_shop"})]
    kinds[0].__module__ = "old_shop"
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await runtime.skip(10)
        notes = ("notes", list, dataclasses.field(default_factory=list))
        kinds.append(dataclasses.make_dataclass("Order", ["id", notes]))
        kinds[1].__module__ = "new_shop"
        await runtime.session("s").signal("go")
        assert (await turn.result()).output == ["new_shop", 7, []]


async def test_pydantic_s_aliases_and_secrets_arrive_and_are_not_shown(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")

    class Settings(pydantic.BaseModel):
        phrase: pydantic.SecretStr
        daily_limit: int = pydantic.Field(0, alias="dailyLimit")

    cell, seen, settings = Cell("vault"), [], Settings(phrase="green tea", dailyLimit=50)

    @cell.method
    def configure(ctx, settings: Settings) -> Settings:
        seen.append(settings)
        if ctx.session_id == "other":
            raise MethodError("No.")
        return settings

    @cell.method
    def relay(ctx, later: bool = False) -> None:
        if later:
            ctx.set_alarm("later", configure, {"settings": settings}, delay=1)
        ctx.send("other", configure, settings=settings)

    async def flow(ctx, input):
        seen.append(await ctx.step("load", lambda: settings))
        await ctx.sleep(100)
        return settings

    async with open_test_runtime(
        [Agent("flow", run=flow, output=Settings)], cells=[cell]
    ) as runtime:
        session = runtime.session("s")
        seen.append(await configure(session, settings))
        assert (await session.invoke("vault.configure", {"settings": settings})).result[
            "phrase"
        ] == "*" * 10
        await relay(session)
        with pytest.raises(MethodError, match=r"settings\.phrase is a secret"):
            await relay(session, later=True)
        await runtime.skip(10)
        assert "green tea" not in repr(events := await stored_events(session))
        assert [event.type for event in events] == ["send_refused"]
        seen.append((await finish(session)).output_as(Settings))
    assert seen == [settings] * 7


async def test_a_model_knows_which_fields_were_set(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")

    class Edit(pydantic.BaseModel):
        name: str | None = None
        email: str | None = None
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    cell, sent = Cell("profile"), Edit(name="new")

    @cell.method
    def echo(ctx, edit: Edit) -> Edit:
        return edit

    async with open_test_runtime(cells=[cell]) as runtime:
        got = await echo(runtime.session("s"), sent)
    assert got.model_dump(exclude_unset=True) == {"name": "new", "id": sent.id}


OSLO = datetime.datetime(2030, 3, 30, 9, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"))


@pytest.mark.parametrize(
    ("hint", "value", "complaint"),
    [(datetime.datetime, OSLO, "named time zone"), (decimal.Decimal | str, "007", "a Decimal")],
)
async def test_what_a_hint_would_change_is_refused_going_in_and_exact_coming_out(
    autojump_clock, hint, value, complaint
):
    cell = Cell("hinted")

    @cell.method
    def take(ctx, value: hint) -> None: ...

    @cell.method
    def give(ctx) -> hint:
        return value

    async with open_test_runtime(cells=[cell]) as runtime:
        with pytest.raises(InvalidRequestError, match=complaint):
            await take(runtime.session("s"), value)
        assert repr(await give(runtime.session("s"))) == repr(value)


async def test_a_call_s_result_may_be_infinite(autojump_clock):
    def distance() -> float:
        return math.inf

    async def flow(ctx, input):
        return repr(await ctx.call("distance"))

    async with open_test_runtime([Agent("flow", run=flow, tools=[distance])]) as runtime:
        assert (await finish(runtime.session("s"))).output == "inf"


async def test_an_output_is_validated_once(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")

    class Price(pydantic.BaseModel):
        cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)] = pydantic.Field(
            0, alias="euros"
        )

    async with open_test_runtime([scripted('{"euros": 3}', output=Price)]) as runtime:
        assert (await finish(runtime.session("s"))).output_as(Price).cents == 300


async def test_a_parameter_s_alias_is_what_the_model_sees(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")

    @tool
    def move(from_: Annotated[str, pydantic.Field(alias="from", description="Whence.")]) -> str:
        return from_

    async def flow(ctx, input):
        return await ctx.call(move, from_="savings")

    agents = [
        scripted(call("move", **{"from": "cash"}), "ok", tools=[move]),
        Agent("flow", run=flow, tools=[move]),
    ]
    async with open_test_runtime(agents) as runtime:
        await finish(runtime.session("a"))
        assert [each.result for each in await results(runtime.session("a"))] == ["cash"]
        assert (await finish(runtime.session("b"), agent="flow")).output == "savings"
    assert move.spec.parameters["properties"] == {
        "from": {"type": "string", "description": "Whence."}
    }


async def test_a_tool_s_iterators_and_views_become_lists(autojump_clock):
    def stock():
        return {"sent": map(str.upper, "ab"), "names": {"tea": 3}.keys()}

    async with open_test_runtime([scripted(call("stock"), "ok", tools=[stock])]) as runtime:
        await finish(session := runtime.session("s"))
        assert (await results(session))[0].result == {"sent": ["A", "B"], "names": ["tea"]}


@pytest.mark.parametrize(
    "use", [lambda rows: rows, lambda rows: dict(rows[0]), lambda rows: rows[0]["ID"]]
)
async def test_a_row_with_two_columns_of_one_name_loses_neither(autojump_clock, use):
    cell = Cell("shop")

    @cell.method
    def both(ctx, by_position: bool):
        rows = ctx.sql("SELECT 1 AS id, 2 AS id, 3 AS other")
        return [*rows[0], rows[0]["other"]] if by_position else use(rows)

    async with open_test_runtime(cells=[cell]) as runtime:
        assert await both(runtime.session("s"), True) == [1, 2, 3, 3]
        with pytest.raises(MethodError, match=r"(?i)several columns named id"):
            await both(runtime.session("s"), False)
