"""A real server process, really killed."""

import os
import signal

import pytest

from cellkeep import connect
from tests.support.helpers import eventually, preview_of, results, transcript, until

APP = """
    import os, pathlib, time, trio
    from cellkeep import Agent, ToolContext, tool
    from cellkeep.testing import ScriptedModel, call

    first_life = not os.path.exists("lived")
    pathlib.Path("lived").touch()

    async def pause(request, reply):
        await trio.sleep(float(os.environ.get("PAUSE", 600)) if first_life else 0)

    def pay(ctx: ToolContext) -> str:
        with open("effects", "a") as file:
            print(ctx.idempotency_key, file=file)
        time.sleep(600 if first_life else 0)
        return "paid"

    def done(request, reply):
        pathlib.Path("finished").touch()
        return "done"

    talker = Agent("talker", ScriptedModel(["one two ", pause, "three"]))
    report = Agent("report", ScriptedModel(call("pay"), done), tools=[pay])
    rerun = Agent("rerun", ScriptedModel(call("pay"), done), tools=[tool(on_crash="rerun")(pay)])
    gated = tool(name="pay", approval=True)(lambda: "paid")
    child = Agent("child", ScriptedModel(call("pay"), "approved"), tools=[gated])
    parent = Agent("parent", ScriptedModel(call("child", input="x"), "done", "next", "rang"),
                   tools=[child.as_tool()])
"""


async def test_p7_a_client_follows_its_turn_through_a_kill_in_mid_reply(server_process):
    server = server_process(APP)
    async with connect(server.url) as client:
        session = client.session("s")
        turn = await session.execute("go")
        events = turn.events()
        seen = await until(events, "text_delta")
        await server.crash_and_restart()
        seen += [event async for event in events]
        assert [event.seq for event in seen if event.seq] == [1, 2, 3, 4, 5, 6]
        assert preview_of(seen) == ""
        assert await transcript(session) == [("user", "go"), ("assistant", "one two three")]
        assert (await turn.result()).status == "completed"


@pytest.mark.parametrize(
    ("agent", "attempts", "outcome"), [("report", 1, "unknown"), ("rerun", 2, "ok")]
)
async def test_p8_a_kill_just_after_a_tool_s_effect(server_process, agent, attempts, outcome):
    server = server_process(APP)
    effects = server.folder / "effects"
    async with connect(server.url) as client:
        await client.session("s").execute("go", agent=agent)
    await eventually(lambda: effects.exists() and effects.read_text())
    await server.crash_and_restart()
    await eventually((server.folder / "finished").exists)  # With no client.
    async with connect(server.url) as client:
        assert [result.outcome for result in await results(client.session("s"))] == [outcome]
    keys = effects.read_text().split()
    assert (len(keys), len(set(keys))) == (attempts, 1)


async def test_a_child_s_approval_the_queue_and_an_alarm_survive_a_kill(server_process):
    server = server_process(APP)
    async with connect(server.url) as client:
        session = client.session("s")
        turn = await session.execute("go", agent="parent")
        (pending,) = (await turn.result()).pending
        await session.execute("queued", on_busy="enqueue")
        await session.set_alarm("a", "ring", delay=0.1)
        await server.crash_and_restart()
        await session.submit(pending.call_id, approved=True)
        events = session.events()
        for _ in range(3):
            await until(events, "run_finished", status="completed")
        said = [text for _, text in await transcript(session)]
        assert said == ["go", "", "ok", "done", "queued", "next", "ring", "rang"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_lets_the_reply_finish_and_closes_the_files(server_process, number):
    server = server_process(APP, env={"PAUSE": "0.5"})
    async with connect(server.url) as client:
        turn = await client.session("s").execute("go")
        os.kill(server.process.pid, number)
        assert [event async for event in turn.events()][-1].status == "completed"
    assert server.process.wait(30) == 0
    assert list(server.data.rglob("*-wal")) == []
    assert "Traceback" not in server.log
