"""What `on_input` removes is stored nowhere, and `claims` and `context` reach only users' code."""

import json
import logging

import httpx2
import pytest
import trio

from cellkeep import (
    Cell,
    ForbiddenError,
    InvalidRequestError,
    MethodError,
    RunStartRejectedError,
    TooLargeError,
    ToolContext,
    connect,
    create_token,
    tool,
)
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.actors.models.support import file
from tests.support.helpers import finish, scripted, served, stored_events, transcript

SECRET, ADMIN = "hunter2", "an admin token that is long enough"


class Redact:
    async def on_input(self, ctx, messages):
        return [each.replace(text=each.text.replace(SECRET, "[gone]")) for each in messages]


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def said_by_user(session):
    return [text for role, text in await transcript(session) if role == "user"]


desk = Cell("desk")


@desk.method
def ask_later(ctx) -> None:
    ctx.execute(SECRET, agent="bot")


async def while_busy(session, on_busy):
    await session.execute("first")
    await session.execute(SECRET, on_busy=on_busy)


async def as_edit(session):
    await finish(session, "first")
    await session.resume(SECRET, checkpoint_id=0)


async def after_a_stop(session):
    await session.execute("first")
    await session.interrupt()
    await session.resume(SECRET)


WAYS = {
    "execute": lambda session: session.execute(SECRET),
    "parts": lambda session: session.execute([{"parts": [{"text": SECRET}]}]),
    "queued": lambda session: while_busy(session, "enqueue"),
    "steered": lambda session: while_busy(session, "steer"),
    "superseding": lambda session: while_busy(session, "supersede"),
    "edit": as_edit,
    "resume": after_a_stop,
    "alarm": lambda session: session.set_alarm("a", SECRET, delay=5),
    "method": ask_later,
}


