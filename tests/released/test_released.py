"""Programs written for a release keep working, and the data that it wrote keeps opening."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from cellkeep import Agent
from cellkeep.testing import open_test_runtime
from tests.fakes.server import fake_provider
from tests.released import app, parallel_steps
from tests.released.write_folder import PICTURE
from tests.support.helpers import ROOT, transcript
from tests.support.processes import cli, restarted_when_killed

HERE = Path(__file__).parent


async def test_all_the_work_in_a_killed_release_s_folder_finishes(folder, autojump_clock):
    assert cli("verify", "--data", folder).returncode == 0
    async with open_test_runtime([app.bot, app.orders], path=folder) as runtime:

        async def result(session_id, turn_id=None):
            return await (await runtime.session(session_id).turn(turn_id or session_id)).result()

        await trio.sleep(86400)  # No client asks: turns go on and alarms ring by themselves.
        statuses = {each.id: each.status for each in (await runtime.sessions()).sessions}
        assert {statuses[id] for id in ("mid-tool", "parent", "custom", "alarm")} == {"completed"}
        assert (await result("mid-tool")).text.startswith("unknown: The call was cut off")
        assert (await result("mid-tool", "queued")).text == "heard next"
        assert (await result("parent")).text.startswith("ok: ok: ")
        assert (await result("custom")).output == ["reserve", "The card changed.", "ship"]
        assert await transcript(runtime.session("alarm")) == [
            ("user", "ring"),
            ("assistant", "heard ring"),
        ]

        waiting = runtime.session("approval")
        await waiting.submit((await waiting.snapshot()).pending[0].call_id, approved=True)
        assert (await result("approval")).text == "ok: refund"
        assert (await waiting.snapshot()).state == {"refunded": 5}

        board = runtime.session("board")
        claim = (await board.claim("another worker")).claim
        await board.complete_claim(claim.item_id, claim.fencing_token)
        assert (await board.facts()).view["colour"].value == "blue"
        assert (await board.read_document("plan")).value == [1]

        # The stored digests still match what a caller sends again.
        assert (await runtime.session("file").execute(PICTURE, agent="bot", run_id="file")).replayed
        again = runtime.session("mid-tool").execute("next", run_id="queued", on_busy="enqueue")
        assert (await again).replayed
    twice = ["search", "ship"] * 2  # Cut off, and safe to run again.
    effects = sorted(Path("effects").read_text().split())
    assert effects == sorted(["wire", "reserve", "decline", "refund", *twice])
    assert cli("verify", "--data", folder).returncode == 0


async def test_thinking_that_a_release_stored_goes_back_to_its_provider(folder):
    async with fake_provider("Refunded.", dialect="anthropic") as provider:
        provider.dialect.issued["released-signature"] = None
        thinker = Agent("thinker", provider.model(), tools=[app.refund])
        async with open_test_runtime([thinker], path=folder) as runtime:
            session = runtime.session("thinking")
            await session.submit("toolu_1", approved=True)
            assert (await (await session.turn("thinking")).result()).text == "Refunded."
    thinking = {"type": "thinking", "thinking": "They want 5.", "signature": "released-signature"}
    assert provider.requests[0]["messages"][1]["content"][0] == thinking


@pytest.mark.parametrize("checkout", ["8f5760f"], indirect=True)
@pytest.mark.parametrize("names", ["one name", "two names"])
async def test_p13_parallel_steps_that_a_release_began(
    checkout, tmp_path, monkeypatch, autojump_clock, names
):
    monkeypatch.chdir(tmp_path)
    env = {**os.environ, "PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, parallel_steps.__file__, names], env=env, check=True)
    async with open_test_runtime([parallel_steps.shop], path="data") as runtime:
        result = await (await runtime.session("s").turn("turn")).result()
    charges = Path("charges").read_text().split()
    if names == "one name":  # The release did not record whose result it was.
        assert (result.error.cause, charges) == ("replay_diverged", ["a"])
    else:
        assert (result.output, charges) == ({"a": "a", "b": "b"}, ["a", "b"])


def test_the_released_python_client(checkout, server_process):
    server = server_process(ROOT / "tests/js/app.py")
    command = [sys.executable, HERE / "use_client.py", server.url]
    env = {**os.environ, "PYTHONPATH": str(checkout)}
    outcome = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert outcome.returncode == 0, outcome.stderr
    assert checkout in Path(outcome.stdout.strip()).parents


@pytest.mark.parametrize("flag", ["--no-experimental-websocket", "--experimental-websocket"])
def test_the_released_javascript_client(checkout, server_process, node, flag):
    server = server_process(ROOT / "tests/js/app.py", env={"CELLKEEP_TOKEN": "s3cret"})
    env = {
        "CLIENT_FILE": str(checkout / "transport/static/cellkeep.js"),
        "SERVER_URL": server.url,
        "SERVER_FOLDER": str(server.folder),
        "TOKEN": "s3cret",
    }
    with restarted_when_killed(server):
        assert "# fail 0" in node(flag, "--test-reporter=tap", "client.test.js", env=env)
