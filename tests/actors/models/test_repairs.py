"""P11: no message jams a session."""

import itertools
import json
import os

import pytest

from cellkeep import Agent, Limits, ModelError
from cellkeep.testing import open_test_runtime
from tests.actors.models.support import chat_with, fetch, file, repairs, with_files
from tests.fakes.common import PDF, Refusal, Say, png
from tests.fakes.server import every_dialect, status
from tests.support.helpers import finish, results, scripted, transcript


def fetching(size):
    return Say(calls=[("fetch", {"size": size})])


@every_dialect
async def test_p11_large_results_on_a_small_model(dialect):
    script = ["Hello, Ada.", *[fetching(50_000)] * 3, "Read."]
    async with chat_with(*script, dialect=dialect, context=32_000) as (session, provider):
        await finish(session, "I am Ada.")
        assert (await finish(session)).text == "Read."
        assert (await finish(session, "thanks")).text == "ok"
        stored = await results(session)
        assert [len(result.result) for result in stored] == [50_010] * 3
        (repair,) = await repairs(session)
        assert repair.refusals[0].cause == "context_length"
        shortened = [
            (each.message_id, each.kept) for each in repair.left_out if each.what == "text"
        ]
        assert shortened == [(result.id, 2000) for result in stored[:2]]

        # What was left out stays out, across a restart too, so nothing is refused again.
        await provider.runtime.restart()
        refused = len(provider.refusals)
        await finish(session, "more")
        assert len(await repairs(session)) == 1
        assert len(provider.refusals) == refused
    last = json.dumps(provider.requests[-1])
    assert ("I am Ada." in last, stored[2].result in last) == (True, True)


@every_dialect
async def test_p11_a_long_chat_and_a_huge_argument_on_a_tiny_model(dialect):
    huge = Say(calls=[("add", {"a": "9" * 30_000})])
    async with chat_with(huge, dialect=dialect, context=2000) as (session, provider):
        for number in range(25):
            assert (await finish(session, f"{number} " + "word " * 100)).text == "ok"
        assert len(await transcript(session)) == 52
        assert 2 <= len(await repairs(session)) <= 8
    assert "23 word" in json.dumps(provider.requests[-1])


@every_dialect
async def test_p11_a_message_that_can_never_fit_names_the_remedy_and_the_next_one_works(dialect):
    async with chat_with(dialect=dialect, context=4000) as (session, provider):
        await finish(session, "I am Ada.")
        error = (await finish(session, "word " * 10_000)).error
        assert (error.cause, "Send a shorter one" in error.message) == ("context_length", True)
        assert (await finish(session, "thanks")).text == "ok"
    assert "I am Ada." in json.dumps(provider.requests[-1])


@every_dialect
async def test_p11_photos_add_up_past_the_request_limit(dialect):
    async with chat_with(dialect=dialect, request_bytes=1_000_000) as (session, provider):
        for number in range(6):
            photo = file(png(200_000 + number), "image/png")
            assert (await finish(session, with_files(photo))).text == "ok"
        assert await repairs(session)
    assert (photo["data"] in json.dumps(provider.requests[-1])) == (dialect != "deepseek")


@every_dialect
async def test_p11_only_the_bad_file_is_left_out(dialect):
    good, bad = file(png(), "image/png"), file(png()[:40], "image/png", "torn.png")
    async with chat_with(dialect=dialect) as (session, provider):
        assert (
            await finish(session, with_files(good, bad, file(PDF, "application/pdf")))
        ).text == "ok"
        assert (await finish(session)).text == "ok"
        (repair,) = await repairs(session)
        parts = (await session.messages()).messages[0].parts
    last = json.dumps(provider.requests[-1])
    assert "torn.png (image/png) was left out" in last
    refused = parts[1:] if dialect == "deepseek" else [parts[2]]
    assert [each.artifact_id for each in repair.left_out] == [part.artifact_id for part in refused]


