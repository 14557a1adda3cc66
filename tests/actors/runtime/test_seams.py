"""The contributors page's driver works, and the kernel catches what a new part may get wrong."""

import functools
import re

import pytest
import trio

from cellkeep import Agent, StorageError, Tool, open_runtime, tool
from cellkeep.actors.agents.agent import OwnDriver
from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.actors.runtime.session.port import Port
from cellkeep.store_sqlite.rules import state
from cellkeep.testing import open_test_runtime
from tests.support.helpers import ROOT, finish, scripted, session_files


@pytest.mark.parametrize("commit", range(1, 8))
async def test_the_contributing_page_s_driver_waits_and_survives_a_crash(autojump_clock, commit):
    ran, names = [], {"Tool": Tool, "Port": Port}

    @tool(approval=True, on_crash="rerun")
    async def echo(text: str) -> str:
        ran.append(text)
        return text.upper()

    page = (ROOT / "docs/contributing.md").read_text()
    exec(re.search(r"```python\n(from cellkeep.actors.models.*?)```", page, re.S)[1], names)
    agent = Agent("relay", run=OwnDriver(functools.partial(names["relay"], {"echo": echo})))
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        runtime.crash_at(commit)
        turn = await session.execute("hi")
        await session.submit((await turn.result()).pending[0].call_id, approved=True)
        assert ((await turn.result()).text, ran, runtime.crashes) == ("HI", ["hi"], 1)


async def test_a_driver_that_just_returns_fails_its_run(autojump_clock):
    agent = Agent("idle", run=OwnDriver(lambda port: trio.sleep(1)))
    async with open_test_runtime([agent]) as runtime:
        assert "without ending" in (await finish(runtime.session("s"))).error.message


async def test_an_operation_that_claims_to_read_cannot_write(autojump_clock, monkeypatch):
    async with open_test_runtime([]) as runtime:
        await runtime.session("s").documents()  # So that the real function's hints are read.
        row = OPERATIONS["documents"]
        monkeypatch.setattr(row, "function", lambda tx: state.store(tx, 1, None))
        with pytest.raises(RuntimeError, match="wrote"):
            await runtime.session("s").documents()
        assert (await runtime.session("s").snapshot()).epoch is None


async def test_an_observer_that_raises_harms_no_session(autojump_clock, monkeypatch, caplog):
    monkeypatch.setattr("cellkeep.actors.observers.log.Log.committed", lambda *_: 1 / 0)
    async with open_test_runtime([scripted("Hello.")]) as runtime:
        assert (await finish(runtime.session("s"))).text == "Hello."
    assert "ZeroDivisionError" in caplog.text


async def test_a_deletion_with_a_condition_spares_a_damaged_file(tmp_path):
    async with open_runtime(tmp_path) as runtime:
        await runtime.session("s").save_state(1, 0)
    (path,) = session_files(tmp_path)
    path.write_bytes(b"damaged")
    async with open_runtime(tmp_path) as runtime:
        with pytest.raises(StorageError):
            await runtime.session("s").delete(idle_for=86400)
        assert path.exists()
        assert (await runtime.session("s").delete()).deleted
