import pytest
import trio

from cellkeep import connect
from cellkeep.locks import InMemoryLockManager, NoOpLockManager, SessionLockManager
from cellkeep.testing import open_test_runtime
from tests.support.helpers import served
from tests.support.lock_contract import Excludes, GrantsLeases


class TestNoOp(GrantsLeases):
    @pytest.fixture
    def locks(self):
        return NoOpLockManager()


class TestInMemory(Excludes):
    @pytest.fixture
    def locks(self):
        return InMemoryLockManager()


@pytest.fixture
async def locks(tmp_path):
    async with served(tmp_path, []) as (_, server), connect(server.url) as client:
        yield SessionLockManager(client.session("locks"))


class TestSessionThroughTheClient(Excludes):
    pass


async def test_a_session_s_lease_survives_a_crash_and_its_tokens_a_delete(autojump_clock):
    async with open_test_runtime([]) as runtime:
        locks = SessionLockManager(runtime.session("locks"))
        first = await locks.acquire("r", holder="me")
        await runtime.crash()
        assert (await locks.acquire("r")).holder == "me"
        await runtime.session("locks").delete()
        await trio.sleep(1)
        assert (await locks.acquire("r")).fencing_token > first.fencing_token
