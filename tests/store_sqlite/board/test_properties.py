"""Shared state under contention, with crashes at commits that hypothesis picks."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from cellkeep import CellkeepError, FencingTokenMismatchError, TransportError, testing
from cellkeep.actors.background import open_background
from tests.support.helpers import stored_events

crashes = st.lists(st.tuples(st.integers(1, 6), st.sampled_from(["before", "after"])), max_size=4)
pauses = st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=4), min_size=2, max_size=4)


@contextlib.asynccontextmanager
async def crashing(plan, path=None):
    async def follow_plan():
        for count, crash in enumerate(plan):
            runtime.crash_at(*crash)
            while runtime.crashes == count:
                await trio.sleep(0.5)

    async with testing.open_test_runtime([], path=path) as runtime, open_background() as nursery:
        await runtime.session("board").add_work("0", max_attempts=1000)
        nursery.start_soon(follow_plan)
        yield runtime


async def side_by_side(function, each):
    async with trio.open_nursery() as nursery:
        for number, argument in enumerate(each):
            nursery.start_soon(function, str(number), argument)


@settings(max_examples=30)
@given(crashes, pauses)
def test_no_item_has_two_holders_and_tokens_never_fall(plan, workers):
    async def main():
        async with crashing(plan) as runtime:
            board, leases, completed = runtime.session("board"), [], []
            for item_id in "12":
                await board.add_work(item_id, max_attempts=1000)

            async def work(name, pauses):
                while (await board.work()).counts["done"] < 3:
                    pause = pauses.pop() if pauses else 1
                    with contextlib.suppress(TransportError, FencingTokenMismatchError):
                        claim = (await board.claim(name, 10)).claim
                        leases.extend([claim] * bool(claim))
                        await trio.sleep(pause or 0.1)
                        if claim:
                            await board.complete_claim(claim.item_id, claim.fencing_token)
                            completed.append(claim)

            await side_by_side(work, [list(each) for each in workers])
            tokens = [
                e.item.fencing_token
                for e in await stored_events(board)
                if e.item.status == "claimed"
            ]
        assert tokens == sorted(set(tokens))
        assert sorted(claim.item_id for claim in completed) == ["0", "1", "2"]
        for item_id in "012":
            held = [lease for lease in leases if lease.item_id == item_id]
            assert held[-1] in completed
            for earlier, later in itertools.pairwise(held):
                assert later.expires_at - 10 >= earlier.expires_at - 1e-6

    testing.run(main)


@settings(max_examples=30)
@given(
    crashes, pauses, st.sampled_from(["rederive", lambda base, mine, theirs: [*theirs, mine[-1]]])
)
def test_no_update_is_lost(plan, writers, path):
    async def main():
        async with crashing(plan) as runtime:
            board, acknowledged = runtime.session("board"), []

            async def write(name, pauses):
                for count, pause in enumerate(pauses):

                    async def derive(value, mark=f"{name}.{count}", pause=pause):
                        await trio.sleep(pause)
                        return [*(value or []), mark]

                    with contextlib.suppress(TransportError):
                        await board.update_document("k", derive, on_conflict=path, attempts=99)
                        acknowledged.append(f"{name}.{count}")

            await side_by_side(write, writers)
            document = await board.read_document("k")
        value = document.value or []
        assert set(acknowledged) <= set(value)
        assert len(value) == len(set(value)) == document.version

    testing.run(main)


actions = st.tuples(
    st.sampled_from(["add", "add", "remove", "fork", "delete"]),
    st.sampled_from("ab"),
    st.integers(0, 2),
)


@settings(max_examples=30)
@given(crashes, st.lists(st.lists(actions, max_size=6), min_size=2, max_size=3))
def test_no_reference_dangles_and_no_orphan_stays(plan, scripts):
    async def main(folder):
        async with crashing(plan, folder) as runtime:

            async def act(name, script):
                for verb, id, number in script:
                    session = runtime.session(id)
                    # Refusals are part of the contention; only what is left afterwards matters.
                    with contextlib.suppress(CellkeepError):
                        if verb in ("add", "remove"):
                            artifact = await session.add_artifact(b"%d" % number)
                        if verb == "remove":
                            await session.remove_artifact(artifact.id)
                        elif verb != "add":
                            await (
                                session.fork(f"fork{number}")
                                if verb == "fork"
                                else session.delete()
                            )
                    await trio.sleep(number)

            await side_by_side(act, scripts)
            await trio.sleep(100)
            assert not list(folder.glob(".cellkeep-staging/*"))
            files, references = len(list(folder.glob("sessions/*/*.artifacts/*"))), 0
            for id in ("a", "b", "fork0", "fork1", "fork2"):
                for artifact in (await runtime.session(id).list_artifacts()).artifacts:
                    assert (await runtime.session(id).read_artifact(artifact.id)).size == 1
                    references += 1
            assert files == references

    with tempfile.TemporaryDirectory() as folder:
        testing.run(main, Path(folder))
