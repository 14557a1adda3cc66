"""A support desk: it redacts card numbers, caps spending, and keeps an inbox of approvals.

A refund waits for its approval across a restart, and a reminder wakes the session.
"""

import os
import re
import tempfile

import trio

from cellkeep import (
    Agent,
    Budget,
    InputContext,
    Message,
    Summarize,
    ToolContext,
    open_runtime,
    tool,
)


class RedactCards:
    async def on_input(self, ctx: InputContext, messages: list[Message]) -> list[Message]:
        return [m.replace(text=re.sub(r"(\d[ -]?){12,18}\d", "[card]", m.text)) for m in messages]


@tool(approval=lambda cents: cents > 1000)
def refund(ctx: ToolContext, order_id: str, cents: int) -> str:
    """Refund an order."""
    # A payment provider would get ctx.idempotency_key here.
    ctx.update_state(lambda state: {**state, order_id: cents})
    currency = (ctx.context or {}).get("currency", "USD")
    return f"returned {cents} cents for order {order_id}, in {currency}"


@tool
def remind(ctx: ToolContext, seconds: float) -> str:
    """Set a reminder."""
    ctx.set_alarm("follow-up", "Ask whether the money arrived.", delay=seconds)
    return "set"


model = os.environ.get("MODEL", "demo")
support = Agent(
    "support",
    model,
    "Be brief.",
    tools=[refund, remind],
    middleware=[RedactCards(), Budget(tokens=50_000), Summarize(model)],
)


async def main(folder: str) -> None:
    async with open_runtime(folder, agents=[support]) as runtime:
        session = runtime.session("customer-1")
        await session.set_labels({"team": "billing"})
        asked = "Refund order 7, 2500 cents, to 4242 4242 4242 4242"
        turn = await session.execute(asked, context={"currency": "EUR"})
        await turn.result()
        print("Stored:", (await session.messages()).messages[0].text)

    async with open_runtime(folder, agents=[support]) as runtime:
        (call,) = (await runtime.pending(labels={"team": "billing"})).calls
        print(f"Waiting for approval: {call.name} {call.arguments}")
        session = runtime.session(call.session_id)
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
