import importlib.metadata
import subprocess
import sys
import tomllib

import pytest

from cellkeep import Agent, ForbiddenError, Hooks, InvalidRequestError, Summarize
from cellkeep.actors.frameworks.wrapping import SUPPORTED
from cellkeep.frameworks import from_langgraph, from_pydantic_ai
from cellkeep.testing import open_test_runtime
from tests.actors.frameworks import kinds
from tests.support.helpers import ROOT, eventually, finish

both = pytest.mark.parametrize("wrap", [from_langgraph, from_pydantic_ai])


def test_the_front_door_imports_no_framework():
    code = "import cellkeep.frameworks, sys; print({'pydantic', 'langgraph'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@both
def test_a_missing_extra(monkeypatch, wrap):
    for module in ("pydantic_ai", "langgraph.graph"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidRequestError, match=r"cellkeep\[(langgraph|pydantic-ai)\]"):
        wrap(object())


@both
@pytest.mark.parametrize("version", ["0.6.11", "1.2.9", "3.0.0b1"])
def test_an_unsupported_version(monkeypatch, wrap, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: version)
    with pytest.raises(InvalidRequestError, match=f"{version} is installed.*pip install") as raised:
        wrap(object())
    assert raised.value.cause == "unsupported_version"


def test_the_extras_and_the_manual_name_the_supported_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    asked = [f"{name}>={oldest},<{too_new}" for name, (oldest, too_new) in SUPPORTED.items()]
    assert asked == extras["pydantic-ai"] + extras["langgraph"] + extras["openai-agents"]
    assert all(each in (ROOT / "docs/guides/frameworks.md").read_text() for each in asked)


def test_the_wrong_kind_of_object_or_option():
    import pydantic_ai
    from langgraph.graph import MessagesState, StateGraph

    agent, graph = pydantic_ai.Agent("test"), kinds.loop_around("http://127.0.0.1:9", [], print)
    for complaint, attempt in {
        r"Pass graph.compile\(\)": lambda: from_langgraph(StateGraph(MessagesState)),
        "not a pydantic_ai Agent": lambda: from_langgraph(agent),
        "not a langgraph CompiledStateGraph": lambda: from_pydantic_ai(graph),
        "not a cellkeep Agent": lambda: from_pydantic_ai(Agent("own", "demo")),
        "has no name": lambda: from_pydantic_ai(agent),
        "cannot name": lambda: from_langgraph(graph, name="my graph"),
        "on_crash is": lambda: from_langgraph(graph, on_crash={"pay": True}),
        "input takes a function": lambda: from_langgraph(graph, input="topic"),
        "Summarize would never run": lambda: from_langgraph(graph, middleware=[Summarize("demo")]),
    }.items():
        with pytest.raises(InvalidRequestError, match=complaint):
            attempt()


@pytest.mark.parametrize("kind", kinds.WITH_APPROVALS)
async def test_input_middleware_and_hooks_work(provider, kind):
    class Polite:
        async def on_input(self, ctx, messages):
            if "darn" in messages[-1].text:
                raise ForbiddenError("No.")
            return messages

    ended = []
    agent = kind(provider.base, middleware=[Polite()], hooks=Hooks(on_complete=ended.append))
    async with open_test_runtime([agent]) as runtime:
        with pytest.raises(ForbiddenError):
            await runtime.session("s").execute("darn")
        await finish(runtime.session("s"), "hi")
        await eventually(lambda: [each.text for each in ended] == ["hi 1"])
