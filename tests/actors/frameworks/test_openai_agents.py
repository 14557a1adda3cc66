"""Agents written as the SDK's manual writes them, with a crash at every commit."""

import dataclasses

import pytest

from cellkeep import Budget, InvalidRequestError
from cellkeep.frameworks import from_openai_agents
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.actors.frameworks import kinds
from tests.fakes.common import Say
from tests.support.helpers import dump, finish, results, scripted, stored_events, transcript

agents = pytest.importorskip("agents", reason="needs openai-agents, from the dev extra")
pydantic = pytest.importorskip("pydantic")


def by_instructions(provider, **replies):
    """Each agent's model is told apart by its instructions, and has a reply for each of its steps."""

    def reply(request):
        messages = request["messages"]
        own = replies[messages[0]["content"]]
        names = {tool["function"]["name"] for tool in request.get("tools", ())}
        made = [
            c for m in messages for c in m.get("tool_calls") or () if c["function"]["name"] in names
        ]
        return own[min(len(made), len(own) - 1)]

    provider.otherwise = reply
    return kinds.sdk_model(provider.base)


async def approving(session, input="go"):
    result = await finish(session, input, run_id="first")
    while result.pending:
        await session.submit(result.pending[0].call_id, approved=True)
        result = await (await session.turn(result.turn_id)).result()
    return result


async def test_a_handoff_with_input_an_approval_a_context_and_typed_output(provider):
    effects = []

    class Reason(pydantic.BaseModel):
        reason: str

    class Receipt(pydantic.BaseModel):
        amount: int

    @dataclasses.dataclass
    class Case:
        reason: str = ""

    async def on_handoff(ctx: agents.RunContextWrapper[Case], data: Reason):
        effects.append("escalated")
        ctx.context.reason = data.reason

    async def is_large(ctx, parameters, call_id):
        return parameters["amount"] > 5

    @agents.function_tool(needs_approval=is_large)
    async def refund(ctx: agents.RunContextWrapper[Case], amount: int) -> str:
        effects.append("refunded")
        return f"{amount} for {ctx.context.reason or 'late'}"

    class Audit(agents.AgentHooks):
        async def on_tool_start(self, context, agent, tool):
            effects.append("started")

    model = by_instructions(
        provider,
        triage=[Say(calls=[("transfer_to_refund_agent", {"reason": "late"})])],
        refunds=[Say(calls=[("refund", {"amount": 9})]), '{"amount": 9}'],
    )
    refunds = agents.Agent(
        "Refund agent",
        instructions="refunds",
        model=model,
        tools=[refund],
        output_type=Receipt,
        hooks=Audit(),
    )
    escalate = agents.handoff(refunds, on_handoff=on_handoff, input_type=Reason)
    triage = agents.Agent("Triage agent", instructions="triage", model=model, handoffs=[escalate])
    whole = []

    async def scenario(runtime):
        effects.clear()
        result = await approving(session := runtime.session("s"))
        assert (result.status, result.output) == ("completed", {"amount": 9}), result.error
        assert len(effects) == len(set(effects))
        ended = [(m.name, m.outcome) for m in await results(session)]
        assert ended in (
            [("transfer_to_refund_agent", "ok"), ("refund", x)] for x in ("ok", "unknown")
        )
        whole.append(list(effects))

    bot = from_openai_agents(triage, context=lambda turn: Case())
    assert await crash_everywhere(scenario, [bot]) >= 10
    assert (bot.name, whole[0]) == ("Triage_agent", ["escalated", "started", "refunded"])
    assert (triage.handoffs, refunds.tools, triage.model) == ([escalate], [refund], model)


async def test_agents_that_hand_to_each_other_and_one_that_is_a_tool(provider, shop):
    model = by_instructions(
        provider,
        front=[Say(calls=[("transfer_to_back", {})])],
        back=[Say(calls=[("translate", {"input": "hi"})]), "It is hola."],
        spanish=["hola"],
    )
    spanish = agents.Agent("spanish", instructions="spanish", model=model)
    back = agents.Agent(
        "back", instructions="back", model=model, tools=[spanish.as_tool("translate", "Do.")]
    )
    front = agents.Agent("front", instructions="front", model=model, handoffs=[back])
    back.handoffs.append(front)

    async def scenario(runtime):
        provider.requests.clear()
        assert (await approving(runtime.session("s"))).text == "It is hola."
        assert sum(each["messages"][0]["content"] == "spanish" for each in provider.requests) <= 1

    await crash_everywhere(scenario, [bot := from_openai_agents(front)])
    async with open_test_runtime([bot]) as runtime:
        result = await finish(session := runtime.session("s"))
        assert [m.result for m in await results(session)][1:] == ["hola"]
        replies = [m.usage for m in (await session.messages()).messages if m.usage]
        assert result.usage.input_tokens > sum(each.input_tokens for each in replies)


