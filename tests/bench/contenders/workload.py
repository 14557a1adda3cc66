"""The turn that every contender performs, and the report that each prints."""

import json
import re
import sys
from pathlib import Path

QUESTION = "q" * 100
DELTA = "d" * 10
DELTAS = 20
REPLY = DELTA * DELTAS
RESULT = "r" * 200


def arguments():
    """A folder; how many sessions at once; how many each runs in a row; turns in each session."""
    return sys.argv[1], *map(int, sys.argv[2:5])


def report(seconds, deltas, stored_messages):
    _, at_once, in_a_row, turns = arguments()
    total = at_once * in_a_row * turns
    assert (deltas, stored_messages) == (2 * DELTAS * total, 4 * total), (
        deltas,
        stored_messages,
        total,
    )
    print(json.dumps({"turns_per_second": total / seconds}))


def report_steps(seconds, stored_steps):
    _, at_once, in_a_row, steps = arguments()
    assert stored_steps == at_once * in_a_row * steps, stored_steps
    print(json.dumps({"steps_per_second": stored_steps / seconds}))


def megabytes(field):
    """Pass "VmRSS" for now, or "VmHWM" for the peak. `ru_maxrss` would start at the parent's peak."""
    kilobytes = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) * 1024 / 1e6
