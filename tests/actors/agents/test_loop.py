import asyncio
import datetime
import enum
import threading
import time
from typing import Annotated, Literal

import attrs
import pytest
import trio

from cellkeep import (
    Agent,
    Hooks,
    InvalidRequestError,
    Limits,
    ModelError,
    ToolContext,
    Usage,
    open_runtime,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import eventually, finish, hangs_on, results, scripted, transcript


@tool
async def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


async def test_calls_run_side_by_side_and_results_land_as_they_come(autojump_clock):
    @tool
    async def nap(seconds: int) -> int:
        await trio.sleep(seconds)
        return seconds

    agent = scripted([call("nap", seconds=600), call("nap", seconds=5)], "done", tools=[nap])
    async with open_test_runtime([agent]) as runtime:
        session, began = runtime.session("s"), runtime.now()
        assert (await finish(session)).text == "done"
        assert [message.result for message in await results(session)] == [5, 600]
        assert runtime.now() - began == pytest.approx(600)
        assert len((await session.runs()).runs) == 1


async def test_a_turn_with_one_tool_takes_four_commits(autojump_clock):
    async with open_test_runtime([scripted(call("add", a=1), "two", tools=[add])]) as runtime:
        await finish(runtime.session("s"))
        assert runtime.commits == 4


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("add", '{"a": ', "must be a JSON object"),
        ("add", "[1]", "must be a JSON object"),
        ("add", {"a": "one"}, "Expected `int`"),
        ("add", {}, "missing required field `a`"),
        ("add", {"a": 1, "c": 2}, "unknown argument 'c'"),
        ("nothing", {}, "no tool 'nothing'"),
        ("boom", "", "ZeroDivisionError"),
        ("leave", None, "SystemExit"),
    ],
)
async def test_a_bad_call_is_an_error_for_the_model(autojump_clock, name, arguments, complaint):
    def boom() -> float:
        return 1 / 0

    async def leave() -> None:
        raise SystemExit(1)

    agent = scripted(
        lambda _, reply: reply.tool_call(name, arguments), "sorry", tools=[add, boom, leave]
    )
    async with open_test_runtime([agent]) as runtime:
        assert (await finish(runtime.session("s"))).text == "sorry"
        (result,) = await results(runtime.session("s"))
        assert result.outcome == "error"
        assert complaint in result.result


class Size(enum.Enum):
    SMALL = "small"


@attrs.frozen
class Box:
    size: Size
    due: datetime.date


async def test_arguments_are_built_from_their_hints_and_the_context_is_hidden(autojump_clock):
    @tool
    def ship(
        ctx: ToolContext, box: Box, by: Annotated[Literal["air", "sea"], "The route."] = "sea"
    ):
        """Ship a box."""
        assert box == Box(Size.SMALL, datetime.date(2030, 1, 2))
        return {"box": box, "by": by, "deps": ctx.deps, "session": ctx.session_id}

    box = {"size": "small", "due": "2030-01-02"}
    agent = scripted(call("ship", box=box), "done", tools=[ship])
    async with open_test_runtime([agent], deps="db") as runtime:
        await finish(runtime.session("s"))
        (result,) = await results(runtime.session("s"))
    assert result.result == {"box": box, "by": "sea", "deps": "db", "session": "s"}
    (spec,) = agent.model.requests[0].tools
    assert (spec.description, spec.parameters["required"]) == ("Ship a box.", ["box"])
    assert spec.parameters["properties"]["by"] == {
        "enum": ["air", "sea"],
        "description": "The route.",
    }


async def test_p9_repeated_and_missing_call_ids_are_made_unique(autojump_clock):
    keys = []

    @tool
    async def note(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)

    async def sloppy(request, reply):
        for id in ("same", "same", None):
            await reply.tool_call("note", id=id)

    async with open_test_runtime([scripted(sloppy, sloppy, "done", tools=[note])]) as runtime:
        await finish(runtime.session("s"))
        messages = (await runtime.session("s").messages()).messages
    ids = [made.id for message in messages for made in message.tool_calls]
    assert len(set(ids)) == len(set(keys)) == 6
    assert sorted(m.call_id for m in messages if m.call_id) == sorted(ids)


async def test_text_that_sqlite_would_refuse_is_repaired_or_refused_at_the_door(autojump_clock):
    async def odd() -> object:
        return {"text": "a\ud800", "thing": object()}

    async with open_test_runtime([scripted(call("odd"), "b\udfff\0", tools=[odd])]) as runtime:
        session = runtime.session("s")
        with pytest.raises(InvalidRequestError, match="surrogate"):
            await session.execute("\ud800")
        assert (await finish(session)).text == "b\ufffd\0"
        assert (await results(session))[0].outcome == "ok"


