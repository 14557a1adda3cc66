"""What holds for an agent of either framework, however it is written."""

import re
import time

import pytest

from cellkeep import Agent, Limits
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.actors.frameworks import kinds
from tests.actors.frameworks.conftest import brain
from tests.actors.models.support import file, with_files
from tests.fakes.common import Refusal, Say, png
from tests.support.helpers import dump, eventually, finish, results, scripted, transcript, until

every_kind = pytest.mark.parametrize("kind", kinds.ALL)
each_framework = pytest.mark.parametrize("kind", kinds.WITH_APPROVALS)


def last_sent(provider):
    return [(m["role"], m.get("content") or "") for m in provider.requests[-1]["messages"]]


def after_approving(session, result):
    async def approve():
        for asked in result.pending:
            await session.submit(asked.call_id, approved=True)
        return await (await session.turn(result.turn_id)).result()

    return approve()


@every_kind
async def test_text_calls_and_usage_are_the_session_s_own(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("call look")
        events = [event async for event in turn.events()]
        result, messages = await turn.result(), (await session.messages()).messages
        assert (result.status, result.text, result.output) == ("completed", "Got saw x", None)
        assert [(m.role, m.text or m.result) for m in messages] == [
            ("user", "call look"),
            ("assistant", "Calling."),
            ("tool", "saw x"),
            ("assistant", "Got saw x"),
        ]
        assert [(c.name, c.arguments) for c in messages[1].tool_calls] == [("look", {"what": "x"})]
        for reply in messages[1::2]:
            deltas = [e.text for e in events if e.type == "text_delta" and e.message_id == reply.id]
            assert "".join(deltas) == reply.text
        assert result.usage == messages[1].usage + messages[3].usage
        assert result.usage.input_tokens > 0
        records = (await session.model_calls()).calls
        assert [(r.model, r.message_id) for r in records] == [
            ("tiny", m.id) for m in messages[1::2]
        ]
        assert [tool["name"] for tool in records[0].tools] == ["look", "pay", "stuck", "broken"]

        await runtime.restart()
        assert (await finish(session, "again")).text == "again 2"
        assert provider.requests[2]["messages"][:4] == provider.requests[1]["messages"]


@each_framework
async def test_approvals_wait_through_a_crash_and_a_denial_reaches_the_model(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools, ["pay", "stuck"])]) as runtime:
        session = runtime.session("s")
        asked = await finish(session, "call pay stuck")
        assert [(c.kind, c.name, c.arguments) for c in asked.pending] == [
            ("approval", "pay", {"what": "x"}),
            ("approval", "stuck", {"what": "x"}),
        ]
        await session.submit(asked.pending[0].call_id, approved=True)
        await runtime.crash()
        assert ((await session.snapshot()).status, shop.ran) == ("paused", [])
        await session.submit(asked.pending[1].call_id, approved=False, reason="Too slow.")
        done = await (await session.turn(asked.turn_id)).result()
        assert ("paid x" in done.text, "Too slow." in done.text) == (True, True)
        assert [(m.name, m.outcome) for m in await results(session)] == [
            ("stuck", "denied"),
            ("pay", "ok"),
        ]
        assert (shop.ran, len(provider.requests)) == (["pay"], 2)


@each_framework
async def test_a_new_message_takes_the_place_of_an_answer(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools, ["pay"])]) as runtime:
        session = runtime.session("s")
        await finish(session, "call pay")
        assert (await finish(session, "never mind")).text == "never mind 2"
        assert [role for role, _ in last_sent(provider)][1:] == [
            "user",
            "assistant",
            "tool",
            "user",
        ]
        assert ("Not executed" in last_sent(provider)[3][1], shop.ran) == (True, [])


@pytest.fixture
def slow_writes(monkeypatch):
    """A thread that saves a node's writes is held up, as on a busy machine."""
    from cellkeep.actors.frameworks.langgraph.saver import SessionSaver

    put_writes = SessionSaver.put_writes

    def held_up(*arguments):
        time.sleep(0.05)
        put_writes(*arguments)

    monkeypatch.setattr(SessionSaver, "put_writes", held_up)


async def test_a_checkpoint_never_overtakes_the_writes_in_it(provider, shop, slow_writes):
    kind = kinds.with_plain_middleware
    await test_whichever_commit_a_crash_cuts_nothing_is_doubled_or_lost(provider, shop, kind)


