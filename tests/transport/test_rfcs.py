"""What RFC 9110, RFC 9112 and RFC 6455 require of a server."""

import email.utils
import re

import httpx2
import pytest
import trio
import trio_websocket

from cellkeep import open_runtime, serve
from tests.support.helpers import served

SOCKET = "GET /v1/sessions/s/ws HTTP/1.1\r\nhost: localhost\r\nconnection: keep-alive, Upgrade\r\n"
KEY = "sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
GET = "GET /healthz HTTP/1.1\r\nhost: localhost\r\n"
POST = "POST /v1/sessions/s/runs HTTP/1.1\r\nhost: localhost\r\n"


@pytest.mark.parametrize(
    ("head", "status", "header"),
    [
        (GET, 200, "date: "),
        (f"\r\n{GET}", 200, ""),
        ("GET HTTP://localhost/healthz?x HTTP/1.1\r\nhost: other.example\r\n", 200, ""),
        ("GET http://other.example/healthz HTTP/1.1\r\nhost: localhost\r\n", 403, ""),
        ("GET /healthz HTTP/1.1\r\nhost: a b@localhost\r\n", 400, ""),
        ("GET /healthz HTTP/2.0\r\nhost: localhost\r\n", 505, ""),
        (f"GET /{'a' * 200_000} HTTP/1.1\r\n", 414, ""),
        (f"{GET}a: {'a' * 200_000}\r\n", 431, ""),
        (f"{POST}transfer-encoding: gzip, chunked\r\n", 501, ""),
        (f"{POST}transfer-encoding: chunked\r\ncontent-length: 2\r\n", 400, "connection: close"),
        (f"{POST}content-encoding: gzip\r\n", 415, "accept-encoding: identity"),
        (f"{GET}upgrade: h2c\r\nconnection: upgrade\r\n", 200, ""),
        (f"{SOCKET}upgrade: x, WebSocket\r\n{KEY}sec-websocket-version: 13\r\n", 101, ""),
        (f"{SOCKET}upgrade: websocket\r\n{KEY}sec-websocket-version: 8\r\n", 426, "version: 13"),
        (
            f"{SOCKET}upgrade: websocket\r\nsec-websocket-key: a\r\nsec-websocket-version: 13\r\n",
            400,
            "",
        ),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[-40:],
)
async def test_the_answer_to_a_head(tmp_path, head, status, header):
    async with (
        served(tmp_path, []) as (_, server),
        await trio.open_tcp_stream("127.0.0.1", server.port) as stream,
    ):
        await stream.send_all(f"{head}\r\n".encode())
        answer = (await stream.receive_some()).decode("latin-1").lower()
    assert (int(answer.split()[1]), header in answer) == (status, True)


async def test_head_and_conditions(tmp_path):
    async with (
        served(tmp_path, []) as (runtime, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        stream = await http.head("/v1/sessions/s/events", headers={"accept": "Text/Event-Stream"})
        assert stream.headers["content-type"].startswith("text/event-stream")
        path = f"/v1/sessions/s/artifacts/{(await runtime.session('s').add_artifact(b'abc')).id}"
        whole = await http.get(path)
        assert email.utils.parsedate_to_datetime(whole.headers["date"]).year > 2000
        etag, part = whole.headers["etag"], {"range": "Bytes=1-"}
        for headers, status in [
            ({"if-none-match": f'"x", W/{etag}'}, 304),
            ({"if-match": '"x"'}, 412),
            (part | {"if-range": etag}, 206),
            (part | {"if-range": '"x"'}, 200),
        ]:
            assert (await http.get(path, headers=headers)).status_code == status


async def test_a_server_that_stops_says_that_it_is_going_away(tmp_path):
    async def serve_until_cancelled(task_status):
        with serving:
            await serve(runtime, port=0, task_status=task_status)

    serving = trio.CancelScope()
    async with open_runtime(tmp_path) as runtime, trio.open_nursery() as nursery:
        server = await nursery.start(serve_until_cancelled)
        async with trio_websocket.open_websocket_url(
            f"ws://127.0.0.1:{server.port}/v1/sessions/s/ws"
        ) as socket:
            await socket.get_message()
            serving.cancel()
            with pytest.raises(trio_websocket.ConnectionClosed) as closed:
                await socket.get_message()
    assert closed.value.reason.code == 1001
