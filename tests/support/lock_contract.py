"""What every lock manager must do. A subclass gives the `locks` fixture.

Servers keep their own time, so these wait for real; `TTL` keeps that short.
"""

import time

import pytest
import trio

from cellkeep import FencingTokenMismatchError, InvalidRequestError
from cellkeep.locks import FencingGuard, LockHeldError

TTL = 0.2


class GrantsLeases:
    async def test_tokens_grow_across_releases(self, locks):
        tokens = []
        for _ in range(3):
            lease = await locks.acquire("r'é {x}", ttl=30, holder="me")
            assert (lease.acquired, lease.holder) == (True, "me")
            assert lease.expires_at == pytest.approx(time.time() + 30, abs=10)
            renewed = await locks.renew(lease, ttl=60)
            assert (renewed.fencing_token, renewed.expires_at > lease.expires_at) == (
                lease.fencing_token,
                True,
            )
            assert await locks.release(lease)
            tokens.append(lease.fencing_token)
        assert tokens == sorted(set(tokens))

    async def test_hold_lets_the_body_s_error_out_and_releases(self, locks):
        with pytest.raises(ZeroDivisionError):
            async with locks.hold("r"):
                raise ZeroDivisionError
        assert (await locks.acquire("r")).acquired

    async def test_bad_arguments_are_refused(self, locks):
        for resource, ttl in [("", 1), ("a\0", 1), ("r", 0), ("r", "1")]:
            with pytest.raises(InvalidRequestError):
                await locks.acquire(resource, ttl=ttl)


class Excludes(GrantsLeases):
    async def test_one_of_many_acquires_and_the_rest_learn_who(self, locks):
        leases = []

        async def contend(number):
            leases.append(await locks.acquire("r", holder=str(number)))

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(contend, number)
        (winner,) = [lease for lease in leases if lease.acquired]
        assert {(lease.holder, lease.expires_at) for lease in leases} == {
            (winner.holder, winner.expires_at)
        }
        loser = next(lease for lease in leases if not lease.acquired)
        assert (loser.fencing_token, await locks.release(loser)) == (None, False)
        assert (await locks.acquire("another")).acquired
        with pytest.raises(LockHeldError):
            async with locks.hold("r"):
                pass

    async def test_a_lease_that_ran_out_is_fenced_off(self, locks):
        guard, old = FencingGuard(), await locks.acquire("r", ttl=TTL)
        guard.check("r", old.fencing_token)
        async with locks.hold("r", wait=20) as new:
            guard.check("r", new.fencing_token)
            with pytest.raises(FencingTokenMismatchError):
                guard.check("r", old.fencing_token)
            with pytest.raises(FencingTokenMismatchError):
                await locks.renew(old)
            assert not await locks.release(old)
            assert not (await locks.acquire("r")).acquired

    async def test_the_heartbeat_outlasts_the_ttl_and_cancels_a_body_that_lost(self, locks):
        async def outlast_then_lose():
            async with locks.hold("r", ttl=1.5) as lease:
                while time.time() < lease.expires_at + TTL:
                    assert not (await locks.acquire("r")).acquired
                    await trio.sleep(TTL)
                assert await locks.release(lease)
                await trio.sleep_forever()

        with pytest.raises(FencingTokenMismatchError, match="has ended"):
            await outlast_then_lose()
