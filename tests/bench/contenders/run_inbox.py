"""Real sessions with labels, half of them waiting for an approval, and listings of them over HTTP."""

import functools
import json
import sys
import time

import httpx2
import trio

from cellkeep import Agent, open_runtime, serve, tool
from cellkeep.testing import ScriptedModel, call

pay = tool(name="pay", approval=True)(lambda: "paid")
AGENTS = [
    Agent("asks", ScriptedModel(call("pay")), tools=[pay]),
    Agent("done", ScriptedModel("ok")),
]
# Each with how many entries it must give; None is a full page.
QUERIES = {
    "inbox": ("pending", {}, None),
    "inbox_by_label": ("pending", {"label.owner": "0"}, 1),
    "rare_label": ("sessions", {"label.owner": "0"}, 1),
    "common_label": ("sessions", {"label.team": "all", "status": "paused"}, None),
    "two_labels": ("sessions", {"label.team": "all", "label.owner": "0"}, 1),
    "no_match": ("sessions", {"label.team": "all", "status": "failed"}, 0),
}


async def fill(runtime, numbers):
    for number in numbers:
        session = runtime.session(str(number))
        await session.set_labels({"team": "all", "owner": str(number), "title": "x" * 40})
        await (await session.execute("go", agent=AGENTS[number % 2].name)).result()


async def main(folder, sessions):
    async with open_runtime(folder, AGENTS, sync=False) as runtime, trio.open_nursery() as nursery:
        for lane in range(10):
            nursery.start_soon(fill, runtime, range(lane, sessions, 10))
    worst = dict.fromkeys(QUERIES, 0)
    async with (
        open_runtime(folder, AGENTS) as runtime,
        httpx2.AsyncClient(trust_env=False) as http,
        trio.open_nursery() as nursery,
    ):
        server = await nursery.start(functools.partial(serve, runtime, port=0))
        await http.get(f"{server.url}/healthz")
        for name, (route, query, expected) in list(QUERIES.items()) * 20:
            began = time.perf_counter()
            page = (await http.get(f"{server.url}/v1/{route}", params=query)).json()
            worst[name] = max(worst[name], 1000 * (time.perf_counter() - began))
            found = page["calls" if route == "pending" else "sessions"]
            assert len(found) == (min(100, sessions // 2) if expected is None else expected)
        nursery.cancel_scope.cancel()
    print(json.dumps(worst))


trio.run(main, sys.argv[1], int(sys.argv[2]))