async def test_the_step_limit_fails_the_turn_and_usage_adds_up(autojump_clock):
    step = [call("add", a=1), lambda _, reply: reply.usage(10, 1)]
    agent = scripted(step, step, step, "done", tools=[add], max_steps=2)
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        result = await finish(session)
        assert (result.error.cause, result.usage) == ("step_limit", Usage(20, 2))
        result = await (await session.retry()).result()
        assert (result.text, result.usage) == ("done", Usage(30, 3))


@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (3, 4), (None, 41)])
async def test_model_retries_are_bounded_unless_lifted(autojump_clock, retries, attempts):
    def outage(request, reply):
        return ModelError("down", retryable=True) if len(agent.model.requests) <= 40 else "back"

    agent = scripted(outage, model_retries=retries)
    async with open_test_runtime([agent]) as runtime:
        result = await finish(runtime.session("s"))
    assert len(agent.model.requests) == attempts
    assert result.text == "back" if retries is None else result.error.code == "model_error"


async def test_a_plain_tool_that_outlives_its_timeout_is_unknown(tmp_path):
    proceed, effects = threading.Event(), []

    @tool(timeout=0.05)
    def pay() -> None:
        proceed.wait()
        effects.append("paid")

    async with open_runtime(tmp_path, [scripted(call("pay"), "done", tools=[pay])]) as runtime:
        await finish(runtime.session("s"))
        proceed.set()
        await eventually(lambda: effects)
        assert [result.outcome for result in await results(runtime.session("s"))] == ["unknown"]


async def test_p10_blocked_tools_use_only_their_own_session_s_threads(tmp_path):
    proceed, entered = threading.Event(), []

    def block(ctx: ToolContext) -> None:
        entered.append(ctx.session_id)
        if ctx.session_id == "stuck":
            proceed.wait()

    agent = scripted([call("block")] * 5, "done", tools=[block])
    async with open_runtime(tmp_path, [agent], limits=Limits(tool_threads=2)) as runtime:
        stuck = await runtime.session("stuck").execute("go")
        await eventually(lambda: len(entered) == 2)
        try:
            with trio.fail_after(20):
                assert (await finish(runtime.session("free"))).text == "done"
            assert entered.count("stuck") == 2
        finally:
            proceed.set()
        assert (await stuck.result()).text == "done"


async def test_an_async_tool_that_blocks_is_named_in_the_log(autojump_clock, caplog):
    async def hog() -> None:
        time.sleep(0.3)

    async with open_test_runtime([scripted(call("hog"), "done", tools=[hog])]) as runtime:
        assert (await finish(runtime.session("s"))).text == "done"
    assert "The tool hog blocked" in caplog.text


async def test_each_run_fires_one_hook_after_its_commit(autojump_clock):
    fired = []

    def hook(name):
        async def record(result):
            fired.append((name, (await session.read_turn(result.turn_id)).result.status))

        return record

    def behave(request, reply):
        steps = {"fail": ModelError("no"), "ask": call("gated")}
        return steps.get(request.messages[-1].text, hangs_on("wait"))

    names = ["complete", "fail", "interrupt", "superseded", "suspend"]
    hooks = Hooks(**{f"on_{name}": hook(name) for name in names})
    gated = tool(name="gated", approval=True)(lambda: None)
    async with open_test_runtime(
        [scripted(behave, each_turn=True, tools=[gated], hooks=hooks)]
    ) as runtime:
        session = runtime.session("s")
        for input, on_busy in [
            ("go", "reject"),
            ("fail", "reject"),
            ("wait", "reject"),
            ("wait", "interrupt"),
            ("ask", "supersede"),
        ]:
            await session.execute(input, on_busy=on_busy)
            await trio.sleep(1)
        await session.abort()
        await trio.sleep(1)
    statuses = ["completed", "failed", "interrupted", "superseded", "suspended"]
    assert fired == list(zip(names, statuses, strict=True))


async def test_instructions_are_computed_from_the_state(autojump_clock):
    agent = scripted("hi", instructions=lambda state: f"Call them {state['name']}.")
    async with open_test_runtime([agent]) as runtime:
        await runtime.session("s").save_state({"name": "Captain"}, 0)
        await finish(runtime.session("s"))
    assert agent.model.requests[0].instructions == "Call them Captain."


@attrs.frozen
class Forecast:
    degrees: int


