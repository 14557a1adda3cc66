"""One graph, with a chat model and a `ToolNode`, in cellkeep or on LangGraph's SQLite checkpointer.

Further arguments: `cellkeep`, `threads` or `asyncio`; and `delta` for a DeltaChannel.
"""

import asyncio
import concurrent.futures
import sys
import time
import uuid
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from workload import DELTA, DELTAS, QUESTION, RESULT, arguments, report


def extend(messages, writes):
    return [*messages, *(message for write in writes for message in write)]


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(extend, snapshot_frequency=100)]


class Scripted(BaseChatModel):
    _llm_type = "scripted"

    def _generate(self, *arguments, **named):
        raise NotImplementedError("Every contender must stream.")

    def _stream(self, messages, *arguments, **named):
        for _ in range(DELTAS):
            yield ChatGenerationChunk(message=AIMessageChunk(DELTA))
        if messages[-1].type == "human":
            calls = [{"name": "lookup", "args": "{}", "id": uuid.uuid4().hex, "index": 0}]
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls))

    async def _astream(self, messages, *arguments, **named):
        for chunk in self._stream(messages):
            yield chunk


def build(saver=None):
    model, is_async = Scripted(), "threads" not in sys.argv

    def chat(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def async_chat(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def async_lookup():
        return RESULT

    async def async_route(state):
        return tools_condition(state)

    lookup = tool("lookup", description="Look.")(async_lookup if is_async else lambda: RESULT)
    graph = StateGraph(DeltaState if "delta" in sys.argv else MessagesState)
    graph.add_node("chat", async_chat if is_async else chat).add_node("tools", ToolNode([lookup]))
    graph.add_edge(START, "chat").add_edge("tools", "chat")
    graph.add_conditional_edges("chat", async_route if is_async else lambda s: tools_condition(s))
    return graph.compile(checkpointer=saver)


def turns_of(lane):
    for name in lane:
        for _ in range(turns):
            yield {"messages": [HumanMessage(QUESTION)]}, {"configurable": {"thread_id": name}}


def is_delta(part):
    return part[0].content == DELTA


def with_threads():
    def converse(lane):
        return sum(is_delta(p) for turn in turns_of(lane) for p in graph.stream(*turn, **OPTIONS))

    with SqliteSaver.from_conn_string(f"{folder}/graph.sqlite") as saver:
        graph, began = build(saver), time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
            deltas = sum(threads.map(converse, lanes))
        seconds = time.perf_counter() - began
        states = [
            graph.get_state({"configurable": {"thread_id": n}}) for each in lanes for n in each
        ]
        report(seconds, deltas, sum(len(state.values["messages"]) for state in states))


async def with_asyncio():
    async def converse(lane):
        return sum(
            [is_delta(p) for t in turns_of(lane) async for p in graph.astream(*t, **OPTIONS)]
        )

    async with AsyncSqliteSaver.from_conn_string(f"{folder}/graph.sqlite") as saver:
        graph, began = build(saver), time.perf_counter()
        deltas = sum(await asyncio.gather(*map(converse, lanes)))
        seconds = time.perf_counter() - began
        threads = [{"configurable": {"thread_id": name}} for lane in lanes for name in lane]
        states = [await graph.aget_state(thread) for thread in threads]
        report(seconds, deltas, sum(len(state.values["messages"]) for state in states))


def in_cellkeep():
    import trio

    from cellkeep import open_runtime
    from cellkeep.frameworks import from_langgraph

    agent = from_langgraph(build(), output=lambda state: len(state["messages"]))
    deltas, in_states = 0, 0

    async def converse(runtime, lane):
        nonlocal deltas, in_states
        for name in lane:
            for _ in range(turns):
                turn = await runtime.session(name).execute(QUESTION)
                async for event in turn.events():
                    if event.type in ("text_delta", "partial"):
                        deltas += len(event.text) // len(DELTA)
            last = await turn.result()
            in_states += last.output

    async def main():
        async with open_runtime(folder, [agent]) as runtime:
            began = time.perf_counter()
            async with trio.open_nursery() as nursery:
                for lane in lanes:
                    nursery.start_soon(converse, runtime, lane)
            seconds = time.perf_counter() - began
            listed = (await runtime.sessions(limit=1000)).sessions
        assert in_states == sum(info.message_count for info in listed)
        report(seconds, deltas, in_states)

    trio.run(main)


OPTIONS = {"stream_mode": "messages", "durability": "sync"}
folder, at_once, in_a_row, turns = arguments()
lanes = [[f"{a}-{b}" for b in range(in_a_row)] for a in range(at_once)]
if "cellkeep" in sys.argv:
    in_cellkeep()
else:
    with_threads() if "threads" in sys.argv else asyncio.run(with_asyncio())
