import shutil

import pytest

from cellkeep.store_sqlite.disk.schema import FORMAT_VERSION
from cellkeep.testing import open_test_runtime
from tests.formats.frameworks_sample import agents
from tests.support.helpers import ROOT


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
async def test_stored_turns_finish_and_remember(tmp_path, provider, shop, version):
    shutil.unpack_archive(ROOT / f"tests/formats/frameworks-{version}.zip", tmp_path)
    async with open_test_runtime(made := agents(provider, shop), path=tmp_path) as runtime:
        for agent in made:
            session = runtime.session(agent.name)
            await session.submit((await session.snapshot()).pending[0].call_id, approved=True)
            assert (await (await session.turn("paused")).result()).text == "Got saw x | paid x"
            assert [m["content"] for m in provider.requests[-1]["messages"][1:3]] == ["hi", "hello"]
    assert (shop.ran, len(provider.requests)) == (["pay", "pay"], 2)
