"""What a workflow does through `ctx` happens once, through crashes, stops and failures."""

import concurrent.futures
import decimal
import threading
import types
import uuid

import httpx2
import pytest
import trio

from cellkeep import Agent, InvalidRequestError, open_runtime
from cellkeep.locks import SessionLockManager
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.actors.cells.bank import account, balance, deposit
from tests.support.helpers import dump, eventually, finish, stored_events, transcript

MONTH = 31 * 86400


async def test_another_session_s_method_is_called_once_however_long_the_run(on, autojump_clock):
    async def flow(ctx, input):
        seen = []
        for _ in range(4):
            seen.append(await balance(ctx.board("account")))
            await deposit(ctx.board("account"), 1)
            await ctx.sleep(MONTH)
        return seen

    async with open_test_runtime([on.agent(flow)], cells=[account]) as runtime:
        assert (await finish(runtime.session("s"))).output == [0, 1, 2, 3]
        assert await balance(runtime.session("account")) == 4


async def test_a_board_s_writes_land_once_through_any_crash(autojump_clock):
    async def flow(ctx, input):
        board = ctx.board("board")

        async def report():
            await board.add_fact("in a step", 1)

        await ctx.step("report", report)
        for name in "ab":
            await board.add_work(name)
        async with board.claimed(ttl=1000) as item:
            await board.add_fact(item.item_id, 1)
        await ctx.sleep(100)

    async def scenario(runtime):
        assert (await finish(runtime.session("s"))).error is None
        board = runtime.session("board")
        assert [fact.subject for fact in (await board.fact_log()).facts] == ["in a step", "a"]
        assert [item.status for item in (await board.work()).items] == ["done", "ready"]

    await crash_everywhere(scenario, [Agent("flow", run=flow)])


@pytest.mark.parametrize("is_in_a_step", [False, True])
async def test_claims_locks_and_updates_happen_once_through_any_crash(autojump_clock, is_in_a_step):
    async def flow(ctx, input):
        board = ctx.board("board")

        async def work():
            async with SessionLockManager(board).hold("count", ttl=1000), board.claimed(ttl=1000):
                await board.update_document("count", lambda count: (count or 0) + 1)

        await (ctx.step("work", work) if is_in_a_step else work())
        await ctx.sleep(100)

    async def scenario(runtime):
        for name in "ab":
            await (board := runtime.session("board")).add_work(name)
        assert (await finish(runtime.session("s"))).error is None
        assert (await board.read_document("count")).value == 1
        assert [item.status for item in (await board.work()).items] == ["done", "ready"]

    await crash_everywhere(scenario, [Agent("flow", run=flow)])


async def test_a_step_that_runs_again_counts_each_item_that_it_claims_once(autojump_clock):
    async def flow(ctx, input):
        board = ctx.board("board")

        async def work():
            while item := (await board.claim(ttl=30)).claim:
                await board.update_document("count", lambda count: (count or 0) + 1)
                await trio.sleep(10)
                await board.complete_claim(item.item_id, item.fencing_token)

        await ctx.step("work", work)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        for name in "abc":
            await (board := runtime.session("board")).add_work(name)
        turn = await runtime.session("s").execute("go")
        await runtime.skip(5)
        await runtime.crash(down_for=60)
        assert (await board.claim("another", ttl=1000)).claim.item_id == "a"
        assert (await turn.result()).error is None
        assert (await board.read_document("count")).value == 3


async def test_no_step_runs_under_a_claim_that_ended_during_an_outage(autojump_clock):
    done = []

    async def work(name):
        await trio.sleep(20)
        done.append(name)

    async def flow(ctx, input):
        async with ctx.board("board").claimed(ttl=30):
            for name in "ab":
                await ctx.step("work", work, name)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        await runtime.session("board").add_work("item")
        turn = await runtime.session("s").execute("go")
        await runtime.skip(22)
        await runtime.crash(down_for=120)
        assert ((await turn.result()).error.cause, done) == ("lease_lost", ["a"])


