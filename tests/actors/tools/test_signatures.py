"""Tools, instructions and output types as people write them."""

import datetime
import enum
import functools
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Generic, Literal, NotRequired, TypedDict, TypeVar, Unpack

import attrs
import pytest
import trio
from msgspec import Meta

from cellkeep import InvalidRequestError, ToolContext, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted


@dataclass
class Card:
    number: str
    cents: int = 0


@attrs.frozen
class Transfer:
    iban: str
    cents: int = 0


class Voucher(TypedDict):
    number: str
    campaign: str
    backup: NotRequired[Card | Transfer]


@dataclass
class Basket:
    payment: Card | Transfer
    rest: list["Basket"] = field(default_factory=list)


async def called(function, **arguments):
    """What the model is told when it calls the tool so."""
    made = function if hasattr(function, "spec") else tool(function)
    async with open_test_runtime(
        [scripted(call(made.name, **arguments), "ok", tools=[made])]
    ) as runtime:
        await finish(runtime.session("s"))
        (result,) = await results(runtime.session("s"))
    return result.outcome, result.result


async def check_hint(hint, given, built, wrong):
    got = []

    async def take(value: hint) -> None:
        got.append(value)

    assert (await called(take, value=given), got) == (("ok", None), [built])
    outcome, complaint = await called(take, value=wrong)
    assert (outcome, "value" in complaint, got) == ("error", True, [built])
    jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema")
    validator = jsonschema.Draft202012Validator(tool(take).spec.parameters)
    assert validator.is_valid({"value": given})
    assert not validator.is_valid({"value": wrong})


@pytest.mark.parametrize(
    ("hint", "given", "built", "wrong"),
    [
        (Card | Transfer, {"iban": "NO1"}, Transfer("NO1"), {"cents": 1}),
        (Card | Transfer | None, None, None, 3),
        (Card | Voucher, {"number": "1", "campaign": "c"}, {"number": "1", "campaign": "c"}, {}),
        (Voucher, {"number": "1", "campaign": "c", "backup": {"number": "2"}}, {"number": "1", "campaign": "c", "backup": Card("2")}, {"number": "1"}),
        (Annotated[list[Card | Transfer], "How."], [{"number": "1"}], [Card("1")], [{}]),
        (dict[str, tuple[Card | Transfer, ...]], {"a": [{"iban": "x"}]}, {"a": (Transfer("x"),)}, {"a": [1]}),
        (Basket, {"payment": {"number": "1"}, "rest": [{"payment": {"iban": "x"}}]}, Basket(Card("1"), [Basket(Transfer("x"))]), {"payment": {"number": "1"}, "rest": [{}]}),
        (datetime.date | Literal["today"], "2030-01-02", datetime.date(2030, 1, 2), 1),
        (list[int] | list[str], ["a"], ["a"], [None]),
        (Path, "a/b", Path("a/b"), 1),
        (ipaddress.IPv4Address | None, "127.0.0.1", ipaddress.IPv4Address("127.0.0.1"), 1),
        (Iterable[int], [1], [1], ["a"]),
    ],
)  # fmt: skip
async def test_plain_python(autojump_clock, hint, given, built, wrong):
    await check_hint(hint, given, built, wrong)


