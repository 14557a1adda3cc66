"""The inbox, failures, retries and usage from a shell."""

import json
import re

import pytest

from cellkeep import connect_blocking, open_runtime_blocking
from tests.support.processes import cli, succeeds, wait_for

APP = """
import pathlib
from cellkeep import Agent, Budget, ModelError, ToolContext, tool
from cellkeep.testing import ScriptedModel, call

@tool(approval=True)
def refund(order: str) -> str:
    return "refunded"

@tool
def who(ctx: ToolContext) -> str:
    return f"{ctx.caller} {ctx.claims}"

async def first(request, reply):
    if (said := request.messages[-1].text) == "refund":
        return call("refund", order="a\\x1b[2J")
    if not pathlib.Path("up").exists():
        return ModelError("The provider is down.", cause=said)
    await reply.usage(1000, 100)
    return call("who")

model = ScriptedModel(first, lambda request, reply: request.messages[-1].result, each_turn=True)
model.name = "ours"
budget = Budget(cost=9, per="session", prices={"ours": (1, 10)})
bot = Agent("bot", model, tools=[refund, who], middleware=[budget])
"""


@pytest.fixture(params=["one process", "workers"])
def server(request, server_process):
    return server_process(APP, "--workers", 2 if request.param == "workers" else 1)


def test_all_of_a_cause_are_retried_each_as_its_own_caller(server):
    at = "--data", server.data
    with connect_blocking(server.url) as client:
        sent = [("a", "ada", "outage"), ("a", "bo", "outage"), ("b", "cy", "outage")]
        for id, caller, cause in [*sent, ("c", "di", "other")]:
            client.session(id, caller=caller, claims={"n": caller}).execute(cause).result()
            client.session(id).set_labels({"tenant": id})
        shown = succeeds("failures", "--since", "1h", *at)
        assert shown.index("outage: 3") < shown.index("provider is down") < shown.index("other: 1")
        assert "No failure matches" in succeeds("failures", "--since", "2999-01-01Z", *at)
        (server.folder / "up").touch()
        assert "--cause" in cli("retry", *at).stderr
        assert "no session" in cli("retry", "nobody", *at).stderr
        outcome = json.loads(succeeds("retry", "--cause", "outage", "--rate", 50, "--json", *at))
        assert (len(outcome["retried"]), outcome["left"]) == (3, [])
        assert succeeds("retry", "c", *at).startswith("Retried 1 of 1.")
        wait_for(lambda: {info.status for info in client.sessions().sessions} == {"completed"})
        results = [m.result for m in client.session("a").messages().messages if m.role == "tool"]
        assert results == ["ada {'n': 'ada'}", "bo {'n': 'bo'}"]
        assert succeeds("failures", *at) == "Nothing has failed.\n"
    for _ in ("served", "stopped"):
        rows = [
            line.split() for line in succeeds("usage", "--by", "label:tenant", *at).splitlines()
        ]
        assert rows[1] == ["a", "2", "2,000", "0", "200", "$0.0040"]
        assert json.loads(succeeds("usage", "--json", *at))["total"]["cost"] == 0.008
        server.stop()
    assert "Start `cellkeep serve`" in cli("retry", "c", *at).stderr


def test_calls_are_listed_and_answered_with_a_reason(server):
    at = "--url", server.url
    with connect_blocking(server.url) as client:
        turns = [client.session(id).execute("refund") for id in ("yes", "no")]
        yes, no = (turn.result().pending[0].call_id for turn in turns)
        shown = succeeds("pending", *at)
        assert yes in shown
        assert "\x1b" not in shown
        assert succeeds("approve", "yes", yes, "--reason", "In time.", *at) == f"Approved {yes}.\n"
        succeeds("approve", "no", no, "--deny", "--reason", "Too late.", *at)
        assert "different answer" in cli("approve", "no", no, *at).stderr
        assert [turn.result().text for turn in turns] == ["refunded", "Too late."]
        events = client.session("yes").read_events().events
        assert [e.reason for e in events if e.type == "call_answered"] == ["In time."]
    assert json.loads(succeeds("pending", "--json", *at)) == {"calls": []}


def test_a_message_that_was_sent_again_is_not_retried_unless_by_force(server_process):
    server = server_process(APP)
    at = "--url", server.url
    with connect_blocking(server.url) as client:
        succeeds("chat", server.url, "--session", "typed", input="outage\n")
        for id, text in [("forced", "outage"), ("dropped", "outage"), ("other", "quota")]:
            client.session(id).execute(text, on_busy="enqueue").result()
        (server.folder / "up").touch()
        succeeds("chat", server.url, "--session", "typed", input="outage, once more\n")
        for id in ("forced", "dropped"):
            client.session(id).execute("outage", on_busy="enqueue").result()
    shown = succeeds("failures", *at)
    assert ("typed" in shown, shown.count("sent it again")) == (False, 2)
    printed = re.search(r"from (\S+ \S+) to", shown)[1]
    outcome = cli("retry", "--cause", "outage", "--since", printed, *at)
    assert outcome.returncode == 1
    for words in ("Retried 0 of 2.", "--force", "left alone: quota"):
        assert words in outcome.stdout
    assert "Retried 1 of 1." in succeeds("retry", "forced", "--force", *at)
    assert "Dropped 1 of 1" in succeeds("drop", "dropped", *at)
    assert "Dropped 0 of 1" in succeeds("drop", "other", *at)
    assert "Dropped 1 of 1" in succeeds("drop", "other", "--all", *at)
    assert "outage" not in succeeds("failures", "--since", "1w", *at)
    assert "has the label 'tenant'" in succeeds("usage", "--by", "label:tenant", *at)


def test_a_piped_message_is_no_answer_to_an_approval(server_process):
    server = server_process(APP)
    succeeds("chat", server.url, input="refund\n")
    for line in ("Any news?\n", "no rush\n", "ok\n"):
        assert "was not sent" in cli("chat", server.url, input=line).stderr
    assert "Too late." in succeeds("chat", server.url, input="No: Too late.\n")


def test_a_folder_that_an_app_has_points_to_its_mount(tmp_path):
    with open_runtime_blocking(tmp_path):
        assert "--url" in cli("failures", "--data", tmp_path).stderr
