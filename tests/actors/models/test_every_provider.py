"""What must hold on every provider, tried against the strict fakes."""

import contextlib
import dataclasses
import json
from typing import Annotated

import attrs
import pytest
import trio
from msgspec import Meta

from cellkeep import Agent, InvalidRequestError, OpenAIModel, tool
from cellkeep.testing import open_test_runtime
from tests.actors.models.support import add, chat_with, repairs
from tests.fakes.common import SSE, Refusal, Say, data, event
from tests.fakes.server import DIALECTS, every_dialect, fake_provider, status
from tests.support.helpers import finish, results, transcript, until

ADDING = Say("Adding.", [("add", {"a": 1}), ("add", {"a": 2})], "I should add.")


@every_dialect
async def test_calls_a_crash_and_a_follow_up(dialect):
    async with chat_with(ADDING, ADDING, "Done.", dialect=dialect) as (session, provider):
        provider.runtime.crash_at(4)
        result = await finish(session)
        assert (result.text, result.finish_reason) == ("Done.", "stop")
        assert (await finish(session, "thanks")).text == "ok"
        replies = [m for m in (await session.messages()).messages if m.role == "assistant"]
        assert [m.finish_reason for m in replies] == ["tool_calls", "tool_calls", "stop", "stop"]
        assert sum(m.usage.input_tokens for m in replies[:3]) == result.usage.input_tokens > 0
        assert await repairs(session) == []
    last = json.dumps(provider.requests[-1])
    needed = list(provider.dialect.issued)[:2]
    assert all(secret in last for secret in needed)
    assert ("I should add." in last) == (dialect not in ("openai-chat", "gemini"))
    assert bool(needed) == (dialect not in ("openai-chat", "deepseek", "mistral"))


@every_dialect
async def test_a_session_moves_to_any_other_provider_in_mid_turn_and_leaks_nothing(dialect):
    """Two servers of one dialect are two providers."""
    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(
            fake_provider(dialect=dialect, otherwise=dataclasses.replace(ADDING, reasoning="Mine."))
        )
        others = {
            name: await stack.enter_async_context(fake_provider(dialect=name)) for name in DIALECTS
        }
        agents = [Agent(name, other.model(), tools=[add]) for name, other in others.items()]
        agents.append(Agent("first", first.model(), tools=[add], max_steps=1))
        runtime = await stack.enter_async_context(open_test_runtime(agents))
        await finish(runtime.session("s"), agent="first")
        # Copied as a caller would, so it ends with the first provider's calls and their results.
        history = list((await runtime.session("s").messages()).messages)
        for name, other in others.items():
            assert (await finish(runtime.session(name), history, agent=name)).text == "ok", name
            assert await repairs(runtime.session(name)) == []
            sent = json.dumps(other.requests)
            assert not any(secret in sent for secret in ["Mine.", *first.dialect.issued]), name


@every_dialect
async def test_an_edited_copy_of_a_reply_goes_as_edited(dialect):
    async with chat_with("The password is swordfish.", dialect=dialect) as (session, provider):
        await finish(session)
        question, reply = (await session.messages()).messages
        edited = attrs.evolve(reply, parts=(), text="[removed]")
        await finish(provider.runtime.session("copy"), [question, edited, {"text": "Again?"}])
    assert "swordfish" not in json.dumps(provider.requests[-1])


@every_dialect
async def test_stops_and_resumes_leave_a_history_that_needs_no_repair(dialect):
    started = trio.Event()

    @tool
    async def wait() -> None:
        started.set()
        await trio.sleep_forever()

    script = [Say(calls=[("wait", {})]), Say("Half", hangs=True), "Whole."]
    async with chat_with(*script, dialect=dialect, agent={"tools": [wait]}) as (session, _):
        await session.execute("one")
        await started.wait()
        await session.interrupt()
        await until((await session.execute("two")).events(), "text_delta")
        await session.interrupt()
        assert (await (await session.resume()).result()).text == "Whole."
        assert (await finish(session, "three")).text == "ok"
        assert await repairs(session) == []


@every_dialect
async def test_what_a_model_or_a_caller_gets_wrong_does_not_spoil_the_history(dialect):
    call = {"id": "a call/" * 20, "name": "no such tool!", "arguments": "{broken"}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "call_id": call["id"], "result": ""},
        {"role": "system", "text": "Mind."},
        {"role": "assistant", "text": " "},
        {"parts": [{"text": " "}, {"text": "go"}]},
    ]
    script = [Say(calls=[("multi_tool_use.parallel", "{oops")]), Say(" \n"), "Fine."]
    async with chat_with(*script, dialect=dialect) as (session, _):
        assert (await finish(session, history)).status == "completed"
        assert (await finish(session)).text == "Fine."
        assert await repairs(session) == []


