"""Plant each bug in a copy of the source, and check that a test notices.

python -m tests.sabotage [NAME ...]    against the tests that each plant names
python -m tests.sabotage --simulation  against the simulation alone
"""

import argparse
import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.plants import PLANTS

ROOT = Path(__file__).parents[1]
# These show that the plant no longer fits the code around it, not that a promise was broken.
MISFIT = re.compile(r"\b(NameError|AttributeError|ImportError|SyntaxError|TypeError)\b")


def planted(plant):
    source = (ROOT / plant.file).read_text()
    assert source.count(plant.guard) == 1, f"{plant.file} no longer has {plant.guard!r} once"
    return source.replace(plant.guard, plant.bug)


def first_failure(plant, command):
    with tempfile.TemporaryDirectory() as copy:
        for name in ("cellkeep", "actors", "store_sqlite", "transport", "tests"):
            ignore = shutil.ignore_patterns("node_modules")
            shutil.copytree(ROOT / name, Path(copy, name), symlinks=True, ignore=ignore)
        shutil.copy(ROOT / "pyproject.toml", copy)
        Path(copy, plant.file).write_text(planted(plant))
        outcome = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=copy,
            env={**os.environ, "PYTHONPATH": copy, "COLUMNS": "300", "CELLKEEP_TEST_THOROUGH": "1"},
            capture_output=True,
            text=True,
            timeout=900,
        )
    failures = [line for line in outcome.stdout.splitlines() if line.startswith("FAILED")]
    is_real = outcome.returncode == 1 and failures and not MISFIT.search(outcome.stdout)
    return failures[0][:150] if is_real else None


def against_its_tests(plant):
    file, _, names = plant.tests.partition(" ")
    # A client that never gets its events waits until the timeout.
    patience = f"--timeout={10 if file.startswith('tests/transport') else 120}"
    return first_failure(plant, ["pytest", "-qx", "--tb=line", patience, f"{file}.py", "-k", names])


def against_the_simulation(plant):
    return first_failure(plant, ["tests.simulation", "--seeds", "1000"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--simulation", action="store_true")
    options = parser.parse_args()
    plants = [
        plant
        for plant in PLANTS
        if plant.name in (options.names or [plant.name])
        and (plant.is_simulated or not options.simulation)
    ]
    check = against_the_simulation if options.simulation else against_its_tests
    missed = 0
    with concurrent.futures.ThreadPoolExecutor(1 if options.simulation else os.cpu_count()) as pool:
        for plant, failure in zip(plants, pool.map(check, plants), strict=True):
            missed += failure is None
            print(f"{plant.promise:10}{plant.name:22}{failure or 'NOT NOTICED'}", flush=True)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
