"""A replay repeats no effect, and loses nothing that the turn has changed or spent."""

import dataclasses
import threading

import pytest

from cellkeep.frameworks import from_langgraph, from_pydantic_ai
from cellkeep.testing import crash_everywhere, open_test_runtime
from tests.actors.frameworks import kinds
from tests.actors.frameworks.conftest import brain
from tests.fakes.common import Refusal, Say
from tests.support.helpers import dump, eventually, finish, until

pytest.importorskip("langchain", reason="needs the dev extra")

import pydantic
import pydantic_ai as ai
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from pydantic_ai.capabilities import Hooks


@dataclasses.dataclass
class Cart:
    prices: list[int] = dataclasses.field(default_factory=list)
    coupon: str | None = None
    extra: object = None


class Shopper:
    def __init__(self, shared=None):
        self.cart, self.lock, self.shared = Cart(), threading.Lock(), shared


def shop_with(provider, deps, charges, change=None):
    def add(ctx: ai.RunContext, what: str) -> str:
        ctx.deps.cart.prices.append(300)
        ctx.deps.cart.coupon = "TEA"
        if change:
            change(ctx.deps)
        return "added"

    def pay(ctx: ai.RunContext, what: str) -> str:
        charges.append((sum(ctx.deps.cart.prices), ctx.deps.cart.coupon))
        return "paid"

    def model(request):
        done = sum(message["role"] == "tool" for message in request["messages"])
        return Say("", [(["add", "add", "pay"][done], {"what": "x"})]) if done < 3 else "Thanks."

    provider.otherwise = model
    tools = [add, ai.Tool(pay, requires_approval=True)]
    agent = ai.Agent(kinds.pydantic_model(provider.base), tools=tools)
    return from_pydantic_ai(agent, name="shop", deps=deps, on_crash={"add": "rerun"})


async def approved(session, asked):
    for call in asked.pending:
        await session.submit(call.call_id, approved=True)
    return await (await session.turn(asked.turn_id)).result()


async def test_what_tools_change_in_deps_outlasts_an_approval_and_any_crash(provider):
    charges = []

    async def scenario(runtime):
        charges.clear()
        session = runtime.session("s")
        result = await approved(session, await finish(session, "Buy.", run_id="first"))
        assert result.text == "Thanks."
        assert charges == [(600, "TEA")] or (runtime.crashes and not charges)

    assert await crash_everywhere(scenario, [shop_with(provider, lambda _: Shopper(), charges)]) > 8


async def test_a_retry_has_what_the_failed_run_changed_in_deps(provider):
    charges = []
    async with open_test_runtime([shop_with(provider, lambda _: Shopper(), charges)]) as runtime:
        session, model = runtime.session("s"), provider.otherwise

        def down_at_the_end(request):
            if len(request["messages"]) == 5:
                raise Refusal("Down.", status=503)
            return model(request)

        provider.otherwise = down_at_the_end
        assert (await finish(session, "Buy.")).status == "failed"
        provider.otherwise = model
        await approved(session, await (await session.retry()).result())
    assert charges == [(600, "TEA")]


async def test_deps_that_the_program_keeps_are_not_changed_twice(provider):
    charges, kept, visits = [], {}, []

    def deps(turn):
        return kept.setdefault(turn.session_id, Shopper(visits))

    agent = shop_with(provider, deps, charges, lambda deps: deps.shared.append(1))
    async with open_test_runtime([agent]) as runtime:
        sessions = [runtime.session(id) for id in "ab"]
        for session, asked in [(each, await finish(each, "Buy.")) for each in sessions]:
            assert (await approved(session, asked)).status == "completed"
    assert (charges, len(visits)) == ([(600, "TEA")] * 2, 4)


@pytest.mark.parametrize("trouble", ["cannot be stored", "another value"])
async def test_a_change_that_cannot_be_made_again_fails_the_turn_by_name(provider, trouble):
    charges, made = [], []

    def deps(turn):
        made.append(shopper := Shopper())
        shopper.cart.prices += [len(made)] * (trouble == "another value")
        return shopper

    def change(deps):
        deps.cart.extra = threading.Lock() if trouble == "cannot be stored" else None

    async with open_test_runtime([shop_with(provider, deps, charges, change)]) as runtime:
        session = runtime.session("s")
        error = (await approved(session, await finish(session, "Buy."))).error
    assert (error.cause, charges) == ("replay_diverged", [])
    assert "deps.cart." in error.message
    assert trouble in error.message


async def test_what_a_node_changes_in_the_context_outlasts_an_interrupt():
    def add(state, runtime: Runtime[Cart]):
        runtime.context.prices.append(300)

    def pay(state, runtime: Runtime[Cart]):
        interrupt("Pay?", response_schema=bool)
        return {"messages": [("assistant", str(runtime.context.prices))]}

    graph = StateGraph(MessagesState, context_schema=Cart).add_sequence([add, pay])
    agent = from_langgraph(graph.add_edge(START, "add").compile(), context=lambda _: Cart())
    async with open_test_runtime([agent]) as runtime:
        session = runtime.session("s")
        assert (await approved(session, await finish(session))).text == "[300]"


