import importlib.util
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

EXPECTED = {
    "hello": ["shipped"],
    "support": ["to [card]", "Waiting for approval", "2500 cents for order 7, in EUR", "Reminder:"],
    "research": ["child_finished", "an async library", "a database in a file", "HTTP without I/O"],
    "tour": ["Refused with run_active: 19", "kill -9", "HELD"],
    "team": ["worker-0 died", "4 done", "Disagreement about"],
    "rate_limiter": ["5 of 20", "After a restart: False", "Another user: True"],
    "onboarding": [
        "Reminded customer 7",
        "waits for: signed",
        "Granted customer 7 500",
        "Onboarded",
    ],
    "with_pydantic_ai": ["Waiting for approval: refund", "Refunded order"],
    "with_langgraph": [
        "Waiting for approval",
        "Refunded order 7",
        "The graph remembers 5 messages",
    ],
    "two_sends": ["SqliteSaver: 1 of 2 turns kept", "cellkeep: 2 of 2 turns kept"],
    "sensor": ["Analyst:", "72"],
    "custom_run": ["reserve order-7\ncharge order-7\nship order-7\nreserve ok.", "after 1 crash"],
}
NEEDS = {
    "with_pydantic_ai": "pydantic_ai",
    "with_langgraph": "langgraph",
    "two_sends": "sqlite_vec",
}


def test_every_example_is_run():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, tmp_path, monkeypatch):
    if name in NEEDS and importlib.util.find_spec(NEEDS[name]) is None:
        pytest.skip("needs the dev extra")
    monkeypatch.delenv("MODEL", raising=False)
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    for text in EXPECTED[name]:
        assert text in outcome.stdout
