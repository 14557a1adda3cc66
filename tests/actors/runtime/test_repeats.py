"""A request that comes again does nothing new: after a deletion, or from a step that runs again."""

import pytest
import trio

from cellkeep import Agent, Cell, CellkeepError, ToolContext, tool
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, scripted

account = Cell("account", ["CREATE TABLE entries (cents INTEGER)"])


@account.method
def book(ctx, cents: int) -> None:
    ctx.sql("INSERT INTO entries VALUES (?)", cents)


@account.method
def entries(ctx) -> list[int]:
    return [row[0] for row in ctx.sql("SELECT cents FROM entries")]


@account.method
def pay(ctx, to: str) -> None:
    ctx.send(to, book, cents=5)


REQUESTS = {
    "execute": lambda session, id: session.execute("hi", run_id=id),
    "invoke": lambda session, id: session.invoke("account.book", {"cents": 5}, request_id=id),
    "signal": lambda session, id: session.signal("paid", signal_id=id),
}


@pytest.mark.parametrize("name", REQUESTS)
async def test_an_id_outlives_any_number_of_deletions_as_a_digest(autojump_clock, tmp_path, name):
    agents, ask = [scripted("ok", each_turn=True)], REQUESTS[name]
    async with open_test_runtime(agents, cells=[account], path=tmp_path) as runtime:
        session = runtime.session("secret-name")
        for id in ("secret-one", "secret-two"):
            await book(session, 1)
            await ask(session, id)
            await session.delete()
            await runtime.crash()
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(b"secret" in path.read_bytes() + bytes(path.name, "ascii") for path in files)
        if name == "signal":
            await book(session, 1)
        for id in ("secret-one", "secret-two"):
            with pytest.raises(CellkeepError) as refused:
                await ask(session, id)
            assert refused.value.cause == "already_applied"
        assert len((await runtime.sessions()).sessions) == (name == "signal")
        await ask(session, "three")
        await book(other := runtime.session("other"), 1)
        await ask(other, "secret-one")


async def test_a_send_that_comes_again_does_not_make_a_deleted_session_anew(
    autojump_clock, tmp_path
):
    async with open_test_runtime(cells=[account], path=tmp_path / "data") as runtime:
        await book(runtime.session("payer"), 0)
        (payer,) = (await runtime.sessions()).sessions
        await pay(runtime.session("payer"), "payee")
        # The sender's file as it was before the send was acknowledged.
        file = tmp_path / "data" / payer.file
        before = {path: path.read_bytes() for path in file.parent.glob(f"{file.name}*")}
        await runtime.skip(1)
        assert await entries(runtime.session("payee")) == [5]
        await runtime.session("payee").delete()
    for path, content in before.items():
        path.write_bytes(content)
    async with open_test_runtime(cells=[account], path=tmp_path / "data") as runtime:
        await book(runtime.session("payer"), 0)
        await runtime.skip(1)
        assert [each.id for each in (await runtime.sessions()).sessions] == ["payer"]


async def add_interest(ctx: ToolContext) -> int:
    """Read, and then write what depends on that."""
    bank = ctx.board("bank")
    await book(bank, interest := sum(await entries(bank)) // 10)
    visits = await bank.read_document("visits")
    await bank.write_document("visits", (visits.value or 0) + 1, visits.version)
    return interest


async def in_a_step(ctx, input):
    return await ctx.step("interest", add_interest, ctx)


@pytest.mark.parametrize(
    "agent",
    [
        Agent("bot", run=in_a_step),
        scripted(call("add_interest"), "ok", tools=[tool(on_crash="rerun")(add_interest)]),
    ],
    ids=["step", "tool"],
)
async def test_what_runs_again_does_not_read_its_own_write(autojump_clock, agent):
    async def scenario(runtime):
        bank = runtime.session("bank")
        await book(bank, 1000)
        assert (await finish(runtime.session("s"), run_id="1")).status == "completed"
        assert await entries(bank) == [1000, 100]
        assert (await bank.read_document("visits")).value == 1

    assert await crash_everywhere(scenario, [agent], cells=[account]) > 5


async def test_a_step_that_raised_reads_afresh(autojump_clock):
    async def check(ctx):
        known = await entries(ctx.board("bank"))
        await book(ctx.board("log"), 1)
        return known[0]

    async def run(ctx, input):
        return await ctx.step("check", check, ctx, retries=3, backoff=10)

    async with open_test_runtime([Agent("bot", run=run)], cells=[account]) as runtime:
        turn = await runtime.session("s").execute("go")
        await trio.sleep(5)
        await book(runtime.session("bank"), 7)
        assert ((await turn.result()).output, await entries(runtime.session("log"))) == (7, [1])


@pytest.mark.parametrize("how", ["retries", "retry"])
async def test_a_step_that_raised_after_its_write_does_not_read_that(autojump_clock, how):
    failures = [OSError("The mail server is down.")]

    async def add_and_tell(ctx):
        interest = await add_interest(ctx)
        if failures:
            raise failures.pop()
        return interest

    async def run(ctx, input):
        return await ctx.step("add", add_and_tell, ctx, retries=int(how == "retries"))

    async with open_test_runtime([Agent("bot", run=run)], cells=[account]) as runtime:
        await book(bank := runtime.session("bank"), 1000)
        result = await finish(session := runtime.session("s"))
        result = await (await session.retry()).result() if how == "retry" else result
        assert (result.output, await entries(bank)) == (100, [1000, 100])


async def test_a_step_that_raised_sees_news_in_a_session_that_it_wrote_to(autojump_clock):
    async def check(ctx):
        known = await entries(ctx.board("bank"))
        await ctx.board("bank").add_fact("looked", True)
        return known[0]

    async def run(ctx, input):
        return await ctx.step("check", check, ctx, retries=3, backoff=10)

    async with open_test_runtime([Agent("bot", run=run)], cells=[account]) as runtime:
        turn = await runtime.session("s").execute("go")
        await trio.sleep(5)
        await book(runtime.session("bank"), 7)
        assert (await turn.result()).output == 7