@every_kind
async def test_whichever_commit_a_crash_cuts_nothing_is_doubled_or_lost(provider, shop, kind):
    async def scenario(runtime):
        shop.ran.clear()
        provider.requests.clear()
        session = runtime.session("s")
        result = await finish(session, "call look pay", run_id="first")
        if result.pending:
            result = await after_approving(session, result)
        assert result.status == "completed", result
        said = await transcript(session)
        assert [role for role, _ in said] == ["user", "assistant", "tool", "tool", "assistant"]
        for each in await results(session):
            assert (
                shop.ran.count(each.name)
                in {"ok": [1], "unknown": [0, 1], "not_executed": [0]}[each.outcome]
            )
            assert str(each.result).removeprefix("[unknown] ") in result.text
        assert len(provider.requests) <= 2 + runtime.crashes
        assert (await finish(session, "next", run_id="second")).text == "next 2"
        assert len(last_sent(provider)) == 7

    assert await crash_everywhere(scenario, [kind(provider.base, shop.tools, ["pay"])]) >= 10


@every_kind
@pytest.mark.parametrize("policy", ["report", {"stuck": "rerun"}], ids=["report", "rerun"])
async def test_a_tool_that_is_cut_off_follows_its_policy(provider, shop, kind, policy, tmp_path):
    agent = kind(provider.base, shop.tools, on_crash=policy)
    async with open_test_runtime([agent], path=tmp_path) as runtime:
        session = runtime.session("s")
        turn = await session.execute("call look stuck")
        await eventually(lambda: len(shop.ran) == 2)
        # The first result is stored as text, or by a graph as a record.
        await eventually(lambda: re.search('saw x|"state":"ok"', "".join(dump(tmp_path))))
        await runtime.crash()
        shop.release.set()
        result = await turn.result()
        # A node that loops over the calls cannot skip the first to get to the second.
        is_rerun = policy != "report" and kind is not kinds.by_hand
        assert sorted(shop.ran) == ["look", "stuck", *["stuck"] * is_rerun]
        assert {m.name: m.outcome for m in await results(session)} == {
            "look": "ok",
            "stuck": "ok" if is_rerun else "unknown",
        }
        assert result.text.startswith("Got saw x | ")
        assert ("at last" if is_rerun else "may or may not") in result.text
        assert len(provider.requests) == 2


@every_kind
@pytest.mark.parametrize("then", ["resume", "execute"])
async def test_a_turn_that_is_stopped_in_a_tool_goes_on_without_running_it(
    provider, shop, kind, then
):
    async with open_test_runtime([kind(provider.base, shop.tools, on_crash="rerun")]) as runtime:
        session = runtime.session("s")
        await session.execute("call stuck")
        await eventually(lambda: shop.ran)
        await session.interrupt()
        turn = await (session.resume() if then == "resume" else session.execute("well?"))
        assert (await turn.result()).status == "completed"
        assert [role for role, _ in last_sent(provider)][:4] == [
            "system",
            "user",
            "assistant",
            "tool",
        ]
        assert ("may or may not" in last_sent(provider)[3][1], shop.ran) == (True, ["stuck"])


@each_framework
async def test_a_stopped_reply_keeps_its_text_and_the_system_prompt(provider, kind):
    async with open_test_runtime([kind(provider.base)]) as runtime:
        session = runtime.session("s")
        await until((await session.execute("hang")).events(), "text_delta")
        await session.interrupt()
        await provider.hung_up.wait()
        await finish(session, "hello")
        _, partial = (await transcript(session))[1]
        assert last_sent(provider) == [
            ("system", kinds.PROMPT),
            ("user", "hang"),
            ("assistant", partial),
            ("user", "hello"),
        ]


@every_kind
async def test_a_retry_goes_on_after_a_failed_model_or_tool(provider, shop, kind):
    provider.script = [brain, Refusal("Overloaded.", status=503)]
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        assert "Overloaded" in (await finish(session, "call pay")).error.message
        assert (await (await session.retry()).result()).text == "Got paid x"
        assert (await finish(session, "call broken")).error.message == "OSError: no disk"
        assert (await (await session.retry()).result()).status == "completed"
        assert shop.ran == ["pay", "broken"]
        failed = (await session.model_calls()).calls[1]
        assert "Overloaded" in failed.attempts[0].error.message