@pytest.mark.parametrize("way", WAYS)
async def test_redacted_text_is_in_no_file_event_or_log(autojump_clock, way, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    bot = scripted(*["a b"] * 3, delay=1, middleware=[Redact()])
    async with open_test_runtime([bot], cells=[desk], path=tmp_path) as runtime:
        await WAYS[way](session := runtime.session("s"))
        assert SECRET.encode() not in all_bytes(tmp_path)
        await runtime.crash()
        await runtime.skip(60)
        assert (await said_by_user(session)).count("[gone]") == 1
        assert SECRET not in repr([await stored_events(session), bot.model.requests, caplog.text])
        assert SECRET.encode() not in all_bytes(tmp_path)


async def test_a_child_screens_what_its_parent_gives_it(autojump_clock):
    child = scripted("ok", name="child", middleware=[Redact()])
    parent = scripted(call("child", input=SECRET), "done", tools=[child.as_tool()])
    async with open_test_runtime([parent]) as runtime:
        await finish(runtime.session("s"))
    assert child.model.requests[0].messages[0].text == "[gone]"


def use_chat_body(text, **extra):
    parts = [{"type": "text", "text": text, "state": "done"}]
    return {"id": "s", "messages": [{"id": "m", "role": "user", "parts": parts}], **extra}


def ag_ui_body(text, **extra):
    message = {"id": "m", "role": "user", "content": [{"type": "text", "text": text}]}
    return {"threadId": "s", "runId": "r", "messages": [message], **extra}


@pytest.mark.parametrize(
    ("route", "body", "context"),
    [
        ("chat", use_chat_body(SECRET, page="/a"), {"page": "/a"}),
        ("ag-ui", ag_ui_body(SECRET, context=[{"value": "/a"}]), [{"value": "/a"}]),
    ],
)
async def test_a_front_end_s_input_is_redacted_and_brings_context(route, body, context, tmp_path):
    seen = []

    async def look(ctx: ToolContext) -> None:
        seen.append(ctx.context)

    bot = scripted(call("look"), "done", tools=[look], middleware=[Redact()])
    async with (
        served(tmp_path, [bot]) as (runtime, server),
        httpx2.AsyncClient(trust_env=False) as http,
    ):
        answer = await http.post(f"{server.url}/v1/{route}/bot", json=body)
        assert await said_by_user(runtime.session("s")) == ["[gone]"]
        assert SECRET not in answer.text
        assert SECRET.encode() not in all_bytes(tmp_path)
    assert seen == [context]


async def test_refused_input_leaves_nothing_behind_and_a_failure_does_not_log_it(
    autojump_clock, caplog
):
    class Guard:
        async def on_input(self, ctx, messages):
            raise ForbiddenError("No.") if ctx.context else ValueError(messages[0].text)

    async with open_test_runtime([scripted(middleware=[Guard()])]) as runtime:
        with pytest.raises(ForbiddenError, match="No"):
            await runtime.session("s").execute(SECRET, context=True)
        with pytest.raises(RunStartRejectedError):
            await runtime.session("s").execute(SECRET)
        assert not (await runtime.sessions()).sessions
    assert "Guard.on_input raised ValueError" in caplog.text
    assert SECRET not in caplog.text


async def test_inputs_keep_their_order_however_long_each_is_screened(autojump_clock):
    class Slow:
        async def on_input(self, ctx, messages):
            await trio.sleep(10 - int(messages[0].text))
            return messages

    async with open_test_runtime([scripted("ok", each_turn=True, middleware=[Slow()])]) as runtime:
        session = runtime.session("s")
        async with trio.open_nursery() as nursery:
            for text in "123":
                nursery.start_soon(lambda text=text: finish(session, text, on_busy="enqueue"))
                await trio.sleep(0.1)
        assert await said_by_user(session) == ["1", "2", "3"]


async def test_a_request_that_is_sent_again_is_the_same_run(autojump_clock):
    async with open_test_runtime([scripted("ok", middleware=[Redact()])]) as runtime:
        for _ in range(2):
            await finish(runtime.session("s"), SECRET, run_id="r")
        assert await said_by_user(runtime.session("s")) == ["[gone]"]


def family_that_looks(seen):
    @tool(approval=True, on_crash="rerun")
    async def look(ctx: ToolContext) -> None:
        seen.append((ctx.context, ctx.claims))

    child = scripted(call("look"), "ok", name="child", tools=[look])
    return scripted(call("child", input="x"), "done", each_turn=True, tools=[child.as_tool()])


async def approve_and_finish(session, turn):
    await session.submit((await turn.result()).pending[0].call_id, approved=True)
    assert (await turn.result()).text == "done"


async def test_context_reaches_a_child_after_an_approval_whatever_crashes(autojump_clock):
    async def scenario(runtime):
        seen.clear()
        session = runtime.session("s")
        await approve_and_finish(session, await session.execute("go", context={"n": 1}))
        assert seen[-1] == ({"n": 1}, {})

    seen = []
    assert await crash_everywhere(scenario, [family_that_looks(seen)])


async def test_context_does_not_outlive_its_turn(autojump_clock):
    seen = []
    async with open_test_runtime([family_that_looks(seen)]) as runtime:
        session = runtime.session("s")
        await approve_and_finish(session, await session.execute("go", context="mine"))
        await approve_and_finish(session, await session.execute("go"))
        await approve_and_finish(session, await session.resume("go", checkpoint_id=0))
    assert [context for context, _ in seen] == ["mine", None, None]


async def test_a_session_token_brings_its_claims_and_can_neither_set_them_nor_read_context(
    tmp_path,
):
    seen = []
    bot = family_that_looks(seen)
    scopes, claims = ["read", "chat", "approve"], {"role": "guest"}
    token = create_token(ADMIN, "s", agent="bot", scopes=scopes, claims=claims)
    async with (
        served(tmp_path, [bot], token=ADMIN) as (runtime, server),
        connect(server.url, token=token) as client,
        httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False) as http,
    ):
        session, url = client.session("s"), f"{server.url}/v1/sessions/s"
        forged = await http.post(f"{url}/execute", json={"input": "x", "claims": {"role": "boss"}})
        assert forged.status_code == 400
        turn = await session.execute("go", context={"claims": {"role": "boss"}, "key": SECRET})
        await turn.result()
        await runtime.session("s").execute("next", on_busy="enqueue", context=SECRET)
        for operation in ("snapshot", "runs", "messages", "read_events", "checkpoints"):
            answer = await http.post(f"{url}/{operation}", json={})
            assert (answer.status_code, SECRET in answer.text) == (200, False)
        assert SECRET not in (await http.post(f"{url}/read_turn", json={"turn_id": turn.id})).text
        with pytest.raises(ForbiddenError):
            await session.model_calls()
        await approve_and_finish(session, turn)
    assert seen[0][1] == claims
    assert SECRET not in repr(bot.model.requests)


