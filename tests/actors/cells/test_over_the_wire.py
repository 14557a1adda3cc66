import contextlib
import json

import httpx2
import pytest
import trio
import trio_websocket

from cellkeep import (
    Cell,
    CellContext,
    Connection,
    ForbiddenError,
    InvalidRequestError,
    Limits,
    MethodError,
    connect,
    create_token,
)
from cellkeep.testing import call, open_test_runtime
from tests.actors.cells import bank
from tests.actors.cells.bank import account, balance, deposit, do_everything_then, labels
from tests.support.helpers import ROOT, scripted, served, stored_events, until
from tests.support.processes import cli

room = Cell("room")


@room.method(public=True)
def who(ctx: CellContext) -> list[str | None]:
    return [connection.caller for connection in ctx.connections]


@room.on_connect
def arrive(ctx: CellContext) -> None:
    if ctx.caller == "banned":
        raise MethodError("You are banned.")
    ctx.emit("arrived", who(ctx))
    ctx.broadcast("hello", ctx.caller)
    assert ctx.caller != "unlucky", "a secret"


@room.on_disconnect
def leave(ctx: CellContext, connection: Connection) -> None:
    ctx.emit("left", [connection.caller, who(ctx)])


def socket_of(server, caller, query="", **options):
    token = create_token("admin", "r", cell="room", subject=caller) if caller else "admin"
    url = f"{server.url.replace('http', 'ws')}/v1/sessions/r/ws?{query}"
    headers = [(b"authorization", f"Bearer {token}".encode())]
    return trio_websocket.open_websocket_url(url, extra_headers=headers, **options)


async def test_a_session_token_reaches_only_its_cells_public_methods(tmp_path):
    async with served(tmp_path, [scripted("hi")], cells=[account, room], token="admin") as (
        _,
        server,
    ):
        async with connect(server.url, create_token("admin", "s", cell="account")) as client:
            session = client.session("s")
            assert await deposit(session, 5) == 5
            for forbidden in (
                labels,
                who,
                lambda s: s.execute("hi"),
                lambda s: s.invoke("account.no"),
            ):
                with pytest.raises(ForbiddenError):
                    await forbidden(session)
            with pytest.raises(MethodError, match="Not enough money"):
                await deposit(session, -6)
            with pytest.raises(MethodError) as raised:
                await do_everything_then(session, "SELECT secret")
            assert "secret" not in raised.value.message
        for token, id in [
            (create_token("admin", "s", agent="bot"), "s"),
            (create_token("admin", "s", cell="account", scopes=["read"]), "s"),
            (create_token("admin", "s", cell="account"), "another"),
        ]:
            async with connect(server.url, token) as client:
                with pytest.raises(ForbiddenError):
                    await balance(client.session(id))
        async with connect(server.url, "admin") as client:
            with pytest.raises(MethodError, match="no such column: secret"):
                await do_everything_then(client.session("s"), "SELECT secret")
    with pytest.raises(InvalidRequestError, match="needs an agent"):
        create_token("admin", "s", cell="account", scopes=["chat"])


async def test_one_caller_cannot_use_anothers_request_id(tmp_path):
    async with served(tmp_path, [], cells=[account], token="admin") as (_, server):
        for total, name in enumerate(["ann", "bo"], 1):
            async with connect(
                server.url, create_token("admin", "s", cell="account", subject=name)
            ) as client:
                invoked = await client.session("s").invoke(
                    "account.deposit", {"cents": 1}, request_id="1"
                )
                assert (invoked.result, invoked.replayed) == (total, False)


async def test_sockets_come_and_go_and_outlast_the_sessions_sleep(tmp_path):
    limits = Limits(idle_seconds=0)
    async with served(tmp_path, [], limits, cells=[room], token="admin") as (runtime, server):
        session = runtime.session("r")
        async with socket_of(server, "ann") as ann, socket_of(server, None, "presence=false"):
            seen = []
            while "broadcast" not in seen:
                seen += [
                    event["type"] for event in json.loads(await ann.get_message()).get("events", ())
                ]
            assert seen == ["custom", "broadcast"]
            async with socket_of(server, "bo", "presence=false"):
                assert await who(session) == ["ann", "bo"]
            await until(session.events(), "custom", name="left")
        await until(session.events(), "custom", data=["ann", []])
        said = [event.data for event in await stored_events(session)]
        assert said == [["ann"], ["ann", "bo"], ["bo", ["ann"]], ["ann", []]]


async def test_on_connect_may_refuse_a_socket(tmp_path):
    async with served(tmp_path, [], cells=[room], token="admin") as (runtime, server):
        async with connect(
            server.url, create_token("admin", "r", cell="room", subject="banned")
        ) as client:
            with pytest.raises(MethodError, match="You are banned"):
                await who(client.session("r"))
        async with socket_of(server, "unlucky", subprotocols=["cellkeep"]) as browser:
            error = json.loads(await browser.get_message())["error"]
            assert (error["code"], "secret" in error["message"]) == ("method_failed", False)
        assert await who(runtime.session("r")) == []
        assert await stored_events(runtime.session("r")) == []


async def test_no_connection_is_stale_after_a_crash(autojump_clock):
    async with open_test_runtime(cells=[room]) as runtime, contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(runtime.connection("r", cell="room", caller="ann"))
        await trio.sleep(1000)
        assert await who(runtime.session("r")) == ["ann"]
        await runtime.crash()
        assert await who(runtime.session("r")) == []


def test_http_the_command_line_and_an_app_with_no_agent(server_process):
    server = server_process(ROOT / bank.__file__, "--token", "admin")
    token = cli("token", "s", "--cell", "account", "--token", "admin").stdout.strip()

    def post(cents):
        body = {
            "method": "account.deposit",
            "arguments": {"cents": cents},
            "request_id": str(cents),
        }
        headers = {"authorization": f"Bearer {token}"}
        return httpx2.post(
            f"{server.url}/v1/sessions/s/invoke", json=body, headers=headers, trust_env=False
        )

    assert [post(5).json() for _ in range(2)] == [
        {"result": 5, "replayed": each} for each in (False, True)
    ]
    assert (post(-6).status_code, post(-6).json()["error"]["code"]) == (422, "method_failed")
    options = ("--data", server.data, "--token", "admin")
    assert cli("invoke", "s", "account.deposit", '{"cents": 2}', *options).stdout == "7\n"
    assert "should be like" in cli("invoke", "s", "account.deposit", "cents=2", *options).stderr
    server.stop()
    assert "cellkeep serve" in cli("invoke", "s", "account.balance", *options).stderr


@pytest.mark.parametrize("protocol", ["chat", "ag-ui"])
async def test_front_ends_stream_a_turn_whose_method_emits_and_broadcasts(tmp_path, protocol):
    bell = Cell("bell")

    @bell.method
    def ring(ctx: CellContext) -> str:
        ctx.emit("rang")
        ctx.broadcast("ringing")
        return "dong"

    user = {"id": "m", "role": "user", "content": "x", "parts": [{"type": "text", "text": "x"}]}
    body = {"id": "s", "threadId": "s", "runId": "r", "messages": [user]}
    async with (
        served(tmp_path, [scripted(call("ring"), "Heard.", tools=[ring.as_tool()])]) as (_, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        stream = (await http.post(f"/v1/{protocol}/bot", json=body)).text
    assert stream.index("dong") < stream.index("Heard.")
    assert "error" not in stream.lower()
