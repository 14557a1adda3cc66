"""A model server on loopback that plays canned responses, byte for byte."""

import contextlib
import json

import h11
import trio

from cellkeep.actors.background import open_background

SSE = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
SILENCE = object()


def chunk(finish=None, **delta):
    return data({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def data(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def says(text):
    return [SSE, chunk(content=text), chunk("stop"), b"data: [DONE]\n\n"]


def status(code, body="no", headers=""):
    head = f"HTTP/1.1 {code} X\r\ncontent-length: {len(body)}\r\nconnection: close\r\n{headers}\r\n"
    return [(head + body).encode()]


def anthropic_event(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type, **fields})}\n\n".encode()


def anthropic_stream(*blocks, stop_reason="end_turn"):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 2, "output_tokens": 1}
    frames = [
        SSE,
        anthropic_event(
            "message_start", message={"role": "assistant", "content": [], "usage": usage}
        ),
    ]
    for index, (block, *deltas) in enumerate(blocks):
        frames.append(anthropic_event("content_block_start", index=index, content_block=block))
        frames += [
            anthropic_event("content_block_delta", index=index, delta=delta) for delta in deltas
        ]
        frames.append(anthropic_event("content_block_stop", index=index))
    ending = anthropic_event(
        "message_delta", delta={"stop_reason": stop_reason}, usage={"output_tokens": 3}
    )
    return [*frames, ending, anthropic_event("message_stop")]


def anthropic_text(words):
    return [{"type": "text", "text": ""}, {"type": "text_delta", "text": words}]


class FakeProvider:
    def __init__(self, responses):
        self.responses = list(responses)
        self.requests = []
        self.headers = []
        self.hung_up = trio.Event()

    async def handle(self, stream):
        http, body = h11.Connection(h11.SERVER), b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                http.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                self.headers.append(dict(event.headers))
            else:
                body += event.data
        self.requests.append(json.loads(body))
        with contextlib.suppress(trio.BrokenResourceError):
            for piece in self.responses.pop(0):
                if piece is SILENCE:
                    await stream.receive_some()
                    self.hung_up.set()
                else:
                    await stream.send_all(piece)


@contextlib.asynccontextmanager
async def fake_provider(*responses):
    provider = FakeProvider(responses)
    async with open_background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, provider.handle, listeners)
        provider.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        yield provider