class Receipt(pydantic.BaseModel):
    number: int


async def test_an_output_function_and_its_validator_run_once_whatever_crashes(provider):
    booked, checked, endings = [], [], set()

    def book(what: str) -> Receipt:
        booked.append(what)
        return Receipt(number=len(booked))

    agent = ai.Agent(kinds.pydantic_model(provider.base), name="bot", output_type=book)

    @agent.output_validator
    def check(receipt):
        checked.append(receipt.number)
        if receipt.number == 1:
            raise ai.ModelRetry("Book another.")
        return receipt

    provider.otherwise = lambda request: Say(
        "", [("final_result", {"what": str(len(request["messages"]))})]
    )

    async def scenario(runtime):
        booked.clear(), checked.clear()
        result = await finish(runtime.session("s"), "Book.", run_id="first")
        assert len(set(booked)) == len(booked) == len(checked)
        endings.add(result.error.cause if result.error else result.output["number"])

    await crash_everywhere(scenario, [from_pydantic_ai(agent)])
    assert endings == {2, "tool_cut_off"}


async def test_an_agent_that_a_tool_runs_with_the_turn_s_usage_is_counted(provider):
    inner = ai.Agent("test")
    totals, hooks = [], Hooks()
    hooks.on.after_run(lambda ctx, *, result: totals.append(ctx.usage) or result)

    async def look(ctx: ai.RunContext, what: str) -> str:
        return (await inner.run("Look closely.", usage=ctx.usage)).output

    outer = ai.Agent(kinds.pydantic_model(provider.base), tools=[look], capabilities=[hooks])
    async with open_test_runtime([from_pydantic_ai(outer, name="bot")]) as runtime:
        usage = (await finish(runtime.session("s"), "call look look")).usage
    assert (totals[0].requests, len(provider.requests)) == (4, 2)
    assert (usage.input_tokens, usage.output_tokens) == (
        totals[0].input_tokens,
        totals[0].output_tokens,
    )


@pytest.mark.parametrize("kind", [kinds.pydantic_ai, kinds.create_agent])
async def test_a_call_that_a_crash_cuts_off_is_counted_once_as_an_estimate(
    provider, kind, tmp_path
):
    provider.otherwise = lambda _: Say("Let me", hangs=True)
    async with open_test_runtime([kind(provider.base)], path=tmp_path) as runtime:
        session = runtime.session("s")
        turn = await session.execute("word " * 80)
        await until(turn.events(), "text_delta")
        await eventually(lambda: "asking" in "".join(dump(tmp_path)))
        provider.otherwise = brain
        await runtime.crash()
        result = await (await session.turn(turn.id)).result()
        assert 100 <= result.usage.estimated_tokens <= 110
        assert (await finish(session, "again")).usage.estimated_tokens == 0


async def test_a_hook_s_change_to_an_old_message_is_stored(provider):
    hooks = Hooks()

    @hooks.on.before_model_request
    def forget_cards(ctx, request):
        if len(request.messages) == 5:
            request.messages[0].parts[0].content = "[card]"
        return request

    agent = ai.Agent(kinds.pydantic_model(provider.base), name="bot", capabilities=[hooks])
    async with open_test_runtime([from_pydantic_ai(agent)]) as runtime:
        session = runtime.session("s")
        for text in ("4000123412341234", "two", "three", "four"):
            await finish(session, text)
        await runtime.restart()
        await finish(session, "five")
    assert [request["messages"][0]["content"] for request in provider.requests[2:]] == [
        "[card]"
    ] * 3


async def test_a_cache_that_a_tenant_s_sessions_share_is_left_alone(provider):
    charges, caches = [], {"a": [], "b": []}

    def deps(turn):
        return Shopper(caches[turn.session_id[0]])

    agent = shop_with(provider, deps, charges, lambda deps: deps.shared.append(1))
    async with open_test_runtime([agent]) as runtime:
        sessions = [runtime.session(id) for id in ("a1", "b1", "a2", "b2")]
        for session, asked in [(each, await finish(each, "Buy.")) for each in sessions]:
            assert (await approved(session, asked)).status == "completed"
    assert (charges, caches) == ([(600, "TEA")] * 4, {"a": [1] * 4, "b": [1] * 4})


class Visit(pydantic.BaseModel):
    _steps: int = 0


class Tally:
    __slots__ = ("_steps",)

    def __init__(self):
        self._steps = 0


@pytest.mark.parametrize("kind", [Visit, Tally])
async def test_private_fields_and_slots_are_carried_over(provider, kind):
    made = []

    def deps(turn):
        made.append(Shopper((kind(), [])))
        return made[-1]

    def change(deps):
        deps.shared[0]._steps += 1
        deps.shared[1].append("step")

    async with open_test_runtime([shop_with(provider, deps, [], change)]) as runtime:
        session = runtime.session("s")
        await approved(session, await finish(session, "Buy."))
    assert (made[1].shared[0]._steps, made[1].shared[1]) == (2, ["step"] * 2)
