import functools

import pytest
import trio

from tests.actors.frameworks.conftest import brain
from tests.fakes.common import Say
from tests.support.helpers import ROOT
from tests.support.processes import restarted_when_killed


@pytest.mark.parametrize("kind", ["pydantic_ai", "create_agent"])
async def test_the_stock_chat_client_through_kills(node, server_process, provider, kind):
    provider.script = [brain, Say("Got paid x", hangs=True)]
    env = {"KIND": kind, "MODEL_URL": provider.base, "PYTHONPATH": str(ROOT)}
    server = server_process(ROOT / "tests/actors/frameworks/app.py", env=env)
    where = {"SERVER_URL": server.url, "SERVER_PID": str(server.process.pid)}
    with restarted_when_killed(server):
        run = functools.partial(node, "--test-reporter=tap", "frameworks.test.js", env=where)
        assert "# pass 1" in await trio.to_thread.run_sync(run)
    assert (server.folder / "effects").read_text() == "pay x\nfatal x\n"
    # Five replies, and the one that the first kill cut off.
    assert (len(provider.requests), provider.refusals) == (6, [])
    assert "Traceback" not in server.log
