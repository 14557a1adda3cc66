import base64
import hashlib

import httpx2
import pytest

from cellkeep import InvalidRequestError, Limits, NotFoundError, StorageError, connect, tool
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, served


def blobs(folder):
    return list(folder.glob("sessions/*/*.artifacts/*"))


async def test_a_large_result_becomes_an_artifact_that_the_model_can_page_through(autojump_clock):
    text = "é" * 40_000

    def read_on(request, reply):
        artifact_id = request.messages[2].artifact_id
        offset = request.messages[-1].result.get("next_offset", 0)
        return (
            "done"
            if offset is None
            else call("read_artifact", artifact_id=artifact_id, offset=offset, length=30_001)
        )

    agent = scripted(call("fetch"), *[read_on] * 4, tools=[tool(name="fetch")(lambda: text)])
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        assert (await finish(session)).text == "done"
        large, *pages = await results(session)
        with pytest.raises(InvalidRequestError, match="message refers"):
            await session.remove_artifact(large.artifact_id)
    assert "not a summary" in large.result["artifact"]["description"]
    assert len(large.result["preview"]) <= 1000
    assert "".join(page.result["text"] for page in pages) == text
    assert [len(request.tools) for request in agent.model.requests] == [1, 2, 2, 2, 2]


async def test_a_fork_keeps_its_artifacts_when_the_original_is_deleted(autojump_clock, tmp_path):
    file = {"type": "file", "data": "data:image/png;base64," + base64.b64encode(b"png").decode()}
    async with open_test_runtime([scripted("seen")], path=tmp_path) as runtime:
        session, fork = runtime.session("s"), runtime.session("t")
        await finish(session, [{"parts": [file]}], run_id="r")
        assert (await session.execute([{"parts": [file]}], run_id="r")).replayed
        (part,) = (await session.snapshot()).messages[0].parts
        with pytest.raises(NotFoundError):
            await fork.read_artifact(part.artifact_id)
        with pytest.raises(NotFoundError):
            await fork.execute([{"parts": [{"type": "file", "artifact_id": part.artifact_id}]}])
        await session.fork("t")
        await session.delete()
        assert (part.media_type, (await fork.read_artifact(part.artifact_id)).data) == (
            "image/png",
            b"png",
        )
        await fork.delete()
    assert blobs(tmp_path) == []


async def test_a_fetch_checks_the_hash_and_adding_again_mends_it(autojump_clock, tmp_path):
    async with open_test_runtime([], path=tmp_path) as runtime:
        session = runtime.session("s")
        artifact = await session.add_artifact(b"good")
        blobs(tmp_path)[0].write_bytes(b"evil")
        with pytest.raises(StorageError, match="damaged"):
            await session.read_artifact(artifact.id, length=1)
        await session.add_artifact(b"good")
        assert (await session.read_artifact(artifact.id)).data == b"good"


async def test_bytes_stream_over_http_and_a_browser_would_not_run_them(tmp_path):
    page = b"<script>alert(1)</script>" * 300_000

    async def chunks(times):
        for _ in range(times):
            yield page

    limits = Limits(artifact_bytes=len(page) + 1, shutdown_grace_seconds=0)
    async with (
        served(tmp_path, [], limits) as (_, server),
        httpx2.AsyncClient(base_url=f"{server.url}/v1/sessions", trust_env=False) as http,
        connect(server.url) as client,
    ):
        labels = {"params": {"name": 'a"\r\nb.html'}, "headers": {"content-type": "text/html"}}
        artifact = (await http.post("/s/artifacts", content=chunks(1), **labels)).json()
        assert artifact["hash"] == hashlib.sha256(page).hexdigest()
        got = await http.get(f"/s/artifacts/{artifact['id']}")
        assert got.content == page
        assert got.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%0D%0Ab.html"
        assert "sandbox" in got.headers["content-security-policy"]
        assert got.headers["x-content-type-options"] == "nosniff"
        assert (await http.get(f"/other/artifacts/{artifact['id']}")).status_code == 404
        assert (await http.post("/s/artifacts", content=chunks(2))).status_code == 413
        assert list((tmp_path / ".cellkeep-staging").iterdir()) == []

        remote = client.session("s")
        again = await remote.add_artifact(page, description="The same bytes.")
        assert len(blobs(tmp_path)) == 1
        for offset, length in [(0, None), (1, 6), (3, 0), (len(page), 5)]:
            read = await remote.read_artifact(again.id, offset=offset, length=length)
            assert (read.data, read.size) == (page[offset:][:length], len(page))
