"""The official SDK, against a server on loopback."""

import functools

import pytest

from cellkeep import Agent, AnthropicModel, Usage, open_runtime, tool
from tests.actors.models.support import chat_with
from tests.fakes.anthropic import anthropic_stream, anthropic_text
from tests.fakes.common import SSE, Refusal, event
from tests.fakes.server import SILENCE, fake_provider, status
from tests.support.helpers import finish, results

pytest.importorskip("anthropic", reason="needs the anthropic extra")
at_anthropic = functools.partial(fake_provider, dialect="anthropic")


def agents(provider, **settings):
    add = tool(name="add", approval=True)(lambda a: a + 1)
    model = AnthropicModel("m", base_url=provider.url, api_key="sk-secret", **settings)
    return [Agent("bot", model, "Be brief.", [add], model_retries=1)]


async def test_thinking_survives_storage_and_goes_back_intact(tmp_path):
    first = anthropic_stream(
        [
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": " Hmm,\n"},
            {"type": "thinking_delta", "thinking": "é. "},
            {"type": "signature_delta", "signature": "sig1"},
        ],
        [{"type": "redacted_thinking", "data": "sealed"}],
        [
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "signature_delta", "signature": "sig2"},
        ],
        anthropic_text("Adding."),
        [
            {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"a"'},
            {"type": "input_json_delta", "partial_json": ": 1}"},
        ],
        stop_reason="tool_use",
    )
    async with at_anthropic(first, anthropic_stream(anthropic_text("Two."))) as provider:
        thinking = {"type": "enabled", "budget_tokens": 1024}
        async with open_runtime(tmp_path, agents(provider, thinking=thinking)) as runtime:
            waiting = await finish(runtime.session("s"))
        async with open_runtime(tmp_path, agents(provider, thinking=thinking)) as runtime:
            await runtime.session("s").submit("toolu_1", approved=True)
            result = await (await runtime.session("s").turn(waiting.turn_id)).result()
    assert (result.text, result.usage) == ("Two.", Usage(14, 6, cached_tokens=4))
    sent = provider.requests[1]
    assert (sent["system"], sent["thinking"], sent["tools"][0]["name"]) == (
        "Be brief.",
        thinking,
        "add",
    )
    assert sent["messages"][1]["content"] == [
        {"type": "thinking", "thinking": " Hmm,\né. ", "signature": "sig1"},
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "thinking", "thinking": "", "signature": "sig2"},
        {"type": "text", "text": "Adding."},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}},
    ]
    assert sent["messages"][2]["content"] == [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": "2", "is_error": False}
    ]


@pytest.mark.parametrize(
    "failure",
    [
        status(529),
        anthropic_stream(anthropic_text("half"))[:-1],
        [*anthropic_stream(anthropic_text("half"))[:-1], SILENCE],
        [SSE, event("error", error={"type": "overloaded_error", "message": "Busy"})],
    ],
)
async def test_passing_failures_are_retried(tmp_path, failure):
    async with (
        at_anthropic(failure, anthropic_stream(anthropic_text("whole"))) as provider,
        open_runtime(tmp_path, agents(provider, silence_timeout=3)) as runtime,
    ):
        assert (await finish(runtime.session("s"))).text == "whole"


SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
    {"type": "input_json_delta", "partial_json": '{"query": "moon"}'},
]
FOUND = [{"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}]


async def test_a_paused_reply_goes_on_and_the_provider_s_own_tool_goes_back_in_place():
    cited = [*anthropic_text("Far."), {"type": "citations_delta", "citation": {"url": "u"}}]
    paused = anthropic_stream(anthropic_text("Searching. "), SEARCH, stop_reason="pause_turn")
    settings = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    script = paused, anthropic_stream(FOUND, cited)
    async with chat_with(*script, dialect="anthropic", settings=settings) as (session, provider):
        result = await finish(session)
        assert (result.text, result.finish_reason) == ("Searching. Far.", "stop")
        assert (result.usage, await results(session)) == (Usage(14, 6, 4), [])
        await finish(session)
    _, going_on, later = provider.requests
    assert [tool["name"] for tool in later["tools"]] == ["web_search", "add", "fetch"]
    blocks = [
        {"type": "text", "text": "Searching. "},
        SEARCH[0] | {"input": {"query": "moon"}},
        FOUND[0],
        {"type": "text", "text": "Far.", "citations": [{"url": "u"}]},
    ]
    assert going_on["messages"][-1] == {"role": "assistant", "content": blocks[:2]}
    assert later["messages"][1]["content"] == blocks


async def test_a_refusal_gives_the_provider_s_reason_and_late_usage_counts():
    stream = anthropic_stream(stop_reason="refusal", stop_details={"explanation": "Policy 7."})
    usage = {"input_tokens": 50, "output_tokens_details": {"thinking_tokens": 2}}
    stream.append(event("message_delta", delta={}, usage=usage))
    async with chat_with(stream, dialect="anthropic") as (session, _):
        result = await finish(session)
    assert (result.error.cause, result.usage) == ("refusal", Usage(52, 3, 2, 2))
    assert "Policy 7." in result.error.message


async def test_no_call_runs_from_a_reply_that_missed_its_schema_or_never_closed_its_block():
    call = [{"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1}}]
    missed = anthropic_stream(call, stop_reason="schema_enforcement_failed")
    unclosed = anthropic_stream(call, stop_reason="max_tokens")
    del unclosed[-2]
    async with chat_with(missed, unclosed, dialect="anthropic") as (session, _):
        assert (await finish(session)).text == "ok"
        assert [result.outcome for result in await results(session)] == ["not_executed"]


@pytest.mark.parametrize(
    ("settings", "mark"),
    [
        ({}, {"type": "ephemeral"}),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, {"type": "ephemeral", "ttl": "1h"}),
        ({"cache_control": None}, None),
    ],
)
async def test_prompt_caching(settings, mark):
    agent = {"instructions": "Be brief. " * 500}
    async with chat_with(dialect="anthropic", settings=settings, agent=agent) as (
        session,
        provider,
    ):
        await finish(session)
    (sent,) = provider.requests
    marked = [{"type": "text", "text": agent["instructions"], "cache_control": mark}]
    assert sent.get("cache_control") == mark
    assert sent["system"] == (marked if mark else agent["instructions"])


async def test_a_server_that_knows_no_caching_or_wants_thinking_first():
    def strict(body):
        if "cache_control" in body:
            return Refusal("cache_control: Extra inputs are not permitted")
        return body.get("thinking", {}).get("type", "left out")

    history = [
        {"text": "go"},
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "add"}]},
        {"role": "tool", "call_id": "c", "result": 1},
    ]
    settings = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    async with chat_with(dialect="anthropic", settings=settings, otherwise=strict) as (session, _):
        assert (await finish(session, history)).text == "left out"
        assert (await finish(session)).text == "enabled"
