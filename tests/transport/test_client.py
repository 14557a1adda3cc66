import contextlib
import threading
from urllib.parse import urlsplit

import pytest
import trio

from cellkeep import (
    OverloadedError,
    RunStartAbandonedError,
    RunStartConflictError,
    RunStartOutcomeUnknownError,
    RunStartRejectedError,
    StaleStateError,
    TooLargeError,
    TransportError,
    connect,
    tool,
)
from cellkeep.testing import call
from tests.support.helpers import (
    eventually,
    finish,
    hangs_on,
    preview_of,
    scripted,
    stored_events,
    transcript,
    until,
)
from tests.support.relay import relay_to

AGENTS = [scripted(hangs_on("wait", "half ", otherwise="hi there"), each_turn=True)]


@contextlib.asynccontextmanager
async def through_relay(served, path, agents=AGENTS, timeout=120, **options):
    async with (
        served(path, agents, **options) as (runtime, server),
        relay_to(server.port) as relay,
        connect(relay.url + urlsplit(server.url).path, timeout=timeout) as client,
    ):
        await client.session("s").snapshot()
        yield runtime.session("s"), client.session("s"), relay


async def test_remote_handles_give_what_local_ones_do(served, tmp_path):
    gated = tool(name="gated", approval=True)(lambda: "ran")
    child = scripted(call("gated"), "found", name="kid", tools=[gated])
    agent = scripted(call("kid", input="x"), "all done", tools=[child.as_tool()])
    async with through_relay(served, tmp_path, [agent]) as (local, remote, _):
        turn = await remote.execute("go")
        seen = [event async for event in turn.events()]
        assert "call_pending" in [e.event.type for e in seen if e.type == "child_event"]
        await remote.submit((await turn.result()).pending[0].call_id, approved=True)
        assert await turn.result() == await (await local.turn(turn.id)).result()
        await remote.set_alarm("a", "ring", cron="0 0 1 1 *")
        assert await remote.snapshot() == await local.snapshot()
        assert await stored_events(remote) == await stored_events(local)
        assert await remote.checkpoints() == await local.checkpoints()
        with pytest.raises(StaleStateError) as stale:
            await remote.save_state({}, 0)
        assert stale.value.current_version == (await local.snapshot()).version
        with pytest.raises(TooLargeError):
            await remote.execute("x" * 10_000_000)
        assert (await remote.fork("t")).message_count == 4
        events = remote.events((await remote.snapshot()).cursor)
        assert (await remote.delete()).deleted
        assert (await anext(events)).type == "reset"


async def test_p1_fifty_clients_race_and_one_wins(served, tmp_path):
    winners, losers = [], []

    async def race(url, number):
        async with connect(url) as client:
            try:
                winners.append(await client.session("s").execute("wait", run_id=f"r{number}"))
            except RunStartConflictError as error:
                losers.append(error.current_run_id)

    async with served(tmp_path, AGENTS) as (runtime, server):
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(race, server.url, number)
        assert losers == [winners[0].id] * 49
        assert await transcript(runtime.session("s")) == [("user", "wait")]


async def test_p3_one_run_id_from_two_tabs_is_one_run(served, tmp_path):
    async with served(tmp_path, AGENTS) as (runtime, server):
        replayed = []
        for _ in range(2):
            async with connect(server.url) as tab:
                turn = await tab.session("s").execute("go", run_id="r")
                replayed.append((turn.replayed, (await turn.result()).text))
        assert replayed == [(False, "hi there"), (True, "hi there")]
        assert len(await transcript(runtime.session("s"))) == 2


async def test_p3_an_entry_whose_answer_was_lost_is_sent_again_and_followed(
    served, tmp_path, nursery
):
    proceed = threading.Event()  # A mount runs its agents on a loop of its own.
    agent = scripted([lambda *_: eventually(proceed.is_set), "hi there"])
    async with through_relay(served, tmp_path, [agent]) as (local, remote, relay):

        async def cut_once_accepted():
            await until(local.events(), "message")
            relay.cut()

        relay.drops_answers = True
        nursery.start_soon(cut_once_accepted)
        turn = await remote.execute("go")
        proceed.set()
        seen = [event async for event in turn.events()]
        assert turn.replayed
        assert [event for event in seen if event.seq] == await stored_events(local)
        assert len(await transcript(local)) == 2


