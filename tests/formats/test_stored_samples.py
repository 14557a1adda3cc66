"""Every format that was ever released must open, whole, and carry on."""

import shutil
from pathlib import Path

import pytest
import trio

from cellkeep import RunStartRejectedError
from cellkeep.store_sqlite.disk.schema import FORMAT_VERSION
from cellkeep.testing import open_test_runtime
from tests.formats.sample import AGENTS, add, jar
from tests.support.helpers import transcript
from tests.support.processes import cli


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_the_sample_opens_and_its_turns_finish(tmp_path, autojump_clock, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    assert cli("verify", "--data", tmp_path).returncode == 0
    async with open_test_runtime(AGENTS, cells=[jar], path=tmp_path) as runtime:
        session = runtime.session("Zoë")
        snapshot = await session.snapshot()
        assert (snapshot.status, snapshot.state) == ("paused", {"plan": "basic"})
        assert (
            await session.read_artifact(snapshot.messages[0].parts[1].artifact_id)
        ).data == b"png"
        assert (await session.execute("refund me", run_id="paused")).replayed
        with pytest.raises(RunStartRejectedError):
            await session.execute("x", run_id="abandoned")
        assert [call.labels for call in (await runtime.pending()).calls] == [
            {"owner": "ada"} if version > 1 else {}
        ]
        assert len((await session.model_calls()).calls) == (2 if version > 1 else 0)
        assert (await session.facts()).view["colour"].value == "blue"
        assert (await session.claim("b")).claim.item_id == "item"
        assert (await session.documents()).conflicts[0].value == [2]
        assert (await session.acquire_lock("printer", "b")).holder == "a"
        await session.submit(snapshot.pending[0].call_id, approved=True)
        await trio.sleep(2 * 86400)
        said = [text for _, text in await transcript(session)]
        assert said == [
            "hi",
            "hello",
            "refund me",
            "",
            "ok",
            "done",
            "later",
            "queued answer",
            "ring",
            "rang",
        ]
        recovered = await (await runtime.session("cut off").turn("running")).result()
        assert recovered.output == {"first": "running"}


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
async def test_the_sample_s_cells_carry_on(tmp_path, autojump_clock, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    async with open_test_runtime(AGENTS, cells=[jar], path=tmp_path) as runtime:
        arguments = {"coins": 5, "share_with": "other jar"}
        assert (
            await runtime.session("jar").invoke("jar.add", arguments, request_id="first")
        ).replayed
        await trio.sleep(2 * 86400)
        assert [await add(runtime.session(id), 0) for id in ("jar", "other jar")] == [6, 5]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
async def test_the_sample_s_workflow_carries_on(tmp_path, autojump_clock, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    async with open_test_runtime(AGENTS, path=tmp_path) as runtime:
        session = runtime.session("waits")
        assert [wait.kind for wait in (await session.snapshot()).waits] == ["time"]
        await session.signal("word", "early", signal_id="first")
        await session.signal("word", "late")
        turn = await session.turn("asleep")
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        assert (await turn.result()).output == ["early", "late", 7]
