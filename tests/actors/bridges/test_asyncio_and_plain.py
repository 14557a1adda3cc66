import asyncio
import concurrent.futures
import subprocess
import sys
import threading

import pytest

import cellkeep
from cellkeep import NotFoundError, RunStartConflictError, StorageError, ToolContext, aio, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import (
    ROOT,
    eventually,
    finish,
    hangs_on,
    results,
    scripted,
    session_files,
    stored_events,
    transcript,
    until,
)

AGENTS = [scripted(hangs_on("wait", "half "), each_turn=True)]


def test_asyncio_embeds_serves_and_connects(tmp_path):
    async def main():
        async with (
            aio.open_runtime(tmp_path, AGENTS) as runtime,
            aio.serve(runtime, port=0) as server,
            aio.connect(server.url) as client,
        ):
            with pytest.raises(StorageError, match="in use"):
                async with aio.open_runtime(tmp_path, AGENTS):
                    pass
            for session in (runtime.session("local"), client.session("remote")):
                events = session.events()
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(events), 0.05)
                entries = [session.execute("wait") for _ in range(10)]
                outcomes = await asyncio.gather(*entries, return_exceptions=True)
                assert sum(isinstance(outcome, RunStartConflictError) for outcome in outcomes) == 9
                await session.interrupt()
                assert [
                    e for e in await until(events, "run_finished") if e.seq
                ] == await stored_events(session)
                await session.add_work("a")
                async with session.claimed("me") as item:
                    assert item.item_id == "a"
            assert len((await client.sessions()).sessions) == 2

    asyncio.run(main())


def test_an_asyncio_tool_runs_on_the_embedding_program_s_loop(tmp_path):
    @tool(asyncio=True)
    async def use_pool(ctx: ToolContext) -> bool:
        await ctx.emit("asked")
        await ctx.board().add_fact("a", 1)
        return asyncio.get_running_loop() is ctx.deps

    async def main():
        agent = scripted(call("use_pool"), "done", tools=[use_pool])
        async with aio.open_runtime(tmp_path, [agent], deps=asyncio.get_running_loop()) as runtime:
            await finish(runtime.session("s"))
            assert (await results(runtime.session("s")))[0].result is True
            assert {"custom", "fact_added"} <= {
                e.type for e in await stored_events(runtime.session("s"))
            }

    asyncio.run(main())


async def test_an_asyncio_tool_is_cancelled_with_its_run_and_an_unmarked_one_is_told_what_to_do(
    tmp_path,
):
    entered, cancelled = threading.Event(), threading.Event()

    async def nap() -> None:
        entered.set()
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    agent = scripted(
        call("nap"), call("marked"), tools=[nap, tool(name="marked", asyncio=True)(nap)]
    )
    async with cellkeep.open_runtime(tmp_path, [agent]) as runtime:
        session = runtime.session("s")
        events = (await session.execute("go")).events()
        for _ in range(3):
            seen = await until(events, "message")
        assert "@tool(asyncio=True)" in seen[-1].message.result
        await until(events, "message")
        await eventually(lambda: any(t.name == "cellkeep-asyncio" for t in threading.enumerate()))
        await session.interrupt()
        await eventually(cancelled.is_set)


async def test_the_virtual_clock_does_not_time_out_an_asyncio_tool_at_once(autojump_clock):
    @tool(asyncio=True, timeout=30)
    async def look() -> str:
        await asyncio.sleep(0.01)
        return "found"

    async with open_test_runtime([scripted(call("look"), "Done.", tools=[look])]) as runtime:
        await finish(session := runtime.session("s"))
        assert ("tool", "ok") in await transcript(session)


