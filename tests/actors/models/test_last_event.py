"""A reply that has reached its last event stands, whatever its connection does next."""

import functools
import json
import socket
import struct

import pytest
import trio

from cellkeep import Agent, OpenAIModel, open_runtime
from tests.support.helpers import finish

CHUNK = {"choices": [{"delta": {"content": "Whole."}, "finish_reason": "stop"}]}
BODY = f"data: {json.dumps(CHUNK)}\n\ndata: [DONE]\n\n".encode()
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("then", ["stays open", "closes", "resets"])
async def test_the_reply_is_kept(tmp_path, nursery, then):
    async def provide(stream):
        asked = b""
        while not asked.endswith(b"}"):
            asked += await stream.receive_some()
        await stream.send_all(HEAD + b"%x\r\n%b\r\n" % (len(BODY), BODY))
        if then == "stays open":
            await trio.sleep_forever()
        if then == "resets":
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    (listener,) = await nursery.start(
        functools.partial(trio.serve_tcp, host="127.0.0.1"), provide, 0
    )
    model = OpenAIModel("m", base_url=f"http://127.0.0.1:{listener.socket.getsockname()[1]}/v1")
    async with open_runtime(tmp_path, [Agent("bot", model, model_retries=0)]) as runtime:
        result = await finish(runtime.session("s"), "go")
    assert (result.error, result.text) == (None, "Whole.")
