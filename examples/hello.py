"""One agent, one tool, one turn. Run it, or serve it: `cellkeep serve examples/hello.py`."""

import os

import trio

from cellkeep import Agent, open_runtime, tool


@tool(on_crash="rerun")
async def track(order_id: str) -> dict[str, str]:
    """Say where an order is."""
    return {"order": order_id, "status": "shipped"}


shop = Agent("shop", os.environ.get("MODEL", "demo"), "Be brief.", tools=[track])


async def main() -> None:
    async with open_runtime("cellkeep-data", agents=[shop]) as runtime:
        turn = await runtime.session("hello").execute("Track order 7")
        print((await turn.result()).text)


if __name__ == "__main__":
    trio.run(main)
