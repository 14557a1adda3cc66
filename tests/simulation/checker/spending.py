"""What turns say that they spent, against what the models were asked."""

import collections


def is_aborted(run):
    return run.error is not None and run.error.cause == "aborted"


class Spending:
    def __init__(self, checker):
        self.checker, self.asked = checker, collections.Counter()

    def require(self, condition, detail):
        self.checker.require(condition, "spending", detail)

    def reported(self, session_id, run_id, tokens):
        self.asked[session_id, run_id] += tokens

    def check(self, results):
        """`results` has every turn's result, by its session's id and its own."""
        for (session_id, turn_id), result in results.items():
            log, own = self.checker.logs[session_id], result["usage"]
            runs = {id for id, event in log.runs.items() if event["turn_id"] == turn_id}
            asked, counted = sum(self.asked[session_id, id] for id in runs), own["cached_tokens"]
            # What a stop or a crash cuts off is estimated.
            is_cut_off = counted < asked and own["estimated_tokens"] > 0
            self.require(counted == asked or is_cut_off, f"{result} was asked {asked}")
            children = [e["child"] for e in log.of_type("child_started") if e["run_id"] in runs]
            below = [
                each["total_usage"]
                for (id, turn), each in results.items()
                if id in children and self.checker.logs[id].runs[turn]["entry"] == "spawn"
            ]
            total = {name: sum(each[name] for each in (own, *below)) for name in own}
            self.require(result["total_usage"] == total, f"{result} should total {total}")

    async def check_reports(self, runtime):
        """What spans sessions agrees with what each says of itself, once it is woken."""
        listed = (await runtime.sessions(limit=1000)).sessions
        report, failures = await runtime.usage(), (await runtime.failures(limit=1000)).failures
        spent, failed = collections.Counter(), set()
        for session in (runtime.session(info.id) for info in listed):
            runs = (await session.runs(limit=999)).runs
            for run in runs:
                spent[run.agent] += run.usage.input_tokens
            spawned = {run.id for run in runs if run.entry == "spawn"}
            failed_runs = (await session.failed_turns()).runs
            own = {run.turn_id for run in failed_runs if not is_aborted(run)} - spawned
            failed |= {(session.id, turn_id) for turn_id in own}
        if (await runtime.usage()) == report:  # No alarm has rung meanwhile.
            found = collections.Counter({g.key: g.usage.input_tokens for g in report.groups})
            self.require(found == spent, f"usage has {found}, not {spent}")
            found = {(each.session_id, each.id) for each in failures if each.kind == "turn"}
            self.require(found == failed, f"the failures are {found}, not {failed}")
