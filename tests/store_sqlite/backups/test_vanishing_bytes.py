"""A live session can drop an artifact after a command has read the reference to it."""

import pytest

from cellkeep import NotFoundError, open_runtime_blocking
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.maintenance.exports import export_session
from cellkeep.store_sqlite.maintenance.verification import verify
from tests.store_sqlite.backups.support import incremental, quietly, whole
from tests.support.processes import succeeds


def change_after_the_first_look(data, monkeypatch, change, look="hashes"):
    def looking(tx):
        found = usual(tx)
        monkeypatch.undo()
        with open_runtime_blocking(data) as runtime:
            change(runtime.session("s"), going.id)
        assert not list(data.glob(f"sessions/*/*/{going.hash}"))
        return found

    with open_runtime_blocking(data) as runtime:
        runtime.session("s").add_artifact(b"kept")
        going = runtime.session("s").add_artifact(b"going")
    usual = getattr(artifacts, look)
    monkeypatch.setattr(artifacts, look, looking)


def remove(session, artifact_id):
    session.remove_artifact(artifact_id)


def delete(session, artifact_id):
    session.delete()


def bytes_in(folder):
    return [path.read_bytes() for path in folder.glob("sessions/*/*.artifacts/*")]


@pytest.mark.parametrize("copy", [whole, incremental])
@pytest.mark.parametrize(("change", "expected"), [(remove, [b"kept"]), (delete, [])])
def test_a_backup_holds_the_session_as_it_is_afterwards(
    data, tmp_path, monkeypatch, copy, change, expected
):
    change_after_the_first_look(data, monkeypatch, change)
    assert copy(Folder(data), tmp_path / "copy").problems == []
    assert not list(tmp_path.glob("copy/**/*.tmp"))
    succeeds("restore", tmp_path / "copy", "--data", tmp_path / "new")
    assert verify(Folder(tmp_path / "new"), quietly).problems == []
    assert bytes_in(tmp_path / "new") == expected


def test_an_export_holds_the_session_as_it_is_afterwards(data, tmp_path, monkeypatch):
    change_after_the_first_look(data, monkeypatch, remove)
    export_session(Folder(data), "s", tmp_path / "s.zip", quietly)
    succeeds("import", tmp_path / "s.zip", "--data", tmp_path / "new")
    assert bytes_in(tmp_path / "new") == [b"kept"]


def test_an_export_says_so_if_its_session_is_deleted(data, tmp_path, monkeypatch):
    change_after_the_first_look(data, monkeypatch, delete)
    with pytest.raises(NotFoundError):
        export_session(Folder(data), "s", tmp_path / "s.zip", quietly)


@pytest.mark.parametrize("change", [remove, delete])
def test_verify_does_not_take_a_removal_for_damage(data, monkeypatch, change):
    change_after_the_first_look(data, monkeypatch, change, look="list_artifacts")
    assert verify(Folder(data), quietly).problems == []
