"""An incremental backup that an earlier cellkeep wrote still restores, and can be carried on.

The sample is `format-2.zip`, backed up twice with `backup --incremental`, with a session named
"later" made in between. Never write it again.
"""

import zipfile
from pathlib import Path

from tests.backups.support import back_up, states_in
from tests.support.processes import succeeds


def test_the_sample_restores(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("incremental-1.zip")) as sample:
        sample.extractall(copy := tmp_path / "copy")
    succeeds("restore", copy, "--data", data := tmp_path / "data")
    assert "Checked 7 sessions" in succeeds("verify", "--data", data)
    assert back_up(data, copy) == (7, 7, 0)
    assert states_in(data)["later"] == "here"
