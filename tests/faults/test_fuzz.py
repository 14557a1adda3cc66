"""Whatever arrives, the answer is a result or one of cellkeep's own errors.

`--hypothesis-profile=long` runs many more examples.
"""

import contextlib
import functools
import json

import trio
import trio.testing
from hypothesis import example, given
from hypothesis import strategies as st

from cellkeep import CellkeepError, Limits, ModelError, StorageError, testing
from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import Reply
from cellkeep.actors.models.providers import chat_replies, streams
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import Message, Usage
from cellkeep.transport.server.app import build_app
from cellkeep.transport.server.connection import Connection
from cellkeep.transport.server.gate import Gate
from cellkeep.transport.server.routes import CONNECTION_ERRORS
from cellkeep.transport.server.upgrade import serve_websocket
from tests.support.helpers import finish, scripted

AGENTS = [scripted("hi", each_turn=True)]
TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
WORDS = "user tool assistant text file idle continue * 0 a:1 9999-12-31T23:59:59Z 0001-01-01T00:00:00 UTC ../x data:, \0"
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 3),
    st.integers(),
    st.floats(),
    TEXT,
    st.sampled_from(WORDS.split(" ")),
)


def values(keys):
    names = st.sampled_from(keys.split())
    return st.recursive(
        SCALARS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
        max_leaves=12,
    )


ARGUMENT = SCALARS | values(
    "id role text parts type data tool_calls name call_id result run_id artifact_id"
)
REQUESTS = st.one_of(
    st.tuples(
        st.just(name),
        st.fixed_dictionaries(
            dict.fromkeys(sorted(row.arguments.type.__required_keys__), ARGUMENT),
            optional=dict.fromkeys(sorted(row.arguments.type.__optional_keys__), ARGUMENT),
        ),
    )
    for name, row in OPERATIONS.items()
)


@given(st.lists(REQUESTS, min_size=1, max_size=8))
@example([("set_alarm", {"name": "a", "input": "x", "every": 1e-320})])
@example([("set_alarm", {"name": "a", "input": "x", "cron": "9" * 5000 + " * * * *"})])
@example(
    [
        (
            "set_alarm",
            {"name": "a", "input": "x", "at": "0001-01-01T00:00:00", "timezone": "Asia/Tokyo"},
        )
    ]
)
@example([("execute", {"input": [{"parts": [{"data": "é"}]}]})])
def test_operations(requests):
    async def main():
        async with testing.open_test_runtime(AGENTS) as runtime:
            session = runtime.session("s")
            await finish(session)
            for name, arguments in requests:
                try:
                    await getattr(session, name)(**arguments)
                except StorageError:
                    raise
                except CellkeepError:
                    pass
            await runtime.restart()
            await session.snapshot()

    testing.run(main)


BODIES = values(
    "id messages role parts type text url trigger threadId runId content resume forwardedProps input"
)
TARGETS = "/v1/sessions/s/execute /v1/sessions/s/events?after=x /v1/sessions/s/ws /v1/sessions?after=nan/&limit=1 /v1/chat/bot /v1/ag-ui/bot /v1/sessions/s/artifacts?name= /v1/sessions/s/artifacts/%00 / *"
HEADERS = b"origin: \xff|host: [|upgrade: websocket|expect: 100-continue|range: bytes=-|content-type: \xe9/x|last-event-id: :|accept: text/event-stream|authorization: bearer \xe9|sec-websocket-protocol: cellkeep.token.%"


@given(
    st.sampled_from(["GET", "POST", "POST", "HEAD", "OPTIONS", "CONNECT"]),
    st.sampled_from(TARGETS.split()),
    st.lists(st.sampled_from(HEADERS.split(b"|")), max_size=3),
    BODIES,
    st.none() | st.tuples(st.integers(0, 200), st.binary(max_size=4)),
    st.sampled_from([None, None, "token"]),
)
@example("HEAD", "/v1/sessions/%00", [], None, None, None)
def test_http(method, target, headers, body, splice, token):
    content = json.dumps(body).encode()
    lines = [
        f"{method} {target} HTTP/1.1".encode(),
        b"host: localhost",
        b"content-length: %d" % len(content),
    ]
    request = b"\r\n".join([*lines, *headers, b"", content])
    if splice:
        request = request[: splice[0]] + splice[1] + request[splice[0] + 1 :]

    async def main():
        async with testing.open_test_runtime(AGENTS) as runtime:
            gate = Gate(
                runtime._survivor.runtime, "127.0.0.1", token, ["https://a.example"], (), None
            )
            client, server = trio.testing.memory_stream_pair()
            await client.send_all(request)
            upgrade = functools.partial(serve_websocket, app := build_app(gate), Limits(), None)
            connection = Connection(server, app, upgrade, 1)
            with trio.move_on_after(20), contextlib.suppress(*CONNECTION_ERRORS):
                await connection.serve()
            await server.aclose()
            assert b"HTTP/1.1 500" not in await client.receive_some()

    testing.run(main)


FIELD = values("index id function name arguments")
DELTAS = st.dictionaries(
    st.sampled_from(["content", "reasoning", "tool_calls"]), FIELD | st.lists(FIELD)
)
CHUNKS = st.fixed_dictionaries(
    {"choices": st.tuples(st.fixed_dictionaries({"delta": DELTAS, "finish_reason": SCALARS}))},
    optional={"usage": values("prompt_tokens completion_tokens")},
)


@given(st.lists((CHUNKS | values("choices delta error usage")).map(json.dumps) | TEXT, max_size=5))
def test_a_model_s_stream(frames):
    async def main():
        reply = Reply("run", "message", codec.encode)
        reader = chat_replies.Reader(reply, Target("m", "source", {}, frozenset()), ())
        with contextlib.suppress(ModelError):
            for frame in (*frames, None):
                await streams.take(
                    frame if frame is None else codec.repair(frame).encode(), reader, ()
                )
            assert codec.unpack(codec.pack(reply._message()), Message) == reply._message()
            assert codec.unpack(codec.pack(reply._usage), Usage) == reply._usage

    trio.run(main)
