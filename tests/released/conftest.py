import shutil
import subprocess
from pathlib import Path

import pytest

from tests.released import RELEASES
from tests.support.helpers import ROOT

HERE = Path(__file__).parent


@pytest.fixture(params=RELEASES)
def checkout(request, tmp_path):
    archive = tmp_path / "release.tar"
    command = ["git", "archive", "-o", archive, request.param]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT).returncode:
        pytest.skip(f"needs git, and a clone that has the commit {request.param}")
    # Not in the server's working folder, or the server would import it too.
    (target := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", target], check=True)
    return target


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "folder-8f5760f.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"
