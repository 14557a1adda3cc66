"""Workflows that wait in a format 2 file go on after the upgrade, and repeat nothing."""

import json
import re
import shutil
from pathlib import Path

from cellkeep.testing import open_test_runtime
from tests.formats import waiting_sample as sample
from tests.support.helpers import stored_events, transcript


async def outcomes(runtime):
    found = {}
    for id in (f"{agent.name} {shape}" for agent in sample.AGENTS for shape in sample.SHAPES):
        session = runtime.session(id)
        for name in "ab":
            await session.signal(name, name)
        turn = await session.turn("turn")
        while (result := await turn.result()).pending:
            await session.submit(result.pending[0].call_id, approved=True)
        assert result.status == "completed", (id, result.error)
        found[id] = [
            result.output,
            sorted((await session.snapshot()).state.get("notes", [])),
            sorted(event.data for event in await stored_events(session) if event.type == "custom"),
            sorted(re.findall(r"\[\w+\]", "".join(text for _, text in await transcript(session)))),
        ]
    return found


async def test_they_end_as_they_would_have(tmp_path, autojump_clock):
    shutil.unpack_archive(Path(__file__).with_name("waiting-2.zip"), tmp_path)
    sample.effects[:] = json.loads((tmp_path / "effects.json").read_text())
    async with open_test_runtime(
        sample.AGENTS, cells=[sample.till], path=tmp_path / "data"
    ) as runtime:
        found = await outcomes(runtime)
    notes = [f"{name} {what}" for name in "abc" for what in ("begun", "served")]
    for library in ("trio", "asyncio"):
        assert {shape: found[f"{library} {shape}"] for shape in sample.SHAPES} == {
            "in_line": [[[], "1.50", "5", "2"], ["loaded"], ["loaded"], ["[once]"]],
            "side_by_side": [[[name] * 3 for name in "abc"], notes, notes, ["[a]", "[b]", "[c]"]],
            "equal_sleeps": [[None] * 3, [], [], []],
            "calls": [[[f"{library} calls {name}", 2] for name in "abc"], [], [], []],
            "signals": [[1, "a", "b"], [], [], []],
            "retries": [list("abc"), [], [], []],
            "boards": [[4, 4], [], [], []],
            "cut_off": [list("abcde"), [], [], []],
        }
    assert len(set(sample.effects)) == len(sample.effects) == 2 * (3 + 12 + 9 + 3 + 3 + 5)
