"""`--workers` and deploys, with real processes."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys

import httpx2
import pytest
import trio

from cellkeep import connect, connect_blocking
from tests.faults.workers import deploy_under_load, kill_workers
from tests.support.helpers import ROOT, finish
from tests.support.processes import (
    CELLKEEP,
    ServerProcess,
    children_of,
    cli,
    free_port,
    service,
    still_alive,
    succeeds,
    wait_for,
)

APP = """
import os
from cellkeep import Agent, Cell

async def say(ctx, input):
    await ctx.text(f"version 1 {os.environ.get('GREETING', '')}")

bot = Agent("bot", run=say)
probe = Cell("probe")

@probe.method
def pid(ctx) -> int:
    return os.getpid()
"""
IDS = [f"s{number}" for number in range(16)]


def post(server, id, operation, **arguments):
    url = f"{server.url}/v1/sessions/{id}/{operation}"
    return httpx2.post(url, json=arguments, trust_env=False, timeout=30).raise_for_status().json()


def owners(server):
    return {id: post(server, id, "invoke", method="probe.pid")["result"] for id in IDS}


def ask(server):
    with connect_blocking(server.url) as client:
        return client.session("s").execute("hi").result().text


def commits(server):
    text = httpx2.get(f"{server.url}/metrics", trust_env=False).text
    return int(re.search(r"^cellkeep_commits_total (\d+)$", text, re.MULTILINE)[1])


def test_a_dead_worker_s_share_comes_back_and_no_counter_falls(server_process):
    server = server_process(APP, "--workers", 2)
    before, (victim, other) = owners(server), server.workers()
    assert set(before.values()) == {victim, other}
    for id in IDS:
        post(server, id, "save_state", state=id, version=0)
    assert commits(server) == len(IDS)
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: victim not in server.workers())
    assert [post(server, id, "snapshot")["state"] for id in IDS] == IDS
    wait_for(lambda: len(set(owners(server).values())) == 2)
    assert [id for id, pid in owners(server).items() if pid == other] == [
        id for id, pid in before.items() if pid == other
    ]
    assert commits(server) == len(IDS)
    assert (
        "in use"
        in cli(
            "serve", "app.py", "--data", "data", "--port", 0, "--workers", 2, cwd=server.folder
        ).stderr
    )
    succeeds("backup", server.folder / "copy", "--data", server.data)
    assert json.loads(succeeds("verify", "--json", "--data", server.folder / "copy"))[
        "sessions"
    ] == len(IDS)
    assert server.stop() == 0


async def test_a_frozen_worker_holds_up_only_its_own_sessions(server_process):
    server = server_process(APP, "--workers", 2, "--limit", "idle_seconds=0")
    found, (frozen, _) = owners(server), server.workers()
    async with connect(server.url) as client:
        for id in IDS:
            await finish(client.session(id))
        os.kill(frozen, signal.SIGSTOP)
        # As if it had frozen in the middle of a write to the index.
        with open(server.data / ".cellkeep-members/index.lock") as lock:
            with trio.move_on_after(1):
                await trio.to_thread.run_sync(
                    fcntl.flock, lock, fcntl.LOCK_EX, abandon_on_cancel=True
                )
            others = [id for id in IDS if found[id] != frozen]
            for id in others:
                assert (await finish(client.session(id))).status == "completed"
            await client.session(others[0]).delete()
            listed = {each.id: each.message_count for each in (await client.sessions()).sessions}
            assert listed == {id: 4 if id in others else 2 for id in IDS if id != others[0]}
        os.kill(frozen, signal.SIGCONT)
        for id in IDS:
            assert (await finish(client.session(id))).status == "completed"
    assert server.stop() == 0
    succeeds("verify", "--data", server.data)


def test_sighup_deploys_under_the_same_process_id_unless_the_code_is_broken(server_process):
    server = server_process(APP, "--workers", 1)
    assert (set(owners(server).values()), server.workers()) == ({server.process.pid}, [])
    (server.folder / "app.py").write_text("def broken(:")
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "SyntaxError" in server.log)
    assert ask(server) == "version 1 "
    for version in (22, 333):
        (server.folder / "app.py").write_text(APP.replace("version 1", f"version {version}"))
        (server.folder / ".env").write_text(f"GREETING=hello {version}")
        server.deploy()
        wait_for(lambda: set(owners(server).values()) == set(server.workers()))
        assert ask(server) == f"version {version} hello {version}"
    workers = server.workers()
    assert (server.stop(), still_alive(workers)) == (0, set())


def test_workers_that_cannot_start_say_why_once(tmp_path):
    (tmp_path / "app.py").write_text("raise KeyError('secret')")
    outcome = cli("serve", "app.py", "--port", 0, "--workers", 3, cwd=tmp_path)
    assert (outcome.returncode, outcome.stderr.count("KeyError")) == (1, 1)


def test_ctrl_c_while_workers_start_ends_all_without_a_word(tmp_path):
    (tmp_path / "app.py").write_text("import time\ntime.sleep(600)")
    command = [*CELLKEEP, "serve", "app.py", "--workers", "2", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, process_group=0) as server:
        wait_for(lambda: len(children_of(server.pid)) == 2)
        os.killpg(server.pid, signal.SIGINT)
        assert (server.communicate(timeout=60)[1], server.returncode) == (b"", 0)


@pytest.mark.slow
async def test_kills_of_workers_and_the_supervisor_lose_and_double_nothing(tmp_path):
    counts, lost = await kill_workers(tmp_path, 5)
    assert (lost, counts["turns"] > 0) == ([], True)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
async def test_deploys_under_load_fail_no_request_and_cut_off_no_tool(tmp_path, workers):
    counts, _ = await deploy_under_load(tmp_path, 2, workers)
    assert [name for name in counts if "unknown" in name] == []
    assert counts["slow tool ok"]


def test_uvicorn_runs_the_saas_example_with_two_workers(tmp_path):
    pytest.importorskip("fastapi", reason="needs fastapi and uvicorn, from the dev extra")
    env = os.environ | {"PORT": str(port := free_port()), "MODEL": ""}
    command = [sys.executable, "-m", "uvicorn", "app:app", "--workers", 2, "--port", port]
    command += ["--app-dir", ROOT / "examples/saas", "--timeout-graceful-shutdown", 1]

    def send(path, cookies=None, **body):
        url = f"http://127.0.0.1:{port}{path}"
        return httpx2.post(
            url, json=body, cookies=cookies, trust_env=False, timeout=60
        ).raise_for_status()

    log = tmp_path / f"{os.path.basename(sys.executable)}.log"
    with service(command, port, tmp_path, env=env):
        wait_for(lambda: log.read_text().count("startup complete") == 2)
        staff = send("/sign-in", user="staff").cookies
        for tenant in ("acme", "zeta"):
            user, path = (
                send("/sign-in", user=f"{tenant}-customer").cookies,
                f"/agents/v1/sessions/{tenant}-customer:a",
            )
            asked = send(f"{path}/execute", user, input="A refund, please", wait=True).json()[
                "result"
            ]
            send(f"{path}/submit", staff, call_id=asked["pending"][0]["call_id"], approved=True)
        wait_for(lambda: log.read_text().count("went back to") == 2)
        assert len(list((tmp_path / "cellkeep-data/.cellkeep-members").glob("*.json"))) == 2


def test_the_first_deploy_lets_the_old_code_clean_up_and_an_upload_finish(tmp_path):
    keeps = """