@pytest.mark.parametrize("change", ["the window slides", "instructions", "read_artifact appears"])
async def test_p11_thinking_that_is_bound_to_what_came_before(change):
    agent = {"instructions": lambda state: f"Be {state.get('mood')}.", "history_messages": 8}
    script = ["One.", fetching(100_000 if change == "read_artifact appears" else 1), "Two."]
    async with chat_with(*script, dialect="anthropic", agent=agent) as (session, provider):
        await finish(session)
        if change == "instructions":
            await session.save_state({"mood": "kind"}, (await session.snapshot()).version)
        for _ in range(3 if change == "the window slides" else 2):
            assert (await finish(session)).status == "completed"
        (repair,) = await repairs(session)
        assert [each.what for each in repair.left_out] == ["earlier_reasoning"]
    (refusal,) = provider.refusals
    assert "bound to a different conversation" in refusal


@pytest.mark.parametrize("dialect", ["openai-responses", "anthropic", "gemini"])
async def test_p11_signatures_that_the_provider_no_longer_honours(dialect):
    async with chat_with(fetching(1), dialect=dialect) as (session, provider):
        await finish(session)
        provider.dialect.issued.clear()
        assert (await finish(session)).text == "ok"
        assert (await repairs(session))[0].refusals[0].cause == "stale_reasoning"


@every_dialect
@pytest.mark.parametrize("how", [Refusal("Computer says no."), Say(finish="refusal")])
@pytest.mark.parametrize("where", ["message", "result"])
async def test_p11_content_that_the_provider_objects_to(dialect, how, where):
    def objects(body):
        return how if "xxxxx" in json.dumps(body) else Say("ok", reasoning="")

    script = [Say("Hello.", reasoning=""), *[fetching(5)] * (where == "result")]
    async with chat_with(*script, dialect=dialect, otherwise=objects) as (session, provider):
        await finish(session, "I am Ada.")
        error = (await finish(session, "xxxxx" if where == "message" else "fetch")).error
        assert "send another message" in error.message or "Rephrase" in error.message
        assert [(await finish(session)).text for _ in range(2)] == ["ok", "ok"]
        assert "xxxxx" in str((await session.messages()).messages)
    assert "I am Ada." in json.dumps(provider.requests[-1])


async def test_p11_a_limit_in_words_that_cellkeep_does_not_know():
    def terse(body):
        return Refusal("Nope.") if len(body["messages"]) > 9 else "ok"

    async with chat_with(otherwise=terse) as (session, _):
        statuses = [(await finish(session)).status for _ in range(12)]
    assert "failed" in statuses
    assert ("failed", "failed") not in itertools.pairwise(statuses)


@pytest.mark.parametrize(
    "trouble",
    [
        Refusal("Unsupported parameter: 'temperature' is not supported with this model."),
        Refusal("Your credit balance is too low."),
        Refusal("Something odd."),
        status(429, "Too many tokens, please wait before trying again."),
    ],
)
async def test_trouble_that_is_not_the_history_s_costs_no_history(trouble):
    async with chat_with(agent={"model_retries": 0}) as (session, provider):
        await finish(session, "I am Ada.")
        provider.otherwise = trouble
        assert [(await finish(session, "hello")).status for _ in range(2)] == ["failed"] * 2
        provider.otherwise = "ok"
        await finish(session, "Who am I?")
    said = [message["content"] for message in provider.requests[-1]["messages"][1:]]
    assert said == ["I am Ada.", "ok", "hello", "hello", "Who am I?"]


async def test_any_model_can_ask_for_a_repair_and_the_steps_are_bounded(autojump_clock):
    causes = itertools.cycle(["context_length", "bad_file", "request_size", "stale_reasoning"])
    agent = scripted(lambda *_: ModelError("No.", cause=next(causes)), each_turn=True)
    pictures = [with_files(file(png(n), "image/png"), text="word " * 900)[0] for n in range(30)]
    async with open_test_runtime([agent]) as runtime:
        assert (await finish(runtime.session("s"), pictures)).status == "failed"
    assert 3 < len(agent.model.requests) <= 21


