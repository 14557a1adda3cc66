"""What a backup does about files that are lost or damaged, in the data folder or at the target."""

import errno
import json
import shutil
import sqlite3

import pytest
import trio

from cellkeep import Limits, StorageError, open_runtime_blocking, tool
from cellkeep.store_sqlite.disk import durable
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.disk.index import Index
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.incremental.restoring import restore_one
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from cellkeep.store_sqlite.maintenance.copies import copy_session
from cellkeep.testing import call, open_test_runtime
from tests.backups.support import back_up, restored_states, states_in, try_to_back_up, write
from tests.support.helpers import scripted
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
    assert (outcome.returncode, problem.startswith("'a' ")) == (1, True)
    assert problem in cli("restore", copy, "--data", tmp_path / "new").stdout
    assert states_in(tmp_path / "new") == {"a": 1, "b": 2}
    succeeds("restore", copy, "--session", "a", "--replace", "--data", data)
    assert (back_up(data, copy), restored_states(copy)) == ((2, 1, 0), {"a": 1, "b": 2})


def test_a_restore_names_what_is_damaged_and_brings_back_the_rest(data, tmp_path):
    write(data, a=1, b=1)
    with open_runtime_blocking(data) as runtime:
        artifact = runtime.session("b").add_artifact(b"bytes")
    back_up(data, copy := tmp_path / "copy")
    next(copy.glob("copies/*/a-*")).write_bytes(b"rot")
    next(copy.glob(f"copies/*/*{artifact.hash}")).write_bytes(b"rot")
    outcome = cli("restore", copy, "--data", tmp_path / "new")
    assert (outcome.returncode, outcome.stdout.count("missing or damaged")) == (1, 2)
    assert states_in(tmp_path / "new") == {"b": 1}
    # Or it would delete the session that it lacks.
    assert "another data folder" in try_to_back_up(tmp_path / "new", copy).stderr


@pytest.mark.parametrize("page", [0, 1, 2])
def test_a_damaged_catalog_is_worked_around_and_mended(data, tmp_path, page):
    for states in ({"a": 1, "b": 1}, {"a": 2}, {"c": 3}):
        write(data, **states)
        back_up(data, copy := tmp_path / "copy")
    sorted(copy.glob("catalog/*"))[page].write_bytes(b"rot")
    assert (
        "catalog is missing or damaged" in cli("restore", copy, "--data", tmp_path / "new").stdout
    )
    assert states_in(tmp_path / "new") == states_in(data)
    assert (back_up(data, copy), restored_states(copy)) == ((3, 0, 0), states_in(data))


def test_a_restore_uses_the_copies_of_a_round_whose_page_was_lost(data, tmp_path):
    for states in ({"a": 1, "b": 1}, {"a": 2, "c": 3}):
        write(data, **states)
        back_up(data, copy := tmp_path / "copy")
    max(copy.glob("catalog/*")).unlink()
    outcome = cli("restore", copy, "--data", tmp_path / "new")
    assert "catalog is missing or damaged" in outcome.stdout
    assert states_in(tmp_path / "new") == states_in(data)


@pytest.mark.parametrize("is_replicated", [False, True])
def test_the_next_round_reports_a_quiet_session_s_lost_file(data, tmp_path, is_replicated):
    write(data)
    if is_replicated:
        Folder(data).replicated_mark.touch()
    write(data, a=1, b=1, deleted=1)
    write(data, deleted=None)
    backup = Backup(Folder(data), FolderTarget(copy := tmp_path / "copy"))
    backup.run(lambda done, total: None)
    Folder(data).session_path("a").unlink()
    (problem,) = backup.run(lambda done, total: None).problems
    assert problem.startswith("'a' is in the index, and its file is gone.")
    cli("restore", copy, "--data", tmp_path / "new")
    assert states_in(tmp_path / "new") == {"a": 1, "b": 1}


def test_a_lost_file_is_not_taken_for_a_deletion(data, tmp_path):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    Folder(data).session_path("a").unlink()
    succeeds("verify", "--rebuild-index", "--data", data)
    for _ in range(2):
        assert "--forget-missing" in try_to_back_up(data, copy).stdout
    succeeds("restore", copy, "--session", "a", "--data", tmp_path / "new")
    succeeds("backup", "--incremental", "--forget-missing", copy, "--data", data)
    assert restored_states(copy) == {"b": 1}


def test_what_the_target_lost_or_the_folder_had_damaged_is_copied_again(data, tmp_path):
    with open_runtime_blocking(data) as runtime:
        runtime.session("a").add_artifact(b"bytes")
    (blob := next(data.glob("sessions/*/*.artifacts/*"))).write_bytes(b"rot")
    copy = tmp_path / "copy"
    assert "damaged artifact" in try_to_back_up(data, copy).stdout
    blob.write_bytes(b"bytes")
    assert back_up(data, copy) == (1, 1, 0)
    shutil.rmtree(copy / "copies")
    assert (back_up(data, copy), restored_states(copy)) == ((1, 1, 0), {"a": {}})


@pytest.mark.parametrize("is_rebuilt", [False, True])
@pytest.mark.parametrize("has_a_round_first", [False, True])
def test_a_restore_that_fails_leaves_the_copy_for_the_next(
    data, tmp_path, monkeypatch, is_rebuilt, has_a_round_first
):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    Folder(data).session_path("a").unlink()
    if is_rebuilt:
        succeeds("verify", "--rebuild-index", "--data", data)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    # The commands below run in other processes, and so do not fail.
    monkeypatch.setattr("cellkeep.store_sqlite.maintenance.copies.copy_database", fail)
    with pytest.raises(StorageError):
        restore_one(FolderTarget(copy), Folder(data), "a", lambda *_: None, replace=False)
    if has_a_round_first:
        try_to_back_up(data, copy)
    with open_runtime_blocking(data) as runtime:
        assert runtime.session("a").snapshot().status == "new"
    assert try_to_back_up(data, copy).returncode == 1
    succeeds("restore", copy, "--session", "a", "--data", data)
    assert (back_up(data, copy), restored_states(copy)) == ((2, 1, 0), {"a": 1, "b": 1})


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
                session.snapshot()
            session.snapshot()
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


def test_a_damaged_file_that_is_moved_aside_after_a_rebuild_keeps_its_copy(data, tmp_path):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    (path := Folder(data).session_path("a")).write_bytes(b"rot!" * 1024)
    cli("verify", "--rebuild-index", "--data", data)
    assert "is damaged" in try_to_back_up(data, copy).stdout
    path.unlink()
    assert "--forget-missing" in try_to_back_up(data, copy).stdout
    succeeds("restore", copy, "--session", "a", "--data", data)
    assert back_up(data, copy) == (2, 1, 0)
    write(data, b=None)
    assert (back_up(data, copy), restored_states(copy)) == ((1, 0, 1), {"a": 1})


def test_a_session_that_was_lost_before_its_first_copy_can_be_given_up(data, tmp_path):
    write(data, a=1, b=1)
    Folder(data).session_path("a").unlink()
    assert "--rebuild-index" in try_to_back_up(data, copy := tmp_path / "copy").stdout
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
