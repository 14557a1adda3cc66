"""What an incremental backup copies, and what comes back from it."""

import os
from urllib.parse import urlsplit

import pytest

from cellkeep import open_runtime_blocking, tool
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget, target_at
from cellkeep.testing import call, open_test_runtime
from tests.actors.cells import bank
from tests.cluster import services
from tests.store_sqlite.backups.support import (
    back_up,
    quietly,
    restored_states,
    states_in,
    try_to_back_up,
    write,
)
from tests.support.helpers import finish, scripted, session_files, transcript
from tests.support.processes import cli, succeeds
from tests.support.s3 import remote_at


def test_only_changes_are_copied_and_deletions_follow(data, place, tmp_path):
    write(data, **{"a": 1, "b": 1, "c": 1, "-é '*$x": 1})
    with open_runtime_blocking(data) as runtime:
        kept, dropped = (runtime.session("a").add_artifact(each) for each in (b"kept", b"dropped"))
        runtime.session("c").add_artifact(b"private")
    assert back_up(data, place.address) == (4, 4, 0)
    before = place.names()
    assert (back_up(data, place.address), place.names()) == ((4, 0, 0), before)
    write(data, c=None, d=1)
    with open_runtime_blocking(data) as runtime:
        runtime.session("a").remove_artifact(dropped.id)
    assert back_up(data, place.address) == (4, 2, 1)
    # Two sessions, their two pages, and the round's two files.
    assert (len(place.names() - before), before - place.names()) == (6, set())
    succeeds("restore", place.address, "--data", tmp_path / "new")
    assert states_in(tmp_path / "new") == states_in(data)
    with open_runtime_blocking(tmp_path / "new") as runtime:
        assert runtime.session("a").read_artifact(kept.id).data == b"kept"


def test_a_session_that_is_awake_is_copied_once_for_each_change(data, tmp_path):
    with open_runtime_blocking(data, cells=[bank.account]) as runtime:
        for _ in range(2):
            bank.deposit(runtime.session("account-1"), 5)  # A row in a table, with no event.
            assert [back_up(data, tmp_path / "copy")[1] for _ in range(2)] == [1, 0]
    assert back_up(data, tmp_path / "copy") == (1, 0, 0)
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "new")
    with open_runtime_blocking(tmp_path / "new", cells=[bank.account]) as runtime:
        assert bank.balance(runtime.session("account-1")) == 10


async def test_a_commit_in_the_same_tick_as_the_one_before_is_copied(data, tmp_path, mock_clock):
    async with open_test_runtime(path=data) as runtime:
        await runtime.session("a").save_state(1, 0)
        back_up(data, copy := tmp_path / "copy")
        await runtime.session("a").save_state(2, 1)
        mock_clock.autojump_threshold = 0
    assert (back_up(data, copy), restored_states(copy)) == ((1, 1, 0), {"a": 2})


def test_a_backup_leaves_nothing_beside_sleeping_sessions(data, tmp_path):
    write(data, a=1)
    os.utime(session_files(data)[0], (1e9, 1e9))
    back_up(data, tmp_path / "incremental")
    succeeds("backup", tmp_path / "full", "--data", data)
    assert list(data.glob("sessions/*/*")) == session_files(data)


def test_a_round_that_finds_no_change_leaves_the_target_alone(data, tmp_path):
    write(data, a=1)
    backup = Backup(Folder(data), FolderTarget(copy := tmp_path / "copy"))
    for _ in range(2):
        backup.run(quietly)
    for path in data.rglob("*"):
        os.utime(path, (1e9, 1e9)) if ".cellkeep" not in str(path) else None
    copy.rename(tmp_path / "away")
    assert [backup.run(quietly).sessions for _ in range(2)] == [1, 1]
    (tmp_path / "away").rename(copy)
    write(data, a=2)
    assert (backup.run(quietly).copied, restored_states(copy)) == (1, {"a": 2})


