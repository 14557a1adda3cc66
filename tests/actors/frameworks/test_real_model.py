"""Opt-in: `pytest --real-model NAME`, against the endpoint in OPENAI_BASE_URL."""

import pytest

from cellkeep import connect
from tests.cli.test_real_model import example
from tests.support.helpers import ROOT, finish, results, until

APP = '''
    import os
    from tests.actors.frameworks import kinds

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        with open("calls", "a") as file:
            print(city, file=file)
        return "sunny, 21 degrees"

    bot = getattr(kinds, os.environ["KIND"])(os.environ["OPENAI_BASE_URL"], [get_weather], ["get_weather"])
'''


@pytest.mark.parametrize("kind", ["pydantic_ai", "create_agent"])
async def test_an_approval_a_tool_and_a_kill_in_mid_reply(server_process, request, kind):
    name = request.config.getoption("--real-model")
    server = server_process(APP, env={"KIND": kind, "MODEL": name, "PYTHONPATH": str(ROOT)})
    history = [message for city in ("Oslo", "Lima", "Cairo") for message in example(city)]
    async with connect(server.url) as client:
        session = client.session("s")
        asked = await finish(session, [*history, {"text": "What is the weather in Paris?"}])
        events = session.events((await session.snapshot()).cursor)
        await session.submit(asked.pending[0].call_id, approved=True)
        await until(events, "text_delta")
        await server.crash_and_restart()
        result = await (await session.turn(asked.turn_id)).result()
        assert (result.status, "21" in result.text) == ("completed", True), result
        assert [run.entry for run in (await session.runs()).runs] == [
            "execute",
            "continue",
            "recover",
        ]
        assert (await results(session))[-1].outcome == "ok"
        assert (server.folder / "calls").read_text() == "Paris\n"