async def test_guardrails_run_once_and_what_they_stop_reaches_nobody(provider, tmp_path):
    checked = []

    @agents.input_guardrail
    async def no_homework(ctx, agent, input):
        checked.append(said := input[-1]["content"])
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="homework" in said)

    @agents.output_guardrail
    async def no_secrets(ctx, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="sk-123" in output)

    @agents.tool_output_guardrail
    def redact(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("[redacted]")

    @agents.function_tool(needs_approval=True, tool_output_guardrails=[redact])
    def read() -> str:
        return "sk-123"

    agent = agents.Agent(
        "bot",
        model=kinds.sdk_model(provider.base),
        tools=[read],
        input_guardrails=[no_homework],
        output_guardrails=[no_secrets],
    )
    async with open_test_runtime([from_openai_agents(agent)], path=tmp_path) as runtime:
        session = runtime.session("s")
        assert "InputGuardrail" in (await finish(session, "homework")).error.message
        assert provider.requests == []
        provider.script = ["It is sk-123."]
        turn = await session.execute("tell")
        assert "sk-123" not in str([event async for event in turn.events()])
        assert "OutputGuardrail" in (await turn.result()).error.message
        provider.script = [Say(calls=[("read", {})]), "Fine."]
        assert (await approving(session, "read")).text == "Fine."
        assert checked == ["homework", "tell", "read"]
        assert "homework" not in str(provider.requests)
        assert [m.result for m in await results(session)] == ["[redacted]"]
        assert "sk-123" not in str(await stored_events(session)) + str(dump(tmp_path))


async def test_a_model_by_name_a_tool_that_fails_and_one_that_ends_the_turn(provider, shop):
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=provider.base, api_key="sk-secret")
    config = agents.RunConfig(
        model_provider=agents.OpenAIProvider(openai_client=client, use_responses=False)
    )
    tools = list(map(agents.function_tool, shop.tools))
    stops = agents.StopAtTools(stop_at_tool_names=["pay"])
    agent = agents.Agent("bot", model="tiny", tools=tools, tool_use_behavior=stops)
    async with open_test_runtime([from_openai_agents(agent, run_config=config)]) as runtime:
        session = runtime.session("s")
        assert (await finish(session, "call broken")).status == "completed"
        assert (await finish(session, "call pay")).output == "paid x"
        assert [m.outcome for m in await results(session)] == ["error", "ok"]
        assert (await finish(session, "again")).text == "again 3"


async def test_what_cannot_be_made_safe_is_refused_by_name(provider, shop):
    model = by_instructions(
        provider,
        outer=[Say(calls=[("ask", {"input": "x"})])],
        inner=[Say(calls=[("pay", {"what": "x"})])],
    )
    pay = agents.function_tool(shop.tools[1], needs_approval=True)
    inner = agents.Agent("inner", instructions="inner", model=model, tools=[pay])
    outer = agents.Agent(
        "outer", instructions="outer", model=model, tools=[inner.as_tool("ask", "Ask.")]
    )
    async with open_test_runtime([from_openai_agents(outer)]) as runtime:
        assert ((await finish(runtime.session("s"))).error.cause, shop.ran) == (
            "nested_approval",
            [],
        )
    with pytest.raises(InvalidRequestError, match="LocalShellTool"):
        from_openai_agents(agents.Agent("a", tools=[agents.LocalShellTool(print)]))
    with pytest.raises(InvalidRequestError, match=r"agents\.Agent"):
        from_openai_agents(scripted("hi"))


@pytest.mark.parametrize("kind", kinds.ALL)
async def test_a_spent_budget_stops_any_framework_before_it_asks(provider, shop, kind):
    budget = Budget(cost=1e-9, per="month", key=lambda ctx: "acme", prices={"tiny": (1, 1)})
    async with open_test_runtime([kind(provider.base, shop.tools, middleware=[budget])]) as runtime:
        assert (await finish(runtime.session("a"), "call look")).error.cause == "budget"
        assert (await finish(runtime.session("b"), "hello")).error.cause == "budget"
        assert len(provider.requests) == 1


@pytest.mark.parametrize("kind", kinds.WITH_APPROVALS)
async def test_a_framework_s_agent_takes_a_session_over(provider, shop, kind):
    from cellkeep.testing import call

    front = scripted(
        call("transfer_to_bot"), name="front", tools=[kind(provider.base).as_handoff()]
    )
    async with open_test_runtime([front]) as runtime:
        assert (await finish(session := runtime.session("s"))).text.startswith(
            "Got The conversation"
        )
        assert (await finish(session, "again", agent="front")).text == "again 2"
        assert len(await transcript(session)) == 6


@pytest.mark.parametrize("kind", kinds.ALL)
async def test_a_spent_budget_keeps_the_results_of_the_step_before(provider, shop, kind):
    async with open_test_runtime(
        [kind(provider.base, shop.tools, middleware=[Budget(1)])]
    ) as runtime:
        assert (await finish(session := runtime.session("s"), "call pay")).error.cause == "budget"
        assert [(m.outcome, m.result) for m in await results(session)] == [("ok", "paid x")]


