"""What a backup does about files that are lost or damaged, in the data folder or at the target."""

import json
import re
import shutil
import sqlite3

import httpx2
import pytest
import trio

from cellkeep import Limits, StorageError, open_runtime_blocking, tool
from cellkeep.store_sqlite.disk import durable, marks
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.incremental.restoring import restore_one
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from cellkeep.store_sqlite.maintenance.copies import copy_session
from cellkeep.testing import call, open_test_runtime
from tests.store_sqlite.backups.support import (
    back_up,
    restored_states,
    states_in,
    try_to_back_up,
    write,
)
from tests.support.helpers import scripted, served
from tests.support.processes import cli, succeeds


@pytest.mark.parametrize("harm", ["a page", "the header", "the file"])
def test_a_damaged_session_keeps_its_last_good_copy(data, tmp_path, harm):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    write(data, a="x" * 9000, b=2)
    content = (path := Folder(data).session_path("a")).read_bytes()
    path.write_bytes(content[:-4096] + bytes(4096) if harm == "a page" else bytes(len(content)))
    if harm == "the file":
        path.unlink()
    outcome = try_to_back_up(data, copy)
    (problem,) = json.loads(outcome.stdout)["problems"]
    assert (outcome.returncode, "'a' " in problem) == (1, True)
    assert problem in cli("restore", copy, "--data", tmp_path / "new").stdout
    assert states_in(tmp_path / "new") == {"a": 1, "b": 2}
    succeeds("restore", copy, "--session", "a", "--replace", "--data", data)
    assert (back_up(data, copy), restored_states(copy)) == ((2, 1, 0), {"a": 1, "b": 2})


def test_the_next_round_reports_a_quiet_session_s_lost_file(data, tmp_path):
    write(data, a=1, b=1, deleted=1)
    write(data, deleted=None)
    backup = Backup(Folder(data), FolderTarget(copy := tmp_path / "copy"))
    backup.run(lambda done, total: None)
    Folder(data).session_path("a").unlink()
    (problem,) = backup.run(lambda done, total: None).problems
    assert "'a' is damaged: its file is gone" in problem
    cli("restore", copy, "--data", tmp_path / "new")
    assert states_in(tmp_path / "new") == {"a": 1, "b": 1}


def test_a_file_that_the_index_lacks_is_copied_while_another_session_is_being_made(data, tmp_path):
    write(data, a=1)
    write(other := tmp_path / "other", b=1)
    backup = Backup(folder := Folder(data), FolderTarget(copy := tmp_path / "copy"))
    backup.run(lambda done, total: None)
    folder.session_path("b").parent.mkdir(exist_ok=True)
    shutil.copy(Folder(other).session_path("b"), folder.session_path("b"))
    marks.put(folder, "new", may_lack_file=True, sync=False)
    backup.run(lambda done, total: None)
    assert restored_states(copy) == {"a": 1, "b": 1}


@pytest.mark.parametrize("when", ["asleep", "awake", "new, and then a crash"])
def test_a_session_whose_file_is_gone_is_damaged_until_it_is_deleted(data, tmp_path, when):
    with open_runtime_blocking(data) as runtime:
        (session := runtime.session("a")).save_state(1, 0)
        if when == "awake":
            session.save_state(2, 1)
            Folder(data).session_path("a").unlink()
            with pytest.raises(StorageError, match="is gone"):
                session.save_state(3, 2)
        elif when != "asleep":
            shutil.copytree(data, data := tmp_path / "as a crash leaves it")
    durable.remove_database(Folder(data).session_path("a"))
    for command in (["verify"], ["backup", tmp_path / "full"], ["export", "a"], ["show", "a"]):
        outcome = cli(*command, "--data", data)
        assert (outcome.returncode, "its file is gone" in outcome.stdout + outcome.stderr) == (
            1,
            True,
        )
    with open_runtime_blocking(data) as runtime:
        with pytest.raises(StorageError, match="its file is gone") as refused:
            runtime.session("a").save_state("anew", 0)
        assert refused.value.cause == "damaged"
        runtime.session("a").delete()
        runtime.session("a").save_state("anew", 0)
    succeeds("verify", "--data", data)


async def test_the_metrics_count_a_lost_file_that_nobody_has_asked_for(data):
    async def count():
        async with httpx2.AsyncClient(trust_env=False) as http:
            text = (await http.get(f"{server.url}/metrics")).text
        return int(re.search(r"^cellkeep_damaged_sessions (\d+)", text, re.M)[1])

    await trio.to_thread.run_sync(lambda: write(data, a=1, b=1))
    async with served(data, []) as (runtime, server):
        assert await count() == 0
        Folder(data).session_path("a").unlink()
        assert await count() == 1
        await runtime.session("a").delete()
        assert await count() == 0


def test_what_the_target_lost_or_the_folder_had_damaged_is_copied_again(data, tmp_path):
    with open_runtime_blocking(data) as runtime:
        runtime.session("a").add_artifact(b"bytes")
    (blob := next(data.glob("sessions/*/*.artifacts/*"))).write_bytes(b"rot")
    copy = tmp_path / "copy"
    assert "damaged artifact" in try_to_back_up(data, copy).stdout
    blob.write_bytes(b"bytes")
    assert back_up(data, copy) == (1, 1, 0)
    shutil.rmtree(copy / "objects")
    assert (back_up(data, copy), restored_states(copy)) == ((1, 1, 0), {"a": {}})


