"""A refund that waits for approval across a restart, and a reminder that wakes the session."""

import os
import tempfile

import trio

from cellkeep import Agent, ToolContext, open_runtime, tool


@tool(approval=lambda cents: cents > 1000)
def refund(ctx: ToolContext, order_id: str, cents: int) -> str:
    """Refund an order."""
    # A payment provider would get ctx.idempotency_key here.
    ctx.update_state(lambda state: {**state, order_id: cents})
    return f"returned {cents} cents for order {order_id}"


@tool
def remind(ctx: ToolContext, seconds: float) -> str:
    """Set a reminder."""
    ctx.set_alarm("follow-up", "Ask whether the money arrived.", delay=seconds)
    return "set"


support = Agent("support", os.environ.get("MODEL", "demo"), "Be brief.", tools=[refund, remind])


async def main(folder: str) -> None:
    async with open_runtime(folder, agents=[support]) as runtime:
        turn = await runtime.session("customer-1").execute("Refund order 7, 2500 cents")
        (call,) = (await turn.result()).pending
        print(f"Waiting for approval: {call.name} {call.arguments}")

    async with open_runtime(folder, agents=[support]) as runtime:
        session = runtime.session("customer-1")
        await session.submit(call.call_id, approved=True)
        print((await (await session.turn(turn.id)).result()).text)

        await session.execute("Remind me in 1 second")
        async for event in session.events():
            if event.type == "run_started" and event.entry == "alarm":
                print("Reminder:", (await (await session.turn(event.turn_id)).result()).text)
                break


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
