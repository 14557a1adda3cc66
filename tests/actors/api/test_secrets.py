"""A marked secret enters in each way that one can. It must be only where the tables allow."""

import re

import httpx2
import pytest
import trio

from cellkeep import (
    Agent,
    Cell,
    Hooks,
    ToolContext,
    ToolError,
    connect,
    create_token,
    tool,
)
from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.testing import ScriptedModel, call, open_test_runtime
from tests.fakes.common import Refusal, Say
from tests.fakes.server import every_dialect, fake_provider
from tests.support.helpers import dump, eventually, finish, scripted, served

ADMIN = "the-admin-token"
MARK = re.compile(rb"secret-([a-z]+)")
FOR_ALL = {"emitted"}
CHAT = {"input", "state", "told", "progress", "upload", "metadata", "alarm"}
BOARD = {"fact", "document", "work"}
ERRORS = {"tool", "run", "child", "provider", "middleware", "hook"}
# What each token must find, and all that it may. Nobody finds the others.
SEEN_BY = {
    "admin": FOR_ALL | CHAT | BOARD | ERRORS | {"label", "table", "instructions", "method"},
    "agent": FOR_ALL | CHAT | BOARD,
    "approver": set(),
    "cell": FOR_ALL,
}
NAMES = {
    "agent": {"agent": "bot"},
    "approver": {"agent": "bot", "scopes": ["approve"]},
    "cell": {"cell": "room"},
}
IN_THE_FILES = SEEN_BY["admin"] - {"method"} | {"signal", "note"}
IN_THE_LOG = ERRORS | {"method"}
NOWHERE = {"argument", "claim", "context", "redacted", "delegated", "result", "key"}
READS = [name for name, row in OPERATIONS.items() if row.is_read and not row.policy.transfer]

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


@room.method(public=True)
def crash(ctx) -> None:
    raise KeyError("secret-method")


def look_up() -> str:
    return "secret-result"


class Redact:
    async def on_input(self, ctx, messages):
        hidden = "secret-redacted|secret-delegated"
        return [each.replace(text=re.sub(hidden, "***", each.text)) for each in messages]

    async def around_tool(self, ctx, call, call_next):
        await ctx.remember("seen", "secret-note")
        return str(await call_next(call)).replace("secret-result", "***")


class Broken:
    async def around_model(self, ctx, request, call_next):
        raise OSError("secret-middleware")


def failing_hook(result):
    raise OSError("secret-hook")


def agents_for(provider):
    child = Agent("child", run=failing("secret-child"), middleware=[Redact()])
    calls = [call(name) for name in ("broken", "refusing", "guarded", "look_up")]
    return [
        scripted(
            [*calls, call("child", input="secret-delegated")],
            "done",
            tools=[broken, refusing, guarded, look_up, child.as_tool()],
            instructions="secret-instructions",
            middleware=[Redact()],
        ),
        Agent("hosted", provider.model(api_key="secret-key")),
        scripted(name="wrapped", middleware=[Broken()]),
        Agent("flow", run=failing("secret-run"), hooks=Hooks(on_fail=failing_hook)),
    ]


@pytest.fixture
async def agents():
    async with fake_provider(otherwise=Refusal("secret-provider", status=403)) as provider:
        yield agents_for(provider)


async def plant(runtime, url):
    session = runtime.session("s")
    await session.set_labels({"owner": "secret-label"})
    await session.add_fact("subject", "secret-fact", author="test")
    await session.write_document("plan", "secret-document", 0)
    await session.add_work("item", "secret-work")
    await session.signal("paid", "secret-signal")
    await session.add_artifact(b"x", name="secret-upload")
    await note(session)
    token = create_token(ADMIN, "s", agent="bot", claims={"key": "secret-claim"})
    async with connect(url, token) as client:
        said = {"text": "secret-input secret-redacted", "metadata": "secret-metadata"}
        turn = await client.session("s").execute([said], context={"key": "secret-context"})
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        assert (await turn.result()).text == "done"
    await session.set_alarm("later", "secret-alarm secret-redacted", delay=9999)
    await session.save_state({"note": "secret-state"}, (await session.snapshot()).version)
    for agent in ("hosted", "wrapped", "flow"):
        assert (await finish(session, agent=agent)).status == "failed"
    while not any(each.error for each in (await session.deliveries()).deliveries):
        await trio.lowlevel.checkpoint()


