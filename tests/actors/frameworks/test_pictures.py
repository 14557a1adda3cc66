"""A picture that a framework's model makes is a file of its reply, and the chat goes on."""

import base64
import contextlib

import pytest

from cellkeep import open_runtime
from cellkeep.frameworks import from_langgraph, from_pydantic_ai
from tests.fakes.common import png
from tests.support.helpers import finish

ai = pytest.importorskip("pydantic_ai", reason="needs the pydantic-ai extra")
graphs = pytest.importorskip("langgraph.graph", reason="needs the langgraph extra")


class RefusedError(Exception):
    status_code = 400


def with_pydantic_ai():
    from pydantic_ai.models.function import FunctionModel

    class Draws(FunctionModel):
        @contextlib.asynccontextmanager
        async def request_stream(self, messages, *arguments, **named):
            async with super().request_stream(messages, *arguments, **named) as stream:
                if len(messages) == 1:
                    picture = ai.FilePart(ai.BinaryContent(png(), media_type="image/png"))
                    stream._parts_manager.handle_part(vendor_part_id="picture", part=picture)
                yield stream

    async def answer(messages, info):
        yield "ok"

    return from_pydantic_ai(ai.Agent(Draws(stream_function=answer)), name="bot")


def with_langgraph():
    from langchain_core.language_models import FakeListChatModel
    from langchain_core.messages import AIMessage

    class Blind(FakeListChatModel):
        def _stream(self, messages, *arguments, **named):
            if "base64" in str(messages):
                raise RefusedError("image input is not supported")
            return super()._stream(messages, *arguments, **named)

    def node(state):
        if len(state["messages"]) > 1:
            return {"messages": [Blind(responses=["ok"]).invoke(state["messages"])]}
        url = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
        return {"messages": [AIMessage([{"type": "image", "url": url}])]}

    graph = graphs.StateGraph(graphs.MessagesState).add_node(node).add_edge(graphs.START, "node")
    return from_langgraph(graph.compile(), name="bot")


@pytest.mark.parametrize("make", [with_pydantic_ai, with_langgraph])
async def test_a_picture(tmp_path, make):
    async with open_runtime(tmp_path, [make()]) as runtime:
        await finish(session := runtime.session("s"))
        part = (await session.snapshot()).messages[1].parts[-1]
        assert (await session.read_artifact(part.artifact_id)).data == png()
        await finish(session)  # The graph's model refuses the picture, once.
        assert (await finish(session)).text == "ok"
