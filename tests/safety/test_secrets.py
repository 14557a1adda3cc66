"""A marked secret enters in each way that one can. It must be only where the tables allow."""

import re

import httpx2
import pytest
import trio

from cellkeep import Agent, Cell, ToolContext, ToolError, connect, create_token, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, scripted, served

ADMIN = "the-admin-token"
MARK = re.compile(rb"secret-([a-z]+)")
FOR_ALL = {"emitted"}
CHAT = {"input", "state", "told", "progress", "upload", "fact"}
ERRORS = {"tool", "run", "child"}
# What each token must find, and all that it may. Nobody finds the others.
SEEN_BY = {
    "admin": FOR_ALL | CHAT | ERRORS | {"label"},
    "agent": FOR_ALL | CHAT,
    "cell": FOR_ALL,
}
IN_THE_FILES = SEEN_BY["admin"] | {"table"}
READS = "snapshot messages runs checkpoints read_events facts fact_log list_artifacts model_calls _turns"

room = Cell("room", ["CREATE TABLE notes (body TEXT)"])


@room.method(public=True)
def note(ctx) -> None:
    ctx.sql("INSERT INTO notes VALUES ('secret-table')")
    ctx.emit("noted", "secret-emitted")


def broken(ctx: ToolContext) -> None:
    ctx.emit("progress", "secret-progress")
    raise ConnectionError("secret-tool")


def refusing() -> None:
    raise ToolError("secret-told")


@tool(approval=True)
def guarded() -> None: ...


def failing(text):
    async def run(ctx, input):
        await ctx.step("charge", len, "secret-argument")
        raise OSError(text)

    return run


child = Agent("child", run=failing("secret-child"))
AGENTS = [
    scripted(
        [call("broken"), call("refusing"), call("guarded"), call("child", input="x")],
        "done",
        tools=[broken, refusing, guarded, child.as_tool()],
    ),
    Agent("flow", run=failing("secret-run")),
]


async def plant(runtime, url):
    session = runtime.session("s")
    await session.set_labels({"owner": "secret-label"})
    await session.add_fact("subject", "secret-fact", author="test")
    await session.add_artifact(b"x", name="secret-upload")
    await note(session)
    token = create_token(ADMIN, "s", agent="bot", claims={"key": "secret-claim"})
    async with connect(url, token) as client:
        turn = await client.session("s").execute("secret-input", context={"key": "secret-context"})
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        assert (await turn.result()).text == "done"
    await session.save_state({"note": "secret-state"}, (await session.snapshot()).version)
    assert (await finish(session, agent="flow")).status == "failed"


async def everything_read_with(token, url, turn_id):
    async with httpx2.AsyncClient(
        base_url=url, headers={"authorization": f"Bearer {token}"}
    ) as http:
        asked = [(name, {}) for name in READS.split()]
        asked += [(name, {"turn_id": turn_id}) for name in ("read_turn", "_trace", "interrupt")]
        answers = [await http.post(f"/v1/sessions/s/{name}", json=body) for name, body in asked]
        for path in ("sessions", "sessions/s", "sessions/s/events", "chat/bot/s/messages"):
            answers.append(await http.get(f"/v1/{path}"))
    assert {answer.status_code for answer in answers} <= {200, 403}
    return b"".join(answer.content for answer in answers)


@pytest.mark.parametrize("holder", SEEN_BY)
async def test_where_each_secret_is(tmp_path, holder):
    names = {"agent": {"agent": "bot"}, "cell": {"cell": "room"}}.get(holder)
    token, streamed = create_token(ADMIN, "s", **names) if names else ADMIN, []
    async with (
        served(tmp_path, AGENTS, cells=[room], token=ADMIN) as (runtime, server),
        connect(server.url, token) as client,
        trio.open_nursery() as nursery,
    ):
        await client.session("s").snapshot()
        nursery.start_soon(plant, runtime, server.url)
        async for event in client.session("s").events(0):
            streamed.append(event)
            snapshot = await runtime.session("s").snapshot()
            if snapshot.status == "failed" and event.seq == snapshot.seq:
                break
        found = repr(streamed).encode()
        for run in (await runtime.session("s").runs()).runs:
            found += await everything_read_with(token, server.url, run.turn_id)
    assert {mark.decode() for mark in MARK.findall(found)} == SEEN_BY[holder]
    assert [event.seq for event in streamed if event.seq] == list(range(1, snapshot.seq + 1))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert {
        name
        for name in (*IN_THE_FILES, "argument", "claim", "context")
        if f"secret-{name}".encode() in stored
    } == IN_THE_FILES


async def test_the_id_that_a_model_is_told_finds_the_text_in_the_log(autojump_clock, caplog):
    async with open_test_runtime([scripted(call("broken"), "ok", tools=[broken])]) as runtime:
        await finish(session := runtime.session("s"))
        told = (await session.snapshot()).messages[2].result
    id = re.fullmatch(r"ConnectionError \(error (\w+)\).*", told)[1]
    (record,) = [record for record in caplog.records if id in record.getMessage()]
    assert str(record.exc_info[1]) == "secret-tool"


async def test_a_deleted_session_is_in_no_file(tmp_path):
    async with served(tmp_path, AGENTS, cells=[room], token=ADMIN) as (runtime, server):
        await runtime.session("other").set_labels({"owner": "someone"})
        await plant(runtime, server.url)
        await runtime.session("s").delete()
        # In a process of its own, since to close a file here would drop SQLite's locks on it.
        found = await trio.run_process(
            ["grep", "-rl", "secret-", tmp_path], check=False, capture_stdout=True
        )
        assert (found.returncode, found.stdout) == (1, b"")


async def test_a_fork_lacks_the_files_that_came_after_its_checkpoint(autojump_clock):
    async with open_test_runtime([scripted("ok", each_turn=True)]) as runtime:
        session = runtime.session("s")
        for name in ("early", "late"):
            await session.add_artifact(b"1", name=f"{name} and loose")
            file = await session.add_artifact(b"2", name=name)
            await finish(session, [{"parts": [{"type": "file", "artifact_id": file.id}]}])
        await session.fork("copy")
        for source in (session, runtime.session("copy")):
            end = (
                await source.find_message((await source.snapshot()).messages[1].id)
            ).checkpoint_after
            fork = await source.fork(f"fork of {source.id}", checkpoint_id=end)
            files = (await runtime.session(fork.id).list_artifacts()).artifacts
            assert [file.name for file in files] == ["early and loose", "early"]


async def test_a_sub_agent_s_words_do_not_get_past_the_parent_s_middleware(autojump_clock):
    class Redact:
        async def around_tool(self, ctx, call, call_next):
            return (await call_next(call)).replace("secret-card", "[card]")

    clerk = scripted("It is secret-card.", name="clerk", delay=0.5)
    bot = scripted(call("clerk", input="x"), "ok", tools=[clerk.as_tool()], middleware=[Redact()])
    async with open_test_runtime([bot]) as runtime:
        events = repr(
            [event async for event in (await runtime.session("s").execute("go")).events()]
        )
    assert ("It is [card]." in events, "secret-card" in events) == (True, False)
