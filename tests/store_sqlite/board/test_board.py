import pytest
import trio

from cellkeep import (
    FencingTokenMismatchError,
    InvalidRequestError,
    NotFoundError,
    RunSupersededError,
    StaleStateError,
    ToolContext,
    board_tools,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, stored_events


@pytest.fixture
async def runtime(autojump_clock):
    async with open_test_runtime([]) as runtime:
        yield runtime


@pytest.fixture
async def board(runtime):
    return runtime.session("board")


async def test_contradictions_stand_until_a_correction_resolves_them(board, autojump_clock):
    add = board.add_fact
    audit = (await add("price", 10, author="auditor", source="ledger")).fact
    guess = (await add("price", 12, author="scout")).fact
    await add("stock", 1, author="a")
    await add("stock", 1.0, author="b")
    facts = await board.facts()
    assert (facts.view["price"], facts.precedence) == (guess, ("newest",))
    assert [(c.subject, c.facts) for c in facts.contradictions] == [("price", (guess, audit))]
    for rules in (["author:auditor"], ["agent:none", "source:ledger"], ["oldest"]):
        assert (await board.facts("price", precedence=rules)).view == {"price": audit}
    await add("price", 10, author="scout", supersedes=guess.id)
    assert (await board.facts()).contradictions == ()
    assert (await board.fact_log(before=3)).facts == (audit, guess)
    for attempt, error in [
        (lambda: add("stock", 1, author="a", supersedes=[audit.id]), InvalidRequestError),
        (lambda: add("stock", 1, author="a", supersedes=99), NotFoundError),
        (lambda: add("stock", 1), InvalidRequestError),
        (lambda: board.facts(precedence=["best"]), InvalidRequestError),
    ]:
        with pytest.raises(error):
            await attempt()


async def test_a_sleeping_board_sweeps_claims_into_the_dead_list(runtime, board, autojump_clock):
    await board.add_work("a", {"n": 1}, max_attempts=2)
    assert not (await board.add_work("a", {"n": 1})).added
    first = (await board.claim("one", 100)).claim
    assert (await board.claim("two", 100)).claim is None
    await trio.sleep(50)
    await runtime.crash()
    await trio.sleep(1000)
    assert (await stored_events(board))[-1].time == pytest.approx(first.expires_at, abs=0.01)
    second = (await board.claim("two", 100)).claim
    assert second.idempotency_key == first.idempotency_key
    assert second.fencing_token > first.fencing_token
    for late in (board.complete_claim, board.renew_claim, board.release_claim):
        with pytest.raises(FencingTokenMismatchError):
            await late("a", first.fencing_token)
    await trio.sleep(101)
    assert [item.item_id for item in (await board.work("dead")).items] == ["a"]
    assert (await board.revive_work("a")).claim.status == "ready"


async def test_claimed_renews_completes_gives_back_and_cancels(runtime, board, autojump_clock):
    for item_id in "ab":
        await board.add_work(item_id)
    async with board.claimed("me", 3) as item:
        await trio.sleep(100)
        await board.complete_claim("a", item.fencing_token, "result")
        await trio.sleep(100)
    with pytest.raises(ZeroDivisionError):
        async with board.claimed("me", 3):
            raise ZeroDivisionError
    assert [(i.status, i.result, i.failures) for i in (await board.work()).items] == [
        ("done", "result", 0),
        ("ready", None, 1),
    ]
    began = runtime.now()
    with pytest.raises(FencingTokenMismatchError, match="lost"):
        async with board.claimed("me", 3):
            await runtime.crash(down_for=50)
    assert runtime.now() - began < 10


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("rederive", ["theirs", "mine"]),
        (lambda base, mine, theirs: mine + theirs, ["mine", "theirs"]),
        ("escalate", ["theirs"]),
    ],
)
async def test_the_loser_s_paths(board, autojump_clock, path, value):
    async def derive(current):
        if current is None:
            await board.write_document("plan", ["theirs"], 0)
        return [*(current or []), "mine"]

    updated = await board.update_document("plan", derive, on_conflict=path)
    assert updated.value == (await board.read_document("plan")).value == value
    if path == "escalate":
        assert (await board.documents()).conflicts == (updated.conflict,)
        await board.write_document("plan", updated.conflict.value, 1, resolves=updated.conflict.id)
    assert (await board.documents()).conflicts == ()


