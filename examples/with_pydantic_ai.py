"""A Pydantic AI agent whose approval outlives its process. It needs the `pydantic-ai` extra.

It runs offline on Pydantic AI's test model. Set MODEL to use another, such as openai:gpt-6-luna.
"""

import os
import tempfile

import pydantic_ai
import trio

from cellkeep import open_runtime
from cellkeep.frameworks import from_pydantic_ai

agent = pydantic_ai.Agent(os.environ.get("MODEL", "test"), instructions="Help with orders.")


@agent.tool_plain(requires_approval=True)
def refund(order_id: int) -> str:
    """Pay an order back."""
    return f"Refunded order {order_id}"


support = from_pydantic_ai(agent, name="support")


async def main(folder: str) -> None:
    async with open_runtime(folder, [support]) as runtime:
        turn = await runtime.session("ada").execute("Please refund order 7.")
        (asked,) = (await turn.result()).pending
        print("Waiting for approval:", asked.name, asked.arguments)

    # This could be another process, days later.
    async with open_runtime(folder, [support]) as runtime:
        session = runtime.session("ada")
        await session.submit(asked.call_id, approved=True)
        print((await (await session.turn(turn.id)).result()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
