import base64
import contextlib

from cellkeep import Agent, tool
from cellkeep.testing import open_test_runtime
from tests.fakes.server import fake_provider
from tests.support.helpers import stored_events


@tool
async def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


@tool
async def fetch(size: int) -> str:
    """Fetch a page."""
    return "start " + "x" * size + " end"


def file(content, media_type, name=None):
    return {"data": base64.b64encode(content).decode(), "media_type": media_type, "name": name}


def with_files(*files, text="look"):
    return [{"parts": [{"text": text}, *files]}]


async def repairs(session):
    return [event for event in await stored_events(session) if event.type == "request_repaired"]


@contextlib.asynccontextmanager
async def chat_with(*script, settings=None, agent=None, **provider_options):
    """A session whose agent's model is a fake provider, and that provider."""
    async with fake_provider(*script, **provider_options) as provider:
        options = {"instructions": "Be brief.", "tools": [add, fetch], "model_retries": 1}
        bot = Agent("bot", provider.model(**settings or {}), **options | (agent or {}))
        async with open_test_runtime([bot]) as provider.runtime:
            yield provider.runtime.session("s"), provider
