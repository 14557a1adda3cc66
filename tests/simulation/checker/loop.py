"""Context, middleware, steering, labels, the inbox and traces."""

import collections
import json

from cellkeep.actors.runtime.observer import Observer

BUDGET = 1500
SECRET = " with a secret"


class Loop(Observer):
    """It is also the observer of traces, which hears of activities if `tracing` is set."""

    def __init__(self, checker):
        self.checker, self.require = checker, checker.require
        self.contexts, self.summaries = {}, {}
        self.steers = collections.defaultdict(list)
        self.labels = collections.defaultdict(dict)
        self.spans = set()

    def committed_to(self, log, events, notes):
        self.require(SECRET not in json.dumps(events), "redaction", "a secret was stored")
        for event in events:
            getattr(self, f"on_{event['type']}", lambda log, event: None)(log, event)
        summary = json.loads(notes) if notes else {"text": ""}
        self.summaries[log.id] = summary["text"]
        # A fork's summary may cover messages that retention had dropped from its source.
        if notes and log.id not in self.checker.fork_sources:
            is_known = any(message["id"] == summary["through"] for message in log.transcript)
            self.require(is_known, "summaries", "a summary outlived the rewind of its messages")

    def on_input_queued(self, log, event):
        if self.checker.on_busy.get(event["turn_id"]) == "steer":
            self.steers[log.id].append(event["turn_id"])

    def on_input_withdrawn(self, log, event):
        self.steers[log.id] = [id for id in self.steers[log.id] if id != event["turn_id"]]

    def on_run_started(self, log, event):
        run_id, before = event["run_id"], event.get("continues")
        if event["entry"] == "spawn":
            context = self.contexts[log.id, "spawn"]
        else:
            context = (
                run_id if run_id in self.checker.on_busy else self.contexts.get((log.id, before))
            )
        self.contexts[log.id, run_id] = context
        waiting = self.steers[log.id]
        if event["entry"] == "execute" and before:
            log.features.add("steering")
            self.require(run_id in waiting, "steering", f"{run_id} joined a turn unasked")
            ahead = [self.checker.agents[id] for id in waiting[: waiting.index(run_id)]]
            self.require(event["agent"] not in ahead, "steering", f"{run_id} overtook")
            self._check_no_call_is_cut(log, before)
        if run_id in waiting:
            waiting.remove(run_id)

    def _check_no_call_is_cut(self, log, before):
        made = {call["id"] for message in log.transcript for call in message["tool_calls"]}
        answered = {message["call_id"] for message in log.transcript}
        self.require(made <= answered, "steering", f"{before} was steered with a call open")

    def on_child_started(self, log, event):
        self.contexts[event["child"], "spawn"] = self.contexts[log.id, event["run_id"]]

    def on_labels_changed(self, log, event):
        log.features.add("labels")
        self.labels[log.id] = event["labels"]

    def context_read(self, ctx):
        expected = self.contexts[ctx.session_id, ctx.run_id]
        self.require(ctx.context == expected, "context", f"{ctx.context} is not {expected}")

    def model_asked(self, log, run_id):
        """With middleware. What the turn's stored replies spent must be under the budget."""
        log.features.add("middleware")
        turn_id = log.runs[run_id]["turn_id"]
        spent = sum(
            (event["message"].get("usage") or {}).get("input_tokens", 0)
            for event in log.of_type("message")
            if event["run_id"] and log.runs[event["run_id"]]["turn_id"] == turn_id
        )
        self.require(spent < BUDGET, "budget", f"a model was asked after {spent} tokens")

    def summary_asked(self, session_id, run_id, notes):
        if self.checker.logs[session_id].running == run_id:
            stored = self.summaries[session_id]
            self.require(notes == stored, "summaries", f"{stored} was passed over for {notes!r}")

    def ended(self, session_id, activities):
        for activity in activities:
            self.require(activity.span.id not in self.spans, "traces", f"{activity} came twice")
            self.require(SECRET not in repr(activity), "redaction", "a secret is in a span")
            self.spans.add(activity.span.id)

    async def check_lists(self, runtime):
        """With every session at rest."""
        logs = [self.checker.logs[id] for id in self.checker.living()]
        living = {log.id for log in logs}
        listed = (await runtime.pending(limit=1000)).calls
        found = {(each.session_id, each.call_id) for each in listed if each.session_id in living}
        # A sub-agent's calls are listed under its parent, unless an alarm began its turn.
        expected = {(log.id, id) for log in logs for id in log.pending if not log.answers_a_parent}
        self.require(found == expected, "inbox", f"it has {found}, not {expected}")
        # A fork copies its source's labels, with no event.
        living -= set(self.checker.fork_sources)
        owned = (await runtime.sessions(labels={"owner": "ada"}, limit=1000)).sessions
        expected = {id for id in living if self.labels[id].get("owner") == "ada"}
        self.require({each.id for each in owned} & living == expected, "labels", "a wrong list")
