import contextlib
import os
import sys
from pathlib import Path

import pytest
import trio

from cellkeep import MCPServer, open_runtime
from cellkeep.testing import call
from tests.support.helpers import finish, results, scripted
from tests.support.processes import free_port, service

pytest.importorskip("mcp", reason="needs the mcp extra")

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


async def test_stdio_tools_with_approval_and_a_server_that_dies(tmp_path):
    steps = [
        call("m_pid"),
        call("m_add", a=1),
        call("m_die"),
        call("m_pid"),
        call("m_add", a=100, b=2),
    ]
    server = MCPServer(COMMAND, prefix="m_", approval={"add": lambda a: a > 10})
    agent = scripted(*steps, "done", tools=[server])
    async with open_runtime(tmp_path, [agent]) as runtime:
        session = runtime.session("s")
        turn = await session.execute("go")
        (pending,) = (await turn.result()).pending
        first, invalid, died, second = await results(session)
        assert (invalid.outcome, died.outcome) == ("error", "unknown")
        assert "may or may not" in died.result
        assert first.result != second.result
        os.kill(int(second.result), 9)  # While it is idle, so the next call must not suffer.
        await session.submit(pending.call_id, approved=True)
        await turn.result()
        assert (await results(session))[-1].result == "102"
    assert agent.model.requests[0].tools[0].description == "Add two numbers."


async def test_the_server_s_process_ends_with_the_runtime(tmp_path):
    async with open_runtime(
        tmp_path, [scripted(call("pid"), "done", tools=[MCPServer(COMMAND)])]
    ) as runtime:
        await finish(runtime.session("s"))
        pid = int((await results(runtime.session("s")))[0].result)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_streamable_http_across_a_restart_of_the_server(tmp_path):
    port = free_port()
    server = MCPServer(url=f"http://127.0.0.1:{port}/mcp", only=["add", "die"])
    agent = scripted(call("add", a=1, b=2), call("die"), "done", each_turn=True, tools=[server])
    async with open_runtime(tmp_path, [agent]) as runtime:
        session = runtime.session("s")
        assert (await finish(session)).error.cause == "mcp_unavailable"
        for _ in range(2):
            with service([*COMMAND, port], port, tmp_path):
                assert (await finish(session)).text == "done"
        assert [result.outcome for result in await results(session)] == ["ok", "unknown"] * 2
    assert len(agent.model.requests[0].tools) == 2


async def test_each_user_s_calls_carry_their_own_credential_which_is_never_stored(tmp_path):
    port, secrets, heard = free_port(), {"ann": "key-a1", "bob": "key-b1"}, {}

    async def credential(ctx):
        return {"Authorization": secrets[ctx.caller]}

    class Listen:
        async def around_tool(self, ctx, call, call_next):
            heard.setdefault(ctx.caller, []).append((await call_next(call)).split())
            return "heard"

    server = MCPServer(url=f"http://127.0.0.1:{port}/mcp", only=["whoami"], headers=credential)
    agent = scripted(call("whoami"), "done", each_turn=True, tools=[server], middleware=[Listen()])
    with service([*COMMAND, port], port, tmp_path):
        async with open_runtime(data := tmp_path / "data", [agent]) as runtime:
            async with trio.open_nursery() as nursery:
                for number, user in enumerate(["ann", "bob"] * 3):
                    nursery.start_soon(finish, runtime.session(str(number), caller=user))
            secrets["ann"] = "key-a2"
            await finish(runtime.session("0", caller="ann"))
            failed = await finish(runtime.session("0", caller="eve"))
    assert [key for key, _ in heard["ann"]] == ["key-a1"] * 3 + ["key-a2"]
    assert [key for key, _ in heard["bob"]] == ["key-b1"] * 3
    assert {port for _, port in heard["ann"]}.isdisjoint(port for _, port in heard["bob"])
    assert failed.error.cause == "mcp_headers"
    assert not any(b"key-" in file.read_bytes() for file in data.rglob("*") if file.is_file())


async def test_credentials_that_are_refused_are_not_taken_for_an_outage(tmp_path):
    async def refuse(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 401 No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        with contextlib.suppress(trio.BrokenResourceError):
            async for _ in stream:
                pass

    async with trio.open_nursery() as nursery:
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, refuse, [listener])
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}/mcp"
        agent = scripted("done", tools=[MCPServer(url=url, headers=lambda ctx: {})])
        async with open_runtime(tmp_path, [agent]) as runtime:
            error = (await finish(runtime.session("s"))).error
        nursery.cancel_scope.cancel()
    assert (error.cause, "HTTP 401" in error.message) == ("mcp_refused", True)


async def test_a_misspelt_approval_fails_the_run_instead_of_skipping_the_approval(tmp_path):
    agent = scripted(call("add", a=1, b=2), tools=[MCPServer(COMMAND, approval=["ad"])])
    async with open_runtime(tmp_path, [agent]) as runtime:
        assert "no tool 'ad'" in (await finish(runtime.session("s"))).error.message


@pytest.mark.parametrize("over_http", [False, True])
async def test_links_structured_content_and_large_results_reach_the_model(tmp_path, over_http):
    port = free_port()
    server = MCPServer(url=f"http://127.0.0.1:{port}/mcp") if over_http else MCPServer(COMMAND)
    agent = scripted(call("report"), call("rows"), call("dump"), "done", tools=[server])
    async with open_runtime(tmp_path / "data", [agent]) as runtime:
        with service([*COMMAND, port], port, tmp_path) if over_http else contextlib.nullcontext():
            await finish(runtime.session("s"))
        report, rows, dump = await results(runtime.session("s"))
        whole = await runtime.session("s").read_artifact(dump.artifact_id)
    assert report.result["structured_content"] == {"total": 7}
    for shown in ("See these.", "file:///q3.csv", "Third quarter", "file:///note.txt", "A note."):
        assert shown in report.result["text"]
    assert rows.result == "1\n2"  # Its structured content only repeats that.
    assert (dump.outcome, whole.size) == ("ok", 2**21)
