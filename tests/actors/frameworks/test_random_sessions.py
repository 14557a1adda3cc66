"""Seeded sessions that mix every kind of agent with crashes, stops, rewinds, forks and retention.

The frameworks run on asyncio and in threads, so a seed fixes what is done, but not its timing.
"""

import contextlib
import itertools
import os
import random

import pytest
import trio

from cellkeep import Agent, CellkeepError, Limits
from cellkeep.testing import open_test_runtime
from tests.actors.frameworks import kinds
from tests.actors.frameworks.conftest import brain
from tests.fakes.common import Say
from tests.support.helpers import finish

SEEDS = int(os.environ.get("CELLKEEP_TEST_SEEDS", 6))


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_no_effect_is_doubled_and_no_session_jams(provider, seed):
    dice, numbers, effects = random.Random(seed), itertools.count(), []

    def look(what: str) -> str:
        """Look."""
        effects.append(what)
        return what

    def pay(what: str) -> str:
        """Pay."""
        return look(what)

    def with_unique_arguments(request):
        said = brain(request)
        calls = [(name, {"what": str(next(numbers))}) for name, _ in getattr(said, "calls", ())]
        return Say("Calling.", calls) if calls else said

    provider.otherwise = with_unique_arguments
    agents = [kind(provider.base, [look, pay], ["pay"], name=kind.__name__) for kind in kinds.ALL]
    agents.append(Agent("own", provider.model(), tools=[look, pay]))
    names = [agent.name for agent in dice.sample(agents, dice.choice([1, 1, 2, 5]))]
    limits = Limits(keep_messages=dice.choice([None, 6]), recoveries=50)

    async def act(session):
        snapshot, checkpoints = await session.snapshot(), (await session.checkpoints()).checkpoints
        choice = dice.choice(["send"] * 4 + ["stop", "rewind", "fork", "go on"])
        if snapshot.pending and dice.random() < 0.7:
            for asked in snapshot.pending:
                await session.submit(asked.call_id, approved=dice.random() < 0.7)
        elif choice == "stop":
            await session.interrupt()
        elif choice == "go on":
            await session.resume()
        elif choice == "rewind" and checkpoints:
            await session.resume(checkpoint_id=dice.choice(checkpoints).id)
        elif choice == "fork" and checkpoints:
            forked = await session.fork(
                f"s{len(sessions)}", checkpoint_id=dice.choice(checkpoints).id
            )
            sessions.append(runtime.session(forked.id))
        else:
            said = dice.choice(["hi", "call look", "call pay", "call look pay look"])
            on_busy = dice.choice(["enqueue", "interrupt", "supersede", "steer"])
            await session.execute(said, agent=dice.choice(names), on_busy=on_busy)

    async with open_test_runtime(agents, limits=limits) as runtime:
        sessions = [runtime.session("s0")]
        for _ in range(30):
            if dice.random() < 0.3:
                runtime.crash_at(dice.randint(1, 6), dice.choice(["before", "after"]))
            with contextlib.suppress(CellkeepError):
                await act(dice.choice(sessions))
            await trio.sleep(dice.choice([0, 0.01, 0.03, 0.1]))
        runtime.crash_at(10**9)
        for session, name in itertools.product(sessions, names):
            await session.interrupt()
            last = await finish(session, "last", agent=name, on_busy="supersede")
            assert (last.error, last.text[:4]) == (None, "last")
            assert [run.error for run in (await session.runs()).runs if run.error] == []
            messages = (await session.messages(limit=1000)).messages
            made = {call.id: call for message in messages for call in message.tool_calls}
            ended = [message for message in messages if message.role == "tool"]
            assert sorted(message.call_id for message in ended) == sorted(made)
            for message in ended:
                happened = made[message.call_id].arguments["what"] in effects
                assert message.outcome in (
                    "unknown",
                    "ok" if happened else "denied",
                    happened or "not_executed",
                )
    assert len(set(effects)) == len(effects)
    assert provider.refusals == []
