"""Which data folder may go on with a backup."""

import contextlib
import gzip
import itertools
import shutil

import pytest

from cellkeep import StorageError
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from tests.backups.support import back_up, restored_states, states_in, try_to_back_up, write
from tests.support.processes import cli, succeeds


def test_an_empty_folder_cannot_empty_the_backup_and_a_restored_one_takes_it_over(data, place):
    write(data, a=1)
    back_up(data, place.address)
    shutil.rmtree(data / "sessions")
    (data / "index.sqlite").unlink()
    write(data)
    assert "another data folder" in try_to_back_up(data, place.address).stderr
    succeeds("restore", place.address, "--data", data)
    write(data, b=1)
    assert back_up(data, place.address) == (2, 2, 0)
    assert len([name for name in place.names() if name.startswith("copies")]) == 2


def test_of_a_folder_and_its_restored_copy_only_the_first_to_write_goes_on(data, tmp_path):
    write(data, a=1)
    back_up(data, copy := tmp_path / "copy")
    succeeds("restore", copy, "--data", tmp_path / "drill")
    write(data, a=2)
    back_up(data, copy)
    assert "another data folder" in try_to_back_up(tmp_path / "drill", copy).stderr
    succeeds("restore", copy, "--data", tmp_path / "heir")
    back_up(tmp_path / "heir", copy)
    assert "another data folder" in try_to_back_up(data, copy).stderr


def test_copies_with_no_catalog_are_not_cleared_away_and_a_newer_format_is_refused(data, tmp_path):
    write(data, a=1)
    back_up(data, copy := tmp_path / "copy")
    (page,) = copy.glob("catalog/*")
    page.write_bytes(gzip.compress(b'{"format": 2}'))
    assert "newer cellkeep" in try_to_back_up(data, copy).stderr
    page.unlink()
    write(tmp_path / "empty")
    assert "with no catalog" in try_to_back_up(tmp_path / "empty", copy).stderr
    assert cli("restore", copy, "--data", tmp_path / "empty").returncode == 1
    assert states_in(tmp_path / "empty") == {"a": 1}


@pytest.mark.parametrize(
    "mishap",
    [
        "none",
        "its own backups",
        "a damaged page",
        "a lost page",
        "no catalog",
        "a wiped target",
        "unmounted",
    ],
)
def test_an_old_copy_of_the_folder_cannot_take_the_backup_back(data, tmp_path, mishap):
    copy, old = tmp_path / "copy", tmp_path / "last night"
    for number in range(3):
        write(data, a=number, b=1)
        back_up(data, copy)
    shutil.copytree(data, old)
    if mishap == "a wiped target":
        shutil.rmtree(copy)
    write(data, a="new", c=1)
    back_up(data, copy)
    newest = max(pages := list(copy.glob("catalog/*")))
    for number in range(3 * (mishap == "its own backups")):
        write(old, b=number)
        back_up(old, tmp_path / "another")
    if mishap == "unmounted":
        copy.rename(tmp_path / "away")
        for number in range(6):
            write(old, b=number)
            back_up(old, copy)
        shutil.rmtree(copy)
        (tmp_path / "away").rename(copy)
    if mishap == "a damaged page":
        newest.write_bytes(b"rot")
    for page in {"a lost page": [newest], "no catalog": pages}.get(mishap, ()):
        page.unlink()
    before = sorted(copy.rglob("*"))
    assert "was left as it is" in try_to_back_up(old, copy).stderr
    assert sorted(copy.rglob("*")) == before
    back_up(data, copy)
    assert restored_states(copy) == states_in(data)


@pytest.mark.parametrize("pages_left", [0, 1])
def test_after_lost_pages_no_copy_goes_until_it_is_replaced(
    data, tmp_path, monkeypatch, pages_left
):
    for number in range(3):
        write(data, a=number, b=number)
        back_up(data, copy := tmp_path / "copy")
    for page in sorted(copy.glob("catalog/*"))[pages_left:]:
        page.unlink()
    write(data, a="new", b=None)

    def fail(*_):
        raise StorageError("The target is full.")

    monkeypatch.setattr(FolderTarget, "upload", fail)
    with pytest.raises(StorageError):
        Backup(Folder(data), FolderTarget(copy)).run(lambda done, total: None)
    cli("restore", copy, "--data", tmp_path / "new")
    assert states_in(tmp_path / "new") == {"a": 2, "b": 2}
    for _ in range(2):
        assert "--forget-missing" in try_to_back_up(data, copy).stdout
    succeeds("backup", "--incremental", "--forget-missing", copy, "--data", data)
    assert restored_states(copy) == {"a": "new"}


def test_two_disks_can_take_turns_at_one_path(data, tmp_path):
    for number, disk in enumerate([tmp_path / "one", tmp_path / "two"] * 3):
        write(data, a=number)
        disk.mkdir(exist_ok=True)
        back_up(data, mounted := disk.rename(tmp_path / "mounted"))
        assert restored_states(mounted.rename(disk)) == {"a": number}


def test_a_restored_folder_s_deletions_are_believed(data, tmp_path):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    succeeds("restore", copy, "--data", heir := tmp_path / "heir")
    write(heir, a=None)
    assert back_up(heir, copy) == (1, 1, 1)


@pytest.mark.parametrize("moment", range(4))
def test_of_two_folders_in_mid_round_one_gives_up(data, tmp_path, monkeypatch, moment):
    write(data, a=1, b=1)
    back_up(data, copy := tmp_path / "copy")
    succeeds("restore", copy, "--data", heir := tmp_path / "heir")
    write(data, a="old folder")
    write(heir, a="heir")
    upload, moments, outcomes = FolderTarget.upload, itertools.count(), []

    def upload_with_a_rival(*arguments):
        """The rival's round comes just before or after the copies, or the page."""
        for is_before in (True, False):
            if next(moments) == moment:
                outcomes.append(try_to_back_up(heir, copy).returncode)
            if is_before:
                upload(*arguments)

    monkeypatch.setattr(FolderTarget, "upload", upload_with_a_rival)
    with contextlib.suppress(StorageError):
        Backup(Folder(data), FolderTarget(copy)).run(lambda done, total: None)
        outcomes.append(0)
    assert outcomes.count(0) == 1
    assert restored_states(copy) == {"a": "old folder" if moment == 3 else "heir", "b": 1}
    back_up(data if moment == 3 else heir, copy)


def test_a_target_that_is_far_behind_is_not_said_to_be_newer(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cellkeep.store_sqlite.incremental.ownership._MOST_PAGES", 2)
    for number in range(4):
        write(data, a=number)
        Backup(Folder(data), FolderTarget(copy := tmp_path / "copy")).run(lambda *_: None)
        if number == 0:
            shutil.copytree(copy, tmp_path / "moved")
    assert "or over 100 rounds ago" in try_to_back_up(data, tmp_path / "moved").stderr
