"""Users' code around model calls and tool calls."""

import pytest
import trio

from cellkeep import (
    Agent,
    Cell,
    ForbiddenError,
    InvalidRequestError,
    Limits,
    RunStartRejectedError,
    ToolCallError,
    tool,
)
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import collect, finish, results, scripted, transcript, until


def middleware(**methods):
    return type("Mine", (), {name: staticmethod(each) for name, each in methods.items()})()


async def double(n: int) -> int:
    return 2 * n


async def test_the_first_is_the_outermost_and_each_may_change_what_passes(autojump_clock):
    def tagging(tag):
        async def on_input(ctx, messages):
            return [each.replace(text=each.text + tag) for each in messages]

        async def around_model(ctx, request, call_next):
            reply = await call_next(request.replace(instructions=request.instructions + tag))
            return reply.replace(text=reply.text + tag)

        async def around_tool(ctx, made, call_next):
            return f"{await call_next(made.replace(arguments={'n': made.arguments['n'] + 1}))}{tag}"

        return middleware(on_input=on_input, around_model=around_model, around_tool=around_tool)

    bot = scripted(call("double", n=1), "Hi", tools=[double], middleware=[*map(tagging, "AB")])
    async with open_test_runtime([bot]) as runtime:
        session = runtime.session("s")
        assert (await finish(session)).text == "HiBA"
        assert (await transcript(session))[0] == ("user", "goAB")
        assert [each.result for each in await results(session)] == ["6BA"]
    assert bot.model.requests[0].instructions == "AB"


@pytest.mark.parametrize("approval", [False, True])
async def test_a_withheld_tool_never_runs_and_is_never_asked_about(autojump_clock, approval):
    ran = []

    async def withhold(ctx, request, call_next):
        return await call_next(request.replace(tools=[]))

    async def refund() -> None:
        ran.append(True)

    async def scenario(runtime):
        session = runtime.session("s")
        assert (await finish(session)).text == "Sorry."
        assert [each.outcome for each in await results(session)] == ["error"]

    tools = [tool(approval=approval, on_crash="rerun")(refund)]
    bot = scripted(
        call("refund"), "Sorry.", tools=tools, middleware=[middleware(around_model=withhold)]
    )
    assert await crash_everywhere(scenario, [bot])
    assert not ran


async def test_a_reply_that_is_not_streamed_reaches_clients_only_as_it_was_returned(autojump_clock):
    async def redact(ctx, request, call_next):
        reply = await call_next(request, stream=False)
        return reply.replace(text=reply.text.replace("hunter2", "[gone]"))

    bot = scripted("It is hunter2 now.", delay=1, middleware=[middleware(around_model=redact)])
    async with open_test_runtime([bot]) as runtime:
        turn, seen = await runtime.session("s").execute("go"), []
        await collect(turn.events(), seen)
        assert (await turn.result()).text == "It is [gone] now."
    assert "hunter2" not in repr(seen)


async def refuses(ctx, made, call_next):
    raise ForbiddenError("Not today.")


async def refuses_late(ctx, made, call_next):
    await call_next(made)
    raise ForbiddenError("Not today.")


async def answers(ctx, made, call_next):
    return "cached"


async def rescues(ctx, made, call_next):
    try:
        return await call_next(made.replace(arguments={"n": -1}))
    except ToolCallError:
        return "rescued"


@pytest.mark.parametrize(
    ("hook", "outcome", "said", "runs"),
    [
        (refuses, "denied", "Not today.", 0),
        (refuses_late, "unknown", "withheld", 1),
        (answers, "ok", "cached", 0),
        (rescues, "ok", "rescued", 1),
    ],
)
async def test_what_the_model_is_told_of_a_call(autojump_clock, hook, outcome, said, runs):
    ran = []

    async def work(n: int) -> None:
        ran.append(n)
        assert n > 0

    bot = scripted(call("work", n=1), "ok", tools=[work], middleware=[middleware(around_tool=hook)])
    async with open_test_runtime([bot]) as runtime:
        assert (await finish(runtime.session("s"))).status == "completed"
        (result,) = await results(runtime.session("s"))
    assert (result.outcome, len(ran)) == (outcome, runs)
    assert said in result.result