@every_kind
async def test_rewind_and_fork_move_the_framework_s_history(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        for said in ("one", "call look", "three"):
            await finish(session, said)
        at = {c.message_count: c.id for c in (await session.checkpoints()).checkpoints}

        await session.fork("fork", checkpoint_id=at[2])
        assert (await finish(runtime.session("fork"), "two")).text == "two 2"
        assert (await finish(session, "four")).text == "four 4"

        async def rewound(checkpoint_id, input=None):
            return (await (await session.resume(input, checkpoint_id=checkpoint_id)).result()).text

        assert await rewound(at[7]) == "three 3"
        assert (await rewound(at[5]), shop.ran) == ("Got saw x", ["look"])
        assert (await rewound(at[3]), shop.ran) == ("Got saw x", ["look", "look"])
        assert await rewound(at[2], "edited") == "edited 2"
        assert await rewound(0, "anew") == "anew 1"
        assert last_sent(provider) == [("system", kinds.PROMPT), ("user", "anew")]


@each_framework
async def test_retention_keeps_the_history_whole_and_rewinds_possible(provider, kind):
    async with open_test_runtime([kind(provider.base)], limits=Limits(keep_messages=4)) as runtime:
        session = runtime.session("s")
        for number in range(1, 9):
            assert (await finish(session, "hi")).text == f"hi {number}"
        assert len((await session.messages()).messages) <= 6
        await session.fork("fork")
        assert (await finish(runtime.session("fork"), "hi")).text == "hi 9"
        oldest = (await session.checkpoints()).checkpoints[0]
        again = await (await session.resume(checkpoint_id=oldest.id)).result()
        assert again.text == f"hi {(oldest.message_count + 1) // 2}"


@each_framework
async def test_as_a_sub_agent_its_approval_reaches_the_parent(provider, shop, kind):
    child = kind(provider.base, shop.tools, ["pay"], name="clerk", description="Pays.")
    boss = scripted([call("clerk", input="call pay")], "done", tools=[child.as_tool()])
    async with open_test_runtime([boss]) as runtime:
        session = runtime.session("s")
        asked = await finish(session)
        assert [(each.name, bool(each.child)) for each in asked.pending] == [("pay", True)]
        await runtime.crash()
        done = await after_approving(session, asked)
        assert ([m.result for m in await results(session)], shop.ran) == (["Got paid x"], ["pay"])
        assert done.total_usage.input_tokens > done.usage.input_tokens


@each_framework
async def test_it_shares_a_session_with_other_agents_and_reads_files(provider, shop, kind):
    own = Agent("own", provider.model(), tools=shop.tools)
    async with open_test_runtime([own, kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        for number, agent in enumerate(["own", "bot", "own", "bot"]):
            assert (await finish(session, "call look", agent=agent)).text == "Got saw x"
            assert sum(role == "tool" for role, _ in last_sent(provider)) == number + 1
        await finish(session, with_files(file(png(), "image/png")))
        assert last_sent(provider)[-1][1][1]["image_url"]["url"].startswith("data:image/png")


@each_framework
async def test_sends_at_once_each_get_their_turn_and_a_loser_writes_nothing(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        turns = [await session.execute(said, on_busy="enqueue") for said in "abc"]
        assert [(await turn.result()).text for turn in turns] == ["a 1", "b 2", "c 3"]
        await session.execute("call stuck")
        await eventually(lambda: shop.ran)
        assert (await finish(session, "d", on_busy="supersede")).text == "d 5"
        before = await transcript(session)
        shop.release.set()
        assert (await finish(session, "e")).text == "e 6"
        assert "at last" not in str(provider.requests)
        assert (await transcript(session))[:-2] == before


# The OpenAI Agents SDK itself refuses a reply that uses a call's id again.
@pytest.mark.parametrize("kind", [k for k in kinds.WITH_APPROVALS if k is not kinds.openai_agents])
async def test_call_ids_that_a_model_repeats_and_results_too_large_to_keep_inline(provider, kind):
    def big(what: str) -> str:
        """Give much."""
        return "é" * 100_000

    provider.dialect.new_id = lambda prefix="", length=24: prefix + "0" * length
    async with open_test_runtime([kind(provider.base, [big], ["big"])]) as runtime:
        session = runtime.session("s")
        provider.otherwise = "ok"
        for _ in range(2):
            provider.script = [Say(calls=[("big", {"what": "x"})])] * 2
            result = await finish(session)
            while result.pending:
                result = await after_approving(session, result)
            assert (result.text, last_sent(provider)[-1]) == ("ok", ("tool", "é" * 100_000))
        assert [(m.outcome, bool(m.artifact_id)) for m in await results(session)] == [
            ("ok", True)
        ] * 4


@pytest.mark.parametrize("kind", kinds.ALL)
async def test_a_rewind_to_results_that_a_crash_left_runs_no_tool_again(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("call look stuck")
        await eventually(lambda: len(shop.ran) == 2)
        await runtime.crash()
        text = (await turn.result()).text
        at = {each.message_count: each.id for each in (await session.checkpoints()).checkpoints}
        shop.release.set()
        again = await (await session.resume(checkpoint_id=at[4])).result()
    assert sorted(shop.ran) == ["look", "stuck"]
    assert "cut off" in text
    assert "cut off" in again.text
    assert "[unknown] [unknown]" not in again.text


@every_kind
async def test_the_inspector_has_the_messages_that_the_provider_got(provider, shop, kind):
    async with open_test_runtime([kind(provider.base, shop.tools)]) as runtime:
        await finish(session := runtime.session("s"), "call look")
        shown = (await session._calls.call("s", "_sent", {"number": 2}))["own_messages"]
    assert [(role, text.partition("\nCalls look")[0]) for role, text in shown][-1] == last_sent(
        provider
    )[-1]
    assert [text for role, text in shown if role == "user"] == ["call look"]
    assert any("Calls look with" in text for _, text in shown)