async def test_typed_output_is_asked_for_again_on_a_mismatch(autojump_clock):
    replies = ["Warm.", '{"degrees": "hot"}', 'Here:\n```json\n{"degrees": 21}\n```']
    agents = [
        scripted(*replies, output=Forecast),
        scripted(*replies, output=Forecast, output_retries=1, name="strict"),
    ]
    async with open_test_runtime(agents) as runtime:
        result = await finish(runtime.session("a"))
        assert (result.output, result.output_as(Forecast)) == ({"degrees": 21}, Forecast(21))
        assert "Expected `int`" in agents[0].model.requests[-1].messages[-1].text
        assert (await finish(runtime.session("b"), agent="strict")).error.cause == "invalid_output"


@pytest.mark.parametrize(
    "bound", [{"history_messages": n} for n in (1, 6, 7, 11)] + [{"history_chars": 400}]
)
async def test_the_history_window_holds_whole_exchanges(autojump_clock, bound):
    agent = scripted(
        [call("add", a=1), call("add", a=2)], "ok", each_turn=True, tools=[add], **bound
    )
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        for number in range(12):
            await finish(session, f"{number:02}")
            if number == 6:
                await runtime.restart()
        assert len(await transcript(session)) == 60
    sizes = [len(request.messages) for request in agent.model.requests]
    assert max(sizes) <= max(4, bound.get("history_messages", 19))
    assert sizes[14:] == sizes[-2:] * 5  # The same window from the file as from memory.
    for request in agent.model.requests:
        assert request.messages[0].role == "user"
        made = {made.id for message in request.messages for made in message.tool_calls}
        assert made == {message.call_id for message in request.messages if message.call_id}


async def test_a_history_to_start_from_must_be_valid(autojump_clock):
    calling = {"role": "assistant", "tool_calls": [{"id": "c", "name": "add"}]}
    answer = {"role": "tool", "call_id": "c", "result": 2}
    async with open_test_runtime([scripted("unused", "done")]) as runtime:
        session = runtime.session("s")
        for bad in (
            [],
            "  ",
            [calling],
            [answer],
            [calling, {"text": "x"}, answer],
            [{"txt": "x"}],
        ):
            with pytest.raises(InvalidRequestError):
                await session.execute(bad)
        history = [{"role": "user", "content": "1+1"}, calling, answer, {"text": "Thanks"}]
        assert (await finish(session, history)).text == "done"
        copied = (await session.messages()).messages[:-1]
        assert (await finish(runtime.session("copy"), list(copied))).text == "done"


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: Agent("a b", "demo"), "cannot name"),
        (lambda: Agent("a"), "either a model or a run"),
        (lambda: Agent("a", "gpt-5"), "not a model"),
        (lambda: Agent("a", "demo", tools=[add, add]), "two tools named 'add'"),
        (lambda: Agent("a", "demo", tools=[Agent("b", "demo")]), "as_tool"),
        (lambda: Agent("a", run=print), "async"),
        (lambda: tool(name="t", on_crash="retry")(lambda: 1), "on_crash"),
        (lambda: tool(name="t")(lambda *values: 1), "by name"),
    ],
)
def test_mistakes_in_definitions_are_explained(define, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        define()


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


def raising(error):
    def step(*arguments):
        raise error

    return step


@pytest.mark.parametrize(
    "error",
    [
        asyncio.CancelledError(),
        BaseExceptionGroup("", [SystemExit()]),
        UnprintableError(),
        ModelError(7, cause=OSError()),
    ],
    ids=["cancelled", "group", "unprintable", "odd-fields"],
)
async def test_p10_whatever_user_code_raises_stays_in_its_run(autojump_clock, error):
    def in_state(ctx: ToolContext) -> None:
        ctx.update_state(raising(SystemExit()))

    agents = [
        scripted(call("t"), "done", name="tool", tools=[tool(name="t")(lambda: raising(error)())]),
        scripted(raising(error), name="model"),
        scripted(call("in_state"), name="state", tools=[in_state]),
    ]
    async with open_test_runtime(agents) as runtime:
        ended = [(await finish(runtime.session(a.name), agent=a.name)).status for a in agents]
        await runtime.restart()
        assert ended == [(await runtime.session(a.name).snapshot()).status for a in agents]
    assert ended == ["completed", "failed", "failed"]


async def test_a_flood_of_events_is_an_error_and_a_timeout_stays_unknown(autojump_clock):
    async def flood(ctx: ToolContext) -> None:
        while True:
            ctx.emit("tick")

    @tool(timeout=1)
    async def messy() -> None:
        try:
            await trio.sleep_forever()
        finally:
            raise ConnectionError

    async with open_test_runtime(
        [scripted(call("flood"), call("messy"), "done", tools=[flood, messy])]
    ) as runtime:
        await finish(runtime.session("s"))
        assert [result.outcome for result in await results(runtime.session("s"))] == [
            "error",
            "unknown",
        ]
