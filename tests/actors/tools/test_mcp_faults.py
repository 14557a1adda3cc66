"""One call's fault stays its own, and its outcome is true."""

import contextlib
import json

import pytest
import trio

from cellkeep import Agent, MCPServer, open_runtime
from cellkeep.actors.background import open_background
from cellkeep.testing import ScriptedModel, call
from tests.fakes.server import read_request, status
from tests.support.helpers import finish, results

pytest.importorskip("mcp", reason="needs the mcp extra")

PAID = {"content": [{"type": "text", "text": "paid"}]}
JSON = "content-type: application/json\r\nmcp-session-id: one\r\n"
ANSWERS = {
    "no_text": ({"content": [{"type": "text"}]}, "ok"),
    "bad_picture": ({"content": [{"type": "image", "data": "=a", "mimeType": "no type"}]}, "ok"),
    "new_block": ({"content": [{"type": "scent"}]}, "ok"),
    "off_schema": ({"content": [], "structuredContent": {"n": "one"}}, "ok"),
    "failed": ({"content": [{"type": "text"}], "isError": True}, "error"),
    "expired": (status(401), "error"),
    "limited": (status(429), "error"),
    "moved": (status(302, headers="location: /elsewhere\r\n"), "error"),
    "session_lost": (status(404), "error"),
    "gateway": (status(504), "unknown"),
    "accepted": (status(202), "unknown"),
    "garbled": (status(200, "{", JSON), "unknown"),
    "stream_ends": (status(200, "", "content-type: text/event-stream\r\n"), "unknown"),
    "hangs_up": ([], "unknown"),
}


class Shop:
    def __init__(self):
        self.is_paying, self.may_finish = trio.Event(), trio.Event()

    async def handle(self, stream):
        with contextlib.suppress(trio.BrokenResourceError):
            head, content = await read_request(stream)
            is_post = head is not None and head.method == b"POST"
            for frame in await self.answer(json.loads(content)) if is_post else status(405):
                await stream.send_all(frame)

    async def answer(self, request):
        if "id" not in request:
            return status(202)
        result = await self.result_of(request["method"], request.get("params"))
        if isinstance(result, list):
            return result
        said = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        return status(200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **said}), JSON)

    async def result_of(self, method, params):
        if method == "initialize":
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": {},
                "serverInfo": {"name": "shop", "version": "1"},
            }
        if method == "tools/list":
            shape = {"type": "object", "properties": {"n": {"type": "integer"}}}
            return {
                "tools": [
                    {"name": name, "inputSchema": shape, "outputSchema": shape}
                    for name in ["pay", *ANSWERS]
                ]
            }
        if method == "tools/call" and params["name"] == "pay":
            self.is_paying.set()
            await self.may_finish.wait()
            return PAID
        return ANSWERS[params["name"]][0] if method == "tools/call" else None


@contextlib.asynccontextmanager
async def shopping(path, **options):
    shop, model = (
        Shop(),
        ScriptedModel(
            lambda request, reply: call(request.messages[-1].text), "done", each_turn=True
        ),
    )
    async with open_background() as nursery:
        (shop.listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        shop.serving = await nursery.start(_serve, shop)
        server = MCPServer(
            url=f"http://127.0.0.1:{shop.listener.socket.getsockname()[1]}/mcp", **options
        )
        async with open_runtime(path, [Agent("bot", model, tools=[server])]) as runtime:
            yield shop, runtime


async def _serve(shop, task_status):
    with trio.CancelScope() as serving:
        task_status.started(serving)
        await trio.serve_listeners(shop.handle, [shop.listener])


async def test_each_fault_has_its_true_outcome_and_spares_a_call_in_flight(tmp_path):
    async with shopping(tmp_path) as (shop, runtime):
        paying = await runtime.session("payer").execute("pay")
        await shop.is_paying.wait()
        outcomes = {}
        for name in ANSWERS:
            await finish(runtime.session(name), name)
            outcomes[name] = (await results(runtime.session(name)))[0].outcome
        shop.may_finish.set()
        await paying.result()
        assert [m.result for m in await results(runtime.session("payer"))] == ["paid"]
    assert outcomes == {name: outcome for name, (_, outcome) in ANSWERS.items()}


async def test_a_call_that_never_reached_the_server_did_not_run(tmp_path):
    async with shopping(tmp_path, approval=True) as (shop, runtime):
        turn = await (session := runtime.session("s")).execute("pay")
        (pending,) = (await turn.result()).pending
        shop.serving.cancel()
        await session.submit(pending.call_id, approved=True)
        await turn.result()
        assert [m.outcome for m in await results(session)] == ["error"]
