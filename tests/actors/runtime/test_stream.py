import pytest
import trio

from cellkeep import Agent, InvalidRequestError, Limits, ModelError
from cellkeep.testing import open_test_runtime
from tests.support.helpers import (
    finish,
    preview_of,
    scripted,
    stored_events,
    transcript,
    until,
)

TEXT = "one two three four five six seven eight"


async def test_a_turn_streams_from_its_start_even_with_an_instant_model(autojump_clock):
    async with open_test_runtime([scripted("a b")]) as runtime:
        turn = await runtime.session("s").execute("go")
        await trio.sleep(1)
        assert [event.type async for event in turn.events()] == [
            "run_started",
            "message",
            "text_delta",
            "message",
            "run_finished",
        ]
        assert [event.seq async for event in turn.events()] == [1, 2, 3, 4]


async def test_two_subscribers_in_mid_reply_each_see_the_text_once(autojump_clock):
    async with open_test_runtime([scripted(TEXT, delay=1)]) as runtime:
        session = runtime.session("s")
        await session.execute("go")
        await trio.sleep(2.5)
        cursor = (await session.snapshot()).cursor
        views = [session.events(cursor), session.events(cursor)]
        firsts = [await anext(view) for view in views]
        for first, view in zip(firsts, views, strict=True):
            assert (first.type, first.text) == ("partial", "one two three ")
            assert preview_of([first, *(await until(view, "message"))[:-1]]) == TEXT


async def test_p6_every_cursor_gives_exactly_what_follows_it(autojump_clock):
    async with open_test_runtime([scripted(TEXT, each_turn=True, delay=0.1)]) as runtime:
        session, seen, cursor = runtime.session("s"), [], None
        for _ in range(5):
            await session.execute("go", on_busy="enqueue")
        while sum(event.type == "run_finished" for event in seen) < 5:
            events = session.events(cursor)
            seen.append(await anext(e async for e in events if e.seq))
            cursor = events.cursor
            await events.aclose()
            await trio.sleep(0.15)
        assert seen == await stored_events(session)
        assert [event.seq for event in seen] == list(range(1, len(seen) + 1))


@pytest.mark.parametrize("cursor", ["other:1", "99"])
async def test_a_cursor_that_cannot_be_honoured_gets_a_reset(autojump_clock, cursor):
    async with open_test_runtime([scripted("hi", each_turn=True)]) as runtime:
        session = runtime.session("s")
        await finish(session)
        events = session.events(cursor)
        assert (await anext(events)).snapshot == await session.snapshot()
        await finish(session)
        assert (await anext(events)).seq == 5
        with pytest.raises(InvalidRequestError, match="cursor"):
            session.events("a:b")


async def test_deleting_resets_subscribers_and_changes_the_epoch(autojump_clock):
    async with open_test_runtime([scripted("hi")]) as runtime:
        session = runtime.session("s")
        await finish(session)
        epoch, events = (await session.snapshot()).epoch, session.events()
        await until(events, "run_finished")
        await session.delete()
        assert (await anext(events)).snapshot.epoch is None
        await finish(session)
        assert (await anext(events)).seq == 1
        assert not events.cursor.startswith(epoch)


async def test_a_model_that_fails_after_five_tokens_leaves_one_reply(autojump_clock):
    class Flaky:
        attempts = 0

        async def generate(self, request, reply):
            self.attempts += 1
            for word in "abcde":
                await reply.text(word * self.attempts)
            if self.attempts == 1:
                raise ModelError("dropped", retryable=True, retry_after=7)

    async with open_test_runtime([Agent("bot", Flaky())]) as runtime:
        session, began = runtime.session("s"), runtime.now()
        live = [event async for event in (await session.execute("go")).events()]
        assert [event.text for event in live if event.type == "partial"] == [""]
        assert preview_of(live[:-2]) == "aabbccddee"
        assert (await transcript(session))[1:] == [("assistant", "aabbccddee")]
        assert [event for event in live if event.seq] == await stored_events(session)
        assert runtime.now() - began == pytest.approx(7)


async def test_p10_a_reader_that_stops_falls_back_to_the_file(autojump_clock, tmp_path):
    agent = scripted("word " * 600, each_turn=True, delay=0.01)
    async with open_test_runtime([agent], path=tmp_path) as runtime:
        session = runtime.session("s")
        await finish(session)
        stalled = session.events()
        seen = await until(stalled, "run_finished")
        with trio.move_on_after(1):
            await anext(stalled)
        for _ in range(5):
            await finish(session)
        for _ in range(5):
            seen += await until(stalled, "run_finished")
        # Had it been buffered, its 3,000 deltas would be here.
        assert seen == await stored_events(session)


async def test_a_session_sleeps_with_a_subscriber_attached_and_wakes_for_it(autojump_clock):
    limits = Limits(idle_seconds=5)
    async with open_test_runtime([scripted("hi", each_turn=True)], limits=limits) as runtime:
        session = runtime.session("s")
        await finish(session)
        events = session.events()
        await until(events, "run_finished")
        await trio.sleep(6)
        (info,) = (await runtime.sessions()).sessions
        assert (info.awake, info.subscribers, info.status) == (False, 1, "completed")
        await finish(session)
        assert (await anext(events)).seq == 5
