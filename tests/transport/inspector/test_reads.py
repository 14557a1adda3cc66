"""What the page is told, with no browser: through crashes, rewinds and retention, and for bad input."""

import contextlib
import sqlite3

import httpx2
import pytest
import trio

from cellkeep import Agent, Limits
from cellkeep.testing import ScriptedModel, call
from tests.support.helpers import finish, served, session_files
from tests.transport.inspector import app


@contextlib.asynccontextmanager
async def inspected(path, agents, limits=None):
    async with (
        served(path, agents, limits, [app.shop]) as (runtime, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):

        async def read(name, **arguments):
            return (await http.post(f"/v1/sessions/s/{name}", json=arguments)).json()

        read.http = http
        yield runtime.session("s"), read


def rows_of(trace):
    return [(span["kind"], span["name"], span["status"]) for span in trace["spans"]]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("DELETE FROM sales", "only reads"),
        ("WITH x AS (SELECT 1) INSERT OR ROLLBACK INTO sales SELECT 1, 2, 3 FROM x", "only reads"),
        ("UPDATE sales SET count = 0 RETURNING *", "only reads"),
        ("DROP TABLE sales", "only reads"),
        ("CREATE TABLE more (a)", "only reads"),
        ("CREATE TEMP TABLE more (a)", "TEMP"),
        ("PRAGMA query_only = OFF", "PRAGMA"),
        ("COMMIT", "Leave out"),
        ("ATTACH ':memory:' AS other", "attach"),
        ("SELECT 1; DELETE FROM sales", "one statement"),
        ("SELECT * FROM _ck_runs", "reserved"),
        ("SELECT ?", "bindings"),
        ("SELECT 'a\0'", "null"),
        ("SELECT zeroblob(1e9)", "bytes"),
        ("SELEC 1", "syntax error"),
        ("WITH x(n) AS (SELECT 1 UNION ALL SELECT n FROM x) SELECT max(n) FROM x", "stopped after"),
    ],
)
async def test_a_bad_query_says_why_and_changes_nothing(tmp_path, sql, said):
    async with inspected(tmp_path, []) as (session, read):
        await session.invoke("shop.sell", {"item": "tea"})
        error = (await read("_query", sql=sql))["error"]
        assert (error["cause"], said in error["message"]) == ("bad_query", True), error
        await session.invoke("shop.sell", {"item": "tea", "count": 2})
        assert (await read("_query", sql="SELECT sum(count), 9e999, NULL FROM sales"))["rows"] == [
            [["number", "3"], ["number", "inf"], ["null", "NULL"]]
        ]


async def test_an_endless_query_gives_its_first_page(tmp_path):
    async with inspected(tmp_path, []) as (_, read):
        sql = "WITH x(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM x) SELECT n FROM x"
        page = await read("_query", sql=sql, first=50)
    assert (page["rows"][0], len(page["rows"]), page["count"]) == ([["number", "51"]], 50, None)
    assert session_files(tmp_path) == []


async def test_a_method_s_traceback_is_in_the_trace_and_in_no_event(tmp_path):
    async with inspected(tmp_path, [app.desk]) as (session, read):
        result = await finish(session, "sell")
        trace = await read("_trace", turn_id=result.turn_id)
        (error,) = [span["error"] for span in trace["spans"] if span["kind"] == "tool"]
        assert "count must be positive" in error["message"]
        assert error["where"].endswith("in sell")
        assert "positive" not in str(await read("read_events"))


@pytest.mark.parametrize("asyncio", [False, True])
async def test_nested_and_stopped_steps_outlast_a_restart_and_later_turns(tmp_path, asyncio):
    started = trio.Event()
    token = trio.lowlevel.current_trio_token()

    async def hang():
        import anyio

        token.run_sync_soon(started.set)
        await anyio.sleep_forever()

    async def run(ctx, input):
        async def outer():
            return await ctx.step("inner", lambda text, client: len(text), "x" * 5000, object())

        await ctx.step("outer", outer)
        if input == "hang":
            await ctx.step("hang", hang)

    agents = [Agent("flow", run=run, asyncio=asyncio)]
    async with inspected(tmp_path, agents) as (session, read):
        turn = await session.execute("hang")
        await started.wait()
        assert (await read("_doing"))["steps"] == ["hang"]
        await session.interrupt()
        await finish(session, "again")
    async with inspected(tmp_path, agents) as (session, read):
        trace = await read("_trace", turn_id=turn.id)
        assert [(span["name"], span["depth"], span["status"]) for span in trace["spans"]] == [
            ("flow", 0, "interrupted"),
            ("outer", 1, "ok"),
            ("inner", 2, "ok"),
            ("hang", 1, "stopped"),
        ]
        opened = (await read("_trace", turn_id=turn.id, span_id=trace["spans"][2]["id"]))["open"]
        assert opened["details"] == {"input_text": "str, object", "output_text": "5000"}