@pytest.mark.parametrize(
    ("prices", "cause", "inner_calls"),
    [({"big": (1e6, 1e6)}, "budget", 1), ({}, "unknown_price", 0)],
)
async def test_an_agent_in_a_tool_is_held_to_the_budget_at_its_own_price(
    provider, shop, prices, cause, inner_calls
):
    model = by_instructions(
        provider,
        outer=[Say(calls=[("ask", {"input": "x"})])],
        inner=[Say(calls=[("pay", {"what": "x"})])],
    )
    (big := kinds.sdk_model(provider.base)).model = "big"
    pay = agents.function_tool(shop.tools[1])
    inner = agents.Agent("inner", instructions="inner", model=big, tools=[pay])
    outer = agents.Agent(
        "outer", instructions="outer", model=model, tools=[inner.as_tool("ask", "")]
    )
    budget = Budget(cost=1, per="day", key=lambda ctx: "acme", prices={"tiny": (0, 0), **prices})
    async with open_test_runtime([from_openai_agents(outer, middleware=[budget])]) as runtime:
        assert (await finish(runtime.session("s"))).error.cause == cause
    assert [each["model"] for each in provider.requests] == ["tiny"] + ["big"] * inner_calls


async def test_a_retry_goes_on_with_the_agent_that_had_the_turn(provider):
    effects = []

    @agents.input_guardrail
    async def check(ctx, agent, input):
        effects.append(input[-1]["content"])
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    @agents.function_tool(failure_error_function=None)
    def flaky() -> str:
        raise OSError

    model = by_instructions(
        provider,
        triage=[Say(calls=[("transfer_to_billing", {})])] * 2,
        billing=[Say(calls=[("flaky", {})]), "Sorry."],
    )
    billing = agents.Agent("billing", instructions="billing", model=model, tools=[flaky])
    escalate = agents.handoff(billing, on_handoff=lambda ctx: effects.append("ticket"))
    triage = agents.Agent(
        "triage", instructions="triage", model=model, handoffs=[escalate], input_guardrails=[check]
    )
    async with open_test_runtime([from_openai_agents(triage)]) as runtime:
        session = runtime.session("s")
        assert (await finish(session, "go")).status == "failed"
        assert (await (await session.retry()).result()).text == "Sorry."
        assert effects == ["go", "ticket"]
        await finish(session, "again")
        assert effects[2:] == ["again", "ticket"]


async def test_a_replay_is_offered_a_tool_that_has_since_been_disabled(provider):
    coupons = ["SAVE"]

    @agents.function_tool(is_enabled=lambda ctx, agent: bool(coupons))
    def coupon() -> str:
        return coupons.pop()

    @agents.function_tool(needs_approval=True)
    def refund() -> str:
        return "refunded"

    provider.script = [Say(calls=[("coupon", {})]), Say(calls=[("refund", {})]), "Done."]
    agent = agents.Agent("bot", model=kinds.sdk_model(provider.base), tools=[coupon, refund])
    async with open_test_runtime([from_openai_agents(agent)]) as runtime:
        assert (await approving(session := runtime.session("s"))).text == "Done."
        assert [m.result for m in await results(session)] == ["SAVE", "refunded"]
    assert [len(each["tools"]) for each in provider.requests] == [2, 1, 1]


async def test_a_guardrail_sees_the_user_s_input_after_a_handoff_and_later_turns_work(provider):
    from cellkeep.testing import call

    @agents.input_guardrail
    async def check(ctx, agent, input):
        is_rude = input[-1]["content"] == "rude" or "rude" in str(input)
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=is_rude)

    agent = agents.Agent("bot", model=kinds.sdk_model(provider.base), input_guardrails=[check])
    bot = from_openai_agents(agent)
    front = scripted(call("transfer_to_bot"), name="front", tools=[bot.as_handoff()])
    async with open_test_runtime([front]) as runtime:
        assert (await finish(session := runtime.session("s"), "rude")).error.cause == "guardrail"
        assert (await (await session.retry()).result()).error.cause == "guardrail"
        assert (await finish(session, "polite")).status == "completed"
    with pytest.raises(InvalidRequestError, match="cannot give a session back"):
        bot.as_handoff(may_return=True)


async def test_a_replay_does_not_make_the_instructions_of_a_recorded_reply_again(provider):
    made = []

    def instructions(ctx, agent):
        made.append(f"Step {len(made) + 1}")
        return made[-1]

    @agents.function_tool(needs_approval=True)
    def refund() -> str:
        return "refunded"

    provider.script = [Say(calls=[("refund", {})]), "Done."]
    model = kinds.sdk_model(provider.base)
    agent = agents.Agent("bot", model=model, instructions=instructions, tools=[refund])
    async with open_test_runtime([from_openai_agents(agent)]) as runtime:
        assert (await approving(runtime.session("s"))).text == "Done."
    sent = [each["messages"][0]["content"] for each in provider.requests]
    assert sent == made == ["Step 1", "Step 2"]
