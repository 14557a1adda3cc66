"""Promises that hold for each feature alone, where two features meet."""

import contextvars
import datetime
import json
import logging
import zoneinfo

import attrs
import pytest
import trio

from cellkeep import (
    Agent,
    Hooks,
    InvalidRequestError,
    Limits,
    Message,
    NotFoundError,
    ToolContext,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import (
    collect,
    finish,
    forever,
    results,
    scripted,
    stored_events,
    transcript,
)

who = contextvars.ContextVar("who", default="nobody")


async def test_no_context_variable_passes_between_callers(autojump_clock):
    seen = []

    async def look() -> None:
        seen.append(who.get())

    hooks = Hooks(on_complete=lambda _: seen.append(who.get()))
    agent = scripted(call("look"), "ok", each_turn=True, tools=[look], hooks=hooks)
    who.set("the app")
    async with open_test_runtime([agent]) as runtime:
        for name in ("Alice", "Bob"):
            who.set(name)
            await finish(runtime.session("s"))
        await trio.sleep(1)
    assert seen == ["the app"] * 4


async def test_p10_a_family_has_a_share_and_a_stop_gets_through(autojump_clock):
    child = scripted(forever, name="child")
    parent = scripted([call("child", input="go")] * 200, "done", tools=[child.as_tool()])
    agents = [parent, scripted("hi", name="quiet"), scripted(forever, name="busy")]
    async with open_test_runtime(agents, limits=Limits(awake_sessions=40)) as runtime:
        family = runtime.session("parent")
        await family.execute("go")
        await trio.sleep(30)
        assert len(child.model.requests) == 10
        assert (await finish(runtime.session("neighbour"), agent="quiet")).text == "hi"
        for number in range(30):  # Now every place is taken, and the parent is asleep.
            await runtime.session(f"busy {number}").execute("go", agent="busy")
        await trio.sleep(30)
        assert (await family.interrupt()).run.status == "interrupted"
        await trio.sleep(30)
        children = [each for each in (await runtime.sessions()).sessions if each.parent]
        assert [each.status for each in children] == ["interrupted"] * 10


@pytest.mark.slow
async def test_every_child_of_many_deep_families_finishes_in_few_places(autojump_clock):
    leaf = scripted("a b", name="leaf", delay=5)
    child = scripted([call("leaf", input="go")] * 3, "ok", name="child", tools=[leaf.as_tool()])
    parent = scripted([call("child", input="go")] * 6, "done", tools=[child.as_tool()])
    async with open_test_runtime([parent], limits=Limits(awake_sessions=6)) as runtime:
        turns = [await runtime.session(name).execute("go") for name in "abcd"]
        with trio.fail_after(3600):
            assert {(await turn.result()).text for turn in turns} == {"done"}
    assert len(leaf.model.requests) == 72


@pytest.mark.parametrize("kind", [KeyboardInterrupt, GeneratorExit])
@pytest.mark.parametrize("where", ["async", "thread", "asyncio", "update_state", "model"])
async def test_p10_what_user_code_raises_never_stops_the_server(kind, where):
    def boom(*_):
        raise kind

    async def async_boom():
        boom()

    async def update(ctx: ToolContext):
        ctx.update_state(boom)

    function = {"thread": lambda: boom(), "update_state": update}.get(where, async_boom)
    made = tool(name="boom", asyncio=where == "asyncio")(function)
    agent = scripted(boom if where == "model" else call("boom"), "sorry", tools=[made])
    async with open_test_runtime([agent]) as runtime:
        result = await finish(runtime.session("s"))
        said = (
            result.error.message
            if result.error
            else (await results(runtime.session("s")))[0].result
        )
    assert kind.__name__ in said


def new_york(*fields, fold=0):
    return datetime.datetime(
        *fields, fold=fold, tzinfo=zoneinfo.ZoneInfo("America/New_York")
    ).timestamp()


@pytest.mark.parametrize("fold", [0, 1])
async def test_a_cron_alarm_in_the_hour_that_comes_twice(autojump_clock, fold):
    async with open_test_runtime([scripted("ok", each_turn=True)]) as runtime:
        await trio.sleep(new_york(2030, 11, 3, 1, 15, fold=fold) - runtime.now())
        session = runtime.session("s")
        alarm = (
            await session.set_alarm("a", "ring", cron="30 1 * * *", timezone="America/New_York")
        ).alarm
        assert alarm.due == new_york(2030, 11, 3, 1, 30, fold=fold)
        await trio.sleep(7200)
        assert len(await transcript(session)) == 2
        assert (await session.snapshot()).alarms[0].due == new_york(2030, 11, 4, 1, 30)


@pytest.mark.parametrize(
    ("schedule", "hours"),
    [
        ({"at": "2030-01-01T10:00Z"}, 10),
        ({"at": "2030-01-01T10:00", "timezone": "Europe/Oslo"}, 9),
        ({"at": "2030-01-01 10:00:00+01"}, 9),
        ({"at": datetime.datetime(2030, 1, 1, 10, tzinfo=datetime.UTC)}, 10),
        ({"cron": "@daily"}, 24),
        ({"cron": "@Hourly "}, 1),
    ],
)
async def test_times_as_people_write_them(autojump_clock, schedule, hours):
    async with open_test_runtime([scripted()]) as runtime:
        alarm = (await runtime.session("s").set_alarm("a", "ring", **schedule)).alarm
        assert alarm.due - runtime.now() == pytest.approx(hours * 3600)


async def test_an_alarm_runs_the_agent_that_set_it_and_the_chat_stays_with_its_own(autojump_clock):
    async def remind(ctx: ToolContext) -> None:
        ctx.set_alarm("later", "ring", delay=60)

    first = scripted(call("remind"), "set", "", "rang", name="first", tools=[remind])
    async with open_test_runtime([first, scripted("hi", name="second", each_turn=True)]) as runtime:
        session = runtime.session("s")
        await finish(session)
        await finish(session, agent="second")
        await trio.sleep(100)
        await finish(session)
        assert [run.agent for run in (await session.runs()).runs] == ["first", "second"] * 2


async def test_one_alarm_s_failure_stops_no_other(autojump_clock, monkeypatch, tmp_path):
    agents = [scripted("ok", each_turn=True)]
    async with open_test_runtime(agents, path=tmp_path) as runtime:
        await runtime.session("s").set_alarm(
            "lost zone", "one", cron="@hourly", timezone="Europe/Oslo"
        )
        for name in ("two", "three"):
            await runtime.session("s").set_alarm(name, name, every=3601)

    def missing(name):
        raise zoneinfo.ZoneInfoNotFoundError(name)

    monkeypatch.setattr(zoneinfo, "ZoneInfo", missing)
    async with open_test_runtime(agents, path=tmp_path, limits=Limits(alarms=1)) as runtime:
        await runtime.crash(down_for=4000)
        await trio.sleep(10)
        assert {text for _, text in await transcript(runtime.session("s"))} == {
            "one",
            "two",
            "three",
            "ok",
        }


@pytest.mark.parametrize("limits", [Limits(keep_events=8), Limits(keep_messages=4)])
async def test_retention_keeps_the_state_that_a_session_began_with(autojump_clock, limits):
    async def count(ctx, input):
        if input != "edited":
            ctx.update_state(lambda state: {"n": state["n"] + 1})
        return "ok"

    async with open_test_runtime([Agent("count", run=count)], limits=limits) as runtime:
        await (session := runtime.session("s")).save_state({"n": 0}, 0)
        for _ in range(12):
            await finish(session)
        assert 0 not in [each.id for each in (await session.checkpoints()).checkpoints]
        await session.fork("fork")
        for each in (session, runtime.session("fork")):
            await (await each.resume("edited", checkpoint_id=0)).result()
            assert (await each.snapshot()).state == {"n": 0}


async def test_retention_removes_a_busy_parent_s_finished_children(autojump_clock):
    child = scripted("found", name="child")
    parent = scripted(call("child", input="go"), "done", each_turn=True, tools=[child.as_tool()])
    async with open_test_runtime([parent], limits=Limits(keep_days=7)) as runtime:
        for _ in range(20):
            assert (await finish(runtime.session("s"))).text == "done"
            await trio.sleep(86400)
        assert len((await runtime.sessions()).sessions) in (8, 9)
        assert (await runtime.session("s").delete()).deleted
        assert (await runtime.sessions()).sessions == ()


PAYING = scripted(call("pay"), "paid", tools=[tool(name="pay", approval=True)(lambda: "ok")])


async def test_p9_a_call_gets_its_result_though_the_agent_has_become_a_custom_run(
    autojump_clock, tmp_path
):
    async def run(ctx, input):
        return "custom"

    async with open_test_runtime([PAYING], path=tmp_path) as runtime:
        waiting = await finish(runtime.session("s"))
    async with open_test_runtime([Agent("bot", run=run)], path=tmp_path) as runtime:
        session = runtime.session("s")
        await session.submit(waiting.pending[0].call_id, approved=True)
        await (await session.turn(waiting.turn_id)).result()
        assert (await transcript(session))[2:] == [
            ("tool", "not_executed"),
            ("assistant", "custom"),
        ]


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_an_answer_for_a_renamed_agent_is_refused_and_can_be_given_later(
    autojump_clock, tmp_path, caplog, in_a_child
):
    def agents(name):
        paying = attrs.evolve(PAYING, name=name)
        return [
            scripted(call(name, input="go"), "paid", name="top", tools=[paying.as_tool()])
            if in_a_child
            else paying
        ]

    async with open_test_runtime(agents("bot"), path=tmp_path) as runtime:
        waiting = await finish(runtime.session("s"))
        await runtime.restart()
    with caplog.at_level(logging.WARNING):
        async with open_test_runtime(agents("renamed"), path=tmp_path) as runtime:
            assert "wait for the agent 'bot', which is not registered: 's" in caplog.text
            with pytest.raises(NotFoundError, match="'bot', which is not registered"):
                await runtime.session("s").submit(waiting.pending[0].call_id, approved=True)
    async with open_test_runtime(agents("bot"), path=tmp_path) as runtime:
        await runtime.session("s").submit(waiting.pending[0].call_id, approved=True)
        assert (await (await runtime.session("s").turn(waiting.turn_id)).result()).text == "paid"


class Awkward:
    def model_dump(self, mode):
        raise RuntimeError("No dump.")

    def __repr__(self):
        raise RuntimeError("No repr.")


def nested(depth):
    @attrs.frozen
    class Box:
        inner: object

    value = None
    for _ in range(depth):
        value = Box(value)
    return value


@pytest.mark.parametrize(
    "make",
    [Awkward, lambda: {(1, 2): Awkward()}, lambda: nested(5000), lambda: nested(200), lambda: 10**5000, lambda: ["\ud800"] * 30_000],
)  # fmt: skip
async def test_a_tool_that_returned_is_ok_whatever_the_value(autojump_clock, make):
    async def work(ctx: ToolContext):
        ctx.update_state(lambda state: {"done": True})
        return make()

    async with open_test_runtime([scripted(call("work"), "ok", tools=[work])]) as runtime:
        session = runtime.session("s")
        assert (await finish(session)).text == "ok"
        await runtime.restart()
        assert ((await results(session))[0].outcome, (await session.snapshot()).state) == (
            "ok",
            {"done": True},
        )


@pytest.mark.parametrize(
    ("change", "after"),
    [
        (lambda s: s.pop("coupon"), {"cart": [{"id": 1}]}),
        (lambda s: s.pop("cart"), {"coupon": "C"}),
        (lambda s: s["cart"].pop(), {"coupon": "C", "cart": []}),
        (lambda s: s.pop("absent", {}), {"coupon": "C", "cart": [{"id": 1}]}),
        (lambda s: s.setdefault("seen", []), {"coupon": "C", "cart": [{"id": 1}], "seen": []}),
        (lambda s: s.popitem(), {"coupon": "C"}),
        (lambda s: {"was": s["coupon"]}, {"was": "C"}),
        (lambda s: {}, {}),
    ],
)
async def test_update_state_never_takes_a_piece_for_the_whole(autojump_clock, change, after):
    async def work(ctx: ToolContext) -> None:
        ctx.update_state(change)

    async with open_test_runtime([scripted(call("work"), "ok", tools=[work])]) as runtime:
        session = runtime.session("s")
        await session.save_state({"coupon": "C", "cart": [{"id": 1}]}, 0)
        await finish(session)
        assert (await session.snapshot()).state == after


async def test_twenty_updates_of_one_document_all_land(autojump_clock):
    async with open_test_runtime([]) as runtime:
        board = runtime.session("s")
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(board.update_document, "count", lambda n: (n or 0) + 1)
        assert (await board.read_document("count")).value == 20


@pytest.mark.parametrize("text", ["new", ""])
def test_a_message_s_text_cannot_be_changed_in_vain(text):
    message = Message(id="m", role="user", text="old")
    with pytest.raises(InvalidRequestError, match=r"parts=\(\)"):
        attrs.evolve(message, text=text)
    assert attrs.evolve(message, text=text, parts=()).text == text
    assert attrs.evolve(message, parts=(attrs.evolve(message.parts[0], text=text),)).text == text
    assert Message(id="copy", role="user", parts=message.parts).text == "old"


@pytest.mark.parametrize(
    "limit", [{"mailbox": None}, {"idle_seconds": None}, {"tool_threads": 1.5}]
)
def test_a_limit_that_cannot_work_is_refused_at_once(limit):
    with pytest.raises(InvalidRequestError, match=next(iter(limit))):
        Limits(**limit)


async def test_a_search_finds_the_same_awake_and_asleep(autojump_clock):
    async with open_test_runtime([]) as runtime:
        for id in ("Émile", "a*[b]^", "other"):
            await runtime.session(id).save_state(1, 0)
        for _ in ("awake", "asleep"):
            for search, found in [("émile", "Émile"), ("A*[B]^", "a*[b]^"), ("*", "a*[b]^")]:
                assert [each.id for each in (await runtime.sessions(search=search)).sessions] == [
                    found
                ]
            await runtime.restart()


async def test_a_message_s_id_stays_unique_in_a_long_transcript(autojump_clock):
    async with open_test_runtime([scripted("ok", each_turn=True)]) as runtime:
        session = runtime.session("s")
        for _ in range(2):
            await finish(session, [{"id": f"m{number}", "text": "hi"} for number in range(600)])
        ids = [
            event.message.id for event in await stored_events(session) if event.type == "message"
        ]
        assert len(ids) == len(set(ids)) == 1202


async def test_a_long_fork_reaches_its_subscriber_and_its_model_whole(autojump_clock):
    agent = scripted("ok", each_turn=True, history_messages=5000)
    async with open_test_runtime([agent]) as runtime, trio.open_nursery() as nursery:
        await finish(runtime.session("s"), [{"text": str(number)} for number in range(1500)])
        fork, seen = runtime.session("fork"), []
        nursery.start_soon(collect, fork.events(), seen)
        await trio.sleep(1)
        await runtime.session("s").fork("fork")
        await finish(fork)
        await trio.sleep(1)
        assert [event for event in seen if event.seq] == await stored_events(fork)
        assert len(agent.model.requests[-1].messages) == 1502
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"n": 1, 2: {"rows": rows}}])
async def test_a_long_result_is_stored_exactly(autojump_clock, wrap):
    value = wrap([{"id": number} for number in range(12_000)])

    async def rows():
        return value

    async with open_test_runtime([scripted(call("rows"), "ok", tools=[rows])]) as runtime:
        await finish(session := runtime.session("s"))
        stored = await session.read_artifact((await results(session))[0].artifact_id)
    assert stored.data.decode() == json.dumps(value, separators=(",", ":"))


async def test_an_alarm_that_rang_with_no_agent_runs_once_there_is_one(autojump_clock, tmp_path):
    async with open_test_runtime([], path=tmp_path) as runtime:
        await runtime.session("s").set_alarm("wake", "Ring.", delay=1)
        await trio.sleep(2)
    async with open_test_runtime([scripted("Rung.")], path=tmp_path) as runtime:
        await trio.sleep(1)
        assert (await runtime.session("s").snapshot()).messages[-1].text == "Rung."


async def test_no_checkpoint_sends_a_model_an_empty_transcript(autojump_clock):
    async with open_test_runtime([scripted("Hello.")]) as runtime:
        session = runtime.session("s")
        await finish(session)
        await (await session.resume("Again.", checkpoint_id=0)).result()
        empty = (await session.checkpoints()).checkpoints[0]
        with pytest.raises(ValueError, match="needs an input"):
            await session.resume(checkpoint_id=empty.id)
        assert (await session.snapshot()).message_count == 2
