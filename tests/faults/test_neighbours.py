"""What else the server's process does cannot harm its files, nor outlive it holding them."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap

import pytest

from cellkeep import Agent, Cell, StorageError, connect_blocking, open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from tests.support.processes import wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
LOOK = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('SELECT * FROM sqlite_master'); db.close()"
APP = """
    import multiprocessing, time
    from cellkeep import Agent

    async def run(ctx, input):
        return await ctx.step("fork", fork)

    def fork():
        multiprocessing.current_process().daemon = False  # The tests start servers as daemons.
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        return child.pid

    bot = Agent("bot", run=run)
"""


@linux_only
@pytest.mark.parametrize("file", ["session", "index"])
def test_reading_every_file_does_not_let_another_process_take_the_log(tmp_path, file):
    folder = Folder(tmp_path)
    path = folder.index_path if file == "index" else folder.session_path("s")
    with open_runtime_blocking(tmp_path) as runtime:
        for version in range(2):
            runtime.session("s").save_state(version, version)
        for each in filter(os.path.isfile, tmp_path.rglob("*")):
            each.read_bytes()
        before = [os.stat(f"{path}{suffix}").st_size for suffix in ("-wal", "-shm")]
        subprocess.run([sys.executable, "-c", LOOK, path], check=True)
        assert [os.stat(f"{path}{suffix}").st_size for suffix in ("-wal", "-shm")] == before
        runtime.session("s").save_state("last", 2)
    assert not list(tmp_path.rglob("*-wal"))
    with open_runtime_blocking(tmp_path) as runtime:
        assert runtime.session("s").snapshot().state == "last"


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] != "Z"
    return False


@linux_only
def test_a_forked_child_holds_no_lock_socket_or_signal_handler(server_process, tmp_path):
    (app := tmp_path / "forking_app.py").write_text(textwrap.dedent(APP))
    server = server_process(app)
    address = "127.0.0.1", int(server.url.rpartition(":")[2])
    with socket.create_connection(address, timeout=10) as bystander:
        with connect_blocking(server.url) as client:
            child = client.session("s").execute("go").result().output
        try:
            server.process.send_signal(signal.SIGKILL)
            server.process.wait()
            assert bystander.recv(1) == b""
            server.start()
            with connect_blocking(server.url) as client:
                assert client.session("s").snapshot().status == "completed"
            assert is_alive(child)
            os.kill(child, signal.SIGTERM)
            wait_for(lambda: not is_alive(child))
        finally:
            if is_alive(child):
                os.kill(child, signal.SIGKILL)


def test_a_large_transaction_leaves_the_disk_alone_until_it_commits(tmp_path):
    cell = Cell("store", ["CREATE TABLE blobs (data BLOB)"])

    @cell.method
    def fill(ctx, megabytes: int) -> int:
        for _ in range(megabytes):
            ctx.sql("INSERT INTO blobs VALUES (zeroblob(1000000))")
        return sum(path.stat().st_size for path in tmp_path.glob("sessions/*/*"))

    with open_runtime_blocking(tmp_path, cells=[cell]) as runtime:
        fill(runtime.session("s"), 1)
        assert fill(runtime.session("s"), 30) < 2_000_000


def test_an_sqlite_that_lacks_a_feature_is_named_at_the_start(tmp_path, monkeypatch):
    class WithoutJson(sqlite3.Connection):
        def execute(self, statement):
            return super().execute(statement.replace("json_each", "no_such_table"))

    monkeypatch.setattr(sqlite3, "connect", WithoutJson)
    with pytest.raises(StorageError, match="lacks JSON functions"), open_runtime_blocking(tmp_path):
        pass


def fork_and_exit():
    if not (child := os.fork()):
        sys.exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


async def fork_in_async_code():
    return fork_and_exit()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("on_asyncio", [False, True])
@pytest.mark.parametrize("step", [fork_and_exit, fork_in_async_code])
def test_a_child_that_exits_ends_with_its_own_status(tmp_path, step, on_asyncio):
    async def run(ctx, input):
        return await ctx.step("fork", step)

    with open_runtime_blocking(tmp_path, [Agent("bot", run=run, asyncio=on_asyncio)]) as runtime:
        assert runtime.session("s").execute("go").result().output == 3


def test_the_first_request_finds_that_an_awake_session_has_lost_its_file(tmp_path):
    with open_runtime_blocking(tmp_path) as runtime:
        runtime.session("s").save_state(1, 0)
        Folder(tmp_path).session_path("s").unlink()
        with pytest.raises(StorageError) as refused:
            runtime.session("s").save_state(2, 1)
    assert (refused.value.cause, refused.value.retryable) == ("damaged", False)
