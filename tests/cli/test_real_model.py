"""Opt-in: `pytest --real-model NAME`, against the endpoint in OPENAI_BASE_URL."""

import os

from cellkeep import connect
from tests.support.helpers import results, until

APP = '''
    import os
    from cellkeep import Agent, OpenAIModel, tool

    @tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        with open("calls", "a") as file:
            print(city, file=file)
        return "sunny, 21 degrees"

    model = OpenAIModel(os.environ["MODEL"], **({"temperature": 0} if os.environ["LOCAL"] else {}))
    bot = Agent("bot", model, "Use the tool to answer.", [get_weather])
'''


def example(city):
    """Even a model of 135M parameters calls the tool after three of these."""
    call = {"id": city, "name": "get_weather", "arguments": {"city": city}}
    return [
        {"role": "user", "text": f"What is the weather in {city}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "call_id": city, "result": "rainy, 9 degrees"},
        {
            "role": "assistant",
            "text": f"The weather in {city} is rainy today, and it is 9 degrees outside.",
        },
    ]


async def test_a_tool_call_and_a_kill_in_mid_reply(server_process, request):

    local = "1" if os.environ.get("OPENAI_BASE_URL", "").startswith("http:") else ""
    server = server_process(
        APP, env={"MODEL": request.config.getoption("--real-model"), "LOCAL": local}
    )
    history = [message for city in ("Oslo", "Lima", "Cairo") for message in example(city)]
    async with connect(server.url) as client:
        session = client.session("s")
        turn = await session.execute([*history, {"text": "What is the weather in Paris?"}])
        events = turn.events()
        while len(await results(session)) < 4:
            await until(events, "message")
        await until(events, "text_delta")
        await server.crash_and_restart()
        result = await turn.result()
        assert (result.status, "21" in result.text) == ("completed", True), result
        assert [run.entry for run in (await session.runs()).runs] == ["execute", "recover"]
        assert (await session.snapshot()).message_count == len(history) + 4
    assert (server.folder / "calls").read_text() == "Paris\n"