async def test_a_replayed_task_sees_the_changes_of_those_beside_it(autojump_clock):
    issued = {}

    async def flow(ctx, input):
        async def invoice(number):
            issued[ctx.idempotency_key] = number

        async def bill(name):
            await ctx.step("fetch", trio.sleep, 2, key=name)
            ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})
            await ctx.step("invoice", invoice, ctx.state["n"], key=name)

        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(bill, name)

    async def scenario(runtime):
        issued.clear()
        assert (await finish(runtime.session("s"))).error is None
        assert sorted(issued.values()) == [1, 2, 3]

    await crash_everywhere(scenario, [Agent("flow", run=flow)])


async def test_writes_that_a_deploy_adds_to_the_past_repeat_no_others(autojump_clock):
    is_deployed = False

    async def flow(ctx, input):
        await ctx.step("charge", list)
        if is_deployed:
            ctx.update_state(lambda state: state.update(status="charged"))
            await ctx.text("Thanks. ")
        ctx.update_state(lambda state: state.update(cents=state.get("cents", 0) + 500))
        await ctx.text("Charged.")
        await ctx.sleep(100)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(50)
        is_deployed = True
        await runtime.restart()
        assert (await turn.result()).error is None
        snapshot = await session.snapshot()
    assert snapshot.state == {"cents": 500}
    assert [message.text for message in snapshot.messages] == ["go", "Charged."]


async def test_the_messages_are_those_of_the_first_run(autojump_clock):
    async def flow(ctx, input):
        if input != "review":
            return None
        for _ in range(3):
            await ctx.call("nothing")
        await ctx.sleep(100)
        return [message.text for message in ctx.messages]

    def nothing() -> None: ...

    async with open_test_runtime(
        [Agent("flow", run=flow, tools=[nothing], history_messages=3)]
    ) as runtime:
        for input in "abc":
            await finish(runtime.session("s"), input)
        assert (await finish(runtime.session("s"), "review")).output == ["b", "c", "review"]


async def test_a_task_s_first_reading_and_writes_are_recorded(on, autojump_clock):
    async def flow(ctx, input):
        async def serve():
            seen, noise = ctx.state.get("n", 0), str(uuid.uuid4())
            ctx.update_state(lambda state: {"n": state.get("n", 0) + 1, "noise": noise})
            ctx.emit("noise", noise)
            return seen

        seen = await on.all_of(serve, serve, serve)
        await ctx.step("check", list, seen)
        await ctx.sleep(100)

    async with open_test_runtime([on.agent(flow)]) as runtime:
        assert (await finish(session := runtime.session("s"))).error is None
        assert (await session.snapshot()).state["n"] == 3
        assert [event.type for event in await stored_events(session)].count("custom") == 3


async def test_a_failing_run_keeps_its_changes_and_a_retry_does_not_repeat_them(on, autojump_clock):
    async def flow(ctx, input):
        ctx.update_state(lambda state: {"n": state.get("n", 0) + 1})
        assert mended

    async with open_test_runtime([on.agent(flow)]) as runtime:
        mended = False
        assert (await finish(session := runtime.session("s"))).status == "failed"
        assert (await session.snapshot()).state == {"n": 1}
        mended = True
        assert (await (await session.retry()).result()).status == "completed"
        assert (await session.snapshot()).state == {"n": 1}


async def test_a_copy_that_was_read_before_a_wait_overwrites_nothing(autojump_clock):
    async def flow(ctx, input):
        state = ctx.state
        await ctx.wait_for("paid")
        ctx.save_state({**state, "paid": True})

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await runtime.skip(10)
        await session.save_state({"address": "new"}, (await session.snapshot()).version)
        await session.signal("paid")
        assert (await turn.result()).error.type == "StepCommitConflictError"
        await (await session.retry()).result()
        assert (await session.snapshot()).state == {"address": "new", "paid": True}


