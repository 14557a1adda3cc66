"""A `ToolNode`'s tools run side by side, and each answer must reach the one that asked."""

import asyncio
import contextlib
import random
import sqlite3
import time

import pytest

from cellkeep import RunSupersededError, open_runtime
from cellkeep.frameworks import TurnContext, from_langgraph
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.testing import open_test_runtime
from tests.actors.cells import bank
from tests.support.helpers import finish, results

pytest.importorskip("langgraph", reason="needs the langgraph extra")

from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.types import interrupt


def calling(function, orders, is_nested=False, **options):
    """An agent whose first reply calls `function` once for each order."""
    kind = "coroutine" if asyncio.iscoroutinefunction(function) else "func"
    tool = StructuredTool.from_function(**{kind: function}, name="act", description="Act.")

    def chat(state):
        if (last := state["messages"][-1]).type == "tool":
            return {"messages": [AIMessage(str(last.content))]}
        calls = [{"id": f"c{n}", "name": "act", "args": {"order": n}} for n in orders]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_node(chat).add_node("tools", ToolNode([tool]))
    graph.add_edge(START, "chat").add_edge("tools", "chat")
    graph.add_conditional_edges("chat", tools_condition)
    if is_nested:
        graph = StateGraph(MessagesState).add_node("sub", graph.compile()).add_edge(START, "sub")
    return from_langgraph(graph.compile(), name="graph", **options)


@pytest.mark.parametrize(("is_async", "questions"), [(False, 1), (True, 1), (False, 2), (True, 2)])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_only_the_calls_that_were_approved_run(is_async, questions, is_nested, caplog):
    dice, paid, orders = random.Random(0), [], range(8)

    def ask_and_pay(order):
        answers = [
            interrupt({"order": order, "n": n}, response_schema=bool) for n in range(questions)
        ]
        if all(answers):
            paid.append(order)

    def plain(order: int):
        time.sleep(dice.random() / 200)  # So that they reach their questions in a new order.
        ask_and_pay(order)

    async def awaited(order: int):
        await asyncio.sleep(dice.random() / 200)
        ask_and_pay(order)

    agent = calling(awaited if is_async else plain, orders, is_nested)
    async with open_test_runtime([agent]) as runtime:
        turn, asked = await (session := runtime.session("s")).execute("go"), []
        while (result := await turn.result()).pending:
            (call,) = result.pending
            asked.append((order := call.arguments["order"], call.arguments["n"]))
            await session.submit(
                call.call_id, approved=order % 2 == 0 or asked[-1][1] < questions - 1
            )
    assert (result.status, sorted(paid)) == ("completed", [0, 2, 4, 6])
    assert sorted(asked) == [(order, n) for order in orders for n in range(questions)]
    assert caplog.messages == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_subgraph_s_tool_starts_only_once_that_is_on_disk(tmp_path, is_async):
    """There LangChain calls its handlers in an order that differs from run to run."""
    noted = []

    def plain(order: int, runtime: ToolRuntime[TurnContext]):
        path = Folder(tmp_path).session_path(runtime.context.session_id)
        with contextlib.closing(sqlite3.connect(path)) as db:
            noted.extend(db.execute("SELECT count(*) FROM _ck_steps WHERE result LIKE '%started%'"))

    async def awaited(order: int, runtime: ToolRuntime[TurnContext]):
        plain(order, runtime)

    agent = calling(awaited if is_async else plain, [1], True, context=lambda turn: turn)
    async with open_runtime(tmp_path, [agent]) as runtime:
        for number in range(12):
            await finish(runtime.session(f"s{number}"))
    assert noted == [(1,)] * 12


@pytest.mark.parametrize("answer", [{"result": "many"}, {"error": "no"}])
async def test_a_retry_does_not_ask_for_a_tool_that_has_ended(answer):
    def days(order: int):
        return interrupt("Days?", response_schema=int)

    async with open_test_runtime([calling(days, [1])]) as runtime:
        turn = await (session := runtime.session("s")).execute("go")
        await session.submit((await turn.result()).pending[0].call_id, **answer)
        assert (await turn.result()).status == "failed"
        assert (await (await session.retry()).result()).status == "completed"
        assert "ok" not in [each.outcome for each in await results(session) if each.name == "act"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_reaches_a_cell_until_its_run_is_over(is_async):
    kept = []

    def plain(order: int, runtime: ToolRuntime[TurnContext]):
        kept.append(runtime.context)
        return bank.deposit(runtime.context.blocking_board("account"), order)

    async def awaited(order: int, runtime: ToolRuntime[TurnContext]):
        kept.append(runtime.context)
        return await bank.deposit(runtime.context.board("account"), order)

    agent = calling(awaited if is_async else plain, [5], context=lambda turn: turn)
    async with open_test_runtime([agent], cells=[bank.account]) as runtime:
        result = await finish(runtime.session("s"))
        assert (result.text, result.turn_id) == ("5", kept[0].turn_id)
        with pytest.raises(RunSupersededError):
            await bank.deposit(kept[0].board("account"), 1)
        assert await bank.balance(runtime.session("account")) == 5