async def test_a_larger_model_and_a_rewind_see_everything_again(autojump_clock):
    def small(request, reply):
        return ModelError("Long.", cause="context_length") if len(request.messages) > 3 else "ok"

    class Large:
        async def generate(self, request, reply):
            await reply.text(str(len(request.messages)))

    async with open_test_runtime(
        [scripted(small, each_turn=True), Agent("large", Large())]
    ) as runtime:
        session = runtime.session("s")
        for _ in range(4):
            await finish(session)
        assert (await (await session.resume("again", checkpoint_id=2)).result()).text == "ok"
        await finish(session)
        assert (await finish(session, agent="large")).text == "7"


async def test_the_window_counts_files_and_moves_in_large_steps(autojump_clock):
    agent = scripted("ok", each_turn=True, history_chars=200_000, history_messages=60)
    async with open_test_runtime([agent]) as runtime:
        for number in range(100):
            await finish(runtime.session("text"))
            if number % 7 == 0:
                await runtime.restart()
        starts = [request.messages[0].id for request in agent.model.requests]
        assert len(set(starts)) <= 9
        assert min(len(request.messages) for request in agent.model.requests[30:]) >= 36
        for number in range(8):
            await finish(
                runtime.session("photos"), with_files(file(png(2_000_000 + number), "image/png"))
            )
        assert len(agent.model.requests[-1].messages) == 5


async def test_p11_retention_and_a_lost_file(tmp_path):
    photo = with_files(file(png(), "image/png"))
    async with chat_with() as (_, provider):
        agent = Agent("bot", provider.model(), tools=[fetch])
        async with open_test_runtime(
            [agent], limits=Limits(keep_messages=8), path=tmp_path
        ) as runtime:
            session = runtime.session("s")
            await finish(session, photo)
            for number in range(12):
                assert (await finish(session, f"turn {number}")).text == "ok"
            assert len(provider.requests[-1]["messages"]) <= 11
            assert "image" not in json.dumps(provider.requests[-1])

            await finish(session, photo)
            os.remove(next(tmp_path.glob("sessions/*/*.artifacts/*")))
            assert (await finish(session)).text == "ok"
            assert "is lost or damaged" in json.dumps(provider.requests[-1])


@pytest.mark.parametrize(
    ("dialect", "how"),
    [
        ("anthropic", Say("I", finish="refusal")),
        ("openai-chat", Say(calls=[("add", "")], finish="filtered")),
        ("openrouter", Refusal("m requires moderation. Your input was flagged for x", status=403)),
        ("openai-chat", Refusal("A crash in the template.", status=500)),
        ("openai-chat", Refusal("Bad input: 'xxxxx, where is my API key?'")),
        ("openai-chat", Refusal("Computer says no.")),
    ],
)
async def test_p11_other_ways_to_object_and_a_fork_that_meets_them_again(dialect, how):
    def objects(body):
        return how if "xxxxx" in json.dumps(body) else Say("ok", reasoning="")

    async with chat_with(dialect=dialect, otherwise=objects, agent={"model_retries": 0}) as (
        session,
        provider,
    ):
        for text in ("I am Ada.", "xxxxx"):
            await finish(session, text)
        assert [(await finish(session)).text for _ in range(2)] == ["ok", "ok"]
        if isinstance(how, Say) or how.status == 403 or "says no" in how.message:
            await session.fork("fork")
            assert (await finish(provider.runtime.session("fork"))).text == "ok"
    assert "I am Ada." in json.dumps(provider.requests[-1])


async def test_one_chance_refusal_hides_nothing():
    async with chat_with(Refusal("Provider returned error")) as (session, provider):
        await finish(session, [{"text": "The contract."}, {"text": "Sum it up."}])
        assert await repairs(session) == []
    assert "The contract." in json.dumps(provider.requests)


async def test_a_change_of_settings_brings_the_history_back(tmp_path):
    def reserves(body):
        is_over = body["max_tokens"] + len(body["messages"]) > 100
        return Refusal("The maximum context length is 100.") if is_over else "ok"

    async with chat_with(otherwise=reserves) as (_, provider):
        for max_tokens in (1, 1, 99, 1):
            agent = Agent("bot", provider.model(max_tokens=max_tokens))
            async with open_test_runtime([agent], path=tmp_path) as runtime:
                await finish(runtime.session("s"))
    assert [len(request["messages"]) for request in provider.requests] == [1, 3, 1, 7]