async def test_text_that_a_stop_stored_is_not_written_again(autojump_clock):
    async def flow(ctx, input):
        async def draft():
            for word in ("b ", "c "):
                await ctx.text(word)
                await trio.sleep(10)

        await ctx.text("a ")
        await ctx.step("draft", draft)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await runtime.skip(5)
        await session.interrupt()
        await (await session.resume()).result()
        assert [text for _, text in await transcript(session)] == ["go", "a b ", "c "]


@pytest.mark.parametrize(
    ("then", "payments"), [("resume", 1), ("rewind", 2), ("resume too soon", 2)]
)
async def test_p4_a_step_that_outlives_a_stop_keeps_its_result(on, tmp_path, then, payments):
    began, may_end, paid = threading.Semaphore(0), threading.Event(), []

    async def flow(ctx, input):
        def pay():
            paid.append(number := len(paid) + 1)
            began.release()
            assert number > 1 or may_end.wait(30)
            ctx.update_state(lambda state: {**state, "paid": [*state.get("paid", []), number]})
            ctx.emit("paid", number)
            return decimal.Decimal(number)

        receipt = await ctx.step("pay", pay)
        await ctx.wait_for("go")
        return repr(receipt)

    async with open_runtime(tmp_path, [on.agent(flow)]) as runtime:
        await (session := runtime.session("s")).execute("go")
        await trio.to_thread.run_sync(began.acquire)
        await session.interrupt()
        if then == "resume too soon":
            turn = await session.resume()
            await trio.to_thread.run_sync(began.acquire)
            may_end.set()
        else:
            await session.save_state({"other": 1}, (await session.snapshot()).version)
            events = await stored_events(session)
            may_end.set()
            await eventually(lambda: any('"late"' in row for row in dump(tmp_path)))
            assert await stored_events(session) == events
            turn = await session.resume(checkpoint_id=1 if then == "rewind" else None)
        await session.signal("go")
        assert (await turn.result()).output == f"Decimal('{payments}')"
        assert (await session.snapshot()).state["paid"] == [payments]
        assert [e.data for e in await stored_events(session) if e.type == "custom"] == [payments]


@pytest.mark.parametrize("how", ["argument", "lambda", "closure"])
@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_p13_a_value_that_varies_between_steps_stops_the_replay(
    autojump_clock, how, is_cut_off
):
    async def create(order):
        created.append(order["id"])
        await trio.sleep(100 * is_cut_off)

    async def flow(ctx, input):
        async def closure():
            await create(order)

        order = {"id": (id := str(uuid.uuid4()))}
        calls = {
            "argument": (create, order),
            "lambda": (lambda: create({"id": id}),),
            "closure": (closure,),
        }
        await ctx.step("create", *calls["argument" if is_cut_off and how == "closure" else how])
        await ctx.sleep(100)
        await ctx.step("ship", created.append, id)

    created = []
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await runtime.skip(10)
        await runtime.crash()
        assert ((await turn.result()).error.cause, len(created)) == ("replay_diverged", 1)


async def test_p13_a_later_round_that_is_cut_off_is_checked_too(autojump_clock):
    async def flow(ctx, input):
        for seconds in (0, 100 + runtime.crashes):
            await ctx.step("nap", trio.sleep, seconds)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await runtime.skip(10)
        await runtime.crash()
        assert (result := await turn.result()).status == "failed"
        assert result.error.cause == "replay_diverged"


async def test_p13_a_task_never_acts_on_the_record_of_one_that_looks_the_same(autojump_clock):
    class Customer:
        def __init__(self, name):
            self.name = name

        async def charge(self):
            return self.name

    async def flow(ctx, input):
        async def serve(name):
            await trio.sleep(1 if (name == "ann") != bool(runtime.crashes) else 50)
            receipt = await ctx.step("charge", Customer(name).charge)
            await trio.sleep(20)
            await ctx.step("mail", mails.append, (name, receipt))

        async with trio.open_nursery() as nursery:
            for name in ("ann", "bob"):
                nursery.start_soon(serve, name)

    mails = []
    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        turn = await runtime.session("s").execute("go")
        await runtime.skip(10)
        await runtime.crash()
        assert ("key=" in (await turn.result()).error.message, mails) == (True, [])


