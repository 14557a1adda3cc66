"""What is done for speed changes nothing that a caller sees."""

import functools
import itertools
import json
import ssl
import threading

import pytest
import trio
import trio.testing
import trustme
from hypothesis import given
from hypothesis import strategies as st

from cellkeep import Agent, OpenAIModel, connect, open_runtime
from cellkeep.actors.models.providers.sse import EventData
from cellkeep.store_sqlite.disk.session_file import SessionFile
from tests.support.helpers import finish, served


@given(
    st.lists(st.text("ab é:{", max_size=4).map(str.strip), max_size=4),
    st.sampled_from(["\n", "\r", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.lists(st.integers(0, 120)),
)
def test_events_are_the_same_however_they_are_cut(texts, end, mark, cuts):
    lines = [line for t in texts for line in (f"data: {t}", ": ping", "event: x", f"data:{t}", "")]
    whole = (mark + "".join(line + end for line in lines) + "data: unfinished").encode()
    events, edges = EventData(), [0, *sorted(cuts), None]
    found = [data for a, b in itertools.pairwise(edges) for data in events.feed(whole[a:b])]
    assert found == [f"{text}\n{text}".encode() for text in texts]


@pytest.mark.parametrize("way", ["plain", "TLS", "TLS through an HTTPS proxy"])
async def test_a_stream_of_many_small_records_arrives_whole(tmp_path, monkeypatch, way):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "" if "proxy" in way else "127.0.0.1")

    async def provide(stream):
        if way != "plain":
            stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        if "proxy" in way:
            assert (await stream.receive_some()).startswith(b"CONNECT")
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        asked = b""
        while not asked.endswith(b"}"):
            asked += await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for number in range(301):
            choice = {"delta": {"content": f"{number} "}, "finish_reason": number == 300 and "stop"}
            await stream.send_all(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            if number % 30 == 0:
                await trio.testing.wait_all_tasks_blocked()
        await stream.aclose()

    async with trio.open_nursery() as nursery:
        listen = functools.partial(trio.serve_tcp, host="127.0.0.1")
        (listener,) = await nursery.start(listen, provide, 0)
        url = f"http{'s' * (way != 'plain')}://127.0.0.1:{listener.socket.getsockname()[1]}"
        if "proxy" in way:
            monkeypatch.setenv("https_proxy", url)
        agents = [Agent("bot", OpenAIModel("m", base_url=f"{url}/v1"), model_retries=0)]
        async with open_runtime(tmp_path / "data", agents) as runtime:
            result = await finish(runtime.session("s"), "go")
        nursery.cancel_scope.cancel()
    assert (result.error, result.text.split()) == (None, list(map(str, range(301))))


@pytest.mark.parametrize("around", [126, 2**16, 900_000])
async def test_frames_of_every_size_arrive_whole(tmp_path, around):
    async with served(tmp_path, []) as (_, server), connect(server.url) as client:
        session = client.session("s")
        for version, size in enumerate(range(max(0, around - 110), around, 1 + around // 30_000)):
            value = "x" * size
            await session.write_document("d", value, version)
            assert (await session.read_document("d")).value == value


async def test_a_commit_that_hangs_among_others_holds_up_only_its_session(tmp_path, monkeypatch):
    hangs, release, real = threading.Event(), threading.Event(), SessionFile.commit

    def commit(file, batch):
        if hangs.is_set() and batch.view.head.id == "a":
            assert release.wait(30)
        real(file, batch)

    monkeypatch.setattr(SessionFile, "commit", commit)
    monkeypatch.setattr("cellkeep.actors.runtime.platform._QUICK_COMMIT_SECONDS", 60)
    async with open_runtime(tmp_path) as runtime, trio.open_nursery() as nursery:
        a, b = runtime.session("a"), runtime.session("b")
        for version in range(40):
            await a.save_state(version, version)
            await b.save_state(version, version)
        hangs.set()
        nursery.start_soon(a.save_state, "late", 40)
        for version in range(40, 50):
            await b.save_state(version, version)
        release.set()
        assert (await a.snapshot()).state == "late"
