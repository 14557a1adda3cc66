"""The frameworks' own suites for a storage back end."""

import asyncio
import contextlib
import json
import shutil
import sqlite3

import pytest

from cellkeep.frameworks import from_langgraph, from_pydantic_ai
from cellkeep.testing import open_test_runtime
from tests.support.helpers import eventually, finish, session_files, until

conformance = pytest.importorskip(
    "pydantic_ai.durable_exec.conformance", reason="needs the dev extra"
)
checkpointers = pytest.importorskip(
    "langgraph.checkpoint.conformance", reason="needs the dev extra"
)

from langgraph.graph import START, MessagesState, StateGraph  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering  # noqa: E402

from cellkeep.actors.frameworks.pydantic_ai.durability import Durability  # noqa: E402

UNITS = """SELECT rowid, name FROM _ck_steps
    WHERE json_valid(name) AND json_type(result, '$.returned') NOT NULL ORDER BY rowid"""


class Brake(AbstractCapability):
    """It stands where the suite puts the engine, which `from_pydantic_ai` adds by itself.

    It holds the first run just before its end, so that there is a run to recover.
    """

    engine_spec = Durability.engine_spec
    is_on, output = True, None

    def get_ordering(self):
        return CapabilityOrdering(position="outermost")

    async def after_run(self, ctx, *, result):
        self.output = result.output
        if self.is_on:
            await asyncio.Event().wait()
        return result


class Engine:
    name = "cellkeep"

    def __init__(self, folder):
        self.folder = folder

    def durability(self):
        self.brake = Brake()
        return self.brake

    async def run(self, agent, prompt):
        self.agent, folder = from_pydantic_ai(agent, name="bot"), self.folder / "first"
        async with open_test_runtime([self.agent], path=folder) as runtime:
            events = (await runtime.session("s").execute(prompt, run_id="turn")).events()
            while (await until(events, "message"))[-1].message.text != conformance.ANSWER:
                pass
            await eventually(lambda: self.brake.output)
        return conformance.EngineRun("first", self.brake.output, self.units(folder))

    async def recover(self, run, *, after=None):
        folder = shutil.copytree(self.folder / run.id, self.folder / f"after {after}")
        if after is not None:
            with self.opened(folder) as db, db:
                last, _ = db.execute(UNITS).fetchall()[after - 1]
                db.execute("DELETE FROM _ck_steps WHERE rowid > ?", (last,))
        self.brake.is_on = False
        async with open_test_runtime([self.agent], path=folder) as runtime:
            result = await (await runtime.session("s").turn("turn")).result()
            assert (await runtime.session("s").runs()).runs[-1].entry == "recover"
        output = RuntimeError(result.error) if result.error else result.text
        return conformance.EngineRun(folder.name, output, self.units(folder))

    def opened(self, folder):
        return contextlib.closing(sqlite3.connect(session_files(folder)[0]))

    def units(self, folder):
        with self.opened(folder) as db:
            return [json.loads(name)[1] for _, name in db.execute(UNITS)]


class TestPydanticAI(conformance.DurableEngineSuite):
    """The suite's own half runs on trio, like every other test here."""

    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        # The suite compares the records of a finished turn, which would be gone by then.
        monkeypatch.setattr("cellkeep.store_sqlite.rules.waits.journal.clear", lambda tx: None)
        return Engine(tmp_path / "engine")


async def test_langgraph_s_checkpointer_suite():
    reports = []

    async def examine(state, config):
        @checkpointers.checkpointer_test(name="cellkeep")
        async def of_this_run():
            yield config["configurable"]["__pregel_checkpointer"]

        reports.append(await checkpointers.validate(of_this_run))

    graph = StateGraph(MessagesState).add_node(examine).add_edge(START, "examine").compile()
    async with open_test_runtime([from_langgraph(graph)]) as runtime:
        assert (await finish(runtime.session("s"))).error is None
    found = reports[0].results
    assert [failure for each in found.values() for failure in each.failures] == []
    assert reports[0].passed_all_base()
    assert sum(each.tests_passed for each in found.values()) >= 58
    # A session is forked, rewound and trimmed as a whole, with its transcript.
    left_out = {name for name, each in found.items() if not each.detected}
    assert left_out == {"copy_thread", "delete_for_runs", "prune"}