async def everything_read_with(token, url, turn_ids, children):
    asked = [(name, {}) for name in (*READS, "_turns", "_shared", "_cell")]
    asked += [("read_document", {"key": "plan"}), ("_query", {"sql": "SELECT * FROM notes"})]
    asked += [("invoke", {"method": "room.crash"})]
    for name in ("read_turn", "_trace", "interrupt", "abandon"):
        asked += [(name, {"run_id" if name == "abandon" else "turn_id": id}) for id in turn_ids]
    paths = (
        "sessions pending agents sessions/s sessions/s/events chat/bot/s/messages chat/bot/s/stream"
    )
    thread = {"threadId": "s", "runId": "r", "messages": []}
    async with httpx2.AsyncClient(
        base_url=url, headers={"authorization": f"Bearer {token}"}
    ) as http:
        answers = [await http.post(f"/v1/sessions/s/{name}", json=body) for name, body in asked]
        answers += [await http.get(f"/v1/{path}") for path in paths.split()]
        answers += [await http.post(f"/v1/sessions/{id}/runs", json={}) for id in children]
        answers += [await http.get("/metrics"), await http.post("/v1/ag-ui/bot", json=thread)]
    assert max(answer.status_code for answer in answers) < 500
    return b"".join(answer.content for answer in answers)


def marks_in(content):
    return {mark.decode() for mark in MARK.findall(content)}


@pytest.mark.parametrize("holder", SEEN_BY)
async def test_where_each_secret_is(tmp_path, agents, holder, caplog):
    token = create_token(ADMIN, "s", **NAMES[holder]) if holder in NAMES else ADMIN
    streamed = []

    async def follow(task_status):
        async with connect(server.url, token) as client:
            await client.session("s").snapshot()
            task_status.started()
            async for event in client.session("s").events(0):
                streamed.append(event)

    async with (
        served(tmp_path, agents, cells=[room], token=ADMIN) as (runtime, server),
        trio.open_nursery() as nursery,
    ):
        if holder != "approver":
            await nursery.start(follow)
        await plant(runtime, server.url)
        seqs = list(range(1, (await runtime.session("s").snapshot()).seq + 1))
        await eventually(lambda: holder == "approver" or [e.seq for e in streamed if e.seq] == seqs)
        turn_ids = {run.turn_id for run in (await runtime.session("s").runs()).runs}
        children = [each.id for each in (await runtime.sessions()).sessions if each.parent]
        found = await everything_read_with(token, server.url, turn_ids, children)
        nursery.cancel_scope.cancel()
    assert marks_in(found + repr(streamed).encode()) == SEEN_BY[holder]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    everything = IN_THE_FILES | IN_THE_LOG | NOWHERE
    assert {name for name in everything if f"secret-{name}".encode() in stored} == IN_THE_FILES
    logged = [f"{record.getMessage()} {record.exc_info}" for record in caplog.records]
    assert marks_in(" ".join(logged).encode()) <= IN_THE_LOG


@every_dialect
async def test_a_parent_keeps_only_what_its_sub_agent_s_middleware_lets_in(tmp_path, dialect):
    seen = []

    class Counted(Redact):
        async def on_input(self, ctx, messages):
            seen.append(ctx.session_id)
            await ctx.ask(ScriptedModel([lambda _, reply: reply.usage(1000), "fine"]), "Is it?")
            return await super().on_input(ctx, messages)

    child = scripted("ok", name="child", middleware=[Counted()])
    delegating = Say("", [("child", {"input": "secret-delegated"})])
    async with fake_provider(delegating, dialect=dialect) as provider:
        agent = Agent("bot", provider.model(), tools=[child.as_tool()])
        async with open_test_runtime([agent], path=tmp_path) as runtime:
            result = await finish(runtime.session("s"))
            children = [each.id for each in (await runtime.sessions()).sessions if each.parent]
    assert (result.status, seen, child.model.requests[0].messages[0].text) == (
        "completed",
        children,
        "***",
    )
    assert result.total_usage.input_tokens - result.usage.input_tokens == 1000
    assert "secret-delegated" not in "".join(dump(tmp_path))


async def test_the_id_that_a_model_is_told_finds_the_text_in_the_log(autojump_clock, caplog):
    async with open_test_runtime([scripted(call("broken"), "ok", tools=[broken])]) as runtime:
        await finish(session := runtime.session("s"))
        told = (await session.snapshot()).messages[2].result
    id = re.fullmatch(r"ConnectionError \(error (\w+)\).*", told)[1]
    (record,) = [record for record in caplog.records if id in record.getMessage()]
    assert str(record.exc_info[1]) == "secret-tool"


async def test_a_deleted_session_is_in_no_file(tmp_path, agents):
    async with served(tmp_path, agents, cells=[room], token=ADMIN) as (runtime, server):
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
