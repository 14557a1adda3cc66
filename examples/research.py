"""A lead agent hands three questions to sub-agents, which work side by side in their own files."""

import os
import tempfile

import trio

from cellkeep import Agent, open_runtime, tool

MODEL = os.environ.get("MODEL", "demo")
LIBRARY = {"trio": "an async library", "sqlite": "a database in a file", "h11": "HTTP without I/O"}


@tool(on_crash="rerun")
async def search(topic: str) -> str:
    """Look a topic up."""
    await trio.sleep(0.5)
    return f"{topic} is {LIBRARY.get(topic.lower(), 'not in the library')}"


# `cellkeep serve` takes the first Agent at the top level as its default, so this one is inline.
lead = Agent(
    "lead",
    MODEL,
    "Give each question to a researcher, all at once, and sum up.",
    tools=[Agent("researcher", MODEL, "Search, then answer.", tools=[search]).as_tool()],
)


async def main(folder: str) -> None:
    async with open_runtime(folder, agents=[lead]) as runtime:
        questions = "; ".join(f'Researcher, search "{topic}"' for topic in LIBRARY)
        turn = await runtime.session("report").execute(questions)
        async for event in turn.events():
            if event.type in ("child_started", "child_finished"):
                print(event.type, event.child)
        print((await turn.result()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
