"""A rate limiter with one session for each user. A method needs no lock: it is one transaction."""

import tempfile

import trio

from cellkeep import Cell, CellContext, open_runtime

limiter = Cell("limiter", migrations=["CREATE TABLE requests (time REAL NOT NULL)"])


@limiter.method
def admit(ctx: CellContext, limit: int = 5, seconds: float = 60) -> bool:
    """Count this request, unless there have been `limit` in the last `seconds`."""
    ctx.sql("DELETE FROM requests WHERE time <= ?", ctx.now - seconds)
    if ctx.sql("SELECT count(*) FROM requests")[0][0] >= limit:
        return False  # If nothing was deleted, this costs no disk write.
    ctx.sql("INSERT INTO requests (time) VALUES (?)", ctx.now)
    return True


async def main(folder: str) -> None:
    answers = []

    async def knock() -> None:
        answers.append(await admit(runtime.session("user-1")))

    async with open_runtime(folder, cells=[limiter]) as runtime, trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(knock)
    print(f"{sum(answers)} of 20 requests at once were admitted.")

    async with open_runtime(folder, cells=[limiter]) as runtime:
        print("After a restart:", await admit(runtime.session("user-1")))
        print("Another user:", await admit(runtime.session("user-2")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
