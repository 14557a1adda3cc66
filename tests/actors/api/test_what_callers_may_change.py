"""What a caller can and cannot undo, run or get round."""

import httpx2
import pytest
import trio

from cellkeep import (
    Agent,
    Cell,
    InvalidRequestError,
    Limits,
    MethodError,
    ModelError,
    ToolContext,
    connect,
    create_token,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, served, transcript

ADMIN = "the-admin-token"
room = Cell("room")


@room.on_connect
def join(ctx) -> None:
    if ctx.caller == "banned":
        raise MethodError("You are banned.")
    ctx.update_state(lambda state: state.update(joined=True))


@room.method(public=True)
def post(ctx) -> None:
    ctx.update_state(lambda state: state.update(posts=state.get("posts", 0) + 1))


def refund(ctx: ToolContext) -> None:
    ctx.update_state(lambda state: state.update(refunds=state.get("refunds", 0) + 1))


@pytest.mark.parametrize(("who", "refunds"), [("user", {"refunds": 1}), ("back end", {})])
async def test_what_a_rewind_leaves_of_the_state(tmp_path, who, refunds):
    agents = [scripted(call("refund"), "ok", tools=[refund])]
    agents.append(scripted("ok", name="quiet"))
    async with served(tmp_path, agents, cells=[room], token=ADMIN) as (runtime, server):
        await (session := runtime.session("s")).save_state({"coupon": 1}, 0)
        await finish(session)
        await post(session)
        snapshot = await session.snapshot()
        del snapshot.state["coupon"]
        await session.save_state(snapshot.state | {"plan": "pro"}, snapshot.version)
        token = create_token(ADMIN, "s", agent="quiet") if who == "user" else ADMIN
        headers, body = (
            {"authorization": f"Bearer {token}"},
            {"input": "again", "checkpoint_id": 0, "agent": "quiet", "wait": True},
        )
        async with httpx2.AsyncClient(headers=headers) as http:
            (await http.post(f"{server.url}/v1/sessions/s/resume", json=body)).raise_for_status()
        assert await transcript(session) == [("user", "again"), ("assistant", "ok")]
        assert (await session.snapshot()).state == {"posts": 1, "plan": "pro", **refunds}


async def test_a_rewind_that_interrupts_comes_before_queued_input(autojump_clock):
    async with open_test_runtime([scripted("o k", each_turn=True, delay=10)]) as runtime:
        await (session := runtime.session("s")).execute("first")
        queued = await session.execute("queued", on_busy="enqueue")
        await session.resume("edited", checkpoint_id=0, on_busy="interrupt")
        await queued.result()
        assert [text for role, text in await transcript(session) if role == "user"] == [
            "edited",
            "queued",
        ]


@pytest.mark.parametrize(
    ("who", "status", "state"), [("banned", 422, {}), ("member", 200, {"posts": 1})]
)
async def test_on_connect_checks_requests_over_http_and_keeps_nothing(tmp_path, who, status, state):
    async with served(tmp_path, [], cells=[room], token=ADMIN) as (runtime, server):
        headers = {"authorization": f"Bearer {create_token(ADMIN, 's', cell='room', subject=who)}"}
        async with httpx2.AsyncClient(
            base_url=f"{server.url}/v1/sessions", headers=headers
        ) as http:
            answers = [
                await http.post("/s/invoke", json={"method": "room.post"}),
                await http.get("/s"),
                await http.get("/s/events"),
            ]
        assert [answer.status_code for answer in answers] == [status] * 3
        assert (await runtime.session("s").snapshot()).state == state


async def test_an_operator_s_retry_acts_for_the_turn_s_own_caller(tmp_path):
    faults = [ModelError("Down.")]

    def whoami(ctx: ToolContext) -> list:
        return [ctx.caller, ctx.claims, ctx.context]

    bot = scripted(
        lambda request, reply: faults.pop() if faults else call("whoami"), "ok", tools=[whoami]
    )
    async with served(tmp_path, [bot], token=ADMIN) as (runtime, server):
        token = create_token(ADMIN, "s", agent="bot", subject="ann", claims={"tenant": 7})
        async with connect(server.url, token) as client:
            assert (await finish(client.session("s"), context="page")).status == "failed"
        await (await runtime.session("s").retry()).result()
        assert (await results(runtime.session("s")))[0].result == ["ann", {"tenant": 7}, "page"]


@pytest.mark.parametrize("order", [1, -1])
async def test_a_cache_does_not_get_round_a_tool_filter(autojump_clock, order):
    class ByRole:
        async def around_model(self, ctx, request, call_next):
            return await call_next(request if ctx.context == "staff" else request.replace(tools=[]))

    class Cache(dict):
        async def around_model(self, ctx, request, call_next):
            if (key := len(request.messages)) not in self:
                self[key] = await call_next(request)
            return self[key]

    bot = scripted(call("refund"), "ok", tools=[refund], middleware=[Cache(), ByRole()][::order])
    async with open_test_runtime([bot]) as runtime:
        for id, outcome in (("staff", "ok"), ("guest", "error"), ("staff again", "ok")):
            await finish(session := runtime.session(id), context=id[:5])
            assert (await results(session))[0].outcome == outcome
    assert len(bot.model.requests) == 2


@pytest.mark.parametrize(
    ("seconds", "outcome", "state"), [(1, "not_executed", {}), (3, "ok", {"posts": 1})]
)
async def test_a_stopped_method_is_never_unknown(autojump_clock, seconds, outcome, state):
    class Slow:
        async def around_tool(self, ctx, call, call_next):
            await trio.sleep(2)
            await call_next(call)
            await trio.sleep_forever()

    bot = scripted(call("post"), tools=[post.as_tool()], middleware=[Slow()])
    async with open_test_runtime([bot], cells=[room]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(seconds)
        await session.interrupt()
        assert ((await results(session))[0].outcome, (await session.snapshot()).state) == (
            outcome,
            state,
        )


@pytest.mark.parametrize("refusals", range(1, 9))
async def test_history_that_an_outage_left_out_comes_back(autojump_clock, refusals):
    left, sent = 0, []

    class Flaky:
        async def generate(self, request, reply):
            nonlocal left
            if (left := left - 1) >= 0:
                raise ModelError("Bad request.", cause="http_error", about_history=True)
            sent.append([message.text for message in request.messages])
            await reply.text("ok")

    async with open_test_runtime([Agent("bot", Flaky())]) as runtime:
        for text in ("one", "two"):
            await finish(session := runtime.session("s"), text)
        left = refusals
        while (await finish(session, "still there?")).status != "completed":
            pass
        await finish(session, "last")
        assert sent[-1] == [text for _, text in await transcript(session)][:-1]


async def test_a_repeat_is_recognised_however_late_it_comes(autojump_clock):
    cell = Cell("counter")

    @cell.method
    def add(ctx) -> int:
        ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})
        return ctx.state["n"]

    async with open_test_runtime(cells=[cell]) as runtime:
        await (session := runtime.session("s")).invoke("counter.add", request_id="first")
        await session.signal("go", signal_id="first")
        await runtime.skip(400 * 86400)
        await add(session)
        with pytest.raises(InvalidRequestError, match="applied long ago"):
            await session.invoke("counter.add", request_id="first")
        assert (await session.signal("go", signal_id="first")).replayed
        assert (await session.snapshot()).state == {"n": 2}


