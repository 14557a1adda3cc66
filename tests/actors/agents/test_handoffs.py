import pytest

from cellkeep import Agent, Budget, ForbiddenError, InvalidRequestError, connect, create_token, tool
from cellkeep.testing import call, crash_everywhere, open_test_runtime
from tests.support.helpers import finish, results, scripted, served, transcript


class Desk:
    """A model that calls each tool that the user's newest message names, and then says its name."""

    def __init__(self, name):
        self.name, self.offered = name, []

    async def generate(self, request, reply):
        self.offered.append([spec.name for spec in request.tools])
        last = max(n for n, message in enumerate(request.messages) if message.role == "user")
        called = {m.name for m in request.messages[last:] if m.role == "tool"}
        words = request.messages[last].text.split()
        await reply.usage(10, 0)
        for name in (wanted := [w for w in words if w in self.offered[-1] and w not in called]):
            await reply.tool_call(name)
        if not wanted:
            await reply.text(f"{self.name} here")


def desks(*tools, handoff=None, **options):
    billing = Agent("billing", Desk("billing"), tools=tools)
    front = Agent("front", Desk("front"), tools=[billing.as_handoff(**handoff or {})], **options)
    return [front, Agent("other", Desk("other"))]


async def test_the_other_agent_ends_the_turn_and_has_the_later_ones():
    async with open_test_runtime(desks()) as runtime:
        session = runtime.session("s")
        turn = await session.execute("transfer_to_billing")
        started = [event.agent async for event in turn.events() if event.type == "run_started"]
        result = await turn.result()
        assert (started, result.text, result.usage.input_tokens) == (
            ["front", "billing"],
            "billing here",
            20,
        )
        await runtime.restart()
        for agent in (None, "front", "billing"):
            assert (await finish(session, agent=agent)).text == "billing here"
        assert (await finish(session, agent="other")).text == "other here"
        assert (await finish(session, agent="front")).text == "front here"


async def test_whichever_commit_a_crash_cuts_the_session_is_handed_over_once():
    ran = []

    @tool(on_crash="rerun")
    async def refund() -> str:
        ran.append(1)
        return "done"

    async def scenario(runtime):
        session = runtime.session("s")
        assert (await finish(session, "transfer_to_billing refund")).text == "billing here"
        assert [(m.name, m.outcome) for m in await results(session)] == [
            ("transfer_to_billing", "ok"),
            ("refund", "ok"),
        ]
        assert (await finish(session, agent="front")).text == "billing here"

    assert await crash_everywhere(scenario, desks(refund)) >= 8


async def test_a_token_follows_the_handoff_but_cannot_name_the_other_agent_first(tmp_path):
    async with (
        served(tmp_path, desks(), token="admin") as (_, server),
        connect(server.url, create_token("admin", "s", agent="front")) as client,
    ):
        session = client.session("s")
        with pytest.raises(ForbiddenError):
            await session.execute("hi", agent="billing")
        await finish(session, "transfer_to_billing")
        assert (await finish(session)).text == "billing here"
        with pytest.raises(ForbiddenError):
            await session.execute("hi", agent="other")
        assert (await (await session.resume("hi", checkpoint_id=0)).result()).text == "front here"


async def test_a_rewind_and_a_fork_have_the_agent_of_their_place():
    async with open_test_runtime(desks()) as runtime:
        session = runtime.session("s")
        for said in ("hi", "transfer_to_billing", "hi"):
            await finish(session, said)
        at = {c.message_count: c.id for c in (await session.checkpoints()).checkpoints}
        for count, name in ((2, "front"), (6, "billing")):
            await session.fork(name, checkpoint_id=at[count])
            assert (await finish(runtime.session(name), agent="front")).text == f"{name} here"
        for count, name in ((6, "billing"), (2, "front")):
            turn = await session.resume("hi", checkpoint_id=at[count])
            assert (await turn.result()).text == f"{name} here"


