"""The middleware and the model that come with cellkeep."""

import re

import pytest
import trio

from cellkeep import (
    Agent,
    Budget,
    Fallback,
    ForbiddenError,
    InvalidRequestError,
    Limits,
    ModelError,
    Summarize,
    Usage,
    tool,
)
from cellkeep.testing import ScriptedModel, call, crash_everywhere, open_test_runtime
from tests.fakes.common import Say
from tests.fakes.server import fake_provider, status
from tests.support.helpers import THOROUGH, finish, preview_of, scripted, transcript, until


async def costs_10(request, reply):
    await reply.usage(7, 3)


@tool(on_crash="rerun")
async def again() -> None: ...


async def test_a_budget_counts_what_was_spent_before_a_crash_and_an_approval(autojump_clock):
    async def scenario(runtime):
        session = runtime.session("s")
        turn = await session.execute("go")
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        result = await turn.result()
        assert (result.status, result.error.cause) == ("failed", "budget")
        replies = [role for role, _ in await transcript(session)].count("assistant")
        # The estimate for a call that the crash cut off may use up the budget sooner.
        assert replies == 3 or (replies, result.usage.estimated_tokens // 100) == (2, 1)

    ask = tool(name="ask", approval=True)(lambda: None)
    steps = [
        [lambda request, reply: reply.usage(100), call(name)]
        for name in ("again", "ask", "again", "again")
    ]
    bot = scripted(*steps, tools=[again, ask], middleware=[Budget(300)])
    assert await crash_everywhere(scenario, [bot])


@pytest.mark.parametrize(("per", "last"), [("turn", "completed"), ("session", "failed")])
async def test_a_session_s_budget_outlasts_turns_and_rewinds(autojump_clock, per, last):
    bot = scripted([costs_10, "ok"], each_turn=True, middleware=[Budget(20, per)])
    async with open_test_runtime([bot], limits=Limits(keep_events=5)) as runtime:
        session = runtime.session("s")
        assert [(await finish(session)).status for _ in range(2)] == ["completed"] * 2
        await runtime.restart()
        assert (await (await session.resume("go", checkpoint_id=0)).result()).status == last


async def test_a_budget_counts_sub_agents(autojump_clock):
    child = scripted([costs_10, "ok"], name="child")
    tools, middleware = [child.as_tool()], [Budget(10)]
    bot = scripted(call("child", input="x"), "done", tools=tools, middleware=middleware)
    async with open_test_runtime([bot]) as runtime:
        assert (await finish(runtime.session("s"))).error.cause == "budget"


class NoteTaker:
    """Its notes list each `#word` that it has been shown, so a test can see what they cover."""

    def __init__(self):
        self.tasks, self.hangs_at = [], None

    async def generate(self, request, reply):
        if len(self.tasks) == self.hangs_at:
            await trio.sleep_forever()
        self.tasks.append(request.messages[-1].text)
        await reply.text(" ".join(tags(self.tasks[-1])) or "nothing")


def tags(text):
    return re.findall(r"#\w+", text)


def tags_sent(request):
    return tags(" ".join([request.instructions, *(each.text for each in request.messages)]))


def summarizing(notes, *steps, **options):
    middleware = [Summarize(notes, after_chars=400)]
    return scripted(*steps or ["ok"], each_turn=True, middleware=middleware, **options)


async def chat(session, numbers):
    for number in numbers:
        assert (await finish(session, f"#{number} " + "x" * 100)).status == "completed"


@pytest.mark.parametrize("history_messages", [200, 4])
async def test_each_message_is_sent_or_summarized_and_never_both(autojump_clock, history_messages):
    bot = summarizing(NoteTaker(), history_messages=history_messages)
    async with open_test_runtime([bot]) as runtime:
        await chat(runtime.session("s"), range(12))
        assert len(await transcript(runtime.session("s"))) == 24
    assert tags_sent(bot.model.requests[-1]) == [f"#{n}" for n in range(12)]
    assert max(len(request.messages) for request in bot.model.requests) <= 7


async def test_a_summary_is_not_made_twice(autojump_clock):
    notes = NoteTaker()
    bot = summarizing(notes, "a b", delay=1)
    async with open_test_runtime([bot]) as runtime:
        await chat(session := runtime.session("s"), range(3))
        turn = await session.execute("#3 " + "x" * 100)
        await until(turn.events(), "text_delta")
        await runtime.crash()
        assert (await turn.result()).status == "completed"
        calls = (await session.model_calls(turn_id=turn.id)).calls
    assert len(notes.tasks) == 1
    assert [each.asked_by for each in calls] == ["Summarize", None]


async def test_a_rewind_drops_later_summaries(autojump_clock):
    bot = summarizing(NoteTaker())
    async with open_test_runtime([bot]) as runtime:
        await chat(session := runtime.session("s"), range(5))
        checkpoint = (await session.checkpoints()).checkpoints[-1]
        await chat(session, range(5, 12))
        await (await session.resume("#new", checkpoint_id=checkpoint.id)).result()
    assert tags_sent(bot.model.requests[-1]) == ["#0", "#1", "#2", "#3", "#4", "#new"]


async def test_a_summary_that_is_stopped_halfway_parts_no_result_from_its_call(autojump_clock):
    async def fetch() -> str:
        return "y" * 350

    notes = NoteTaker()
    bot = summarizing(notes, call("fetch"), "ok", tools=[fetch])
    async with open_test_runtime([bot]) as runtime:
        await chat(session := runtime.session("s"), [0])
        notes.hangs_at = 1
        await session.execute("#1")
        await trio.sleep(5)
        await session.interrupt()
        notes.hangs_at = None
        await finish(session, "#2")
    assert {request.messages[0].role for request in bot.model.requests} == {"user"}


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_long_chat_stays_in_the_window(dialect):
    turns = 1000 if THOROUGH and dialect == "openai-chat" else 60
    async with fake_provider(dialect=dialect, otherwise="word " * 30, context=3000) as provider:
        middleware = [Summarize(provider.model(), after_chars=2000)]
        async with open_test_runtime(
            [Agent("bot", provider.model(), middleware=middleware)]
        ) as runtime:
            await chat(session := runtime.session("s"), range(turns))
            assert len(await transcript(session)) == 2 * turns
            # New notes outdate the signatures on earlier thinking, which is then left out.
            assert not [said for said in provider.refusals if "signature" not in said]
            assert len(provider.refusals) < turns / 4
            provider.refusals.clear()
        async with open_test_runtime([Agent("bare", provider.model())]) as runtime:
            await chat(runtime.session("s"), range(60))
            assert provider.refusals


async def test_a_long_message_is_summarized_to_its_end(autojump_clock):
    bot = summarizing(notes := NoteTaker())
    async with open_test_runtime([bot]) as runtime:
        await finish(runtime.session("s"), "#first " + "x" * 1000 + " #last")
        await finish(runtime.session("s"), "#next")
    assert tags_sent(bot.model.requests[-1]) == ["#first", "#last", "#next"]
    assert max(map(len, notes.tasks)) < 600


@pytest.mark.parametrize("step", [" ", ModelError("Bad key.")])
async def test_a_summary_that_fails_fails_the_turn_and_loses_nothing(autojump_clock, step):
    bot = summarizing(ScriptedModel(step))
    async with open_test_runtime([bot]) as runtime:
        await chat(session := runtime.session("s"), range(3))
        assert (await finish(session, "x" * 100)).error.cause == "no_summary"
        assert len(await transcript(session)) == 7


async def test_a_fallback_takes_half_a_reply_back(autojump_clock):
    model = Fallback(
        ScriptedModel(["half a ", ModelError("Down.")]), ScriptedModel("whole", delay=1)
    )
    async with open_test_runtime([Agent("bot", model)]) as runtime:
        turn = await runtime.session("s").execute("go")
        assert preview_of(await until(turn.events(), "text_delta", text="whole")) == "whole"
        assert (await turn.result()).text == "whole"
        (record,) = (await runtime.session("s").model_calls()).calls
    assert [each.error and each.error.message for each in record.attempts] == ["Down.", None]


async def test_a_fallback_goes_from_one_provider_to_another_in_mid_chat():
    async with (
        fake_provider(Say(calls=[("again", {})]), status(529), dialect="anthropic") as first,
        fake_provider("spare", dialect="openai-responses") as second,
    ):
        bot = Agent("bot", Fallback(first.model(), second.model()), tools=[again])
        async with open_test_runtime([bot]) as runtime:
            assert (await finish(runtime.session("s"))).text == "spare"
            assert (await finish(runtime.session("s"))).text == "ok"
    assert first.refusals + second.refusals == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: Budget(0),
        lambda: Budget("5"),
        lambda: Budget(5, per="week"),
        lambda: Summarize("demo", after_chars=500, keep_chars=500),
        lambda: Summarize(5),
        Fallback,
    ],
)
def test_bad_settings_are_refused_at_once(make):
    with pytest.raises(InvalidRequestError):
        make()


