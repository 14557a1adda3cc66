"""A Temporal workflow that runs one turn. Run this file to start its worker."""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from cellkeep import aio


@activity.defn
async def run_turn(session_id: str, text: str, run_id: str) -> str:
    async with aio.connect(os.environ["CELLKEEP_URL"]) as client:
        turn = await client.session(session_id).execute(text, run_id=run_id)
        result = asyncio.ensure_future(turn.result())
        try:
            # Heartbeats are how Temporal notices a dead worker, and delivers a cancellation.
            while not (await asyncio.wait([result], timeout=1))[0]:
                activity.heartbeat()
        finally:
            result.cancel()
        return result.result().text


@activity.defn
async def give_up(session_id: str, run_id: str) -> None:
    """Either the entry can never start, or it did start and is stopped."""
    async with aio.connect(os.environ["CELLKEEP_URL"]) as client:
        session = client.session(session_id)
        if (await session.abandon(run_id)).run is not None:
            await session.interrupt(run_id)


@workflow.defn
class Turn:
    @workflow.run
    async def run(self, session_id: str, text: str) -> str:
        run_id = workflow.info().run_id  # Outside the activity, so each attempt sends the same one.
        try:
            return await workflow.execute_activity(
                run_turn,
                args=[session_id, text, run_id],
                start_to_close_timeout=timedelta(hours=1),
                heartbeat_timeout=timedelta(seconds=4),
                retry_policy=RetryPolicy(maximum_attempts=3),
            )
        except (ActivityError, asyncio.CancelledError):
            await workflow.execute_activity(
                give_up, args=[session_id, run_id], start_to_close_timeout=timedelta(minutes=3)
            )
            raise


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    await Worker(client, task_queue="turns", workflows=[Turn], activities=[run_turn, give_up]).run()


if __name__ == "__main__":
    asyncio.run(main())
