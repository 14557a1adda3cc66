"""An artifact's bytes can go after a fork or a read has found the reference to them."""

import itertools

import pytest
import trio

from cellkeep import Limits, NotFoundError, StorageError
from cellkeep.actors.testing.platform import VirtualPlatform
from cellkeep.testing import open_test_runtime

LIMITS = Limits(idle_seconds=1)


@pytest.fixture
def data(tmp_path):
    return tmp_path


def files_in(data):
    return [*data.glob("sessions/*/*.artifacts/*"), *data.glob(".cellkeep-staging/*")]


async def contents(session):
    listed = (await session.list_artifacts()).artifacts
    return tuple([(await session.read_artifact(each.id)).data for each in listed])


async def outcomes_of(use, disturb, data):
    """Stall each of the first visits to the disk in turn, and disturb the session meanwhile."""

    async def stalling(platform, function, *arguments):
        if next(countdown) == 0:
            await trio.sleep(10)
        return await usual(platform, function, *arguments)

    async def disturb_soon(session, artifact):
        await trio.sleep(1)
        await disturb(session, artifact)

    usual, outcomes = VirtualPlatform.in_storage_thread, set()
    async with open_test_runtime(path=data, limits=LIMITS) as runtime:
        for visit in range(5):
            session, countdown = runtime.session(f"s{visit}"), itertools.count(-visit)
            await session.add_artifact(b"kept")
            artifact = await session.add_artifact(b"going")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(VirtualPlatform, "in_storage_thread", stalling)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(disturb_soon, session, artifact)
                    try:
                        outcomes.add(await use(runtime, session, artifact))
                    except NotFoundError:
                        outcomes.add("not found")
    assert not list(data.glob(".cellkeep-staging/*"))
    return outcomes


async def fork(runtime, session, artifact):
    await session.fork(to := f"fork of {session.id}")
    return await contents(runtime.session(to))


async def read(runtime, session, artifact):
    return (await session.read_artifact(artifact.id)).data


async def remove(session, artifact):
    await session.remove_artifact(artifact.id)


async def delete(session, artifact):
    await session.delete()


@pytest.mark.parametrize(
    ("use", "disturb", "expected"),
    [
        (fork, remove, {(b"kept", b"going"), (b"kept",)}),
        (fork, delete, {(b"kept", b"going"), "not found"}),
        (read, remove, {b"going", "not found"}),
        (read, delete, {b"going", "not found"}),
    ],
)
async def test_a_race_with_a_removal_ends_as_if_one_had_come_first(
    autojump_clock, data, use, disturb, expected
):
    assert await outcomes_of(use, disturb, data) == expected


async def test_a_fork_names_bytes_that_are_really_lost_and_leaves_nothing_behind(
    autojump_clock, data
):
    async with open_test_runtime(path=data) as runtime:
        session = runtime.session("s")
        await session.add_artifact(b"kept")
        lost = await session.add_artifact(b"lost")
        next(each for each in files_in(data) if each.name == lost.hash).unlink()
        with pytest.raises(StorageError, match=lost.id) as raised:
            await session.fork("t")
        assert (raised.value.cause, raised.value.retryable) == ("damaged", False)
        assert len(files_in(data)) == 1
        assert [each.id for each in (await runtime.sessions()).sessions] == ["s"]
        await session.add_artifact(b"lost")
        await session.fork("t")
        assert await contents(runtime.session("t")) == (b"kept", b"lost")


async def test_a_cancelled_fork_is_whole_or_absent(autojump_clock, data, caplog):
    async with open_test_runtime(path=data) as runtime:
        session, outcomes = runtime.session("s"), set()
        await session.add_artifact(b"kept")
        for rounds in range(40):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(session.fork, to := f"fork {rounds}")
                for _ in range(rounds):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            outcomes.add(await contents(runtime.session(to)))
    assert outcomes == {(), (b"kept",)}
    assert not list(data.glob(".cellkeep-staging/*"))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