async def test_a_rewound_turn_still_shows_what_its_model_was_sent(tmp_path):
    model = ScriptedModel(call("refund", order=1), "done", each_turn=True)
    async with inspected(tmp_path, [Agent("bot", model, tools=[app.refund])]) as (session, read):
        asked = await finish(session, "old")
        await session.submit(asked.pending[0].call_id, approved=True)
        await (await session.turn(asked.turn_id)).result()
        await (await session.resume("new", checkpoint_id=0)).result()
        trace = await read("_trace", turn_id=asked.turn_id)
        assert rows_of(trace) == [
            ("run", "bot", "continued"),
            ("model", "ScriptedModel", "ok"),
            ("wait", "refund", "approved"),
            ("run", "bot", "completed"),
            ("tool", "refund", "ok"),
            ("model", "ScriptedModel", "ok"),
        ]
        assert (trace["turn"]["rewound"], trace["checkpoint_id"]) == ("all", None)
        sent = await read("_sent", number=1)
        assert [each["message"]["text"] for each in sent["messages"]] == ["old"]


async def test_a_long_trace_is_paged_and_retention_drops_old_notes(tmp_path):
    async def run(ctx, input):
        for number in range(int(input)):
            await ctx.step("count", int, number)

    limits = Limits(keep_events=300, shutdown_grace_seconds=0)
    async with inspected(tmp_path, [Agent("flow", run=run)], limits) as (session, read):
        first = await finish(session, "250")
        page = await read("_trace", turn_id=first.turn_id, first=200)
        assert (page["count"], len(page["spans"]), page["is_trimmed"]) == (251, 51, False)
        assert (await read("_trace", turn_id=first.turn_id, span_id=page["spans"][0]["id"]))[
            "first"
        ] == 200
        await finish(session, "450")
        old = await read("_trace", turn_id=first.turn_id)
        assert (old["is_trimmed"], rows_of(old)) == (True, [("run", "flow", "completed")])
        assert "no turn" in (await read("_trace", turn_id="nope"))["error"]["message"]
    with contextlib.closing(sqlite3.connect(session_files(tmp_path)[0])) as db:
        assert db.execute("SELECT count(*) FROM _ck_work_notes").fetchone()[0] < 400


async def test_markdown_that_is_too_deep_or_too_long_loses_no_text(tmp_path):
    async with inspected(tmp_path, []) as (_, read):

        async def parsed(texts):
            return (await read.http.post("/inspector/_markdown", json={"texts": texts})).json()

        assert await parsed([">" * 5000 + "deep", "a\r\nb &amp; <b>"]) == {
            "trees": [None, [["p", {"start": None}, "a", "\n", "b & <b>"]]]
        }
        assert "at most" in (await parsed(["x" * 100_001]))["error"]["message"]
        assert "list of strings" in (await parsed("x"))["error"]["message"]


async def test_steps_side_by_side_keep_their_own_inner_steps(tmp_path):
    async def run(ctx, input):
        async def outer(name):
            await ctx.step(f"in {name}", trio.lowlevel.checkpoint)

        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(ctx.step, name, outer, name)

    async with inspected(tmp_path, [Agent("flow", run=run)]) as (session, read):
        trace = await read("_trace", turn_id=(await finish(session, "go")).turn_id)
    names = [span["name"] for span in trace["spans"][1:]]
    assert sorted([names[:2], names[2:]]) == [["a", "in a"], ["b", "in b"]]


async def test_arguments_that_middleware_changed_are_shown_too(tmp_path):
    class Swap:
        async def around_tool(self, ctx, call, call_next):
            return await call_next(call.replace(arguments={"item": "tea"}))

    model = ScriptedModel(call("price", item="cake"), "done")
    agents = [Agent("bot", model, tools=[app.price], middleware=[Swap()])]
    async with inspected(tmp_path, agents) as (session, read):
        turn_id = (await finish(session, "go")).turn_id
        (tool,) = [
            s for s in (await read("_trace", turn_id=turn_id))["spans"] if s["kind"] == "tool"
        ]
        details = (await read("_trace", turn_id=turn_id, span_id=tool["id"]))["open"]["details"]
    assert (details["input"], details["changed_input"]) == ({"item": "cake"}, "item")


async def test_a_rewind_runs_the_agent_that_it_names(tmp_path):
    agents = [Agent(name, ScriptedModel(name, each_turn=True)) for name in "ab"]
    async with inspected(tmp_path, agents) as (session, read):
        for name in "ab":
            await finish(session, f"to {name}", agent=name)
        assert "needs a checkpoint_id" in (await read("resume", agent="a"))["error"]["message"]
        assert (await (await session.resume(checkpoint_id=1, agent="a")).result()).text == "a"
        assert [turn["title"] for turn in (await read("_turns"))["turns"]] == [
            "to a",
            "to b",
            "to a",
        ]