async def test_only_an_agent_that_may_return_gives_the_session_back():
    for may_return, name in ((True, "front"), (False, "billing")):
        async with open_test_runtime(desks(handoff={"may_return": may_return})) as runtime:
            await finish(session := runtime.session("s"), "transfer_to_billing")
            assert (await finish(session, "transfer_to_front")).text == f"{name} here"
            assert (await finish(session, agent="front")).text == f"{name} here"


async def test_a_denied_handoff_changes_nothing_and_queued_input_follows_one_that_is_approved():
    async with open_test_runtime(desks(handoff={"approval": True})) as runtime:
        session = runtime.session("s")
        for approved, name in ((False, "front"), (True, "billing")):
            asked = await finish(session, "transfer_to_billing")
            queued = await session.execute("and", agent="front", on_busy="enqueue")
            await session.submit(asked.pending[0].call_id, approved=approved)
            assert (await queued.result()).text == f"{name} here"


async def test_the_first_agent_s_budget_and_redaction_still_bind():
    class Redact:
        async def on_input(self, ctx, messages):
            return [each.replace(text=each.text.replace("4111", "*")) for each in messages]

    async with open_test_runtime(desks(middleware=[Redact(), Budget(30, "session")])) as runtime:
        await finish(session := runtime.session("s"), "transfer_to_billing")
        assert (await finish(session, "card 4111")).text == "billing here"
        assert ("user", "card *") in await transcript(session)
        assert (await finish(session)).error.cause == "budget"


async def test_of_two_handoffs_in_one_reply_the_first_wins_and_other_calls_end_first():
    async def note() -> str:
        return "noted"

    async def flow(ctx, input):
        return f"flow got {input}"

    tools = [Agent("a", run=flow).as_handoff(), Agent("b", Desk("b")).as_handoff(), note]
    front = scripted([call("transfer_to_a"), call("transfer_to_b"), call("note")], tools=tools)
    async with open_test_runtime([front]) as runtime:
        assert (await finish(session := runtime.session("s"))).text == "flow got go"
        assert {m.name: m.outcome for m in await results(session)} == {
            "transfer_to_a": "ok",
            "transfer_to_b": "error",
            "note": "ok",
        }
    with pytest.raises(InvalidRequestError, match="cannot hand"):
        Agent("c", run=flow, tools=tools)


async def test_agents_that_pass_the_turn_to_and_fro_reach_the_step_limit():
    def passing(request, reply):
        return call(request.tools[0].name)

    b = scripted(*[passing] * 9, name="b", max_steps=5)
    a = scripted(*[passing] * 9, name="a", max_steps=5, tools=[b.as_handoff(may_return=True)])
    async with open_test_runtime([a]) as runtime:
        assert (await finish(runtime.session("s"))).error.cause == "step_limit"


async def test_steering_input_joins_a_turn_that_has_been_handed_back():
    @tool(approval=True)
    async def check() -> str:
        return "checked"

    async with open_test_runtime(desks(check, handoff={"may_return": True})) as runtime:
        await finish(session := runtime.session("s"), "transfer_to_billing")
        asked = await finish(session, "check transfer_to_front")
        steered = await session.execute("and this", agent="front", on_busy="steer")
        await session.submit(asked.pending[0].call_id, approved=True)
        result = await steered.result()
        assert (result.turn_id, result.text) == (asked.turn_id, "front here")


async def test_an_alarm_that_is_set_after_a_handoff_passes_both_agents_middleware():
    class Hide:
        def __init__(self, word):
            self.word = word

        async def on_input(self, ctx, messages):
            return [m.replace(text=m.text.replace(self.word, "*")) for m in messages]

    billing = Agent("billing", Desk("billing"), middleware=[Hide("card")])
    front = Agent("front", Desk("front"), tools=[billing.as_handoff()], middleware=[Hide("pin")])
    async with open_test_runtime([front]) as runtime:
        await finish(session := runtime.session("s"), "transfer_to_billing")
        for agent in ("front", "billing", None):
            stored = await session.set_alarm("a", "card pin", delay=60, agent=agent)
            assert stored.alarm.input == "* *"
