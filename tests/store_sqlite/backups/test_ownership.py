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
from tests.store_sqlite.backups.support import (
    back_up,
    restored_states,
    states_in,
    try_to_back_up,
    write,
)
from tests.support.processes import succeeds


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


def test_a_newer_format_is_refused(data, tmp_path):
    write(data, a=1)
    back_up(data, copy := tmp_path / "copy")
    max(copy.glob("rounds/*")).write_bytes(gzip.compress(b'{"format": 3}'))
    assert "newer cellkeep" in try_to_back_up(data, copy).stderr


@pytest.mark.parametrize(
    "mishap", ["none", "its own backups", "a damaged file", "a wiped target", "unmounted"]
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
    newest = max(copy.glob("rounds/*"))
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
    if mishap == "a damaged file":
        newest.write_bytes(b"rot")
    before = sorted(copy.rglob("*"))
    assert "was left as it is" in try_to_back_up(old, copy).stderr
    assert sorted(copy.rglob("*")) == before
    back_up(data, copy)
    assert restored_states(copy) == states_in(data)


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
