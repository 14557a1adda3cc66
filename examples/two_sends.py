"""Two messages reach one conversation at once, as they do from two tabs or a double click.

On LangGraph's own SQLite checkpointer both runs start from the same checkpoint, and the one that
ends last hides the other. In cellkeep, the same graph takes them one after the other.

It needs the `langgraph` extra, and `pip install langgraph-checkpoint-sqlite`.
"""

import asyncio
import tempfile
from typing import Any

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from cellkeep.aio import open_runtime
from cellkeep.frameworks import from_langgraph

SENDS = ["Book a table.", "Book a taxi."]


async def chat(state: MessagesState) -> dict[str, Any]:
    await asyncio.sleep(0.2)  # A model takes a while.
    return {"messages": [("assistant", f"Done: {state['messages'][-1].text}")]}


builder = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat")


def texts_of(state: dict[str, Any]) -> list[str]:
    return [str(message.text) for message in state["messages"]]


async def on_its_own_checkpointer(folder: str) -> list[str]:
    async with AsyncSqliteSaver.from_conn_string(f"{folder}/graph.sqlite") as saver:
        graph, thread = builder.compile(saver), {"configurable": {"thread_id": "ada"}}
        sends = [graph.ainvoke({"messages": [text]}, thread, durability="sync") for text in SENDS]
        await asyncio.gather(*sends)
        return texts_of((await graph.aget_state(thread)).values)


async def in_cellkeep(folder: str) -> list[str]:
    agent = from_langgraph(builder.compile(), output=texts_of)
    async with open_runtime(f"{folder}/cellkeep", [agent]) as runtime:
        session = runtime.session("ada")
        turns = await asyncio.gather(*(session.execute(text, on_busy="enqueue") for text in SENDS))
        return max([(await turn.result()).output for turn in turns], key=len)


async def main(folder: str) -> None:
    for name, run in [("SqliteSaver", on_its_own_checkpointer), ("cellkeep", in_cellkeep)]:
        state = await run(folder)
        print(f"{name}: {sum(f'Done: {text}' in state for text in SENDS)} of 2 turns kept", state)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
