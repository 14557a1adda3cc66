"""A released folder in every reader, and its migration cut off at any point."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys

import pytest
import trio

from cellkeep import aio, open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.schema import FORMAT_VERSION
from cellkeep.testing import open_test_runtime
from tests.actors.cells.bank import account, balance, deposit
from tests.faults.forgetful_disk import ForgetfulDisk
from tests.released import app
from tests.support.helpers import ROOT, THOROUGH, session_files
from tests.support.processes import succeeds


def read(path):
    """The file's format, and all that it holds."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def transcripts(data):
    async def through_the_archive():
        async with aio.open_archive(data) as archive:
            return {each.id: await archive.messages(each.id) for each in await archive.sessions()}

    return asyncio.run(through_the_archive())


def test_readers_leave_a_sleeping_file_as_it_is_and_copy_it_whole(folder, tmp_path):
    before, expected = [read(path) for path in session_files(folder)], transcripts(folder)
    assert len(expected) == len(before) == 9
    assert [message.role for message in expected["approval"]] == ["user", "assistant"]
    succeeds("verify", "--data", folder)
    succeeds("backup", tmp_path / "backup", "--data", folder)
    succeeds("export", "parent", tmp_path / "parent.zip", "--data", folder)
    assert len(succeeds("export", "approval", "--data", folder).splitlines()) == 2
    assert [read(path) for path in session_files(folder)] == before

    succeeds("verify", "--rebuild-index", "--data", folder)
    succeeds("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    succeeds("import", tmp_path / "parent.zip", "--data", tmp_path / "imported")
    assert transcripts(folder) == transcripts(tmp_path / "restored") == expected
    family = {id: each for id, each in expected.items() if id.startswith("parent")}
    assert transcripts(tmp_path / "imported") == family
    for copy in ("restored", "imported"):
        succeeds("verify", "--data", tmp_path / copy)


async def test_a_node_of_a_slot_map_opens_whole_and_its_turns_finish(folder, autojump_clock):
    (folder / "shard.json").write_text(json.dumps({"node": "a", "slots": [1], "peers": []}))
    async with open_test_runtime([app.bot, app.orders], path=folder) as runtime:
        await trio.sleep(86400)
        statuses = {each.id: each.status for each in (await runtime.sessions()).sessions}
    assert {statuses[id] for id in ("mid-tool", "parent", "custom", "alarm")} == {"completed"}


def test_an_old_session_joins_a_cell_and_then_the_release_refuses_it_by_name(folder, checkout):
    with open_runtime_blocking(folder, cells=[account]) as runtime:
        deposit(runtime.session("board"), 5)
    before = read(path := Folder(folder).session_path("board"))
    outcome = subprocess.run(
        [sys.executable, "-m", "cellkeep", "show", "board", "--data", folder],
        env={**os.environ, "PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
    )
    assert f"has format {FORMAT_VERSION}, and this cellkeep reads up to" in outcome.stderr
    assert read(path) == before
    with open_runtime_blocking(folder, cells=[account]) as runtime:
        board = runtime.session("board")
        assert (balance(board), board.read_document("plan").value) == (5, [1])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_kill_or_a_power_cut_leaves_a_migration_whole_or_not_begun(folder, tmp_path):
    disk = ForgetfulDisk(tmp_path, random.Random(0))
    original, path = Folder(folder).session_path("parent"), disk.root / "session.sqlite"

    def start_again():
        disk.lay_out(
            {
                f"{path.name}{end}": original.with_name(original.name + end).read_bytes()
                for end in ("", "-wal")
            }
        )

    def migrate(last_step=-1, sync=True):
        command = [sys.executable, ROOT / "tests/released/migrating.py", path, "parent"]
        return subprocess.run(
            [*command, str(last_step), str(sync)], env=os.environ | disk.env, capture_output=True
        )

    start_again()
    old, steps = read(path), int(migrate().stdout)
    disk.cut_power()
    new = read(path)
    assert (old[0], new[0]) == (1, FORMAT_VERSION)

    # Renaming the tables takes nearly all the steps, so the kills crowd towards the end.
    halvings = range(8) if THOROUGH else (1, 7)
    for number, last_step in enumerate([*(steps - steps // 2**n for n in halvings), steps - 1]):
        start_again()
        assert migrate(last_step).returncode == 9
        if number % 2:
            disk.cut_power()
        assert read(path) in (old, new)
    assert migrate().returncode == 0
    assert read(path) == new

    # With no sync, the power goes as if between the commit's writes and its sync, and tears them.
    for _ in range(6 if THOROUGH else 2):
        start_again()
        migrate(sync=False)
        disk.cut_power()
        assert read(path) in (old, new)