@pytest.mark.parametrize("width", [1, 3])
async def test_a_budget_stops_sub_agents_at_any_depth_and_side_by_side(autojump_clock, width):
    digger = scripted(*[[costs_10, call("again")]] * 20, "no", name="digger", tools=[again])
    lead = scripted(
        [call("digger", input="x")] * width, "no", name="lead", tools=[digger.as_tool()]
    )
    bot = scripted(call("lead", input="x"), "no", tools=[lead.as_tool()], middleware=[Budget(100)])
    async with open_test_runtime([bot]) as runtime:
        result = await finish(runtime.session("s"))
    spent = result.total_usage.input_tokens + result.total_usage.output_tokens
    assert (result.error.cause, spent) == ("budget", 10 * len(digger.model.requests))
    assert 100 <= spent <= 100 + 20 * (width - 1)


async def test_a_stopped_grandchild_s_tokens_reach_the_top(autojump_clock):
    @tool
    async def dig() -> None:
        await trio.sleep_forever()

    digger = scripted([costs_10, call("dig")], name="digger", tools=[dig])
    lead = scripted([costs_10, call("digger", input="x")], name="lead", tools=[digger.as_tool()])
    bot = scripted([costs_10, call("lead", input="x")], tools=[lead.as_tool()])
    async with open_test_runtime([bot]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.interrupt()
        await runtime.skip(10)
        assert (await turn.result()).total_usage == Usage(21, 9)


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_a_call_that_is_cut_off_is_estimated(autojump_clock, ending):
    async def slow(request, reply):
        await reply.text("x" * 400)
        await trio.sleep(10)
        await reply.usage(7, 3)

    async with open_test_runtime([scripted(slow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("y" * 200)
        await runtime.skip(5)
        await (session.interrupt() if ending == "stop" else runtime.crash())
        expected = {"stop": Usage(50, 100, 0, 0, 150), "crash": Usage(57, 3, 0, 0, 50)}
        assert (await turn.result()).usage == expected[ending]


@pytest.mark.parametrize("cut_offs", [1, 3])
async def test_notes_that_are_cut_off_are_not_used(autojump_clock, cut_offs):
    asked = []

    async def write_notes(request, reply):
        asked.append(request)
        await reply.text("half" if len(asked) <= cut_offs else "whole")
        await reply.finish("length" if len(asked) <= cut_offs else "stop")

    summarize = Summarize(ScriptedModel(write_notes), after_chars=1000)
    bot = scripted("ok", each_turn=True, instructions="Be brief.", middleware=[summarize])
    async with open_test_runtime([bot]) as runtime:
        result = [await finish(runtime.session("s"), "x" * 600) for _ in range(2)][-1]
    if cut_offs == 3:
        assert (result.error.cause, len(bot.model.requests)) == ("no_summary", 1)
    else:
        request = bot.model.requests[-1]
        assert (request.instructions, request.messages[0].role) == ("Be brief.", "user")
        assert "<notes>\nwhole\n</notes>" in request.messages[0].text


async def test_one_long_turn_is_summarized_and_keeps_its_input(autojump_clock):
    sent = []

    def read() -> str:
        return "x" * 300

    class Reader:
        async def generate(self, request, reply):
            sent.append(request.messages)
            await (reply.tool_call("read") if len(sent) < 20 else reply.text("done"))

    summarize = Summarize(ScriptedModel("notes"), after_chars=1000)
    async with open_test_runtime(
        [Agent("bot", Reader(), tools=[read], middleware=[summarize])]
    ) as runtime:
        assert (await finish(runtime.session("s"), "the task")).text == "done"
    for messages in sent:
        roles = "".join(message.role[0] for message in messages)
        assert re.fullmatch("uu?(at){0,3}", roles)
        assert "the task" in [message.text for message in messages]


@pytest.mark.parametrize("then", ["goes on", "is stopped"])
async def test_a_call_that_is_cut_off_by_a_crash_is_counted(autojump_clock, then):
    async with open_test_runtime([scripted("one two three", delay=1)]) as runtime:
        turn = await runtime.session("s").execute("word " * 80)
        await runtime.skip(1.5)
        await runtime.crash()
        if then == "is stopped":
            await runtime.session("s").interrupt()
        assert (await turn.result()).usage.estimated_tokens >= 100


async def test_a_budget_binds_a_model_that_reports_no_usage(autojump_clock):
    class Silent:
        async def generate(self, request, reply):
            await reply.tool_call("again", {})

    agent = Agent("bot", Silent(), tools=[again], middleware=[Budget(250)])
    async with open_test_runtime([agent]) as runtime:
        result = await finish(runtime.session("s"), "word " * 80)
    assert (result.error.cause, result.usage.estimated_tokens // 100) == ("budget", 3)


async def test_what_screening_spends_counts_even_if_the_input_starts_no_turn(autojump_clock):
    class Moderate:
        async def on_input(self, ctx, messages):
            await ctx.ask(ScriptedModel([lambda _, reply: reply.usage(100), "fine"]), "Is it?")
            if messages[0].text == "rude":
                raise ForbiddenError("No.")
            return messages

    async with open_test_runtime([scripted("ok", delay=9, middleware=[Moderate()])]) as runtime:
        turn = await (session := runtime.session("s")).execute("hello")
        with pytest.raises(ForbiddenError):
            await session.execute("rude", on_busy="enqueue")
        await session.abandon((await session.execute("later", on_busy="enqueue")).id)
        await session.set_alarm("tomorrow", "wake up", delay=86400)
        assert (await turn.result()).total_usage.input_tokens == 400
