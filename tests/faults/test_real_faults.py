"""What the operating system can do to a real server."""

import ctypes
import os
import re
import resource
import shutil
import subprocess
import sys

import httpx2
import pytest

from cellkeep import StorageError, connect_blocking
from tests.faults.chats import APP
from tests.support.processes import cli, wait_for

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def post(server, path, **arguments):
    return httpx2.post(
        f"{server.url}/v1/sessions/{path}", json=arguments, timeout=30, trust_env=False
    )


def say(server, session_id, text="hello"):
    return post(
        server, f"{session_id}/execute", input=text, agent="talker", wait=True, on_busy="enqueue"
    )


def inputs(server, session_id):
    messages = post(server, f"{session_id}/messages", limit=10_000).json()["messages"]
    return [message["text"] for message in messages if message["role"] == "user"]


@linux
def test_a_file_size_limit_is_an_error_and_loses_nothing_acknowledged(server_process):
    server, acknowledged = server_process(APP, "--log-format", "json"), []
    assert say(server, "s").status_code == 200
    unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, unlimited[1]))
    while (answer := say(server, "s", text := f"{len(acknowledged)} " * 5000)).status_code == 200:
        acknowledged.append(text)
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "storage_error")
    assert say(server, "neighbour").status_code == 200
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert say(server, "s").json()["result"]["text"] == "hi"
    assert inputs(server, "s")[1 : len(acknowledged) + 1] == acknowledged != []
    assert cli("verify", "--data", server.data).returncode == 0


def obey_permissions():
    """Root ignores permissions until it gives up the capability to."""
    if os.geteuid() == 0:
        pr_capbset_drop, cap_dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == 0


@linux
def test_a_read_only_folder_is_an_error_until_it_is_writable_again(server_process):
    server = server_process(APP, "--limit", "idle_seconds=0", preexec_fn=obey_permissions)
    assert say(server, "old").status_code == 200
    wait_for(lambda: not list(server.data.glob("sessions/*/*-wal")))
    subprocess.run(["chmod", "-R", "a-w", server.data], check=True)
    assert [say(server, id).status_code for id in ("old", "new")] == [503, 503]
    subprocess.run(["chmod", "-R", "u+w", server.data], check=True)
    assert [say(server, id).status_code for id in ("old", "new")] == [200, 200]
    assert inputs(server, "old") == ["hello"] * 2
    server.stop()
    subprocess.run(["chmod", "-R", "a-w", server.data], check=True)
    with pytest.raises(AssertionError, match=r"Error: Could not use the data folder"):
        server.start()
    subprocess.run(["chmod", "-R", "u+w", server.data], check=True)


@linux
def test_few_descriptors_serve_many_sessions_and_none_is_an_error(server_process):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    server = server_process(APP, preexec_fn=limit)
    with httpx2.Client(base_url=f"{server.url}/v1/sessions", trust_env=False) as http:
        arguments = {"input": "x", "agent": "talker", "wait": True}
        assert {http.post(f"/s{n}/execute", json=arguments).status_code for n in range(100)} == {
            200
        }
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, 100))
        assert http.post("/s0/execute", json=arguments).json()["error"]["retryable"]
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, 100))
        assert http.post("/s0/execute", json=arguments).status_code == 200
    assert inputs(server, "s0") == ["x", "x"]


@linux
def test_a_waiting_session_holds_no_descriptor(server_process):
    server = server_process(APP.parents[1] / "js/app.py")
    assert (
        post(server, "s/execute", input="pay", wait=True).json()["result"]["status"] == "suspended"
    )
    folder = f"/proc/{server.process.pid}/fd"
    wait_for(
        lambda: (
            not any("/sessions/" in os.path.realpath(f"{folder}/{n}") for n in os.listdir(folder))
        ),
        20,
    )


def test_damage_in_the_middle_of_a_file_is_named_and_spares_the_rest(server_process):
    server = server_process(APP)
    for id in ("broken", "whole"):
        say(server, id, "long " * 20_000)
    server.stop()
    (path,) = server.data.glob("sessions/*/broken-*.sqlite")
    content = path.read_bytes()
    path.write_bytes(content[:60_000] + b"\xff" * 9000 + content[69_000:])
    server.start()
    with (
        connect_blocking(server.url) as client,
        pytest.raises(StorageError, match=r"broken.* damaged"),
    ):
        client.session("broken").snapshot()
    assert say(server, "whole").status_code == 200
    verified = cli("verify", "--data", server.data)
    assert (verified.returncode, "broken-" in verified.stdout, "whole" in verified.stdout) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("content", [None, b"", b"junk" * 5000], ids=["lost", "empty", "junk"])
def test_a_lost_or_damaged_index_is_rebuilt_and_alarms_still_ring(server_process, content):
    server = server_process(APP)
    post(server, "s/set_alarm", name="a", input="ring", delay=2)
    server.kill()
    for path in server.data.glob("index.sqlite*"):
        path.unlink()
    if content is not None:
        (server.data / "index.sqlite").write_bytes(content)
    assert "--rebuild-index" in cli("verify", "--data", server.data).stdout
    server.start()
    wait_for((server.folder / "effects").exists)


def test_a_clock_that_jumps_either_way(server_process, tmp_path):
    def jump(seconds):
        (tmp_path / "next").write_text(str(seconds))
        (tmp_path / "next").rename(tmp_path / "offset")

    jump(0)
    server = server_process(APP, env={"JUMPY_CLOCK": "1"})
    post(server, "s/set_alarm", name="a", input="ring", every=3600)
    jump(100 * 3600 + 60)
    wait_for((tmp_path / "effects").exists)
    ahead = post(server, "locks/acquire_lock", resource="a", holder="me").json()
    jump(-365 * 86400)
    assert say(server, "s").json()["result"]["text"] == "hi"
    assert inputs(server, "s") == ["ring", "hello"]
    behind = post(server, "locks/acquire_lock", resource="b", holder="me").json()
    assert behind["fencing_token"] > ahead["fencing_token"]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(("option", "synced"), [("--sync", True), ("--no-sync", False)])
def test_p5_the_sync_precedes_the_acknowledgement(server_process, option, synced):
    server = server_process(APP, option)
    trace = server.folder / "trace"
    calls = "trace=pwrite64,write,fsync,fdatasync,rename,renameat,renameat2,sendto"
    command = ["strace", "-f", "-y", "-o", trace, "-e", calls, "-p", str(server.process.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
        assert b"attached" in strace.stderr.readline()
        for version in range(60):  # Enough for the short cuts that a quick disk earns.
            assert post(server, "s/save_state", state=version, version=version).status_code == 200
        strace.terminate()
    unsynced, verdicts, begun, has_file = set(), [], {}, False
    for line in trace.read_text().splitlines():
        thread, call = line.split(None, 1)
        if "<unfinished" in call and "sendto" not in call:
            begun[thread] = call
            continue
        call = begun.pop(thread, call) if "resumed>" in call else call
        path = (
            found[1]
            if (found := re.search(rf"({re.escape(str(server.data))}[^>\"]*)", call))
            else None
        )
        has_file |= call.startswith("rename")
        if has_file and path and "index.sqlite" in path:
            continue  # The index's note that the file exists may be lost, and no data with it.
        if "HTTP/1.1 200" in call:
            verdicts.append(not unsynced)
        elif path and "sync(" in call:
            unsynced.discard(path)
        elif path and not path.endswith("-shm"):
            unsynced.add(os.path.dirname(path) if call.startswith("rename") else path)
    assert verdicts == [synced] * 60