async def test_a_run_outlives_its_socket_and_can_then_be_stopped(served, tmp_path):
    async with through_relay(served, tmp_path) as (_, remote, relay):
        turn = await remote.execute("wait")
        events = turn.events()
        seen = await until(events, "text_delta")
        relay.cut()
        seen += await until(events, "partial")
        assert preview_of(seen) == "half "
        assert (await remote.interrupt(turn.id)).run.status == "interrupted"
        assert [event.type async for event in events] == ["message", "run_finished"]


async def test_p6_a_subscriber_gets_what_happened_while_it_was_away(served, tmp_path):
    async with through_relay(served, tmp_path) as (local, remote, relay):
        events, seen = remote.events(), []
        for _ in range(3):
            await finish(local)
            seen += await until(events, "run_finished")
            relay.drops_answers = True
            await finish(local)
            relay.cut()
            seen += await until(events, "run_finished")
        assert [event for event in seen if event.seq] == await stored_events(local)


def stalling(*operations):
    async def authorize(request):
        if request.operation in operations:
            await trio.sleep_forever()
        return True

    return authorize


@pytest.mark.own_server
async def test_the_fail_safe_abandons_an_entry_that_never_started(served, tmp_path):
    async with through_relay(served, tmp_path, timeout=1, authorize=stalling("execute")) as (
        local,
        remote,
        _,
    ):
        with pytest.raises(RunStartAbandonedError) as abandoned:
            await remote.execute("go", run_id="r")
        assert abandoned.value.retryable
        with pytest.raises(RunStartRejectedError, match="abandoned"):
            await local.execute("go", run_id="r")


@pytest.mark.own_server
async def test_the_fail_safe_returns_a_run_that_did_start(served, tmp_path):
    async with through_relay(served, tmp_path, timeout=1, authorize=stalling("execute")) as (
        local,
        remote,
        _,
    ):
        await local.execute("go", run_id="r")
        assert (await (await remote.execute("go", run_id="r")).result()).text == "hi there"


async def test_the_fail_safe_admits_when_it_cannot_tell(served, tmp_path):
    async with through_relay(served, tmp_path, timeout=1) as (_, remote, relay):
        relay.drops_requests = True
        with pytest.raises(RunStartOutcomeUnknownError) as unknown:
            await remote.execute("go")
        assert not unknown.value.retryable


async def test_a_write_that_is_not_safe_to_repeat_is_not_repeated(served, tmp_path, nursery):
    async with through_relay(served, tmp_path) as (local, remote, relay):

        async def cut_once_saved():
            await until(local.events(), "state_changed")
            relay.cut()

        relay.drops_answers = True
        nursery.start_soon(cut_once_saved)
        with pytest.raises(TransportError, match="may or may not"):
            await remote.save_state(1, 0)


async def test_a_server_that_was_never_reached_is_reported_at_once(served, tmp_path):
    async with served(tmp_path, AGENTS) as (_, server):
        pass
    async with connect(server.url) as client:
        with pytest.raises(TransportError, match="Is the server running"):
            await client.session("s").execute("go")
        with pytest.raises(TransportError, match="Is the server running"):
            await client.pending()


async def test_a_list_is_asked_for_again_when_its_connection_breaks(served, tmp_path, nursery):
    async with (
        served(tmp_path, []) as (runtime, server),
        relay_to(server.port) as relay,
        connect(relay.url + urlsplit(server.url).path) as client,
    ):

        async def cut_once_asked():
            await relay.has_dropped.wait()
            relay.cut()

        await runtime.session("s").save_state(1, 0)
        await client.sessions()
        relay.drops_requests = True
        nursery.start_soon(cut_once_asked)
        assert [info.id for info in (await client.sessions()).sessions] == ["s"]


@pytest.mark.own_server
async def test_p3_an_overloaded_resend_is_not_reported_as_nothing_done(served, tmp_path, nursery):
    attempts = []

    def authorize(request):
        attempts.extend([request] * (request.operation == "execute"))
        if request.operation == "execute" and len(attempts) == 2:
            raise OverloadedError("Busy.")
        return True

    async with through_relay(served, tmp_path, authorize=authorize) as (local, remote, relay):

        async def cut_once_accepted():
            await until(local.events(), "message")
            relay.cut()

        relay.drops_answers = True
        nursery.start_soon(cut_once_accepted)
        assert (await remote.execute("go")).replayed
        assert len(attempts) == 3