def test_plain_code_embeds_and_connects(tmp_path, server_process):
    server = server_process(ROOT / "examples/hello.py")
    with cellkeep.connect_blocking(server.url) as client:
        turn = client.session("s").execute("Track order 7")
        assert [event.type for event in turn.events()][-1] == "run_finished"
        assert "shipped" in client.session("s").turn(turn.id).result().text
        assert next(client.session("s").events()).seq == 1
    with (
        cellkeep.open_runtime_blocking(tmp_path / "own", AGENTS) as runtime,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        replies = threads.map(lambda id: runtime.session(id).execute("go").result().text, "abcd")
        assert list(replies) == ["done"] * 4
    with pytest.raises(cellkeep.TransportError, match="closed"):
        runtime.sessions()


async def test_pydantic_models_are_arguments_results_and_output(tmp_path):
    pydantic = pytest.importorskip("pydantic", reason="needs pydantic")

    class Line(pydantic.BaseModel):
        count: pydantic.PositiveInt

    class Order(pydantic.BaseModel):
        lines: list[Line]

    async def place(order: Order) -> Line:
        return order.lines[0]

    calls = [call("place", order={"lines": [{"count": count}]}) for count in (2, 0)]
    agent = scripted(*calls, '{"count": 2}', tools=[place], output=Line)
    async with cellkeep.open_runtime(tmp_path, [agent]) as runtime:
        assert (await finish(runtime.session("s"))).output_as(Line) == Line(count=2)
        good, bad = await results(runtime.session("s"))
    assert (good.result, "greater than 0" in bad.result) == ({"count": 2}, True)
    assert "Line" in agent.model.requests[0].tools[0].parameters["$defs"]


def test_the_archive_reads_and_follows_with_the_server_running_or_not(server_process):
    server = server_process(ROOT / "examples/hello.py")

    async def main():
        async with aio.open_archive(server.data) as archive:
            async with aio.connect(server.url) as client:
                session = client.session("s")
                await finish(session, "one")
                following = archive.follow_messages("s")
                await anext(following), await anext(following)
                await finish(session, "two")
                assert (await anext(following)).text == "two"
                assert [(row.id, row.message_count) for row in await archive.sessions()] == [
                    ("s", 4)
                ]
                events, messages = await stored_events(session), (await session.messages()).messages
            server.kill()
            stored = session_files(server.data)[0].read_bytes()
            assert [event async for event in archive.events("s")] == events
            assert tuple(await archive.messages("s")) == messages
            assert session_files(server.data)[0].read_bytes() == stored
            with pytest.raises(NotFoundError):
                await archive.messages("other")

    asyncio.run(main())


TYPED = """
import cellkeep, cellkeep.aio
from typing import assert_type

async def main() -> None:
    async with cellkeep.aio.connect("u", timeout=1) as client:
        assert_type(await client.session("s").execute("x", on_busy="enqueue"), cellkeep.Turn)
        await client.session("s").execute("x", on_busy="wait")  # type: ignore[arg-type]

with cellkeep.open_runtime_blocking("data") as runtime:
    assert_type(runtime.session("s").snapshot(), cellkeep.Snapshot)
    assert_type(runtime.session("s").retry().result().text, str)
    assert_type(runtime.sessions().sessions[0], cellkeep.SessionInfo)
    for event in runtime.session("s").events():
        if event.type == "message":
            assert_type(event.message, cellkeep.Message)
            event.state  # type: ignore[attr-defined]

async def charge(customer: str) -> int:
    return 1

async def run(ctx: cellkeep.RunContext, input: str) -> None:
    assert_type(await ctx.step("charge", charge, "a"), int)
    await ctx.step("charge", charge, 1)  # type: ignore[arg-type]
    assert_type((await ctx.board().read_document("k")).version, int)
    await ctx.board().no_such_operation()  # type: ignore[attr-defined]
    assert_type(ctx.blocking_board().read_document("k").version, int)
"""


def test_every_kind_of_handle_has_full_types(tmp_path):
    pytest.importorskip("mypy", reason="needs mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        tmp_path / "typed.py",
    ]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout


def test_the_trio_runtime_under_asyncio_says_what_to_use(tmp_path):
    with pytest.raises(cellkeep.InvalidRequestError, match=r"cellkeep\.aio"):
        asyncio.run(cellkeep.open_runtime(tmp_path).__aenter__())
