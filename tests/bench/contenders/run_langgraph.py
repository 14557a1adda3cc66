"""LangGraph on SQLite, synced. Further arguments: `delta` for DeltaChannel, `async` for asyncio.

Deltas go through the stream writer, which is far lighter than a fake chat model's callbacks.
"""

import asyncio
import concurrent.futures
import sys
import time
import uuid
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from workload import DELTA, DELTAS, QUESTION, REPLY, RESULT, arguments, report


def extend(messages, writes):
    return [*messages, *(message for write in writes for message in write)]


class DeltaState(TypedDict):
    messages: Annotated[
        list, DeltaChannel(extend, snapshot_frequency=1000 if "rare-snapshots" in sys.argv else 100)
    ]


def model(state, writer):
    for _ in range(DELTAS):
        writer(DELTA)
    calls = [{"name": "lookup", "args": {}, "id": uuid.uuid4().hex}]
    return {
        "messages": [
            AIMessage(REPLY, tool_calls=calls if state["messages"][-1].type == "human" else [])
        ]
    }


def lookup(state):
    return {
        "messages": [ToolMessage(RESULT, tool_call_id=state["messages"][-1].tool_calls[0]["id"])]
    }


def route(state):
    return "lookup" if state["messages"][-1].tool_calls else END


async def async_model(state, writer):
    return model(state, writer)


async def async_lookup(state):
    return lookup(state)


async def async_route(state):
    return route(state)


def build(saver, model, lookup, route):
    graph = StateGraph(DeltaState if "delta" in sys.argv else MessagesState)
    graph.add_node("model", model).add_node("lookup", lookup)
    graph.add_edge(START, "model").add_edge("lookup", "model").add_conditional_edges("model", route)
    return graph.compile(checkpointer=saver)


def turns_of(lane):
    for config in lane:
        for _ in range(turns):
            yield {"messages": [HumanMessage(QUESTION)]}, config


def with_threads():
    def converse(lane):
        return sum(1 for turn in turns_of(lane) for _ in graph.stream(*turn, **OPTIONS))

    with SqliteSaver.from_conn_string(f"{folder}/graph.sqlite") as saver:
        graph, began = build(saver, model, lookup, route), time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
            deltas = sum(threads.map(converse, lanes))
        seconds = time.perf_counter() - began
        report(
            seconds,
            deltas,
            sum(len(graph.get_state(c).values["messages"]) for lane in lanes for c in lane),
        )


async def with_asyncio():
    async def converse(lane):
        return len([1 for turn in turns_of(lane) async for _ in graph.astream(*turn, **OPTIONS)])

    async with AsyncSqliteSaver.from_conn_string(f"{folder}/graph.sqlite") as saver:
        graph, began = build(saver, async_model, async_lookup, async_route), time.perf_counter()
        deltas = sum(await asyncio.gather(*map(converse, lanes)))
        seconds = time.perf_counter() - began
        states = [await graph.aget_state(config) for lane in lanes for config in lane]
        report(seconds, deltas, sum(len(state.values["messages"]) for state in states))


OPTIONS = {"stream_mode": "custom", "durability": "sync"}
folder, at_once, in_a_row, turns = arguments()
lanes = [
    [{"configurable": {"thread_id": f"{a}-{b}"}} for b in range(in_a_row)] for a in range(at_once)
]
asyncio.run(with_asyncio()) if "async" in sys.argv else with_threads()