import atexit, concurrent.futures, pathlib, tempfile
scratch = tempfile.TemporaryDirectory(dir=".", prefix=f"scratch-{os.getpid()}-")
pool = concurrent.futures.ProcessPoolExecutor(1)
pathlib.Path(f"pool-{os.getpid()}").write_text(str(pool.submit(os.getpid).result()))
atexit.register(pathlib.Path(f"ended-{os.getpid()}").touch)
"""
    server = ServerProcess(APP + keeps, tmp_path)
    server.start()
    try:
        pid = owners(server)["s0"]

        def body():
            yield b"before, "
            wait_for(lambda: any((server.data / ".cellkeep-staging").glob("*")))
            server.deploy()
            wait_for(lambda: owners(server)["s0"] != pid)
            yield b"and after"

        url = f"{server.url}/v1/sessions/s0/artifacts"
        stored = httpx2.post(url, content=body(), trust_env=False, timeout=60).raise_for_status()
        assert (
            httpx2.get(f"{url}/{stored.json()['id']}", trust_env=False).text == "before, and after"
        )
        wait_for(lambda: not any(tmp_path.glob(f"scratch-{pid}-*")))
        assert (tmp_path / f"ended-{pid}").exists()
        assert not still_alive([int((tmp_path / f"pool-{pid}").read_text())])
        server.deploy()
        assert server.stop() == 0
    finally:
        server.kill()


def test_a_file_named_like_a_standard_module_does_not_stop_workers(tmp_path):
    (tmp_path / "secrets.py").write_text("KEY = 1")
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-P", "-m", "cellkeep", "serve", "app.py", "--workers", "2"]
    with service([*command, "--port", str(port := free_port())], port, tmp_path):
        health = httpx2.get(f"http://127.0.0.1:{port}/healthz", trust_env=False, timeout=60)
        assert health.json()["ok"]