async def test_a_step_that_changes_its_argument_is_refused_unless_that_is_in_deps(autojump_clock):
    async def flow(ctx, input):
        order = {"cents": 1000}
        await ctx.step("save", list.append, ctx.deps.saved, 1)
        try:
            await ctx.step("discount", dict.update, order, {"cents": 700})
        except InvalidRequestError:
            await ctx.step("charge", ctx.deps.saved.append, order["cents"])

    deps = types.SimpleNamespace(saved=[])
    async with open_test_runtime([Agent("flow", run=flow)], deps=deps) as runtime:
        error = (await finish(runtime.session("s"))).error
    assert (error.cause, "'discount'" in error.message, deps.saved) == (
        "argument_changed",
        True,
        [1],
    )


async def test_a_thread_of_the_step_s_own_is_refused_its_key(autojump_clock):
    async def flow(ctx, input):
        def charge():
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(ctx.update_state, lambda state: {"begun": True}).result()
                return repr(pool.submit(lambda: ctx.idempotency_key).exception())

        return await ctx.step("charge", charge)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert "pass it to the thread" in (await finish(runtime.session("s"))).output
        assert (await runtime.session("s").snapshot()).state == {"begun": True}


async def test_a_handler_reads_the_same_of_an_error_and_no_credentials(
    on, autojump_clock, tmp_path
):
    async def look_up():
        request = httpx2.Request(
            "GET", "https://shop.example/a", headers={"authorization": "key-61529"}
        )
        try:
            httpx2.Response(404, json={"why": "gone"}, request=request).raise_for_status()
        except httpx2.HTTPError as error:
            raise LookupError("No account.") from error

    async def flow(ctx, input):
        try:
            await ctx.step("look up", look_up)
        except LookupError as error:
            response = error.__cause__.response
            with pytest.raises(InvalidRequestError, match="headers"):
                response.request.headers.get("authorization")
            seen.append((response.status_code, response.json(), response.request.url.path))
        await ctx.sleep(100)

    seen = []
    async with open_test_runtime([on.agent(flow)], path=tmp_path) as runtime:
        assert (await finish(runtime.session("s"))).error is None
    assert seen == [(404, {"why": "gone"}, "/a")] * 2
    assert not any("key-61529" in row and "_ck_steps" in row for row in dump(tmp_path))


async def test_retry_if_timeout_and_max_backoff(on, autojump_clock):
    async def flaky():
        tries.append(round(runtime.now() - start, -2))
        if len(tries) == 1:
            await on.sleep(1000)
        raise ConnectionError if len(tries) < 5 else KeyError

    async def flow(ctx, input):
        options = {"retries": 9, "backoff": 1000, "max_backoff": 3000, "timeout": 0.05}
        await ctx.step("flaky", flaky, retry_if=lambda error: isinstance(error, OSError), **options)

    tries = []
    async with open_test_runtime([on.agent(flow)]) as runtime:
        start = runtime.now()
        assert "KeyError" in (await finish(runtime.session("s"))).error.message
    assert tries == [0, 1000, 3000, 6000, 9000]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"retry_if": OSError, "retries": 1}, "plain function"), ({"retry_if": print}, "needs retries"), ({"timeout": 0}, "more than 0"), ({"max_backoff": "1"}, "max_backoff")],
)  # fmt: skip
async def test_a_bad_option_says_why(autojump_clock, options, complaint):
    async def flow(ctx, input):
        await ctx.step("a", int, **options)

    async with open_test_runtime([Agent("flow", run=flow)]) as runtime:
        assert complaint in (await finish(runtime.session("s"))).error.message
