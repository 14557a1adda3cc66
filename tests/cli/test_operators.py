import json
import sys

import httpx2
import pytest

from cellkeep import Agent, InvalidRequestError, MCPServer, connect_blocking, open_runtime
from tests.support.helpers import finish, scripted, served
from tests.support.processes import wait_for

APP = """
import os
from cellkeep import Agent
from cellkeep.testing import ScriptedModel
bot = Agent("bot", ScriptedModel("version 1 " + os.environ.get("GREETING", ""), each_turn=True))
"""


def ask(server):
    with connect_blocking(server.url) as client:
        return client.session('s"1').execute("go", on_busy="enqueue").result()


async def test_prometheus_reads_the_metrics(tmp_path):
    parser = pytest.importorskip("prometheus_client.parser", reason="needs prometheus-client")
    async with (
        served(tmp_path, [scripted("hi")]) as (runtime, server),
        httpx2.AsyncClient(trust_env=False) as http,
    ):
        await finish(runtime.session("s"))
        families = parser.text_string_to_metric_families(
            (await http.get(f"{server.url}/metrics")).text
        )
        samples = {
            (s.name, *s.labels.values()): s.value for family in families for s in family.samples
        }
    assert (
        samples["cellkeep_runs_closed_total", "completed"]
        == samples["cellkeep_awake_sessions",]
        == 1
    )
    assert samples["cellkeep_commits_total",] == 2


async def test_the_openapi_document_describes_real_requests_and_answers(tmp_path):
    jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema")
    async with (
        served(tmp_path, [scripted("hi")]) as (_, server),
        httpx2.AsyncClient(base_url=server.url, trust_env=False) as http,
    ):
        document = (await http.get("/v1/openapi.json")).json()

        def validate(value, part):
            jsonschema.validate(
                value, {**document, **part["content"]["application/json"]["schema"]}
            )

        for name, arguments in [
            ("execute", {"input": "go", "wait": True}),
            ("snapshot", {}),
            ("add_work", {"item_id": "a"}),
        ]:
            operation = document["paths"][f"/v1/sessions/{{id}}/{name}"]["post"]
            validate(arguments, operation["requestBody"])
            validate(
                (await http.post(f"/v1/sessions/s/{name}", json=arguments)).json(),
                operation["responses"]["200"],
            )
            with pytest.raises(jsonschema.ValidationError):
                validate({**arguments, "typo": 1}, operation["requestBody"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dot_env_sets_options_and_json_logs_carry_ids(server_process, tmp_path, encoding):
    (tmp_path / ".env").write_bytes(
        'CELLKEEP_LOG_FORMAT=json\r\nexport GREETING="hé"\r\n'.encode(encoding)
    )
    server = server_process(APP)
    result = ask(server)
    server.stop()
    assert result.text == "version 1 hé"
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [(line["session_id"], line["run_id"]) for line in lines] == [('s"1', result.run_id)] * 2


def test_reload_survives_a_broken_edit_and_keeps_the_port_and_the_data(server_process):
    server = server_process(APP, "--reload")
    assert ask(server).text == "version 1 "
    (server.folder / "app.py").write_text("def broken(:")
    wait_for(lambda: "SyntaxError" in server.log)
    (server.folder / "app.py").write_text(APP.replace("version 1", "version 2"))
    assert server.url in server.stdout.readline()
    assert (ask(server).text, ask(server).seq) == ("version 2 ", 12)
    assert server.stop() == 0


async def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    for module in ("mcp", "anthropic"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidRequestError, match=r"cellkeep\[mcp\]"):
        MCPServer("server")
    with pytest.raises(InvalidRequestError, match=r"cellkeep\[anthropic\]"):
        async with open_runtime(tmp_path, [Agent("bot", "anthropic:m")]):
            pass
