"""Spans, as the real OpenTelemetry SDK exports them."""

import collections
import contextlib
import functools

import httpx2
import pytest
import trio

from cellkeep import Agent, Cell, Telemetry, ToolError, connect, open_runtime, serve
from cellkeep.actors.background import open_background
from cellkeep.testing import call
from tests.actors.middleware.test_input import SECRET, Redact
from tests.fakes.server import read_request, status
from tests.support.helpers import eventually, finish, scripted

REASON = "needs the otel extra"
TRACE, CALLER = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"

APP = """
    import os, pathlib, trio
    from cellkeep import Agent, tool
    from cellkeep.testing import ScriptedModel, call

    first_life = not os.path.exists("lived")
    pathlib.Path("lived").touch()

    @tool(approval=True, on_crash="rerun")
    async def pay() -> None:
        pathlib.Path("paying").touch()
        await trio.sleep(600 if first_life else 0)

    parent = Agent("parent", ScriptedModel(call("child", input="x"), "done"), tools=[
        Agent("child", ScriptedModel(call("pay"), "paid"), tools=[pay]).as_tool()])
"""


@contextlib.asynccontextmanager
async def otlp_receiver():
    proto = "opentelemetry.proto.collector.trace.v1.trace_service_pb2"
    request_type, spans = pytest.importorskip(proto, reason=REASON).ExportTraceServiceRequest, []

    async def receive(stream):
        head, content = await read_request(stream)
        assert head.target == b"/v1/traces"
        for resource in request_type.FromString(bytes(content)).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        await stream.send_all(*status(200, ""))

    async with open_background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, receive, listeners)
        yield f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}", spans


async def test_one_trace_through_a_sub_agent_an_approval_and_a_kill(server_process):
    async with otlp_receiver() as (url, spans):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20", "no_proxy": "*"}
        server = server_process(APP, "--telemetry", env=env)
        async with connect(server.url) as client:
            turn = await client.session("s").execute("go", traceparent=TRACEPARENT)
            await client.session("s").submit(
                (await turn.result()).pending[0].call_id, approved=True
            )
            await eventually(lambda: (server.folder / "paying").exists() and len(spans) == 2)
            await server.crash_and_restart()
            await eventually(lambda: "invoke_agent parent" in [span.name for span in spans])
    names = {span.span_id.hex(): span.name for span in spans} | {CALLER: "the caller"}
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert collections.Counter((names[s.parent_span_id.hex()], s.name) for s in spans) == {
        ("the caller", "invoke_agent parent"): 1,
        ("invoke_agent parent", "chat ScriptedModel"): 2,
        ("invoke_agent parent", "execute_tool child"): 1,
        ("execute_tool child", "invoke_agent child"): 1,
        ("invoke_agent child", "chat ScriptedModel"): 2,
        ("invoke_agent child", "execute_tool pay"): 1,
    }


@pytest.fixture
def exporter():
    module = "opentelemetry.sdk.trace.export.in_memory_span_exporter"
    return pytest.importorskip(module, reason=REASON).InMemorySpanExporter()


@pytest.mark.parametrize("content", [False, True])
async def test_content_stays_out_unless_it_is_asked_for(tmp_path, exporter, content):
    async def look(what: str) -> None:
        raise ToolError("the error")

    async def costs(request, reply):
        await reply.usage(7, 3)

    steps = [[costs, call("look", what="the argument")], "the reply"]
    bot = scripted(*steps, instructions="the instructions", tools=[look], middleware=[Redact()])
    async with open_runtime(
        tmp_path, [bot], telemetry=Telemetry(exporter, content=content)
    ) as runtime:
        await finish(runtime.session("s"), f"the input {SECRET}", context=SECRET)
    asked, looked, *_ = spans = exporter.get_finished_spans()
    said = "".join(span.to_json() for span in spans)
    for part in ("input", "instructions", "argument", "error", "reply"):
        assert (f"the {part}" in said) == content
    assert SECRET not in said
    assert asked.attributes["gen_ai.usage.input_tokens"] == 7
    assert (looked.attributes["error.type"], looked.status.is_ok) == ("error", False)


async def test_steps_and_methods_have_spans_in_their_turn_s_trace(tmp_path, exporter):
    till = Cell("till")

    @till.method
    def pay(ctx) -> None: ...

    async def order(ctx, input):
        await ctx.step("pack", lambda: 1)
        await ctx.sleep(0.01)
        await ctx.call(pay.as_tool())

    agents = [Agent("order", run=order, tools=[pay.as_tool()])]
    async with open_runtime(
        tmp_path, agents, cells=[till], telemetry=Telemetry(exporter)
    ) as runtime:
        assert (await finish(runtime.session("s"))).status == "completed"
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in spans] == [
        ("step pack", "invoke_agent order"),
        ("method till.pay", "execute_tool pay"),
        ("execute_tool pay", "invoke_agent order"),
        ("invoke_agent order", None),
    ]


@pytest.mark.parametrize(("header", "is_joined"), [(TRACEPARENT, True), ("00-nonsense", False)])
async def test_a_header_joins_the_caller_s_trace(tmp_path, exporter, header, is_joined):
    async with (
        open_runtime(tmp_path, [scripted("ok")], telemetry=Telemetry(exporter)) as runtime,
        open_background() as nursery,
        httpx2.AsyncClient(headers={"traceparent": header}, trust_env=False) as http,
    ):
        server = await nursery.start(functools.partial(serve, runtime, port=0))
        await http.post(f"{server.url}/v1/sessions/s/execute", json={"input": "go", "wait": True})
    (trace,) = {span.context.trace_id for span in exporter.get_finished_spans()}
    assert (trace == int(TRACE, 16)) == is_joined