async def test_only_a_cell_s_own_rows_count_towards_its_limit(autojump_clock):
    cell = Cell("relay", ["CREATE TABLE jobs (body TEXT)"])

    @cell.method
    def take(ctx, is_kept: bool) -> None:
        ctx.emit("job", body := "x" * 10_000)
        if is_kept:
            ctx.sql("INSERT INTO jobs VALUES (?)", body)

    async with open_test_runtime(cells=[cell], limits=Limits(cell_bytes=2**20)) as runtime:
        for _ in range(300):
            await take(session := runtime.session("s"), False)
        for _ in range(85):
            await take(session, True)
        for _ in range(25):
            try:
                await take(session, True)
            except MethodError as error:
                cause = error.cause
        assert cause == "file_full"


async def test_a_run_that_cannot_be_suspended_still_asks_its_caller(autojump_clock):
    pay = tool(name="pay", approval=True)(lambda: "paid")

    async def flow(ctx, input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon((paid := trio.Event()).wait)
            results = [await ctx.call(pay) for _ in range(2)]
            paid.set()
        return results

    async with open_test_runtime([Agent("flow", run=flow, tools=[pay])]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        for _ in range(2):
            with trio.fail_after(10):
                (pending,) = (await turn.result()).pending
            await session.submit(pending.call_id, approved=True)
        assert (await turn.result()).output == ["paid"] * 2
