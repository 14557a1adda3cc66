"""What failed and what was spent, over all sessions, with none of them woken."""

import contextlib
import datetime
import shutil
import sqlite3

import pytest
import trio

from cellkeep import Agent, Budget, Hooks, InvalidRequestError, ModelError, Usage
from cellkeep.actors.models.providers.refusals import from_response
from cellkeep.actors.opening import open_for_maintenance
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.testing import ScriptedModel, call, open_test_runtime
from tests.actors.runtime import test_deliveries
from tests.formats import sample
from tests.support.helpers import ROOT, finish, forever, scripted, until

DAY = 86400


def spending(input, output, *, name="small", then="done", cached=0):
    model = ScriptedModel(
        [lambda _, reply: reply.usage(input, output, cached_tokens=cached), then], each_turn=True
    )
    model.name = name
    return model


async def tokens(runtime, by, **options):
    groups = (await runtime.usage(by=by, **options)).groups
    return {group.key: group.usage.input_tokens + group.usage.output_tokens for group in groups}


async def asleep(runtime):
    return not any(info.awake for info in (await runtime.sessions()).sessions)


class Guard:
    async def on_input(self, ctx, messages):
        await ctx.ask(spending(1, 0, name="guard"), "Is it rude?")
        if messages[0].text == "rude":
            raise InvalidRequestError("No.")
        return messages


@pytest.mark.parametrize("then", ["awake", "asleep", "crashed", "without an index"])
async def test_each_token_counts_once_for_its_agent_model_and_tenant(
    tmp_path, autojump_clock, then
):
    helper = Agent("helper", spending(100, 10), middleware=[Guard()])
    model = ScriptedModel(
        [lambda _, reply: reply.usage(2000, 200), call("helper", input="go")],
        "done",
        each_turn=True,
    )
    model.name = "large"
    agents = [Agent("lead", model, tools=[helper.as_tool()], middleware=[Guard()])]

    async def check(runtime):
        was_asleep = await asleep(runtime)
        assert await tokens(runtime, "agent") == {"lead": 6604, "helper": 333}
        assert await tokens(runtime, "model") == {"large": 6600, "small": 330, "guard": 7}
        assert await tokens(runtime, "label:tenant") == {"a, b": 4625, None: 2312}
        assert await asleep(runtime) == was_asleep

    async with open_test_runtime(agents, path=tmp_path) as runtime:
        for id in ("one", "one", "other", "deleted"):
            assert (await finish(runtime.session(id))).total_usage == Usage(2102, 210)
        with pytest.raises(InvalidRequestError):
            await runtime.session("one").execute("rude")
        await runtime.session("one").set_labels({"tenant": "a, b"})
        await runtime.session("one").fork("copy")
        await runtime.session("deleted").delete()
        await trio.sleep(3600 if then == "asleep" else 1)
        if then == "crashed":
            await runtime.restart()
        await check(runtime)
    if then == "without an index":
        (tmp_path / "index.sqlite").unlink()
        async with open_test_runtime(agents, path=tmp_path) as runtime:
            await check(runtime)


async def test_days_and_hours_outlast_a_rewind(autojump_clock):
    async with open_test_runtime([Agent("bot", spending(10, 0))]) as runtime:
        first = await finish(session := runtime.session("s"))
        began = (await session.runs()).runs[0].started_at
        await trio.sleep(2 * DAY)
        await finish(session)
        await (await session.resume("again", checkpoint_id=0)).result()
        days = [datetime.datetime.fromtimestamp(began + n * DAY, datetime.UTC) for n in (0, 2)]
        assert first.usage == Usage(10)
        assert await tokens(runtime, "day") == {f"{days[0]:%F}": 10, f"{days[1]:%F}": 20}
        assert await tokens(runtime, "hour", since=days[1]) == {f"{days[1]:%FT%H}:00Z": 20}
        assert await tokens(runtime, "agent", since=began + 3 * DAY) == {}


async def test_cost_is_by_a_budget_s_prices_or_the_public_ones_or_unknown():
    genai_prices = pytest.importorskip("genai_prices", reason="needs genai-prices")
    budget = Budget(cost=100, per="day", prices={"ours": (2, 10, 1)})
    agents = [
        Agent("own", spending(3000, 100, name="ours", cached=1000), middleware=[budget]),
        Agent("listed", spending(3000, 100, name="gpt-4o", cached=1000)),
        Agent("unknown", spending(3000, 100, name="nobody's")),
    ]
    async with open_test_runtime(agents) as runtime:
        for agent in agents:
            await finish(runtime.session(agent.name), agent=agent.name)
        report = await runtime.usage()
    counts = genai_prices.Usage(input_tokens=3000, output_tokens=100, cache_read_tokens=1000)
    listed = float(genai_prices.calc_price(counts, "gpt-4o").total_price)
    assert [(g.key, g.cost, g.unpriced_tokens) for g in report.groups] == [
        ("listed", pytest.approx(listed), 0),
        ("own", pytest.approx(0.006), 0),
        ("unknown", 0, 3100),
    ]
    assert (report.total.calls, report.total.cost) == (3, pytest.approx(listed + 0.006))