async def test_rederiving_is_bounded(board, autojump_clock):
    async def always_beaten(current):
        await board.write_document("plan", 0, (await board.read_document("plan")).version)
        return 1

    with pytest.raises(StaleStateError) as stale:
        await board.update_document("plan", always_beaten, attempts=3)
    assert stale.value.current_version == 3


async def test_plain_tools_use_the_board_and_writes_carry_the_run(autojump_clock):
    def plain(ctx: ToolContext) -> None:
        board = ctx.board("board")
        board.add_work("a")
        with board.claimed() as item:
            board.add_fact("did", item.item_id)
            board.update_document("count", lambda count: (count or 0) + 1)

    async with open_test_runtime([scripted(call("plain"), "done", tools=[plain])]) as runtime:
        run_id, board = (await finish(runtime.session("s"))).run_id, runtime.session("board")
        fact = (await board.facts()).view["did"]
        assert (fact.author, fact.session_id, fact.agent) == (run_id, "s", "bot")
        assert (await board.work()).counts["done"] == 1
        assert {event.run_id for event in await stored_events(board)} == {run_id}


@pytest.mark.parametrize("board_id", ["board", "s"])
async def test_p4_a_run_that_lost_its_session_cannot_write_to_a_board(autojump_clock, board_id):
    refused = []

    async def stubborn(ctx: ToolContext) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
            with pytest.raises(RunSupersededError):
                await ctx.board(board_id).add_fact("leak", 1)
            refused.append(True)

    async with open_test_runtime([scripted(call("stubborn"), tools=[stubborn])]) as runtime:
        await runtime.session("s").execute("go")
        await trio.sleep(1)
        await runtime.session("s").interrupt()
        await trio.sleep(20)
        assert refused
        assert (await runtime.session(board_id).facts()).view == {}


async def test_a_model_works_the_board_through_the_ready_tools(autojump_clock):
    def with_claim(name, **arguments):
        def step(request, reply):
            claim = [m.result for m in request.messages if m.name == "claim_work"][-1]
            return call(
                name, item_id=claim["item_id"], fencing_token=claim["fencing_token"], **arguments
            )

        return step

    agent = scripted(
        call("add_work", item_id="a", description="Look."),
        call("claim_work"),
        with_claim("release_work", why="Later."),
        call("claim_work"),
        with_claim("renew_work"),
        with_claim("complete_work", result="Seen."),
        [call("add_fact", subject="sky", value=colour) for colour in ("blue", "grey")],
        call("read_facts"),
        call("write_document", key="k", value="one", version=0),
        call("write_document", key="k", value="two", version=0),
        [
            call("escalate", key="k", value="two", version=0, reason="Both."),
            call("read_document", key="k"),
        ],
        call("share_artifact", text="Long text", description="All of it."),
        call("list_artifacts"),
        lambda request, _: call(
            "fetch_artifact", artifact_id=request.messages[-1].result[0]["id"], offset=5
        ),
        "done",
        tools=board_tools(lambda ctx: f"{ctx.session_id}-board"),
    )
    async with open_test_runtime([agent]) as runtime:
        await finish(runtime.session("s"))
        seen = await results(runtime.session("s"))
        assert (await runtime.session("s-board").work()).items[0].result == "Seen."
    assert {message.outcome for message in seen} == {"ok"}
    last = {message.name: message.result for message in seen}
    assert last.keys() == {tool.name for tool in agent.tools}
    assert list(last["read_facts"]["contradictions"]) == ["sky"]
    assert (last["write_document"]["written"], last["write_document"]["value"]) == (False, "one")
    assert last["fetch_artifact"]["text"] == "text"
