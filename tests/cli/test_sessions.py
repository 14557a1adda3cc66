import json
import subprocess

import pytest

from cellkeep import connect_blocking
from tests.support.helpers import ROOT, dump, session_files
from tests.support.processes import CELLKEEP, cli

APP = ROOT / "tests/js/app.py"


@pytest.mark.parametrize("way", ["url", "running folder", "stopped folder"])
def test_sessions_show_tail_fork_and_delete(server_process, way):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        client.session("s").execute("add").result()
        client.session("s").execute("delegate").result()
    if way == "stopped folder":
        server.stop()

    def run(*arguments):
        return cli(
            *arguments, *(("--url", server.url) if way == "url" else ("--data", server.data))
        )

    assert len(json.loads(run("sessions", "--json").stdout)["sessions"]) == 2
    assert "waits for approval of pay" in run("show", "s").stdout
    events = run("tail", "s", "--after", "0", "--no-follow", "--json").stdout.splitlines()
    assert [json.loads(line)["seq"] for line in events] == list(range(1, len(events) + 1))
    assert "with 1 messages" in run("fork", "s", "t", "--checkpoint", "1").stdout
    assert run("delete", "s").returncode == 0
    assert len(session_files(server.data)) == 1
    assert "There is no session 's'" in run("delete", "s").stderr


def test_looking_at_a_stopped_folder_changes_nothing(server_process):
    server = server_process(APP)
    with connect_blocking(server.url) as client:
        client.session("s").execute("slow")
        client.session("s").set_alarm("a", "ring", delay=0.5)
    server.kill()
    before = dump(server.data)
    for command in (["sessions"], ["show", "s"], ["tail", "s"]):
        outcome = cli(*command, "--data", server.data)
        assert (outcome.returncode, outcome.stderr) == (0, "")
    assert dump(server.data) == before
    assert "not a cellkeep data folder" in cli("sessions", "--data", server.folder / "typo").stderr
    assert not (server.folder / "typo").exists()


def test_tail_follows_until_ctrl_c(server_process):
    server = server_process(APP)
    command = [*CELLKEEP, "tail", "s", "--url", server.url]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tail:
        with connect_blocking(server.url) as client:
            client.session("s").execute("hi")
        assert "run_started" in tail.stdout.readline()
        tail.send_signal(2)
        assert "Traceback" not in tail.communicate()[1]
