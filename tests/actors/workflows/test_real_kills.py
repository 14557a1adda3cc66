"""The onboarding example in a real server, which `kill -9` stops at each of its commits in turn."""

import time

import pytest

from cellkeep import connect_blocking
from tests.support.helpers import ROOT
from tests.support.processes import cli, restarted_when_killed, wait_for

APP = f"""
import os, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
import onboarding as example
from onboarding import onboarding
from cellkeep import RunContext
from cellkeep.actors.runtime.platform import Platform
from cellkeep.actors.workflows import waits

def act(ctx, what):
    with open("effects", "a") as effects:
        print(ctx.session_id, what.split()[0], ctx.idempotency_key, file=effects)

def commit(self, file, batch, commit=Platform.commit):
    # A session's id says before which of its commits to die. Before one is also after the last.
    id = batch.view.head.id
    with open(f"commits {{id}}", "a") as commits:
        commits.write(".")
        is_fatal = commits.tell() == int(id)
    # The count of commits varies with timing, so "-1" dies between the tool and its result.
    if id == "-1" and any(e.type == "message" and e.message.role == "tool" for e in batch.events):
        is_fatal = not os.path.exists("died")
        open("died", "w").close()
    if is_fatal:
        os.kill(os.getpid(), 9)
    commit(self, file, batch)

def with_more_time_to_sign(self, name, timeout, wait_for=RunContext.wait_for):
    return wait_for(self, name, timeout=timeout if timeout == 3 * example.DAY else 1000)

example.act, Platform.commit, RunContext.wait_for = act, commit, with_more_time_to_sign
waits._SOON_SECONDS = 0  # So that even the shortest wait suspends its run.
"""


@pytest.mark.slow
def test_each_effect_happens_as_its_policy_promises(server_process, tmp_path):
    server = server_process(APP, env={"SECONDS_IN_A_DAY": "0.05"})

    def onboard(session_id):
        turn = (session := client.session(session_id)).execute("customer")
        wait_for(lambda: effects_of(session_id).count("Reminded"))
        session.signal("signed", {"cents": 500})
        session.submit(turn.result().pending[0].call_id, approved=True)
        return turn.result().text

    def effects_of(session_id, column=1):
        lines = [
            line.split() for p in tmp_path.glob("effects") for line in p.read_text().splitlines()
        ]
        return [words[column] for words in lines if words[0] == session_id]

    with restarted_when_killed(server), connect_blocking(server.url) as client:
        assert (onboard("0"), effects_of("0")) == ("Onboarded.", ["Sent", "Reminded", "Granted"])
        endings = [onboard("-1")]
        assert effects_of("-1").count("Granted") == 1
        for fatal in map(str, range(1, (tmp_path / "commits 0").stat().st_size + 1)):
            endings.append(onboard(fatal))
            effects = effects_of(fatal)
            assert effects.count("Granted") == 1 or "unknown" in endings[-1]
            assert effects.count("Granted") <= 1
            # A step may run again, and then has the same key.
            assert len(set(effects_of(fatal, column=2))) == len(set(effects))
            assert len(effects) <= 4
    assert set(endings) == {"Onboarded.", "No credit was confirmed: unknown."}
    assert cli("verify", "--data", server.data).returncode == 0


def test_time_passes_while_the_server_is_down(server_process, tmp_path):
    server = server_process(APP, env={"SECONDS_IN_A_DAY": "1"})
    with connect_blocking(server.url) as client:
        client.session("0").execute("customer")
        wait_for(lambda: client.session("0").snapshot().status == "paused")
        (wait,) = client.session("0").snapshot().waits
    server.kill()
    wait_for(lambda: time.time() > wait.until)
    server.start()
    wait_for(lambda: "Reminded" in (tmp_path / "effects").read_text())
    with connect_blocking(server.url) as client:
        events = client.session("0").read_events().events
    assert [event.until for event in events if event.type == "wait_started"].count(wait.until) == 1
    assert [event.entry for event in events if event.type == "run_started"][:2] == [
        "execute",
        "continue",
    ]


@pytest.mark.parametrize("is_running", [True, False])
def test_the_command_line_shows_a_wait_and_sends_a_signal(server_process, is_running):
    server = server_process(ROOT / "tests/js/app.py")
    with connect_blocking(server.url) as client:
        turn = client.session("s").execute("x", agent="listener")
        wait_for(lambda: client.session("s").snapshot().status == "paused")
        if not is_running:
            server.stop()
        assert "waits for the signal go" in cli("show", "s", "--data", server.data).stdout
        assert "should be JSON" in cli("signal", "s", "go", "{a}", "--data", server.data).stderr
        for data in ('"a"', "2"):
            assert cli("signal", "s", "go", data, "--data", server.data).returncode == 0
        if not is_running:
            server.start()
        assert turn.result().output == ["a", 2]
        assert 'output: ["a",2]' in cli("show", "s", "--data", server.data).stdout