@pytest.mark.parametrize("why", ["a crash", "a stop in mid-turn", "a restore", "being new"])
async def test_a_file_that_is_lost_while_marked_keeps_its_copy(data, tmp_path, autojump_clock, why):
    @tool
    async def slow() -> None:
        await trio.sleep_forever()

    agents, copy = [scripted(call("slow"), tools=[slow])], tmp_path / "copy"
    if why in ("a crash", "a restore"):
        write(data, a=0)
    with open_runtime_blocking(data, agents, limits=Limits(shutdown_grace_seconds=0)) as runtime:
        (session := runtime.session("a")).set_labels({"is": "awake"})
        if why == "a stop in mid-turn":
            session.execute("go")
        back_up(data, copy)
        if why == "a crash":
            shutil.copytree(data, data := tmp_path / "as a crash leaves it")
        if why == "being new":
            Folder(data).session_path("a").unlink()
            with pytest.raises(StorageError):
                session.set_labels({"is": "lost"})
    if why == "a restore":
        succeeds("restore", copy, "--session", "a", "--replace", "--data", data)
    durable.remove_database(Folder(data).session_path("a"))
    for _ in range(2):
        assert "its file is gone" in cli("verify", "--data", data).stdout
        assert "its file is gone" in try_to_back_up(data, copy).stdout
        async with open_test_runtime(agents, path=data):
            await trio.sleep(3600)
    succeeds("restore", copy, "--session", "a", "--data", data)


@pytest.mark.parametrize("has_slept", [False, True])
async def test_a_crash_just_after_a_deletion_s_file_went_is_no_loss(
    data, tmp_path, autojump_clock, monkeypatch, has_slept
):
    remove, crashed = SessionFile.remove, tmp_path / "as a crash leaves it"
    monkeypatch.setattr(
        SessionFile, "remove", lambda file: (remove(file), shutil.copytree(data, crashed))
    )
    async with open_test_runtime(path=data) as runtime:
        await runtime.session("a").save_state(1, 0)
        back_up(data, copy := tmp_path / "copy")
        await trio.sleep(3600 * has_slept)
        await runtime.session("a").delete()
    succeeds("verify", "--data", crashed)
    async with open_test_runtime(path=crashed):
        await trio.sleep(3600)
    assert back_up(crashed, copy) == (0, 0, 1)


async def test_a_deletion_that_the_index_could_not_note_is_finished_later(
    data, autojump_clock, monkeypatch
):
    def fail(*_):
        raise sqlite3.OperationalError("database is locked")

    write(data, a=1)
    async with open_test_runtime(path=data) as runtime:
        await runtime.session("a").set_labels({"is": "awake"})
        with monkeypatch.context() as patch:
            patch.setattr(Index, "_write", fail)
            with pytest.raises(StorageError):
                await runtime.session("a").delete()
        await trio.sleep(3600)
        assert not (await runtime.sessions()).sessions
    succeeds("verify", "--data", data)


def test_a_restore_that_is_cut_off_once_its_file_is_in_place_is_listed(data, tmp_path, monkeypatch):
    def label(version):
        with open_runtime_blocking(data) as runtime:
            runtime.session("a").set_labels({"version": version})

    def copy_and_stop(*paths):
        copy_session(*paths)
        raise StorageError("Killed.")

    label("old")
    back_up(data, copy := tmp_path / "copy")
    label("new")
    monkeypatch.setattr("cellkeep.store_sqlite.maintenance.adoption.copy_session", copy_and_stop)
    with pytest.raises(StorageError):
        restore_one(FolderTarget(copy), Folder(data), "a", lambda *_: None, replace=True)
    with open_runtime_blocking(data) as runtime:
        assert [each.labels for each in runtime.sessions().sessions] == [{"version": "old"}]


def test_a_damaged_file_that_a_rebuilt_index_lacks_keeps_its_copy(data, tmp_path):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    Folder(data).session_path("a").write_bytes(b"rot!" * 1024)
    cli("verify", "--rebuild-index", "--data", data)
    assert "is damaged" in try_to_back_up(data, copy).stdout
    succeeds("restore", copy, "--session", "a", "--replace", "--data", data)
    assert (back_up(data, copy), restored_states(copy)) == ((2, 1, 0), {"a": 1, "b": 1})


def test_a_session_that_was_lost_before_its_first_copy_can_be_given_up(data, tmp_path):
    write(data, a=1, b=1)
    Folder(data).session_path("a").unlink()
    assert "its file is gone" in try_to_back_up(data, copy := tmp_path / "copy").stdout
    succeeds("verify", "--rebuild-index", "--data", data)
    assert back_up(data, copy) == (1, 0, 0)


@pytest.mark.parametrize("remedy", ["add", "remove"])
def test_an_artifact_that_was_lost_before_its_first_copy_can_be_dealt_with(data, tmp_path, remedy):
    with open_runtime_blocking(data) as runtime:
        artifact = (session := runtime.session("a")).add_artifact(b"bytes")
        next(data.glob("sessions/*/*.artifacts/*")).unlink()
        assert "damaged artifact" in try_to_back_up(data, copy := tmp_path / "copy").stdout
        if remedy == "add":
            session.add_artifact(b"bytes")
        else:
            session.remove_artifact(artifact.id)
        assert back_up(data, copy) == (1, 1, 0)