async def test_pydantic_s_types_and_constraints(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")
    annotated_types = pytest.importorskip("annotated_types")

    class Colour(enum.StrEnum):
        red = "red"

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    T = TypeVar("T")

    @dataclass
    class Box(Generic[T]):
        item: T
        count: Annotated[int, pydantic.Field(ge=1)] = 1

    voucher = {"number": "1", "campaign": "c"}
    tagged = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    for case in [
        (Cat | Dog, {"kind": "dog"}, Dog(kind="dog"), {"kind": "cow"}),
        (list[tagged], [{"kind": "cat"}], [Cat(kind="cat")], [{}]),
        (Cat | Card | str, {"number": "1"}, Card("1"), 1),
        (Annotated[int, pydantic.Field(ge=1)], 1, 1, 0),
        (Annotated[int, annotated_types.Lt(5)] | None, 4, 4, 5),
        (Annotated[list[Voucher], pydantic.Field(min_length=1)], [voucher], [voucher], []),
        (Annotated[int, Meta(ge=1), pydantic.Field(description="n")], 1, 1, 0),
        (Annotated[str | None, pydantic.Field(pattern="^a")], "ab", "ab", "b"),
        (Annotated[bytes, pydantic.Field(description="n")], "aGk=", b"hi", 1),
        (Annotated[str, pydantic.AfterValidator(str.upper)], "a", "A", 1),
        (Box[Path], {"item": "a"}, Box(Path("a")), {"item": "a", "count": 0}),
        (Literal[Colour.red], "red", Colour.red, "blue"),
        (pydantic.PositiveInt, 1, 1, -1),
        (pydantic.HttpUrl, "https://a.example/", pydantic.HttpUrl("https://a.example/"), 1),
        (Annotated[Voucher, pydantic.Field()], *[{"number": "1", "campaign": "c"}] * 2, {}),
    ]:
        await check_hint(*case)


async def test_defaults_and_descriptions_as_fastapi_writes_them(autojump_clock):
    fastapi = pytest.importorskip("fastapi", reason="needs fastapi")
    from pydantic import Field

    @tool
    async def search(
        text: str = fastapi.Query(description="What to find."),
        limit: int = Field(10, le=50, description="How many."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        page: Annotated[int, fastapi.Query(ge=1, description="From 1.")] = 1,
        city: str = None,  # noqa: RUF013
        zip: str = fastapi.Query(None, max_length=5),
    ):
        return [text, limit, tags, page, city]

    schema = search.spec.parameters
    descriptions = [each.get("description") for each in schema["properties"].values()]
    assert descriptions == ["What to find.", "How many.", None, "From 1.", None, None]
    assert schema["required"] == ["text"]
    assert await called(search, text="a", city=None, zip=None) == ("ok", ["a", 10, [], 1, None])
    assert (await called(search, text="a", limit=51))[0] == "error"

    def needs(db=fastapi.Depends(dict)): ...  # noqa: B008

    with pytest.raises(InvalidRequestError, match="ToolContext"):
        tool(needs)


@pytest.mark.parametrize(
    "docstring",
    [
        "Find.\n\nArgs:\n    city (str): Where\n        to look.\n",
        "Find.\n\nParameters\n----------\ncity : str\n    Where to look.\n",
        "Find.\n\n:param city: Where to look.\n:returns: Things.",
    ],
)
def test_descriptions_in_docstrings(docstring):
    def find(city: str, other: Annotated[int, "Its own."]): ...

    find.__doc__ = docstring
    city, other = tool(find).spec.parameters["properties"].values()
    assert (city["description"].split(), other["description"]) == (
        ["Where", "to", "look."],
        "Its own.",
    )


async def test_other_kinds_of_parameter_and_of_callable(autojump_clock):
    @dataclass
    class Local:
        size: int

    async def odd(a: "Local", b=2, /, ctx: ToolContext | None = None, **more: int):
        return [a.size, b, ctx.session_id, more]

    assert await called(tool(odd), a={"size": 1}, c=3) == ("ok", [1, 2, "s", {"c": 3}])
    assert (await called(tool(odd), a={"size": 1}, c="three"))[0] == "error"
    assert (await called(tool(odd), a={"size": 1}, ctx=1))[0] == "error"

    def logged(function):
        return functools.wraps(function)(lambda *given, **named: function(*given, **named))

    class Shop:
        name = "ours"

        @tool(approval=False)
        @logged
        async def find(self, **query: Unpack[Voucher]):
            """Args:
            number: Which.
            """
            return [self.name, query]

    assert Shop().find.spec.parameters["properties"]["number"]["description"] == "Which."
    assert await called(Shop().find, number="1", campaign="c") == (
        "ok",
        ["ours", {"number": "1", "campaign": "c"}],
    )


async def test_a_mistake_in_one_member_of_a_union_never_builds_another(autojump_clock):
    @dataclass
    class Everything:
        dry: bool = False

    async def delete(what: Card | Everything): ...

    outcome, complaint = await called(delete, what={"number": 1})
    assert (outcome, "Expected `str`" in complaint) == ("error", True)


async def test_classes_of_one_name_and_aliases(autojump_clock):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")
    order, user = (
        pydantic.create_model(
            name, status=(enum.Enum("Status", {word: word}), pydantic.Field(alias="is"))
        )
        for name, word in [("Order", "paid"), ("User", "banned")]
    )
    given = [{"is": "paid"}, {"is": "banned"}]
    await check_hint(tuple[order, user], given, (order(**given[0]), user(**given[1])), given[::-1])
    assert (await read_as(order, 'So: {"is": "paid"}')).output_as(order) == order(**given[0])


async def test_async_instructions_and_approval_predicates_are_awaited(autojump_clock):
    async def instructions(state):
        await trio.sleep(1)
        return f"State: {state}"

    async def is_large(cents):
        return cents > 10

    pay = tool(name="pay", approval=is_large)(lambda cents: cents)
    steps = call("pay", cents=1), call("pay", cents=99)
    agent = scripted(*steps, instructions=instructions, tools=[pay])
    async with open_test_runtime([agent]) as runtime:
        (pending,) = (await finish(runtime.session("s"))).pending
    assert (pending.arguments, agent.model.requests[0].instructions) == ({"cents": 99}, "State: {}")


async def read_as(kind, text):
    async with open_test_runtime([scripted(text, output=kind, output_retries=0)]) as runtime:
        return await finish(runtime.session("s"))


@pytest.mark.parametrize(
    "text",
    [
        'Sure! Here it is: {"number": "```1}"}. Anything else? :-[',
        '```JSON\r\n{"number": "```1}"}\r\n```\r\nSee [1].',
        'First:\n```python\nprint({"a": 1})\n```\nThen:\n```json\n{"number": "```1}"}\n```',
        '```json\n{"number": "```1}"}',
        '```json {"number": "```1}"} ```',
        '<think>Maybe {"number": "2"}?</think>\n{"number": "```1}"}',
        '\ufeff{"number": "```1}"}',
        'With {placeholders} and {"a": 1}, I get {"number": "```1}"}, so: {"number": "```1}"}',
    ],
)
async def test_json_is_read_however_a_model_wraps_it(autojump_clock, text):
    assert (await read_as(Card | Transfer, text)).output_as(Card | Transfer) == Card("```1}")


@dataclass
class Tally:
    n: int = 0


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Tally, 'Either {"n": 1} or {"n": 2}.'),
        (Tally, '```json\n{"n": 1}\n```\nThe answer: {"n": 2}'),
        (Tally, '{"old": oops, "new": {"n": 1}}'),
        (Tally, '{n: 5, old: {"n": 1}}'),
        (Tally, 'Draft {"n": 1}. Final: {"n": "two"}'),
        (Tally, 'Draft {"n": 1}. Final: {"n": 2'),
        (Tally, 'The tool said {"error": "timeout"}, so I have no answer.'),
        (list[int], "The ids are 4, 5 and 6 [1]."),
        (list[str], "- [ ] nothing yet"),
        (int, "Not `3`; it is 4."),
    ],
)
async def test_an_answer_is_never_guessed(autojump_clock, kind, text):
    assert (await read_as(kind, text)).error.cause == "invalid_output"


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        (list[int], "Ids: [4]", [4]),
        (int, "So:\n```\n4\n```", 4),
        (Tally, "```json\n{}\n```", {}),
    ],
)
async def test_short_answers(autojump_clock, kind, text, answer):
    assert (await read_as(kind, text)).output == answer
