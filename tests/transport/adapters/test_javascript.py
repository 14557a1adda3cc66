"""Runs the tests in tests/js, with the real npm packages, against a real server."""

import pytest

from tests.support.helpers import ROOT
from tests.support.mounted import HOSTS, MountedProcess
from tests.support.processes import restarted_when_killed


@pytest.mark.parametrize(
    ("file", "flags", "env"),
    [
        ("ai_sdk", [], {"AI_PACKAGE": "ai"}),
        ("ai_sdk", [], {"AI_PACKAGE": "ai6"}),
        ("ag_ui", [], {}),
        ("cloudflare", [], {}),
        ("client", ["--no-experimental-websocket"], {"TOKEN": "s3cret/+"}),
        ("client", ["--experimental-websocket"], {"TOKEN": "s3cret/+"}),
        ("cells", ["--no-experimental-websocket"], {"TOKEN": "s3cret/+"}),
        ("cells", ["--experimental-websocket"], {"TOKEN": "s3cret/+"}),
    ],
    ids=[
        "ai-7",
        "ai-6",
        "ag-ui",
        "cloudflare-workflow",
        "client-over-sse",
        "client-over-websocket",
        "cells-over-sse",
        "cells-over-websocket",
    ],
)
def test_suite(node, server_process, file, flags, env):
    server = server_process(ROOT / "tests/js/app.py", env={"CELLKEEP_TOKEN": env.get("TOKEN", "")})
    run_suite(node, server, file, flags, env)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("file", "env"),
    [("ai_sdk", {"AI_PACKAGE": "ai"}), ("ag_ui", {}), ("client", {"TOKEN": "s3cret/+"})],
)
def test_suite_in_a_mount(node, tmp_path, host, file, env):
    token = {"CELLKEEP_TOKEN": env.get("TOKEN", "")}
    (server := MountedProcess(ROOT / "tests/js/app.py", tmp_path, host, token)).start()
    try:
        run_suite(node, server, file, ["--experimental-websocket"], env)
    finally:
        server.kill()


def run_suite(node, server, file, flags, env):
    where = {"SERVER_URL": server.url, "SERVER_FOLDER": str(server.folder)}
    with restarted_when_killed(server):
        report = node(*flags, "--test-reporter=tap", f"{file}.test.js", env=env | where)
    assert "# fail 0" in report
    assert "Traceback" not in server.log


def test_the_client_s_types(node):
    options = ["--noEmit", "--strict", "--target", "es2022", "--module", "nodenext"]
    assert node("node_modules/typescript/bin/tsc", *options, "types.ts") == ""
