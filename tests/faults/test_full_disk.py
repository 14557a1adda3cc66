"""A real file system with no room left."""

import contextlib
import os

import httpx2
import pytest

from cellkeep import StorageError, connect_blocking
from cellkeep.store_sqlite.disk import durable
from tests.support.helpers import ROOT, session_files
from tests.support.processes import cli, wait_for


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        for _ in range(2048):  # Twice what the disk holds.
            file.write(bytes(4096))


def test_a_full_disk_can_be_started_on_read_and_freed(small_disk, server_process):
    server = server_process(ROOT / "tests/released/app.py", data="disk/data")
    (server.folder / "hold").touch()
    with connect_blocking(server.url) as client:
        for id in ("old", "kept"):
            client.session(id).add_artifact(os.urandom(500_000))
            client.session(id).execute("hi").result()
        client.session("old").execute("delegate")
        client.session("cut off").execute("wire")
        client.session("kept").set_alarm("a", "ring", delay=3)
        wait_for(
            lambda: (
                (server.folder / "effects").exists()
                and len((server.folder / "effects").read_text().split()) == 2
            )
        )
    server.stop()
    (server.folder / "hold").unlink()
    fill(small_disk)
    server.start()

    health = httpx2.get(f"{server.url}/healthz", trust_env=False)
    assert (health.status_code, health.json()["trouble"]) == (503, "disk_full")
    with connect_blocking(server.url) as client:
        assert client.session("kept").snapshot().messages[1].text == "heard hi"
        assert client.session("cut off").snapshot().status == "active"
        assert len(client.sessions().sessions) == 4
        with pytest.raises(StorageError) as refused:
            client.session("new").save_state(1, 0)
        assert refused.value.cause == "disk_full"

        assert client.session("old").delete().deleted
        assert len(session_files(server.data)) == 2
        wait_for(lambda: client.session("cut off").snapshot().status == "completed")
        wait_for(lambda: client.session("kept").snapshot().message_count == 4)
        assert {each.id for each in client.sessions().sessions} == {"kept", "cut off"}
    verified = cli("verify", "--data", server.data)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_a_full_sync_is_asked_for_where_the_system_has_one(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: asked.append(command))
    durable.write_new_file(tmp_path / "file", b"bytes")
    assert asked == [51, 51]  # The file, and then its folder.
