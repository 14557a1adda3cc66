"""Events name a wait but do not identify it, so the checker must allow either reading."""

from types import SimpleNamespace

import pytest

from tests.simulation.checker.waits import SessionWaits


@pytest.mark.parametrize("deadlines", [(None, 10), (10, None), (20, 10)])
@pytest.mark.parametrize(("time", "expected"), [(10, []), (9, ["a wait ended early"])])
def test_after_one_of_two_waits_is_cancelled_only_an_end_before_both_deadlines_is_early(
    deadlines, time, expected
):
    def require(condition, promise, detail):
        if not condition:
            problems.append(detail)

    problems = []
    checker = SimpleNamespace(require=require, waits=SimpleNamespace(has_clock_gone_back=False))
    waits = SessionWaits(SimpleNamespace(checker=checker, features=set()))
    for until in deadlines:
        waits.see({"type": "wait_started", "name": "go", "until": until})
    waits.see({"type": "wait_ended", "name": "go", "by": "cancellation", "time": 1})
    waits.see({"type": "wait_ended", "name": "go", "by": "time", "time": time})
    assert problems == expected
