"""Limits and floods, on a real server whose memory is capped."""

import contextlib
import json
import re
import resource
import sys
from pathlib import Path

import httpx2
import pytest
import trio
import trio_websocket

from cellkeep import connect
from tests.faults.chats import APP
from tests.support.helpers import finish

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1024 * 1024
HEAD = b"POST /v1/sessions/s/%s HTTP/1.1\r\nhost: localhost\r\n%s\r\n\r\n"


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@pytest.fixture
def capped(server_process):
    def cap():
        # Threads' stacks count against it too, though they are hardly touched.
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))

    def start(*limits):
        options = [part for limit in limits for part in ("--limit", limit)]
        return server_process(APP, *options, preexec_fn=cap)

    return start


async def raw(server, head, chunk=b"", times=0):
    async with (
        await trio.open_tcp_stream("127.0.0.1", server.port) as stream,
        trio.open_nursery() as nursery,
    ):

        async def pour():
            with contextlib.suppress(trio.BrokenResourceError):
                for data in [head, *[chunk] * times]:
                    await stream.send_all(data)

        nursery.start_soon(pour)
        with trio.fail_after(30):
            answer = await stream.receive_some()
        nursery.cancel_scope.cancel()
    return answer


async def test_sizes_are_refused_without_being_held(capped):
    server = capped("artifact_bytes=20000000")
    chunk = b"%x\r\n%s\r\n" % (MIB, b" " * MIB)
    for route in (b"execute", b"artifacts"):
        assert b" 413 " in await raw(server, HEAD % (route, b"content-length: 9000000000"))
        assert b" 413 " in await raw(
            server, HEAD % (route, b"transfer-encoding: chunked"), chunk, 2000
        )
    async with trio_websocket.open_websocket_url(
        f"ws://127.0.0.1:{server.port}/v1/sessions/s/ws"
    ) as socket:
        with pytest.raises(trio_websocket.ConnectionClosed):  # noqa: PT012
            await socket.send_message("x" * 20 * MIB)
            while True:
                await socket.get_message()
    async with httpx2.AsyncClient(base_url=f"{server.url}/v1/sessions/s", trust_env=False) as http:
        too_large = await http.post("/save_state", json={"state": "x" * MIB, "version": 0})
        assert too_large.json()["error"]["code"] == "too_large"
        too_deep = await http.post("/save_state", content=b"[" * 4 * MIB)
        assert too_deep.json()["error"]["code"] == "invalid_request"
    assert peak_megabytes(server) < 150


async def test_stalled_requests_and_dead_sockets_are_dropped_and_connections_are_bounded(capped):
    server = capped("stall_seconds=1", "connections=4")
    upgrade = (
        b"GET /v1/sessions/s/ws HTTP/1.1\r\nhost: localhost\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
        b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    async with contextlib.AsyncExitStack() as stack:
        stalled = []
        for opening in (b"", b"GET / HT", HEAD % (b"execute", b"content-length: 5"), upgrade):
            stalled.append(
                await stack.enter_async_context(
                    await trio.open_tcp_stream("127.0.0.1", server.port)
                )
            )
            await stalled[-1].send_all(opening)
        assert b" 429 " in await raw(server, HEAD % (b"snapshot", b"x: y"))
        for stream in stalled:
            with trio.fail_after(30):
                while await stream.receive_some():
                    pass
    assert b" 200 " in await raw(server, HEAD % (b"snapshot", b"x: y"))


async def test_p10_floods_and_a_reader_that_stopped_leave_memory_and_the_log_bounded(capped):
    server, address = capped(), "ws://127.0.0.1:%d/v1/sessions/%s/ws"
    large = json.dumps(
        {"id": 1, "op": "save_state", "args": {"state": "x" * 3 * MIB, "version": 0}}
    )
    read = json.dumps({"id": 1, "op": "snapshot"})

    async def flood(frame, times):
        async with trio_websocket.open_websocket_url(
            address % (server.port, "loud"), max_message_size=100 * MIB
        ) as socket:
            for _ in range(times):
                await socket.send_message(frame)
            await trio.sleep_forever()  # It never reads an answer or an event.

    async with connect(server.url) as client, trio.open_nursery() as nursery:
        loud = client.session("loud")
        for _ in range(10):
            await finish(loud, agent="loud")
        for frame, times in [(large, 30), (large, 30), (read, 500), (read, 500)]:
            nursery.start_soon(flood, frame, times)
        for _ in range(60):
            assert (await finish(client.session("quiet"), agent="talker")).text == "hi"
            assert len((await finish(loud)).text) == 200_000
        nursery.cancel_scope.cancel()
    assert peak_megabytes(server) < 300
    assert max(path.stat().st_size for path in server.data.glob("sessions/*/*-wal")) < 4 * MIB
