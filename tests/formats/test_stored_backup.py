"""An incremental backup that an earlier cellkeep wrote still restores, and can be carried on.

The sample is `format-2.zip`, backed up twice with `backup --incremental`, with a session named
"later" made in between. Never write it again.
"""

import zipfile
from pathlib import Path

from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.restoring import restore_all
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from tests.backups.support import back_up, quietly, restored_states, states_in
from tests.support.processes import succeeds


def test_the_sample_restores(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("incremental-1.zip")) as sample:
        sample.extractall(copy := tmp_path / "copy")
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
