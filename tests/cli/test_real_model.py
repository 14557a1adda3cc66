"""Opt-in: `pytest --real-model NAME`, against the endpoint in OPENAI_BASE_URL."""

import json
import os

import pytest

from cellkeep import connect
from tests.actors.models.support import repairs
from tests.support.helpers import finish, results, transcript, until
from tests.support.processes import cli

APP = '''
    import os
    from cellkeep import Agent, OpenAIModel, Summarize, tool

    @tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        with open("calls", "a") as file:
            print(city, file=file)
        return "sunny, 21 degrees"

    model = OpenAIModel(os.environ["MODEL"], **({"temperature": 0} if os.environ["LOCAL"] else {}))
    bot = Agent("bot", model, "Use the tool to answer.", [get_weather])
    brief = OpenAIModel(os.environ["MODEL"], max_tokens=24 if os.environ["LOCAL"] else None)
    talker = Agent("talker", brief, "Answer in a few words.")
    noter = Agent("noter", brief, "Answer in a few words.", middleware=[Summarize(brief, after_chars=4000)])
'''
STORY = "The ferry left the harbour at dawn, and the gulls followed it out to sea. " * 20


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


@pytest.fixture
def name(request):
    return request.config.getoption("--real-model")


@pytest.fixture
def server(server_process, name):
    local = "1" if os.environ.get("OPENAI_BASE_URL", "").startswith("http:") else ""
    return server_process(APP, env={"MODEL": name, "LOCAL": local})


async def test_a_tool_call_and_a_kill_in_mid_reply(server):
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


@pytest.mark.timeout(600)
async def test_a_conversation_that_outgrows_the_context_goes_on(server):
    """It needs a small context, such as llama.cpp's `-c 2048`."""
    async with connect(server.url) as client:
        session, turns = client.session("s"), 0
        while len(await repairs(session)) < 2:
            turns += 1
            assert turns <= 40, "The model's context never filled up."
            result = await finish(session, f"{STORY}What followed ferry {turns}?", agent="talker")
            # When the prompt fills the context to its last token, no reply has room.
            assert result.status == "completed" or result.error.cause == "length", result
        result = await finish(session, "What is the capital of France?")
        assert (result.status, bool(result.text)) == ("completed", True)
        assert (await repairs(session))[0].refusals[0].cause == "context_length"
        asked = [text for role, text in await transcript(session) if role == "user"]
        assert sum(text.startswith(STORY) for text in asked) == turns


@pytest.mark.timeout(600)
async def test_with_summaries_that_conversation_never_outgrows_it(server):
    async with connect(server.url) as client:
        session = client.session("s")
        for turn in range(12):
            result = await finish(session, f"{STORY}What followed ferry {turn}?", agent="noter")
            assert result.status == "completed", result
        assert not await repairs(session)
        calls = (await session.model_calls()).calls
        assert not any(attempt.error for each in calls for attempt in each.attempts)
        assert sum(each.asked_by == "Summarize" for each in calls) >= 3


def test_check_model_reaches_it(name):
    checks = json.loads(cli("check-model", f"openai:{name}", "--json").stdout)["checks"]
    assert "failed" not in [checks[name]["verdict"] for name in ("text", "tool call", "follow-up")]
