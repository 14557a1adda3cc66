"""Writes the stored sample of frameworks' sessions: `python -m tests.formats.frameworks_sample`.

Each has a finished turn, and one that has run a tool and waits for an approval of the next.
Like the other samples, it is written once.
"""

import shutil
import tempfile
from pathlib import Path

import trio

from cellkeep.store_sqlite.disk.schema import FORMAT_VERSION
from cellkeep.testing import open_test_runtime
from tests.actors.frameworks import kinds
from tests.actors.frameworks.conftest import Shop
from tests.fakes.common import Say
from tests.fakes.server import fake_provider
from tests.support.helpers import finish


def agents(provider, shop):
    url = f"{provider.url}/v1"
    stored = (kinds.pydantic_ai, kinds.create_agent)
    return [kind(url, shop.tools, ["pay"], name=kind.__name__) for kind in stored]


async def fill(folder):
    script = ["hello", *(Say(calls=[(name, {"what": "x"})]) for name in ("look", "pay"))] * 2
    async with fake_provider(*script) as provider:
        made = agents(provider, Shop())
        async with open_test_runtime(made, path=folder) as runtime:
            for agent in made:
                await finish(runtime.session(agent.name), "hi", agent=agent.name)
                assert (await finish(runtime.session(agent.name), "buy", run_id="paused")).pending


if __name__ == "__main__":
    target = Path(__file__).with_name(f"frameworks-{FORMAT_VERSION}")
    assert not target.with_suffix(".zip").exists(), "This format already has its sample."
    with tempfile.TemporaryDirectory() as folder:
        trio.run(fill, folder)
        shutil.make_archive(target, "zip", folder)
