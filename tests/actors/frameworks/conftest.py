import importlib.util
import threading

import pytest

from tests.fakes.common import Say
from tests.fakes.server import fake_provider


@pytest.fixture(autouse=True)
def _frameworks():
    for package in ("pydantic_ai", "langchain", "langchain_openai", "agents"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}, from the dev extra")


def brain(request):
    """After "call a b" it calls those tools, and then tells their results. Else it counts."""
    messages = request["messages"]
    last = max(n for n, message in enumerate(messages) if message["role"] == "user")
    said = messages[last]["content"]
    said = said if isinstance(said, str) else said[0]["text"]
    if results := [m["content"] for m in messages[last:] if m["role"] == "tool"]:
        return f"Got {' | '.join(results)}"
    if said.startswith("call "):
        return Say("Calling.", [(name, {"what": "x"}) for name in said.split()[1:]])
    return Say(f"{said} {sum(m['role'] == 'user' for m in messages)}", hangs=said == "hang")


@pytest.fixture
async def provider():
    """A model server that refuses any history which OpenAI would."""
    async with fake_provider(otherwise=brain) as provider:
        provider.base = f"{provider.url}/v1"
        yield provider


class Shop:
    """Tools that note each time they start. `stuck` does not end until it is released."""

    def __init__(self):
        self.ran, self.release = [], threading.Event()

        def look(what: str) -> str:
            """Look something up."""
            self.ran.append("look")
            return f"saw {what}"

        def pay(what: str) -> str:
            """Pay for something."""
            self.ran.append("pay")
            return f"paid {what}"

        def stuck(what: str) -> str:
            """Take long."""
            self.ran.append("stuck")
            self.release.wait(30)
            return "at last"

        def broken(what: str) -> str:
            """Fail."""
            self.ran.append("broken")
            raise OSError("no disk")

        self.tools = [look, pay, stuck, broken]


@pytest.fixture
def shop():
    yield (shop := Shop())
    shop.release.set()
