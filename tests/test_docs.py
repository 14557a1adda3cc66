"""The manual's snippets run, its links lead somewhere, and its tables are whole."""

import json
import os
import re
import shutil
import sys

import attrs
import httpx2
import pytest
import trio

from cellkeep import Limits
from cellkeep.actors.api.operations import OPERATIONS
from tests.fakes.server import fake_provider
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {
    "fastapi": "fastapi",
    "AnthropicModel": "anthropic",
    "MCPServer": "mcp",
    "from_pydantic_ai": "pydantic_ai",
    "from_langgraph": "langgraph",
}


def snippets(language):
    return [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, source in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
        )
    ]


def against_the_demo(source, server_process):
    if "8484" not in source and "open_archive" not in source:
        return source, None
    server = server_process(None, data="cellkeep-data")
    return source.replace("http://127.0.0.1:8484", server.url), server


@pytest.mark.parametrize("source", snippets("python"))
async def test_python(source, tmp_path, server_process):
    for module in (module for word, module in NEEDS.items() if word in source):
        pytest.importorskip(module, reason=f"needs {module}")
    (tmp_path / "snippet.py").write_text(against_the_demo(source, server_process)[0])
    shutil.copy(ROOT / "tests/integrations/mcp_server.py", tmp_path)
    async with fake_provider("Scattering.", dialect="anthropic") as provider:
        env = {**os.environ, "ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": "test"}
        command = [sys.executable, "snippet.py"]
        outcome = await trio.run_process(
            command, cwd=tmp_path, env=env, check=False, capture_stderr=True
        )
    assert outcome.returncode == 0, outcome.stderr.decode()


@pytest.mark.parametrize("source", snippets("js"))
def test_javascript(source, node, tmp_path, server_process):
    source, server = against_the_demo(source, server_process)
    (tmp_path / "cellkeep.mjs").write_text(
        httpx2.get(f"{server.url}/cellkeep.js", trust_env=False).text
    )
    source = source.replace('"./cellkeep.js"', json.dumps(str(tmp_path / "cellkeep.mjs")))
    node("--input-type=module", source=source)
    (listed,) = httpx2.get(f"{server.url}/v1/sessions", trust_env=False).json()["sessions"]
    assert (listed["status"], listed["message_count"]) == ("completed", 4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_operation_and_limit_is_in_the_manual():
    for page, names in [("protocol", OPERATIONS), ("operations", attrs.fields_dict(Limits))]:
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []
