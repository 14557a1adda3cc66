"""P13, and a custom run's other promises."""

import collections


class Steps:
    def __init__(self, checker):
        self.checker, self.require = checker, checker.require
        self.recorded, self.keys, self.labels, self.noted = set(), {}, {}, {}
        # The orders that results came in.
        self.orders = collections.defaultdict(set)
        # The versions of the code that each turn has met, and the turns with twin steps.
        self.versions, self.with_twins = collections.defaultdict(set), set()

    def turn_of(self, session_id, run_id):
        return session_id, self.checker.logs[session_id].runs[run_id]["turn_id"]

    def attempt_began(self, session_id, run_id, version):
        self.versions[self.turn_of(session_id, run_id)].add(version)

    def attempt_returned(self, session_id, run_id, noted):
        self.noted[session_id, run_id] = noted

    def may_diverge(self, session_id, run_id):
        self.with_twins.add(self.turn_of(session_id, run_id))

    def results_came(self, turn, labels):
        for label in labels:
            self.orders[turn, label].add(tuple(labels))
        self.expect(len(self.orders[turn, label]) == 1, turn, label, "changed its place")

    def started(self, turn, label, key):
        self.expect((turn, label) not in self.recorded, turn, label, "ran again")
        first_key = self.keys.setdefault((turn, label), key)
        self.expect(first_key == key, turn, label, "changed its key")
        first_label = self.labels.setdefault(key, label)
        self.expect(first_label == label, turn, label, "got another's key")

    def expect_unrecorded(self, turn, later, label):
        self.expect((turn, later) not in self.recorded, turn, label, f"ran after {later}")

    def returned(self, turn, label, result):
        self.expect(result == label, turn, label, f"was given the result of {result}")
        self.recorded.add((turn, label))

    def expect(self, condition, turn, label, otherwise):
        self.require(condition, "P13", f"{label} {otherwise}")

    def diverged(self, log, run_id, text):
        turn = self.turn_of(log.id, run_id)
        is_no_workflow = "no longer one" in text and "root as a job" in self.checker.deploys
        has_reason = turn in self.with_twins or len(self.versions[turn]) > 1 or is_no_workflow
        self.require(has_reason, "P13", f"a replay diverged for no reason: {text}")

    def completed(self, log, run_id):
        """What the function emitted or changed outside its steps is stored exactly once."""
        noted = self.noted.get((log.id, run_id), ())
        stored = collections.Counter(
            e["data"] for e in log.of_type("custom") if e["name"] == "noted"
        )
        for name in noted:
            self.require(stored[name] == 1, "P13", f"an event was stored {stored[name]} times")
            self.require(name in log.state.get("calls", ()), "P13", "a change of state was lost")