@every_dialect
@pytest.mark.parametrize("arguments", ["", '{"folder": "tm', '{"folder": "tmp"}'])
async def test_a_cut_off_call_never_runs_and_the_model_is_asked_again(dialect, arguments):
    purged = []

    async def purge(folder: str = "everything") -> None:
        purged.append(folder)

    cut_off = Say(calls=[("purge", arguments)], finish="length")
    script = [cut_off, cut_off, Say(calls=[("purge", {"folder": "logs"})]), "Done."]
    async with chat_with(*script, dialect=dialect, agent={"tools": [purge]}) as (session, provider):
        assert (await finish(session)).text == "Done."
        assert [r.outcome for r in await results(session)] == ["not_executed"] * 2 + ["ok"]
    assert purged == ["logs"]
    assert "token limit" in json.dumps(provider.requests[1])


@every_dialect
@pytest.mark.parametrize("finish_reason", ["length", "filtered", "refusal"])
async def test_replies_that_end_early(dialect, finish_reason):
    # Not every protocol tells a filter from a refusal.
    reasons = ["length"] if finish_reason == "length" else ["filtered", "refusal"]
    calling = Say("So", [("add", {"a": 1})], finish=finish_reason)
    tries = 3 if finish_reason == "length" else 1
    async with chat_with(Say("Some", finish=finish_reason), dialect=dialect) as (session, provider):
        result = await finish(session)
        assert (result.status, result.text) == ("completed", "Some")
        assert result.finish_reason in reasons
        for id, script in [("calls", [calling] * tries), ("nothing", [Say(finish=finish_reason)])]:
            provider.script, session = script, provider.runtime.session(id)
            result = await finish(session)
            assert (result.status, result.error.cause) == ("failed", result.finish_reason)
            assert result.finish_reason in reasons
            assert result.usage.output_tokens > 0
            assert (provider.script, (await finish(session)).text) == ([], "ok")
        outcomes = [each.outcome for each in await results(provider.runtime.session("calls"))]
        assert outcomes == ["not_executed"] * tries


@every_dialect
async def test_schemas_as_mcp_servers_write_them(dialect):
    shapes = [
        {"type": "object"},
        {},
        {"$schema": "x", "type": "object", "properties": {"tags": {"type": "array"}}},
        {"properties": {"at": {"type": "array", "prefixItems": [{"type": "number"}], "items": False}}},
        {"properties": {"word": {"type": "string", "pattern": "^\\p{L}+$"}}},
        {"anyOf": [{"properties": {"id": {"type": "integer"}}}, {"$ref": "#/$defs/Named"}], "$defs": {"Named": {"type": "object", "properties": {"name": {"type": "string"}}}}},
    ]  # fmt: skip
    offered = [{"name": f"tool{n}", "parameters": shape} for n, shape in enumerate(shapes)]
    async with chat_with(dialect=dialect, agent={"client_tools": True}) as (session, provider):
        assert (await finish(session, client_tools=offered)).text == "ok"
    last = provider.requests[0]["tools"][-1]
    schema = last.get("input_schema") or last.get("function", last)["parameters"]
    assert list(schema["properties"]) == ["id", "name"]


@every_dialect
async def test_names_that_a_provider_refuses_are_respelled_there_and_back(dialect):
    def calls_it(body):
        spec = body["tools"][-1].get("function", body["tools"][-1])
        (key,) = (spec.get("input_schema") or spec["parameters"])["required"]
        return Say(calls=[(spec["name"], {key: 7})])

    shape = {"properties": {"filter[größe]": {"type": "integer"}}, "required": ["filter[größe]"]}
    agent = {"client_tools": True}
    async with chat_with(calls_it, dialect=dialect, agent=agent) as (session, _):
        turn = await session.execute("go", client_tools=[{"name": "3d", "parameters": shape}])
        (pending,) = (await turn.result()).pending
        assert (pending.name, pending.arguments) == ("3d", {"filter[größe]": 7})
        await session.submit(pending.call_id, result=1)
        assert ((await turn.result()).text, await repairs(session)) == ("ok", [])


@dataclasses.dataclass
class Line:
    count: Annotated[int, Meta(ge=1)] = 1


@dataclasses.dataclass
class Order:
    lines: list[Line]
    note: str | None = None


@every_dialect
@pytest.mark.parametrize(
    ("kind", "answer", "is_enforced"),
    [
        (Order, {"lines": [{"count": 2}], "note": None}, True),
        (dict[str, int], {"a": 1}, False),
        (list[int], [1], False),
    ],
)
async def test_typed_output_uses_the_provider_s_own_where_it_can(
    dialect, kind, answer, is_enforced
):
    agent = {"output": kind, "tools": []}
    async with chat_with(json.dumps(answer), dialect=dialect, agent=agent) as (session, provider):
        assert (await finish(session)).output == answer
    (sent,) = provider.requests
    shape = sent.get("response_format", {}).get("json_schema") or sent.get("text", {}).get("format")
    enforced = "output_config" in sent or bool(shape and shape["strict"])
    assert enforced == (is_enforced and dialect != "deepseek")


@every_dialect
async def test_keep_alives_are_not_silence_and_a_large_event_is_read(dialect):
    text = "y" * 2**21
    settings = {"silence_timeout": 1}
    async with chat_with(dialect=dialect, settings=settings, agent={"model_retries": 0}) as (
        session,
        provider,
    ):
        head, *rest = provider.dialect.stream(Say(text), {"messages": [], "input": []})
        ping = event("ping") if dialect == "anthropic" else b": keep-alive\n\n"
        provider.script.append([head, *[0.1, ping] * 13, *rest])
        assert (await finish(session)).text == text