@pytest.mark.parametrize("claims", [["role"], {"big": "x" * 5000}, {"f": print}])
def test_claims_that_do_not_fit_a_token_are_refused(claims):
    with pytest.raises((InvalidRequestError, TooLargeError), match="claims"):
        create_token(ADMIN, "s", agent="bot", claims=claims)


async def test_an_alarm_does_not_follow_the_session_past_another_agent_s_middleware(autojump_clock):
    plain = scripted("ok", each_turn=True, name="plain")
    bot = scripted("ok", each_turn=True, middleware=[Redact()])
    async with open_test_runtime([plain, bot]) as runtime:
        await finish(session := runtime.session("s"), agent="plain")
        await session.set_alarm("a", SECRET, delay=5)
        await finish(session, agent="bot")
        await runtime.skip(10)
    assert (len(plain.model.requests), len(bot.model.requests)) == (2, 1)


class Stumble:
    async def on_input(self, ctx, messages):
        assert messages[0].text != SECRET, messages[0].text
        return messages


async def test_a_failure_under_a_method_or_a_tool_is_named_and_quotes_nothing(
    autojump_clock, caplog
):
    async def remind(ctx: ToolContext) -> None:
        ctx.set_alarm("later", SECRET, delay=5)

    bot = scripted(call("remind"), tools=[remind], middleware=[Stumble()])
    async with open_test_runtime([bot], cells=[desk]) as runtime:
        with pytest.raises(MethodError, match="on_input raised AssertionError"):
            await ask_later(runtime.session("s"))
        error = (await finish(runtime.session("s"))).error
    assert error.cause == "middleware"
    assert "the alarm 'later'" in error.message
    assert SECRET not in caplog.text + error.message


async def test_text_beside_a_file_is_kept(autojump_clock):
    async with open_test_runtime([scripted("ok")]) as runtime:
        await finish(
            runtime.session("s"), [{"text": "Read it.", "parts": [file(b"x", "text/plain")]}]
        )
        message = (await runtime.session("s").messages()).messages[0]
    assert [(part.type, part.text) for part in message.parts] == [
        ("text", "Read it."),
        ("file", ""),
    ]


async def test_front_ends_get_whole_parts_back_after_texts_were_joined(tmp_path):
    text, address = {"type": "text", "text": SECRET, "state": "done"}, "data:text/plain;base64,eA=="
    chat, thread = use_chat_body(""), ag_ui_body("", threadId="t")
    chat["messages"][0]["parts"] = [text, text, {"type": "file", "url": address}, text]
    document = {"type": "document", "source": {"type": "url", "value": address}}
    thread["messages"][0]["content"] = [text, text, document]
    async with (
        served(tmp_path, [scripted("ok", middleware=[Redact()])]) as (_, server),
        httpx2.AsyncClient(base_url=f"{server.url}/v1", trust_env=False) as http,
    ):
        await http.post("/chat/bot", json=chat)
        parts = (await http.get("/chat/bot/s/messages")).json()["messages"][0]["parts"]
        assert [part.get("text", part["type"]) for part in parts] == ["[gone]" * 3, "file"]
        await http.post("/ag-ui/bot", json=thread)
        history = await http.post("/ag-ui/bot", json=thread | {"runId": "2", "messages": []})
        events = [json.loads(line[5:]) for line in history.text.splitlines() if line[:5] == "data:"]
        (snapshot,) = [event for event in events if event["type"] == "MESSAGES_SNAPSHOT"]
        assert [part["type"] for part in snapshot["messages"][0]["content"]] == ["text", "document"]
