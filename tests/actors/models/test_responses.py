"""OpenAI's Responses protocol, and the choice between it and Chat Completions."""

import pytest

from cellkeep import Agent, Usage
from cellkeep.testing import open_test_runtime
from tests.actors.models.support import add, chat_with
from tests.fakes.common import SSE, Refusal, Say, event
from tests.fakes.server import fake_provider
from tests.support.helpers import finish, results

ADDING = Say(calls=[("add", {"a": 1})])


async def one_turn(model):
    async with open_test_runtime([Agent("bot", model, tools=[add])]) as runtime:
        return await finish(runtime.session("s"))


@pytest.mark.parametrize(
    ("name", "settings", "path"),
    [
        ("gpt-6-luna", {}, "responses"),
        ("gpt-4.1", {"temperature": 0, "stream_options": None}, "responses"),
        ("gpt-4.1", {"api": "chat"}, "chat/completions"),
        ("gpt-4.1", {"seed": 1}, "chat/completions"),
        ("gpt-4.1", {"max_tokens": 1}, "chat/completions"),
        ("gpt-4o-search-preview", {}, "chat/completions"),
    ],
)
async def test_the_protocol_at_openai_s_own_address(monkeypatch, name, settings, path):
    async with fake_provider(ADDING) as provider:
        monkeypatch.setattr("cellkeep.actors.models.providers.openai._OPENAI", f"{provider.url}/v1")
        monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
        assert (await one_turn(provider.model(name, base_url=None, **settings))).text == "ok"
    assert (provider.targets, provider.refusals) == ([f"/v1/{path}"] * 2, [])


@pytest.mark.parametrize(
    ("model", "refusals"), [("openai:gpt-5.6-sol", 1), ("openai-responses:gpt-6-luna", 0)]
)
async def test_elsewhere_a_model_that_needs_responses_gets_it(monkeypatch, model, refusals):
    async with fake_provider(ADDING) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        assert (await one_turn(model)).text == "ok"
    assert (provider.targets, len(provider.refusals)) == (["/v1/responses"] * 2, refusals)


@pytest.mark.parametrize("settings", [{"api": "chat"}, {"seed": 1}])
async def test_what_keeps_such_a_model_on_chat_is_named(settings):
    async with fake_provider() as provider:
        error = (await one_turn(provider.model("gpt-6-luna", **settings))).error
    assert f"take out {next(iter(settings))}" in error.message


async def test_chat_settings_are_translated_and_nothing_is_stored_there():
    settings = {
        "max_tokens": 99,
        "reasoning_effort": "low",
        "reasoning": {"summary": "auto"},
        "verbosity": "low",
        "response_format": {"type": "json_object"},
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "tools": [{"type": "web_search"}],
    }
    async with chat_with(dialect="openai-responses", settings=settings) as (session, provider):
        await finish(session)
    (sent,) = provider.requests
    assert [(t.get("name"), t.get("strict")) for t in sent.pop("tools")] == [
        (None, None),
        ("add", False),
        ("fetch", False),
    ]
    assert sent == {
        "model": "gpt-6-luna",
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "go"}]}],
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 99,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low", "format": {"type": "json_object"}},
        "tool_choice": {"type": "function", "name": "add"},
    }


async def test_a_model_without_reasoning_is_not_asked_for_it():
    def old_model(body):
        refusal = Refusal("Encrypted content is not supported with this model.")
        return refusal if "include" in body else Say("ok", reasoning="")

    async with chat_with(dialect="openai-responses", otherwise=old_model) as (session, _):
        assert (await finish(session)).text == "ok"


def item(index, stage, **fields):
    return event(f"response.output_item.{stage}", output_index=index, item=fields)


async def test_ids_that_change_reasoning_that_was_not_kept_and_a_call_id_used_twice():
    def stream(number):
        call = {"type": "function_call", "call_id": "same", "name": "add"}
        usage = {
            "input_tokens": 10,
            "input_tokens_details": {"cached_tokens": 8},
            "output_tokens": 5,
            "output_tokens_details": {"reasoning_tokens": 3},
        }
        return [
            SSE,
            item(0, "added", type="reasoning", id="a"),
            *[
                event("response.reasoning_summary_part.added")
                + event("response.reasoning_summary_text.delta", delta=words)
                for words in ("One.", "Two.")
            ],
            item(0, "done", type="reasoning", id="b", summary=[], encrypted_content=None),
            item(1, "added", **call, id="c", arguments=""),
            item(1, "done", **call, id="d", arguments=f'{{"a": {number}}}'),
            event("response.completed", response={"usage": usage}),
        ]

    async with chat_with(stream(1), stream(2), dialect="openai-responses") as (session, provider):
        assert (await finish(session)).text == "ok"
        assert [result.result for result in await results(session)] == [2, 3]
        first = (await session.messages()).messages[1]
    assert (first.parts[0].text, first.usage) == ("One.\n\nTwo.", Usage(10, 5, 8, 3))
    assert provider.refusals == []
    assert not any("id" in sent for sent in provider.requests[-1]["input"])


@pytest.mark.parametrize(
    "failure",
    [
        [SSE, event("response.output_text.delta", delta="half")],
        [SSE, event("response.failed", response={"error": {"code": "server_error"}})],
        [SSE, event("error", code="rate_limit_exceeded", message="Slow down.")],
    ],
)
async def test_passing_failures_are_retried(failure):
    async with chat_with(failure, "whole", dialect="openai-responses") as (session, _):
        assert (await finish(session)).text == "whole"


async def test_a_reply_at_its_limit_is_cut_off_though_the_server_calls_it_completed():
    async with chat_with(ADDING, dialect="openai-responses", settings={"max_tokens": 16}) as (
        session,
        provider,
    ):
        usage = {"usage": {"output_tokens": 16}}
        frames = list(provider.dialect.stream(provider.script.pop(), {"input": []}))[:-1]
        provider.script.append([*frames, event("response.completed", response=usage)])
        await finish(session)
        assert [result.outcome for result in await results(session)] == ["not_executed"]
