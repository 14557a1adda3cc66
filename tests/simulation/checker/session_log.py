"""One session as its events tell it. Each event is checked as it reaches the disk."""

import collections
import datetime
import re
import zoneinfo

from tests.simulation.checker.waits import SessionWaits

CLOSING = ("run_finished", "run_terminated")
# The only reasons for which the simulation lets a run fail.
CAUSES = ("aborted", "budget", "filtered", "length", "recovery_exhausted", "refusal", "step_limit")
# How the names begin that methods add to the state.
LABELS = ("sound", "unwanted")
FEATURE_BY_EVENT = {
    "alarm_changed": "alarms",
    "artifact_changed": "attachments",
    "call_pending": "approvals",
    "child_started": "families",
    "document_written": "boards",
    "fact_added": "boards",
    "input_queued": "queued input",
    "request_repaired": "refusals",
    "rewound": "rewinds",
    "step_recorded": "custom runs",
    "work_changed": "boards",
}


def new_messages(events):
    """Of one commit. A fork, and a turn that was set aside, begin with copies."""
    copiers = {None, *(event["run_id"] for event in events if event.get("entry") == "retry")}
    return [e for e in events if e["type"] == "message" and e.get("run_id") not in copiers]


class SessionLog:
    def __init__(self, id, checker):
        self.id, self.checker, self.require = id, checker, checker.require
        self.events, self.features = [], set()
        self.running = self.live = None
        self.runs, self.ended = {}, set()
        self.transcript, self.state, self.by_methods = [], {}, set()
        # The states that it has had at each length of the transcript.
        self.states = collections.defaultdict(list)
        # Where the stored transcript began when each run started, and where the stored events do.
        self.first_position, self.trimmed_seq = {}, 0
        self.pending, self.queued, self.alarms = set(), set(), {}
        self.alarm_agents, self.rung = {}, collections.Counter()
        # How each turn last ended, and the failed ones that input which was waiting has passed.
        self.endings, self.unseen_failures, self.has_just_failed = {}, set(), None
        self.errors, self.waits = set(), SessionWaits(self)

    @property
    def answers_a_parent(self):
        turn_id = self.of_type("run_started")[-1]["turn_id"]
        return self.runs[turn_id]["entry"] == "spawn"

    def of_type(self, type):
        return [event for event in self.events if event["type"] == type]

    def add(self, events, first_position, trimmed_seq):
        self.trimmed_seq = trimmed_seq
        self.features.update(["retention"] * bool(trimmed_seq))
        for event in events:
            kind, run_id = event["type"], event.get("run_id")
            self.events.append(event)
            self.require(event["seq"] == len(self.events), "P6", "a gap in the log")
            # On a board, an alarm's run id may be that of a like alarm in another session.
            is_own = FEATURE_BY_EVENT.get(kind) != "boards" or "alarm" not in (run_id or "")
            is_late = is_own and run_id in self.ended
            self.require(not is_late, "P4", f"{kind} stored after {run_id} ended")
            self.features.update([FEATURE_BY_EVENT[kind]] if kind in FEATURE_BY_EVENT else [])
            if kind == "run_started":
                self.first_position[run_id] = first_position
            self.waits.see(event)
            getattr(self, f"on_{kind}", lambda event: None)(event)

    def on_run_started(self, event):
        run_id = event["run_id"]
        self.require(self.running is None, "P1", f"{run_id} started beside {self.running}")
        self.require(run_id not in self.runs, "P3", f"{run_id} started twice")
        if self.has_just_failed and run_id in self.queued:
            self.unseen_failures.add(self.has_just_failed)
            self.features.add("queued input")
        self.unseen_failures.discard(event["turn_id"])
        self.has_just_failed = None
        self.running = self.live = run_id
        self.runs[run_id] = event
        self.queued.discard(run_id)

    def on_run_finished(self, event):
        self.close(event)
        self.endings[turn_id := self.runs[event["run_id"]]["turn_id"]] = event["status"]
        if event["status"] == "failed" and event["error"]["cause"] != "aborted":
            self.has_just_failed = None if self.answers_a_parent else turn_id
        if (error := event.get("error")) is None:
            if event["status"] == "completed":
                self.checker.steps.completed(self, event["run_id"])
            return
        cause, text = error["cause"], error["message"]
        self.require(cause != "context_length", "P11", "earlier turns jammed the session")
        if "Planned failure" in text:
            self.require(text not in self.errors, "P13", f"a retry replayed {text!r}")
            self.errors.add(text)
        elif cause == "replay_diverged":
            self.checker.steps.diverged(self, event["run_id"], text)
        elif not text.startswith("The call to grandchild has the outcome"):
            self.require(
                cause in CAUSES or text.endswith(("Dying.", "Broken middleware.", "after 5 s.")),
                "progress",
                f"a run failed: {text}",
            )

    def on_run_terminated(self, event):
        self.close(event)
        is_allowed = self.checker.on_busy.get(event["by"]) == "supersede"
        is_pushed_aside = event["reason"] == "superseded"
        self.require(not is_pushed_aside or is_allowed, "P1", "no owner guard")

    def close(self, event):
        run_id = event["run_id"]
        self.require(run_id == self.running, "P4", f"{run_id} closed while {self.running} ran")
        self.running = None
        if event.get("status") != "suspended":
            self.live = None
            self.ended.add(run_id)

    def on_status_changed(self, event):
        self.live = self.running
        if self.runs:
            self.endings[self.of_type("run_started")[-1]["turn_id"]] = event["status"]

    def on_message(self, event):
        message, run_id = event["message"], event.get("run_id")
        self.states[len(self.transcript)].append(self.state)
        self.transcript.append(message)
        self.states[len(self.transcript)] = [self.state]
        if run_id is None:
            source = self.checker.logs[self.checker.fork_sources[self.id]]
            originals = {each["message"]["id"] for each in source.of_type("message")}
            closes_a_call = "the session was forked" in str(message["result"])
            is_copied = message["id"] in originals or closes_a_call
            self.require(is_copied, "P10", "a fork has a stranger's message")
        elif message["role"] == "assistant":
            self.require(run_id == self.running, "P4", f"{run_id} wrote while {self.running} ran")
            authors = set(re.findall("<(.*?)>", message["text"]))
            self.require(authors <= {self.id}, "P10", f"{authors} show in {self.id}")
        elif message["role"] == "user" and self.runs[run_id]["entry"] == "alarm":
            self.rung[name := message["text"]] += 1
            self.require(name == "ring" or self.rung[name] == 1, "alarms", f"{name} rang twice")
            setter, agent = self.alarm_agents.get(name), self.runs[run_id]["agent"]
            was_handed_on = {setter, agent} == {
                "root",
                "second",
            } and self.checker.handoffs.was_given(self)
            self.require(
                setter in (None, agent) or was_handed_on, "alarms", f"{setter}'s alarm ran {agent}"
            )

    def on_state_changed(self, event):
        self.state = event["state"]
        self.states[len(self.transcript)].append(self.state)
        applied = self.state.get("calls", [])
        if self.runs:  # A fork is first given its source's states.
            self.by_methods.update(call for call in applied if call.startswith(LABELS))
        self.require(len(set(applied)) == len(applied), "P8", "a state change landed twice")

    def on_rewound(self, event):
        count, self.state = event["message_count"], event["state"]
        calls = self.state.get("calls", [])
        self.require(self.by_methods <= set(calls), "P12", "a rewind undid what a method wrote")
        known = self.states[count] if count else self.states[0][-1:] or [{}, self.state]
        if self.id in self.checker.fork_sources:  # It is given its source's first state too.
            known = known + self.states[0] * (count == 0)
        is_kept = any(call.startswith(LABELS) for call in calls)
        self.require(
            self.state in known or is_kept, "retention", f"a rewind gave the state {self.state}"
        )
        del self.transcript[count:]
        self.unseen_failures.clear()

    def on_input_queued(self, event):
        self.queued.add(event["turn_id"])

    def on_input_withdrawn(self, event):
        self.queued.discard(event["turn_id"])

    def on_call_pending(self, event):
        self.pending.add(event["call_id"])

    def on_call_answered(self, event):
        self.pending.discard(event["call_id"])

    def on_alarm_failed(self, event):
        self.require(False, "alarms", f"{event['name']} was given up")

    def on_send_refused(self, event):
        self.checker.ledger.later_call_failed(event["arguments"]["label"], event["error"])

    def on_alarm_changed(self, event):
        name, alarm = event["name"], event.get("alarm")
        self.alarms[name] = alarm
        if alarm is not None and event.get("run_id"):
            self.alarm_agents[name] = self.runs[event["run_id"]]["agent"]
        if alarm is None or name != "repeats":
            return
        wait = alarm["due"] - event["time"]
        self.require(-0.001 < wait < 2 * 86400, "alarms", f"the next ring is in {wait:.0f} s")
        if alarm["cron"] == "30 1 * * *":
            zone = zoneinfo.ZoneInfo(alarm["timezone"])
            due, now = (
                datetime.datetime.fromtimestamp(t, zone) for t in (alarm["due"], event["time"])
            )
            self.require((due.hour, due.minute) == (1, 30), "alarms", f"01:30 is due at {due}")
            self.features.update(["clock changes"] * (due.utcoffset() != now.utcoffset()))
