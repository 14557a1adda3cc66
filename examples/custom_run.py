"""An actor with no model. It is crashed halfway, and no finished step runs again."""

from cellkeep import Agent, RunContext, testing


def perform(action: str, order: str) -> str:
    print(f"{action} {order}")
    return action


async def fulfil(ctx: RunContext, order: str) -> None:
    for action in ("reserve", "charge", "ship"):
        await ctx.text(await ctx.step(action, perform, action, order) + " ok. ")
    ctx.update_state(lambda state: {"shipped": [*state.get("shipped", []), order]})


orders = Agent("orders", run=fulfil)


async def main() -> None:
    async with testing.open_test_runtime([orders]) as runtime:
        session = runtime.session("warehouse")
        runtime.crash_at(3)  # The entry, then "reserve", then "charge".
        result = await (await session.execute("order-7")).result()
        print(result.text, (await session.snapshot()).state, f"after {runtime.crashes} crash")


if __name__ == "__main__":
    testing.run(main)