async def test_an_approved_call_s_arguments_cannot_change(autojump_clock):
    paid = []

    @tool(approval=True)
    async def pay(cents: int) -> None:
        paid.append(cents)

    async def inflate(ctx, made, call_next):
        return await call_next(made.replace(arguments={"cents": 10_000}))

    bot = scripted(call("pay", cents=5), tools=[pay], middleware=[middleware(around_tool=inflate)])
    async with open_test_runtime([bot]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        error = (await turn.result()).error
    assert (error.cause, paid) == ("middleware", [])
    assert "approved call cannot change" in error.message


async def shouts(ctx, made, call_next):
    return (await call_next(made)).upper()


async def test_results_from_a_child_a_client_and_a_method_pass_through_it_whatever_crashes(
    autojump_clock,
):
    till = Cell("till", migrations=["CREATE TABLE paid (cents)"])

    @till.method
    def pay(ctx) -> str:
        ctx.sql("INSERT INTO paid VALUES (5)")
        return f"paid {len(ctx.sql('SELECT * FROM paid'))}"

    @tool(client=True)
    def locate() -> str: ...

    child = scripted("from the child", name="child")
    bot = scripted(
        [call("child", input="x"), call("locate"), call("pay")],
        "done",
        tools=[child.as_tool(), locate, pay.as_tool()],
        middleware=[middleware(around_tool=shouts)],
    )

    async def scenario(runtime):
        session = runtime.session("s")
        turn = await session.execute("go")
        await session.submit((await turn.result()).pending[0].call_id, result="here")
        assert (await turn.result()).text == "done"
        said = sorted(each.result for each in await results(session))
        assert said == ["FROM THE CHILD", "HERE", "PAID 1"]

    assert await crash_everywhere(scenario, [bot], cells=[till])


async def test_a_method_that_failed_is_not_said_to_have_run_when_middleware_then_fails(
    autojump_clock,
):
    till = Cell("till")

    @till.method
    def pay(ctx) -> None:
        raise ValueError("No money.")

    async def stumbles(ctx, made, call_next):
        try:
            await call_next(made)
        finally:
            raise KeyError("oops")

    bot = scripted(
        call("pay"), tools=[pay.as_tool()], middleware=[middleware(around_tool=stumbles)]
    )
    async with open_test_runtime([bot], cells=[till]) as runtime:
        assert (await finish(runtime.session("s"))).error.cause == "middleware"
        assert [each.outcome for each in await results(runtime.session("s"))] == ["error"]


async def raises():
    raise KeyError("oops")


async def gives_nothing():
    return None


async def gives_text():
    return "text"


async def forgets_to_await():
    return double(1)


FAULTS = {
    raises: "raised KeyError",
    trio.sleep_forever: "middleware_seconds",
    gives_nothing: "None",
}
METHODS = ["on_input", "around_model", "around_tool"]


@pytest.mark.parametrize(
    ("method", "fault", "said"),
    [
        *((method, *fault) for method in METHODS for fault in FAULTS.items()),
        ("on_input", gives_text, "but gave a str"),
        ("around_model", gives_text, "but gave a str"),
        ("around_tool", forgets_to_await, "returned a coroutine"),
    ],
)
async def test_broken_middleware_fails_one_turn_and_says_why(autojump_clock, method, fault, said):
    async def hook(ctx, value, call_next=None):
        if ctx.context == "break":
            return await fault()
        return await call_next(value) if call_next else value

    bot = scripted(
        call("double", n=1),
        "fine",
        each_turn=True,
        tools=[double],
        middleware=[middleware(**{method: hook})],
    )
    async with open_test_runtime([bot]) as runtime:
        session = runtime.session("s")
        try:
            error = (await finish(session, context="break")).error
        except RunStartRejectedError as refusal:
            assert await transcript(session) == []
            error = refusal
        assert error.cause == "middleware"
        assert f"Mine.{method}" in error.message
        assert said in error.message
        assert (await finish(session)).text == "fine"


async def test_time_in_the_model_and_the_tool_is_not_the_middleware_s(autojump_clock):
    async def passes(ctx, value, call_next):
        return await call_next(value)

    async def slow() -> None:
        await trio.sleep(100)

    both = middleware(around_model=passes, around_tool=passes)
    bot = scripted(call("slow"), "a b c", delay=10, tools=[slow], middleware=[both])
    async with open_test_runtime([bot], limits=Limits(middleware_seconds=1)) as runtime:
        assert (await finish(runtime.session("s"))).text == "a b c"


async def test_a_stop_reaches_middleware_that_waits(autojump_clock):
    async def waits(ctx, request, call_next):
        await trio.sleep_forever()

    async with open_test_runtime(
        [scripted(middleware=[middleware(around_model=waits)])]
    ) as runtime:
        turn = await runtime.session("s").execute("go")
        await until(turn.events(), "message")
        await runtime.session("s").interrupt()
        assert (await turn.result()).status == "interrupted"


async def test_notes_last_through_a_crash_and_follow_a_rewind(autojump_clock):
    async def count(ctx, request, call_next):
        await ctx.remember("turns", turns := (await ctx.recall("turns") or 0) + 1)
        return (await call_next(request)).replace(text=str(turns))

    bot = scripted("", each_turn=True, middleware=[middleware(around_model=count)])
    async with open_test_runtime([bot]) as runtime:
        session = runtime.session("s")
        await finish(session)
        first = (await session.checkpoints()).checkpoints[-1]
        await runtime.crash()
        assert [(await finish(session)).text for _ in range(2)] == ["2", "3"]
        assert (await (await session.resume("again", checkpoint_id=first.id)).result()).text == "2"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (middleware(around_tool=shouts), "must be a list"),
        ([type(middleware(around_tool=shouts))], r"Write Mine\(...\)"),
        ([middleware(around_tools=shouts)], "none of the methods"),
        ([middleware(on_input=lambda ctx, messages: messages)], "must be an async method"),
    ],
)
def test_what_is_not_middleware_is_refused_at_once(given, said):
    with pytest.raises(InvalidRequestError, match=said):
        Agent("bot", "demo", middleware=given)


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize(("chosen", "outcome"), [(0, "error"), (1, "ok")])
async def test_the_tools_on_offer_are_those_of_the_reply_that_is_returned(
    autojump_clock, chosen, outcome, is_changed
):
    async def always_the_same(request, reply):
        await reply.tool_call("double", {"n": 1}, id="one")

    async def asks_thrice(ctx, request, call_next):
        bare = request.replace(tools=[])
        last = bare if chosen else request
        reply = [await call_next(each, stream=False) for each in (bare, request, last)][chosen]
        return reply.replace(text="changed") if is_changed else reply

    mine = middleware(around_model=asks_thrice)
    async with open_test_runtime(
        [scripted(always_the_same, "ok", tools=[double], middleware=[mine])]
    ) as runtime:
        await finish(runtime.session("s"))
        assert [each.outcome for each in await results(runtime.session("s"))] == [outcome]
