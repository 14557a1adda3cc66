"""The manual's samples run."""

import json
import os
import shutil
import sys

import httpx2
import pytest
import trio

from tests.fakes.server import fake_provider
from tests.manual.pages import released_pages, samples
from tests.support.helpers import ROOT

NEEDS = {
    "fastapi": "fastapi",
    "AnthropicModel": "anthropic",
    "MCPServer": "mcp",
    "from_pydantic_ai": "pydantic_ai",
    "from_langgraph": "langgraph",
    "from_openai_agents": "agents",
}


def snippets(language):
    return [pytest.param(source, id=name) for name, source in samples(language).items()]


def against_the_demo(source, server_process):
    if "8484" not in source and "open_archive" not in source:
        return source, None
    server = server_process(None, data="cellkeep-data")
    return source.replace("http://127.0.0.1:8484", server.url), server


def released_snippets(language):
    """The released manual's, but for those that today's manual still has."""
    today, found = set(samples(language).values()), samples(language, released_pages())
    changed = [
        pytest.param(text, id=f"released {name}")
        for name, text in found.items()
        if text not in today
    ]
    return (
        changed
        if found
        else [pytest.param("", marks=pytest.mark.skip(reason="needs git, and the history"))]
    )


@pytest.mark.parametrize("source", snippets("python") + released_snippets("python"))
async def test_python(source, tmp_path, server_process):
    for module in (module for word, module in NEEDS.items() if word in source):
        pytest.importorskip(module, reason=f"needs {module}")
    (tmp_path / "snippet.py").write_text(against_the_demo(source, server_process)[0])
    shutil.copy(ROOT / "tests/actors/tools/mcp_server.py", tmp_path)
    async with fake_provider("Scattering.", dialect="anthropic") as provider:
        env = {**os.environ, "ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": "test"}
        command = [sys.executable, "snippet.py"]
        outcome = await trio.run_process(
            command, cwd=tmp_path, env=env, check=False, capture_stderr=True
        )
    assert outcome.returncode == 0, outcome.stderr.decode()


@pytest.mark.parametrize("source", snippets("js") + released_snippets("js"))
def test_javascript(source, node, tmp_path, server_process):
    if "import " not in source:  # A function to add to a client, which tests/js tries in one.
        node("--input-type=module", source=source)
        return
    source, server = against_the_demo(source, server_process)
    (tmp_path / "cellkeep.mjs").write_text(
        httpx2.get(f"{server.url}/cellkeep.js", trust_env=False).text
    )
    source = source.replace('"./cellkeep.js"', json.dumps(str(tmp_path / "cellkeep.mjs")))
    node("--input-type=module", source=source)
    (listed,) = httpx2.get(f"{server.url}/v1/sessions", trust_env=False).json()["sessions"]
    assert (listed["status"], listed["message_count"]) == ("completed", 4)


def test_the_javascript_samples_types(node):
    shutil.rmtree(folder := ROOT / "tests/js/node_modules/.samples", ignore_errors=True)
    folder.mkdir()
    shutil.copy(ROOT / "transport/static/cellkeep.d.ts", folder)
    for name, source in samples("js").items():
        (folder / f"{name}.ts").write_text(source)
    options = [
        "--noEmit",
        "--skipLibCheck",
        "--strict",
        "false",
        "--target",
        "es2023",
        "--module",
        "preserve",
    ]
    assert node("node_modules/typescript/bin/tsc", *options, *folder.glob("*.ts")) == ""
