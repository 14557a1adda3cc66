"""What turns say that they spent, against what the models were asked."""

import collections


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
