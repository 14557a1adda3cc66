"""Backups and exports that an earlier cellkeep wrote still restore, and a target can be carried on.

Each sample was made from `format-2.zip`. The incremental ones have two rounds, and a session named
"later" was made in between. Never write them again.
"""

import zipfile
from pathlib import Path

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.restoring import restore_all
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from tests.store_sqlite.backups.support import back_up, quietly, restored_states, states_in
from tests.support.processes import succeeds


def unpacked(name, into):
    with zipfile.ZipFile(Path(__file__).with_name(name)) as sample:
        sample.extractall(into)
    return into


def test_a_full_backup_and_an_export(tmp_path):
    succeeds("restore", unpacked("full-backup-2.zip", tmp_path / "copy"), "--data", tmp_path / "a")
    assert "Checked 6 sessions" in succeeds("verify", "--data", tmp_path / "a")
    succeeds("import", Path(__file__).with_name("export-2.zip"), "--data", tmp_path / "b")
    assert "Checked 2 sessions" in succeeds("verify", "--data", tmp_path / "b")


def test_each_round_of_format_2(tmp_path):
    copy = unpacked("incremental-2.zip", tmp_path / "copy")
    for time, count in zip(succeeds("backup", "--list", copy).split(), (6, 7), strict=True):
        succeeds("restore", copy, "--at", time, "--data", data := tmp_path / str(count))
        assert f"Checked {count} sessions" in succeeds("verify", "--data", data)
    assert list(data.glob("sessions/*/deleted-*"))


def test_a_target_of_format_1(tmp_path):
    copy = unpacked("incremental-1.zip", tmp_path / "copy")
    succeeds("restore", copy, "--data", data := tmp_path / "data")
    assert "Checked 7 sessions" in succeeds("verify", "--data", data)
    assert back_up(data, copy) == (7, 7, 0)
    assert states_in(data)["later"] == "here"
    oldest, _ = succeeds("backup", "--list", copy).split()
    succeeds("restore", copy, "--at", oldest, "--data", tmp_path / "as it was")
    assert states_in(tmp_path / "as it was") == states_in(data)
    Backup(Folder(data), FolderTarget(copy), now=lambda: 4e9).run(quietly)
    assert not list(copy.glob("c*/**/*.gz"))
    assert restored_states(copy) == states_in(data)


def test_the_sample_fails_loudly_without_any_one_of_its_files(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("incremental-1.zip")) as sample:
        # Nothing shows that the newest file of such a catalog is missing.
        names = sorted(name for name in sample.namelist() if not name.endswith("/"))
        newest = max(name for name in names if name.startswith("catalog"))
        for number, lost in enumerate(set(names) - {newest}):
            sample.extractall(copy := tmp_path / f"copy {number}", set(names) - {lost})
            assert restore_all(FolderTarget(copy), Folder(tmp_path / str(number)), quietly).problems
