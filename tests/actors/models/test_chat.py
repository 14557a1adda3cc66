"""The Chat Completions client, against a server on loopback."""

import pytest
import trio

from cellkeep import Agent, InvalidRequestError, OpenAIModel, Usage, open_runtime, tool
from tests.actors.models.support import chat_with
from tests.fakes.chat import chunk, says
from tests.fakes.common import SSE, data
from tests.fakes.server import SILENCE, fake_provider, status
from tests.support.helpers import finish, results, until


@tool
async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def agent_at(provider, retries=1, **settings):
    model = OpenAIModel("m", base_url=f"{provider.url}/v1/", api_key="sk-secret", **settings)
    return [Agent("bot", model, "Be brief.", [add], model_retries=retries)]


def piece(index, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


async def test_a_turn_with_interleaved_calls_reasoning_and_usage(tmp_path):
    first = [
        SSE,
        b": a comment\r\n\r\n",
        chunk(reasoning_content="Hmm."),
        piece(0, "x", name="add", arguments='{"a": 1,'),
        piece(1, "y", name="add", arguments='{"a": 3, "b": 4}'),
        piece(0, arguments=' "b": 2}'),
        chunk("tool_calls"),
        data({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}),
    ]
    second = [SSE, chunk(content="ok \u2028\ud83d"), chunk("stop", content="\ude42")]
    async with (
        fake_provider(first, second, dialect="deepseek") as provider,
        open_runtime(tmp_path, agent_at(provider, temperature=0)) as runtime,
    ):
        result = await finish(runtime.session("s"))
        # The second reply reports nothing.
        assert (result.text, result.usage) == ("ok \u2028🙂", Usage(39, 4, estimated_tokens=32))
        assert {(r.call_id, r.result) for r in await results(runtime.session("s"))} == {
            ("x", 3),
            ("y", 7),
        }
    sent = provider.requests[1]
    assert [m["role"] for m in sent["messages"]] == ["system", "user", "assistant", "tool", "tool"]
    assert sent["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"a":1,"b":2}'
    assert (sent["temperature"], sent["tools"][0]["function"]["name"]) == (0, "add")
    assert provider.headers[0][b"authorization"] == b"Bearer sk-secret"


async def test_calls_that_share_an_index_are_told_apart_by_id(tmp_path):
    calls = [piece(0, id, name="add", arguments={"a": 1, "b": 1}) for id in "xy"]
    async with (
        fake_provider([SSE, *calls, chunk("stop")], says("ok")) as provider,
        open_runtime(tmp_path, agent_at(provider)) as runtime,
    ):
        await finish(runtime.session("s"))
        assert [result.result for result in await results(runtime.session("s"))] == [2, 2]


@pytest.mark.parametrize(
    "failure",
    [
        status(429, headers="retry-after: 0\r\n"),
        status(503),
        [],
        [SSE, chunk(content="half")],
        [SSE, chunk(content="half"), b"data: [DONE]\n\n"],
        [SSE, chunk(content="half"), SILENCE],
        [SSE, data({"error": {"message": "overloaded"}})],
        [SSE, b"data: {broken\n\n"],
    ],
)
async def test_passing_failures_are_retried(tmp_path, failure):
    async with (
        fake_provider(failure, says("whole")) as provider,
        open_runtime(tmp_path, agent_at(provider, silence_timeout=2)) as runtime,
    ):
        assert (await finish(runtime.session("s"))).text == "whole"


async def test_a_refused_key_fails_at_once_and_is_not_repeated_in_the_error(tmp_path, caplog):
    async with (
        fake_provider(status(401, "Bad key sk-secret")) as provider,
        open_runtime(tmp_path, agent_at(provider)) as runtime,
    ):
        error = (await finish(runtime.session("s"))).error
    assert (error.code, len(provider.requests)) == ("model_error", 1)
    assert "Check the API key" in error.message
    assert "sk-secret" not in error.message + caplog.text


async def test_a_missing_key_stops_the_runtime_before_it_touches_the_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(InvalidRequestError, match="OPENAI_API_KEY"):
        async with open_runtime(tmp_path / "data", [Agent("bot", "openai:m")]):
            pass
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("sent", "last_shown", "roles"),
    [
        ([], None, ["user", "user"]),
        ([chunk(reasoning="Hmm")], "reasoning_delta", ["user", "user"]),
        (
            [piece(0, "x", name="add", arguments="{"), chunk(content="So")],
            "text_delta",
            ["user", "assistant", "user"],
        ),
    ],
)
async def test_a_stop_closes_the_request_and_leaves_a_valid_history(
    tmp_path, sent, last_shown, roles
):
    async with (
        fake_provider([SSE, *sent, SILENCE], says("ok")) as provider,
        open_runtime(tmp_path, agent_at(provider)) as runtime,
    ):
        session = runtime.session("s")
        turn = await session.execute("one")
        if last_shown:
            await until(turn.events(), last_shown)
        while not provider.requests:
            await trio.lowlevel.checkpoint()
        await session.interrupt()
        await provider.hung_up.wait()
        assert (await finish(session, "two")).text == "ok"
    followed_up = provider.requests[1]["messages"][1:]
    assert [message["role"] for message in followed_up] == roles
    assert all(
        message.keys() == {"role", "content"} and message["content"] for message in followed_up
    )


@pytest.mark.parametrize(
    ("reported", "counted"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 1}, "total_tokens": 12}, Usage(10, 2, 4, 1)),
        ({"prompt_cache_hit_tokens": 4, "prompt_tokens_details": None}, Usage(10, 2, 4)),
        # xAI and Gemini leave reasoning out of the completion.
        ({"completion_tokens_details": {"reasoning_tokens": 30}, "total_tokens": 42}, Usage(10, 32, 0, 30)),
        ({"total_tokens": 42}, Usage(10, 32, 0, 30)),
    ],
)  # fmt: skip
async def test_usage_in_each_provider_s_words(reported, counted):
    usage = data(
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2, **reported}}
    )
    async with chat_with([*says("ok")[:-1], usage]) as (session, _):
        assert (await finish(session)).usage == counted


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("model_length", "length"),
        ("content_filter: RECITATION", "filtered"),
        ("SAFETY", "filtered"),
    ],
)
async def test_other_words_for_an_early_end(word, reason):
    async with chat_with([SSE, chunk(word, content="Some")]) as (session, _):
        assert (await finish(session)).finish_reason == reason


async def test_a_format_is_not_forced_on_a_local_model_that_has_tools():
    async with chat_with('{"a": 1}', agent={"output": dict[str, int]}) as (session, provider):
        assert (await finish(session)).output == {"a": 1}
    assert "response_format" not in provider.requests[0]


@pytest.mark.parametrize(
    "words", ["guardrail_intervened", "max_output_tokens", "OTHER", "cancelled", "length stop"]
)
async def test_no_call_runs_after_a_doubtful_ending(words):
    stream = [SSE, piece(0, "x", name="add"), *map(chunk, words.split())]
    async with chat_with(stream) as (session, _):
        await finish(session)
        assert {result.outcome for result in await results(session)} <= {"not_executed"}
