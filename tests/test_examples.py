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
    "sensor": ["Analyst:", "72"],
    "custom_run": ["reserve order-7\ncharge order-7\nship order-7\nreserve ok.", "after 1 crash"],
}


def test_every_example_is_run():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    for text in EXPECTED[name]:
        assert text in outcome.stdout