@pytest.mark.slow
async def test_failures_are_grouped_and_leave_the_list_when_they_get_through(autojump_clock):
    bugs = test_deliveries.bugs
    bugs.update({1, 2, "model"})

    def reply(request, reply):
        return ModelError("Down.", cause="outage") if "model" in bugs else "Up."

    def hook(result):
        if "model" in bugs:
            raise ValueError("No mail.")

    helper = Agent("helper", ScriptedModel(reply))
    agents = [
        Agent("bot", ScriptedModel(reply, each_turn=True)),
        Agent("lead", ScriptedModel(call("helper", input="go"), "ok"), tools=[helper.as_tool()]),
        Agent("hooked", ScriptedModel("hi"), hooks=Hooks(on_complete=hook)),
    ]
    async with open_test_runtime(agents, cells=[test_deliveries.account]) as runtime:
        for caller in ("ada", "bo"):
            await finish(runtime.session("shared", caller=caller))
            await trio.sleep(1)
        await finish(runtime.session("lead"), agent="lead")
        await finish(runtime.session("hooked"), agent="hooked")
        await test_deliveries.pay(runtime.session("sender"), [1])
        await test_deliveries.pay_later(runtime.session("ringer"), 2)
        assert [(g.cause, g.count) for g in (await runtime.failures()).causes] == [("outage", 2)]
        await trio.sleep(4 * DAY)
        page = await runtime.failures(limit=2)
        assert [(g.cause, g.count) for g in page.causes] == [
            ("exception:NameError", 2),
            ("outage", 2),
            ("exception:ValueError", 1),
        ]
        assert len((await runtime.failures(cause="exception")).failures) == 3
        assert [(f.caller, f.message) for f in page.failures] == [("ada", "Down."), ("bo", "Down.")]
        parked = (await runtime.failures(after=page.next)).failures
        assert sorted(f.kind for f in parked) == ["alarm", "hook", "send"]
        assert (await runtime.failures(since=parked[0].failed_at)).failures == parked
        assert (await runtime.failures(cause="outage")).failures == page.failures
        assert len((await runtime.failures(search="RING")).failures) == 1
        assert await asleep(runtime)
        bugs.clear()
        for failure in page.failures:
            await (await runtime.session("shared").retry(turn_id=failure.id)).result()
        for failure in parked:
            await runtime.session(failure.session_id).retry_delivery(failure.id)
        for seconds in (1, DAY):
            await trio.sleep(seconds)
            assert (await runtime.failures()).causes == ()


@pytest.mark.parametrize(
    "bad",
    [{"by": "tenant"}, {"by": "label:"}, {"since": datetime.datetime(2030, 1, 1)}, {"since": 2e12}],
)
async def test_a_grouping_or_a_time_that_is_unclear_is_refused(bad):
    async with open_test_runtime([]) as runtime:
        with pytest.raises(InvalidRequestError, match=r"label:NAME|with a zone"):
            await runtime.usage(**bad)


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_an_older_folder_s_usage_is_that_of_its_runs_before_and_after_it_wakes(
    tmp_path, version
):
    shutil.unpack_archive(ROOT / f"tests/formats/format-{version}.zip", tmp_path)
    path = Folder(tmp_path).session_path("Zoë")
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        runs = "_ck_runs" if version > 1 else "runs"
        spent = """json_set(body, '$.usage', json('{"input_tokens": 7000}'))"""
        db.execute(f"UPDATE {runs} SET body = {spent} WHERE number = 1")
        if version > 1:
            spent = "json_set(body, '$[4]', json('[5000, 0, 0, 0]'))"
            db.execute(f"UPDATE _ck_model_calls SET body = {spent} WHERE number = 1")
    async with open_test_runtime(sample.AGENTS, cells=[sample.jar], path=tmp_path) as runtime:
        before = await runtime.usage(by="model")
        assert 7000 <= before.total.usage.input_tokens < 7100
        assert (version > 1) == any(g.key and g.usage.input_tokens >= 5000 for g in before.groups)
        await runtime.session("Zoë").set_labels({"woken": "yes"})
        assert (await runtime.usage(by="model")).total.usage == before.total.usage


async def test_a_provider_s_status_parts_causes_and_its_words_reach_no_caller_of_on_input():
    def refuse(request, reply):
        return from_response(int(request.messages[-1].text), "Account 7 is overdrawn.", {}, ())

    class Asking:
        async def on_input(self, ctx, messages):
            await ctx.ask(ScriptedModel(refuse), "401")

    agents = [
        Agent("bot", ScriptedModel(refuse), model_retries=0),
        Agent("guarded", "demo", middleware=[Asking()]),
    ]
    async with open_test_runtime(agents) as runtime:
        for status in ("401", "503"):
            await finish(runtime.session(status), status)
        causes = [group.cause for group in (await runtime.failures()).causes]
        assert causes == ["http_error:401", "http_error:503"]
        with pytest.raises(ModelError) as raised:
            await runtime.session("s").execute("hi", agent="guarded")
        assert "Account" not in f"{raised.value} {raised.value.details}"


async def test_a_model_that_obeys_the_last_message_does_not_act_again_in_a_retry():
    paid, outage = [], [True]

    class Obedient:
        async def generate(self, request, reply):
            last = request.messages[-1]
            if last.text == "pay":
                await reply.tool_call("pay", {})
            elif outage:
                raise ModelError("Down.")
            else:
                await reply.text("Done.")

    def pay() -> None:
        paid.append(1)

    async with open_test_runtime([Agent("bot", Obedient(), tools=[pay])]) as runtime:
        first = await finish(session := runtime.session("s"), "pay")
        await finish(session, "hello", on_busy="enqueue")
        outage.clear()
        assert (await (await session.retry(turn_id=first.turn_id)).result()).text == "Done."
    assert paid == [1]


async def test_a_call_counts_though_its_run_is_stopped_before_it_is_recovered(
    tmp_path, autojump_clock
):
    async with open_test_runtime([scripted(["Hel", forever])], path=tmp_path) as runtime:
        await until((await runtime.session("s").execute("hi")).events(), "text_delta")
    async with open_for_maintenance(Folder(tmp_path)) as runtime:
        stopped = await runtime.session("s").interrupt()
        assert (await runtime.usage()).total.usage == stopped.run.usage != Usage()