@pytest.mark.parametrize("kind", [["--incremental"], []])
async def test_one_session_comes_back_with_its_children(data, tmp_path, autojump_clock, kind):
    def pay() -> str:
        return "paid"

    child = scripted(call("pay"), "ok", name="kid", tools=[tool(approval=True)(pay)])
    agents = [scripted(call("kid", input="x"), "done", tools=[child.as_tool()])]
    async with open_test_runtime(agents, path=data) as runtime:
        waiting = await finish(runtime.session("s"))
        await runtime.session("other").save_state("old", 0)
        succeeds("backup", *kind, copy := tmp_path / "copy", "--data", data)
        await runtime.session("other").save_state("new", 1)
        assert "in use" in cli("restore", copy, "--session", "s", "--data", data).stderr
        await runtime.session("s").delete()
    assert "no session 't'" in cli("restore", copy, "--session", "t", "--data", data).stderr
    assert "Restored 2 sessions" in succeeds("restore", copy, "--session", "s", "--data", data)
    assert "--replace" in cli("restore", copy, "--session", "s", "--data", data).stderr
    async with open_test_runtime(agents, path=data) as runtime:
        await runtime.session("s").submit(waiting.pending[0].call_id, approved=True)
        await (await runtime.session("s").turn(waiting.turn_id)).result()
        assert (await transcript(runtime.session("s")))[-1] == ("assistant", "done")
        assert (await runtime.session("other").snapshot()).state == "new"
    succeeds("verify", "--data", data)


async def test_a_replaced_session_s_newer_children_are_named(data, tmp_path, autojump_clock):
    child = scripted("ok", name="kid")
    agents = [scripted(call("kid", input="x"), "done", tools=[child.as_tool()])]
    async with open_test_runtime(agents, path=data) as runtime:
        await runtime.session("s").save_state(1, 0)
        back_up(data, copy := tmp_path / "copy")
        await finish(runtime.session("s"))
    assert "no parent" in cli("restore", copy, "--session", "s", "--replace", "--data", data).stdout


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("", "Name a folder"),
        ("s3://bucket/app", "not a URL"),
        ("data/inside", "inside the data folder"),
        ("full", "a full backup"),
        ("data/../file/below", "Not a directory"),
        ("unmounted/copy", "mount its disk"),
        ("store:bucket", "needs the program rclone"),
    ],
)
def test_a_bad_address_is_explained(data, tmp_path, address, complaint):
    write(data, a=1)
    succeeds("backup", tmp_path / "full", "--data", data)
    (tmp_path / "file").touch()
    assert complaint in try_to_back_up(data, address, cwd=tmp_path, env={"PATH": ""}).stderr


def test_a_full_backup_s_name_may_hold_a_time_but_is_no_remote(data, tmp_path):
    write(data, a=1)
    for command, folder in (("backup", data), ("restore", "new")):
        succeeds(command, "at-12:00", "--data", folder, cwd=tmp_path)
    for remote in ("store:bucket/shop", "s3://bucket", "s3:2030"):
        assert "remote" in cli("backup", remote, "--data", data, cwd=tmp_path).stderr
    assert sorted(os.listdir(tmp_path)) == ["at-12:00", "data", "new"]


def test_a_key_that_reaches_only_objects_is_enough(data, tmp_path, monkeypatch):
    services.program("rclone")
    with services.bucket(tmp_path, ["List:backups", "Read:backups", "Write:backups"]) as url:
        for name, value in remote_at(urlsplit(url).query.split(":")[2].split("&")[0]).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RCLONE_CONFIG_STORE_PROVIDER", "SeaweedFS")
        for state in range(2):
            write(data, a=state)
            succeeds("backup", "--incremental", "store:backups/shop", "--data", data)
        for later in (4e9, 5e9):
            Backup(Folder(data), target_at("store:backups/shop"), 1, lambda: later).run(quietly)  # noqa: B023
        assert len(succeeds("backup", "--list", "store:backups/shop").split()) == 1
        assert restored_states("store:backups/shop") == {"a": 1}
        write(data, a=2)
        usual = {"RCLONE_S3_NO_CHECK_BUCKET": "false"}
        assert "CreateBucket" in try_to_back_up(data, "store:backups/shop", env=usual).stderr


def test_rclone_s_errors_are_passed_on_without_keys(data, bucket):
    write(data, a=1)
    assert "didn't find section" in try_to_back_up(data, "typo:bucket").stderr
    refused = try_to_back_up(data, "store,secret_access_key=hunter2:bucket/app").stderr
    assert ("store,...:bucket/app" in refused, "hunter2" in refused) == (True, False)
