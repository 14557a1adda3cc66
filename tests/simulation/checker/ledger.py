"""P12: a method is all or nothing, and lands once."""

import collections
import contextlib
import json

from tests.simulation.checker.session_log import new_messages


def bookings(log):
    return [event for event in log.of_type("custom") if event["name"] == "booked"]


def labels(log):
    return [event["data"]["label"] for event in bookings(log)]


class Ledger:
    def __init__(self, checker):
        self.checker, self.logs = checker, checker.logs
        self.results, self.visitors = {}, set()
        self.paid = collections.defaultdict(list)

    def require(self, condition, detail):
        self.checker.require(condition, "P12", detail)

    @contextlib.contextmanager
    def visiting(self, caller):
        self.visitors.add(caller)
        try:
            yield
        finally:
            self.visitors.remove(caller)

    def connections_seen(self, callers):
        self.require(set(callers) <= self.visitors, f"one of {callers} is stale")

    def broadcast_seen(self, log, label):
        self.require(label in labels(log), f"{label} was broadcast and is not on disk")

    def refused(self, arguments, message, deploys):
        """`deploys` were installed while it was asked. Such a refusal has stored nothing."""
        label = arguments["label"]
        lacks_a_migration = "cell older" in deploys and "this code lacks" in message
        lacks_an_agent = "turn" in arguments["also"] and "There is no agent" in message
        is_due = lacks_a_migration or (lacks_an_agent and any("gone" in str(d) for d in deploys))
        self.require(is_due or label.startswith("doomed"), f"{label} failed: {message}")

    def later_call_failed(self, label, error):
        self.require(label.startswith("unwanted"), f"{label} failed: {error}")

    def acknowledged(self, session_id, arguments, result):
        label, log = arguments["label"], self.logs[session_id]
        self.require(label in labels(log), f"{label} was acknowledged before it was stored")
        self.require(self.results.setdefault(label, result) == result, f"{label} has two results")
        stored = json.dumps(log.events)
        for part, sign in (("alarm", f'"{label} later"'), ("turn", f'"{label} asked"')):
            self.require(
                part not in arguments["also"] or sign in stored, f"{label} lost its {part}"
            )

    def committed(self, log, events):
        """`events` are those of one commit, and are in the log already."""
        self.require("doomed" not in json.dumps(events), "a method that failed left a trace")
        booked = [e for e in events if e["type"] == "custom" and e["name"] == "booked"]
        if booked:
            log.features.add("cells")
            log.rung.update(event["data"]["label"] for event in booked)
            self.require(len(set(labels(log))) == len(labels(log)), "something was booked twice")
        messages = [event["message"] for event in new_messages(events)]
        results = [each for each in messages if each["role"] == "tool" and each["name"] == "pay"]
        paid = self.paid[log.id]
        paid += [event["call_id"] for event in booked if event.get("call_id")]
        self.require(len(set(paid)) == len(paid), f"one of {paid} paid twice")
        for result in results:
            call_id, outcome = result["call_id"], result["outcome"]
            is_withheld = outcome == "unknown" and "result is withheld" in result["result"]
            has_run = outcome == "ok" or is_withheld
            self.require(has_run == (call_id in paid), f"{paid} paid, and {call_id} is {outcome}")
            self.require(has_run or outcome != "unknown", "an unknown outcome")
            paid[:] = [each for each in paid if each != call_id]
        # Middleware sees a method's result after its commit, and before it is a message.
        self.require(not paid or self.checker.has_middleware, f"{paid} paid, and have no result")

    def check_rows(self, db, log):
        """A fork begins with the rows that its source had."""
        has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchone()
        query = "SELECT label FROM entries ORDER BY rowid"
        rows, own = [label for (label,) in db.execute(query)] if has_table else [], labels(log)
        copied = rows[: len(rows) - len(own)]
        self.require(rows == copied + own, f"the rows {rows} do not match the events {own}")
        self.require(set(copied) <= self._inherited(log.id), f"{copied} came from nowhere")

    def _inherited(self, session_id):
        if (source := self.checker.fork_sources.get(session_id)) is None:
            return set()
        return set(labels(self.logs[source])) | self._inherited(source)

    def check_sends(self):
        """Once all is at rest, each send was applied in its order, or its refusal was noted."""
        for log in list(self.logs.values()):
            sent = collections.defaultdict(list)
            for data in (event["data"] for event in bookings(log) if event["data"]["to"]):
                sent[data["to"]].append(f"{data['label']} in")
            refused = [event["arguments"]["label"] for event in log.of_type("send_refused")]
            self.require(len(refused) == len(set(refused)), "a refusal was noted twice")
            for to, wanted in sent.items():
                arrived = [label for label in labels(self.logs[to]) if label in wanted]
                expected = [label for label in wanted if label not in refused]
                self.require(arrived == expected, f"{to} got {arrived} and not {expected}")
