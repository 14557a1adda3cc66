"""What one caller does must not reach, reorder or shut out another's requests."""

import contextvars
import json
import random

import httpx2
import pytest
import trio
import trio_websocket

from cellkeep import ForbiddenError, InvalidRequestError, Limits, connect, create_token, tool
from cellkeep.actors.background import open_background
from cellkeep.testing import call
from tests.support.helpers import eventually, finish, forever, scripted, until

who = contextvars.ContextVar("who", default=None)


@pytest.mark.own_server
async def test_what_authorize_sets_reaches_no_later_request_and_no_tool(served, tmp_path):
    seen = []

    async def look() -> None:
        seen.append(who.get())

    def authorize(request):
        seen.append(who.get())
        who.set(request.operation)
        return True

    agent = scripted(call("look"), "ok", each_turn=True, tools=[look])
    async with (
        served(tmp_path, [agent], authorize=authorize) as (_, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        for _ in range(2):
            await http.post("/v1/sessions/s/execute", json={"input": "go", "wait": True})
    assert set(seen) == {None}


@pytest.mark.own_server
async def test_a_socket_s_writes_keep_their_order_behind_a_slow_authorize(served, tmp_path):
    dice = random.Random(0)

    async def authorize(request):
        for _ in range(dice.randrange(100)):
            await trio.lowlevel.checkpoint()
        return True

    async with served(tmp_path, [], authorize=authorize) as (runtime, server):
        url = server.url.replace("http", "ws") + "/v1/sessions/s/ws"
        async with trio_websocket.open_websocket_url(url) as socket:
            for number in range(10):
                request = {
                    "id": number,
                    "op": "save_state",
                    "args": {"state": number, "version": number},
                }
                await socket.send_message(json.dumps(request))
            answers = []
            while len(answers) < 10:
                answers += (
                    [frame] if "id" in (frame := json.loads(await socket.get_message())) else []
                )
        assert (await runtime.session("s").snapshot()).state == 9


@pytest.mark.own_server
async def test_p10_waiting_and_trickling_requests_hold_no_room(served, tmp_path):
    pay = tool(name="pay", approval=True)(lambda: None)
    limits = Limits(request_bytes=200_000, shutdown_grace_seconds=0)
    photo = {
        "type": "file",
        "mediaType": "image/png",
        "url": "data:image/png;base64," + "A" * 190_000,
    }
    async with (
        served(tmp_path, [scripted(call("pay"), tools=[pay])], limits) as (runtime, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
        open_background() as nursery,
    ):
        session, events = runtime.session("s"), runtime.session("s").events()
        await finish(session)

        async def wait_in_line(number):
            message = {"id": f"m{number}", "role": "user", "parts": [photo]}
            refused = await http.post(
                "/v1/chat/bot", json={"id": "s", "onBusy": "enqueue", "messages": [message]}
            )
            raise AssertionError(refused.text)

        for number in range(10):
            nursery.start_soon(wait_in_line, number)
            await until(events, "input_queued")
        head = b"POST /v1/sessions/t/snapshot HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
        tricklers = [await trio.open_tcp_stream("127.0.0.1", server.port) for _ in range(100)]
        for stream in tricklers:
            await stream.send_all(head + b'c\r\n{"limit": 1}\r\n')
        saved = await http.post(
            "/v1/sessions/other/save_state", json={"state": "x" * 150_000, "version": 0}
        )
        assert saved.status_code == 200
        for stream in tricklers:
            async with stream:
                await stream.send_all(b"0\r\n\r\n")
                assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")


async def test_p10_a_new_socket_can_stop_a_sleeping_turn_when_every_place_is_busy(served, tmp_path):
    pay = tool(name="pay", approval=True)(lambda: None)
    agents = [scripted(call("pay"), tools=[pay]), scripted(forever, name="busy")]
    limits = Limits(awake_sessions=2, shutdown_grace_seconds=0)
    async with served(tmp_path, agents, limits) as (runtime, server):
        await finish(runtime.session("s"))
        for id in "ab":
            await runtime.session(id).execute("go", agent="busy")
        await eventually(lambda: len(agents[1].model.requests) == 2)
        async with connect(server.url) as client:
            assert (await client.session("s").interrupt()).run.status == "interrupted"


async def test_a_chat_token_can_neither_take_nor_withdraw_an_alarm_s_run(served, tmp_path):
    async with served(tmp_path, [scripted(forever)], token="admin" * 8) as (runtime, server):
        own = runtime.session("s")
        await own.execute("go")
        await own.set_alarm("a", "ring", delay=0)
        run_id = (await until(own.events(), "input_queued"))[-1].turn_id
        async with connect(server.url, create_token("admin" * 8, "s", agent="bot")) as client:
            with pytest.raises(ForbiddenError):
                await client.session("s").abandon(run_id)
            with pytest.raises(InvalidRequestError, match="kept for alarms"):
                await client.session("s").execute(
                    "x", run_id="alarm-" + "0" * 20, on_busy="enqueue"
                )
        assert (await own.abandon(run_id)).abandoned


async def test_a_filter_that_the_list_lacks_is_refused(served, tmp_path):
    async with served(tmp_path, []) as (_, server), httpx2.AsyncClient(trust_env=False) as http:
        refusal = await http.get(f"{server.url}/v1/sessions?colour=red")
    assert (refusal.status_code, "'colour'" in refusal.text) == (400, True)
