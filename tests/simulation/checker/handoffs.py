"""Who speaks in a turn after a handoff, and what a budget with a key lets through."""

from tests.simulation.checker.session_log import new_messages

TEAM_BUDGET = 12_000


class Handoffs:
    def __init__(self, checker):
        self.checker = checker
        # By session and turn: the agent that it has been handed to, and that has yet to start.
        self.takers = {}
        # The tokens of all stored replies, and what they were as each run started.
        self.spent, self.spent_before = 0, {}

    def was_given(self, log):
        """Whether its transcript has ever had a handoff."""
        names = [event["message"].get("name") or "" for event in log.of_type("message")]
        return any(name.startswith("transfer_to_") for name in names)

    def committed(self, log, events):
        new = new_messages(events)
        for event in events:
            if event["type"] == "run_started":
                self._run_started(log, event)
            elif event["type"] == "rewound":
                self.takers = {key: agent for key, agent in self.takers.items() if key[0] != log.id}
            elif event in new:
                self._message(log, log.runs[event["run_id"]], event["message"])

    def _run_started(self, log, run):
        self.spent_before[log.id, run["run_id"]] = self.spent
        before, key = log.runs.get(run.get("continues")), (log.id, run["turn_id"])
        if before and run["entry"] in ("continue", "recover") and before["agent"] != run["agent"]:
            is_meant = self.takers.pop(key, None) == run["agent"]
            self.checker.require(
                is_meant, "handoffs", f"{run} took a turn that was not handed to it"
            )
            log.features.add("handoffs")

    def _message(self, log, run, message):
        key, name = (log.id, run["turn_id"]), message.get("name") or ""
        if name.startswith("transfer_to_") and message["outcome"] == "ok":
            self.checker.require(
                key not in self.takers, "handoffs", f"{run} gave its turn away twice"
            )
            self.takers[key] = name.removeprefix("transfer_to_")
        elif message["role"] == "assistant" and message.get("usage"):
            self.checker.require(key not in self.takers, "handoffs", f"{run} spoke after a handoff")
            self.spent += message["usage"]["input_tokens"]

    def model_asked(self, log, run_id):
        """A reply is counted before it is stored, so no run that starts later can miss it."""
        log.features.add("shared budgets")
        spent = self.spent_before[log.id, run_id]
        self.checker.require(
            spent < TEAM_BUDGET, "spending", f"{run_id} asked after {spent} tokens"
        )
