"""A LangGraph graph whose `interrupt()` outlives its process. It needs the `langgraph` extra.

It runs offline, since its `chat` node stands in for a model. In yours, that node would return
`model.bind_tools([refund]).invoke(state["messages"])`.
"""

import tempfile
from typing import Any

import trio
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

from cellkeep import open_runtime
from cellkeep.frameworks import from_langgraph


@tool
def refund(order_id: int) -> str:
    """Pay an order back."""
    if not interrupt({"refund": order_id}, response_schema=bool):
        return "The refund was refused."
    return f"Refunded order {order_id}"


def chat(state: MessagesState) -> dict[str, Any]:
    last = state["messages"][-1]
    if last.type == "tool":
        reply = AIMessage(last.content)
    elif "refund" in last.text:
        reply = AIMessage("", tool_calls=[{"id": "1", "name": "refund", "args": {"order_id": 7}}])
    else:
        reply = AIMessage(f"The graph remembers {len(state['messages'])} messages.")
    return {"messages": [reply]}


builder = StateGraph(MessagesState).add_node(chat).add_node("tools", ToolNode([refund]))
builder.add_edge(START, "chat").add_conditional_edges("chat", tools_condition)
builder.add_edge("tools", "chat")

support = from_langgraph(builder.compile(), name="support")


async def main(folder: str) -> None:
    async with open_runtime(folder, [support]) as runtime:
        turn = await runtime.session("ada").execute("Please refund order 7.")
        (asked,) = (await turn.result()).pending
        print("Waiting for approval:", asked.arguments)

    # This could be another process, days later.
    async with open_runtime(folder, [support]) as runtime:
        session = runtime.session("ada")
        await session.submit(asked.call_id, approved=True)
        print((await (await session.turn(turn.id)).result()).text)
        print((await (await session.execute("Thanks!")).result()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