@pytest.mark.parametrize(
    ("dialect", "frame"),
    [
        ("openrouter", data({"error": {"code": 400, "message": "No."}})),
        ("gemini", data([{"error": {"code": 400, "status": "INVALID_ARGUMENT"}}])),
        ("openai-chat", data({"error": {"type": "invalid_request_error", "message": "No."}})),
        ("openai-chat", data({"object": "error", "type": "BadRequestError", "code": 400})),
        ("openai-responses", event("error", error={"code": "insufficient_quota"})),
        ("openai-responses", event("response.failed", response={"error": {"code": "invalid_prompt"}})),
        ("anthropic", event("error", error={"type": "invalid_request_error", "message": "No."})),
    ],
)  # fmt: skip
async def test_a_refusal_inside_a_stream_is_not_asked_again(dialect, frame):
    async with chat_with([SSE, frame], dialect=dialect) as (session, provider):
        assert (await finish(session)).error.cause == "stream"
    assert len(provider.requests) == 1


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
async def test_retry_after_ms_and_a_query_in_the_base_url(dialect, caplog):
    busy = status(429, headers="retry-after-ms: 900\r\nretry-after: 100\r\n")
    async with fake_provider(busy, dialect=dialect) as provider:
        base_url = provider.url + "/v1" * (dialect != "anthropic") + "/?api-version=2026-01"
        model = provider.model(base_url=base_url, headers={"x-team": "blue"})
        async with open_test_runtime([Agent("bot", model)]) as runtime:
            assert (await finish(runtime.session("s"))).text == "ok"
    assert "asking again in 0.9 s" in caplog.text
    assert provider.targets[-1] == f"{provider.dialect.path}?api-version=2026-01"
    assert provider.headers[-1][b"x-team"] == b"blue"


@every_dialect
async def test_metadata_is_stored_and_returned_and_never_sent(dialect):
    async with chat_with(dialect=dialect) as (session, provider):
        await finish(session, [{"text": "hi", "metadata": {"ticket": "T-91"}}])
        await provider.runtime.restart()
        await finish(session)
        assert (await session.messages()).messages[0].metadata == {"ticket": "T-91"}
    assert "T-91" not in json.dumps(provider.requests)


@pytest.mark.parametrize(
    ("code", "words", "cause"),
    [
        (400, "prompt token count of 74490 exceeds the limit of 72000", "context_length"),
        (400, "Range of input length should be [1, 258048]", "context_length"),
        (429, "Request too large for m on tokens per min (TPM): Limit 30000", "context_length"),
        (400, "total message size 10176584 exceeds limit 2097152", "request_size"),
        (413, "<html>", "request_size"),
        (400, "max_tokens must be greater than thinking.budget_tokens. See #context-window-size", "http_error"),
        (400, "Invalid 'input[95].call_id': string too long.", "http_error"),
        (429, "project_spend_limit_exceeded", "rate_limited"),
    ],
)  # fmt: skip
async def test_a_refusal_s_words_give_its_cause_and_it_is_not_sent_again(code, words, cause):
    async with chat_with(dialect="openai-responses", otherwise=status(code, words)) as (
        session,
        provider,
    ):
        assert (await finish(session)).error.cause == cause
    assert len(provider.requests) == 1


async def test_a_server_whose_template_wants_roles_to_alternate():
    def gemma(body):
        roles = [message["role"] for message in body["messages"][1:]]
        if roles != (["user", "assistant"] * 9)[: len(roles)]:
            return Refusal("Conversation roles must alternate user/assistant/...", status=500)
        return body["messages"][-1]["content"]

    history = [{"role": "assistant", "text": "Hello!"}, {"text": "one"}, {"text": "two"}]
    async with chat_with(otherwise=gemma) as (session, provider):
        assert (await finish(session, history)).text == "one\n\ntwo"
        await finish(session)
        assert len(provider.refusals) == 1  # The model remembers.
        assert (await transcript(session))[1:3] == [("user", "one"), ("user", "two")]


def test_an_unknown_protocol_is_refused():
    with pytest.raises(InvalidRequestError, match="'responses' or 'chat'"):
        OpenAIModel("m", api="completions")


@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic"])
async def test_a_key_in_a_header_stays_out_of_errors(dialect):
    settings = {"headers": {"api-key": "SECRET123\n"}}
    async with chat_with(status(401, "Bad SECRET123"), dialect=dialect, settings=settings) as (
        session,
        _,
    ):
        assert "Bad [key]" in (await finish(session)).error.message


async def test_a_server_that_refuses_a_format_without_saying_so():
    def vague(body):
        return Refusal("Invalid request.") if "response_format" in body else '{"lines": []}'

    async with chat_with(otherwise=vague, agent={"output": Order, "tools": []}) as (session, _):
        assert (await finish(session)).output["lines"] == []
