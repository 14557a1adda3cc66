"""Take each guard out of a copy of the source, and check that a test notices.

python -m tests.sabotage               against the tests named for each promise
python -m tests.sabotage --simulation  against the simulation alone
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RULES, RUNTIME, AGENTS = "store_sqlite/rules", "actors/runtime", "actors/agents"

# promise, guard, file, the code that guards, what replaces it
GUARDS = [
    ("p1", "owner guard", f"{RULES}/run_start.py", "    _check_owner(tx, entry)  # 3\n", ""),
    ("p2", "savepoint", "store_sqlite/disk/session_file.py", 'tx.db.execute("ROLLBACK TO request")', "pass"),
    ("p3", "replay", f"{RULES}/run_start.py", "if known := _replay(tx, entry):", "if known := None:"),
    ("p4", "fence", f"{RULES}/fence.py", 'current.id != run_id or current.status != "running"', "False"),
    ("p4", "held previews", f"{RUNTIME}/fenced_stream.py", 'fence(self.run, event.run_id or "")', "pass"),
    ("p4", "tool gate", f"{RUNTIME}/actor.py", "while self._in_flight is not None:", "while False:"),
    ("p4", "forwarding", f"{RUNTIME}/fenced_stream.py", "event.child in self._children and ", ""),
    (
        "p5",
        "commit first",
        f"{RUNTIME}/actor.py",
        "            self.host.platform.commit(self._file, batch)\n",
        "            self.stream.publish(batch.events)\n            self.host.platform.commit(self._file, batch)\n",
    ),
    ("p6", "catching up", f"{RUNTIME}/stream.py", "                reader.fall_behind()\n", "                pass\n"),
    ("p7", "index mark", f"{RUNTIME}/actor.py", "Row.of(batch.view, AT_ONCE)", "Row.of(batch.view, None)"),
    ("p8", "on_crash", f"{AGENTS}/tool_calls.py", "if call.started_by != task.run.id and", "if False and"),
    ("p9", "giving up calls", f"{RULES}/endings.py", 'calls.give_up(tx, "a newer run took the session")', "pass"),
    ("p10", "containment", f"{RUNTIME}/actor.py", "await self._drop_everything(error)", "raise"),
    ("p10", "threads per session", f"{RUNTIME}/host.py", "setdefault(session_id, limiter)", 'setdefault("", limiter)'),
    ("p10", "reader's bound", f"{RUNTIME}/stream.py", "if self._buffer and (", "if False and ("),
]  # fmt: skip
# The simulation has no threads, and does not measure memory.
BEYOND_SIMULATION = ("threads per session", "reader's bound")


def notices(command, file, guard, replacement):
    with tempfile.TemporaryDirectory() as copy:
        for name in ("cellkeep", "actors", "store_sqlite", "transport", "tests"):
            ignore = shutil.ignore_patterns("node_modules", "__pycache__")
            shutil.copytree(ROOT / name, Path(copy, name), symlinks=True, ignore=ignore)
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = Path(copy, file).read_text()
        assert source.count(guard) == 1, f"{file} no longer has the guard {guard!r}"
        Path(copy, file).write_text(source.replace(guard, replacement))
        outcome = subprocess.run(
            [sys.executable, "-m", *command], cwd=copy, capture_output=True, text=True
        )
    failures = [line for line in outcome.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0][:150] if outcome.returncode == 1 and failures else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulation", action="store_true")
    simulation = parser.parse_args().simulation
    missed = 0
    for promise, name, *change in GUARDS:
        if simulation and name in BEYOND_SIMULATION:
            continue
        layers = ["tests/store", "tests/actors", "tests/transport/test_client.py"]
        command = ["pytest", "-qx", "--timeout=10", "-k", f"test_{promise}_", *layers]
        if simulation:
            command = ["tests.simulation", "--seeds", "1000"]
        failure = notices(command, *change)
        missed += failure is None
        print(f"{promise.upper():4}{name:22}{failure or 'NOT NOTICED'}", flush=True)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
