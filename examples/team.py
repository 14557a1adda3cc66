"""Three workers drain one work list. One dies holding an item, and two sources disagree."""

import trio

from cellkeep import Agent, RunContext, testing

SOURCES = {
    "atlas": ("height of the tower", 330),
    "guidebook": ("height of the tower", 324),
    "census": ("population of the town", 5200),
    "almanac": ("population of the town", 5200),
}


async def work(ctx: RunContext, input: str) -> str:
    board = ctx.board("survey")
    while (counts := (await board.work()).counts)["ready"] or counts["claimed"]:
        async with board.claimed(ctx.session_id, ttl=10) as item:
            await trio.sleep(15)  # Longer than the claim lasts, so the heartbeat matters.
            if item is not None:
                await board.add_fact(*SOURCES[item.item_id], source=item.item_id)
                print(f"{ctx.session_id} read the {item.item_id}")
    return "The list is empty."


worker = Agent("worker", run=work)


async def main() -> None:
    async with testing.open_test_runtime([worker]) as runtime:  # A virtual clock: no real waits.
        board = runtime.session("survey")
        for source in SOURCES:
            await board.add_work(source)
        turns = [await runtime.session(f"worker-{n}").execute("Go.") for n in range(3)]

        await trio.sleep(5)
        await runtime.session("worker-0").abort()  # Fenced out, it cannot even give its item back.
        print("worker-0 died")

        for turn in turns:
            await turn.result()
        print((await board.work()).counts["done"], "done")
        for clash in (await board.facts()).contradictions:
            print(f"Disagreement about {clash.subject}:", {f.source: f.value for f in clash.facts})


if __name__ == "__main__":
    testing.run(main)
