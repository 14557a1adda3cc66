"""Sleeps end on time and begin once, and each signal is read once and in order, or kept."""

import collections
import json
import math
import re

# Events round their times.
SLACK = 0.002


class SessionWaits:
    """One session's waits, as its events tell them."""

    def __init__(self, log):
        self.log, self.checker = log, log.checker
        self.open, self.by_turn = collections.defaultdict(list), {}
        self.unread = collections.defaultdict(collections.deque)
        self.reads = 0

    def require(self, condition, detail):
        self.checker.require(condition, "waits", detail)

    def see(self, event):
        getattr(self, f"on_{event['type']}", lambda event: None)(event)

    def on_run_started(self, event):
        is_plain = self.checker.on_busy.get(event["run_id"]) == "reject"
        is_owned = self.log.live and any(self.open.values())
        self.checker.require(not (is_plain and is_owned), "P1", "a wait was cut short")
        self.open = self.by_turn.setdefault(event["turn_id"], collections.defaultdict(list))

    def on_child_started(self, event):
        self.checker.waits.sub_agent_began(self.log.id, event["run_id"], event["child"])

    def on_signal_received(self, event):
        self.unread[event["name"]].append(event["time"])

    def on_wait_started(self, event):
        self.log.features.add("waits")
        self.open[event["name"]].append({**event, "earliest": event["until"] or math.inf})
        if event["name"] is None:
            self.checker.waits.sleep_began(self.log.id, event["run_id"])

    def on_wait_ended(self, event):
        begun, unread = self.open[event["name"]], self.unread[event["name"]]
        # Events do not say which of several sleeps was cancelled, so take the one that proves least.
        choose = max if (event["by"], event["name"]) == ("cancellation", None) else min
        first = choose(begun, key=lambda each: each["until"] or math.inf, default=None)
        self.require(first is not None, "a wait ended twice")
        if first is None:
            return
        begun.remove(first)
        arrival = unread.popleft() if event["by"] == "signal" else None
        self.reads += event["by"] == "signal"
        if event["by"] == "cancellation":
            # Of two waits for one signal, either deadline may be left.
            for other in begun:
                other["earliest"] = min(other["earliest"], first["earliest"])
            return
        if self.checker.waits.has_clock_gone_back:
            return
        earliest, until = first["earliest"], first["until"] or math.inf
        if arrival is not None:
            self.require(arrival <= until + SLACK, "a signal that was late beat its timeout")
        else:
            self.require(event["time"] >= earliest - SLACK, "a wait ended early")
            self.require(not unread or unread[0] >= earliest - SLACK, "a timeout beat its signal")

    def on_message(self, event):
        if event["run_id"] and not event["message"]["interrupted"]:
            for phrase in re.findall(r"\[.*?\]", event["message"]["text"]):
                self.checker.waits.said(self.log.id, event["run_id"], phrase)

    def needs_a_signal(self):
        return self.log.live and any(each["until"] is None for each in self.open["go"])


class Waits:
    def __init__(self, checker):
        self.checker = checker
        self.has_clock_gone_back = False
        self.acknowledged = collections.defaultdict(set)
        self.sleeps_asked, self.sleeps_begun = collections.defaultdict(set), collections.Counter()
        self.sub_agents_asked, self.children = (collections.defaultdict(set) for _ in range(2))
        # Who read each signal, and what each wait gave.
        self.readers, self.outcomes, self.phrases = collections.defaultdict(dict), {}, set()

    def require(self, condition, detail):
        self.checker.require(condition, "waits", detail)

    def sleep_asked(self, session_id, run_id, label):
        self.sleeps_asked[self.checker.steps.turn_of(session_id, run_id)].add(label)

    def sleep_began(self, session_id, run_id):
        """A failure cancels the sleeps beside it, which a retry then begins anew."""
        log, turn = self.checker.logs[session_id], self.checker.steps.turn_of(session_id, run_id)
        self.sleeps_begun[turn] += 1
        is_retried = any(
            e["entry"] == "retry" and e["turn_id"] == turn[1] for e in log.runs.values()
        )
        is_first = self.sleeps_begun[turn] <= len(self.sleeps_asked[turn])
        self.require(is_first or is_retried, "a sleep began again")

    def sub_agent_asked(self, session_id, run_id, label):
        self.sub_agents_asked[self.checker.steps.turn_of(session_id, run_id)].add(label)

    def sub_agent_began(self, session_id, run_id, child):
        if asked := self.sub_agents_asked.get(
            turn := self.checker.steps.turn_of(session_id, run_id)
        ):
            self.children[turn].add(child)
            is_first = len(self.children[turn]) <= len(asked)
            self.checker.require(is_first, "P8", "a workflow's sub-agent began its work again")

    def signal_acknowledged(self, session_id, data):
        self.acknowledged[session_id].add(data)

    def signal_read(self, session_id, run_id, label, data):
        turn = self.checker.steps.turn_of(session_id, run_id)
        reader = self.readers[session_id].setdefault(data, (turn, label))
        is_its_reader = reader == (turn, label) or (reader[0] == turn and self._has_changed(turn))
        self.require(is_its_reader, f"{data} was read twice")
        self.settled(session_id, run_id, label, data)

    def _has_changed(self, turn):
        """Code whose stages have changed places may have equal waits under other labels."""
        return len(self.checker.steps.versions[turn]) > 1

    def timed_out(self, session_id, run_id, label):
        self.settled(session_id, run_id, label, None)

    def settled(self, session_id, run_id, label, outcome):
        turn = self.checker.steps.turn_of(session_id, run_id)
        first = self.outcomes.setdefault((turn, label), outcome)
        is_same = first == outcome or self._has_changed(turn)
        self.checker.require(is_same, "P13", f"{label} gave {first} and then {outcome}")

    def race_ended(self, session_id, run_id, winners):
        is_fair = len(winners) == 1
        self.require(is_fair, f"a race had the winners {winners}")

    def said(self, session_id, run_id, phrase):
        is_new = phrase not in self.phrases
        self.checker.require(is_new, "P13", f"{phrase} was stored twice")
        self.phrases.add(phrase)

    def check_signals(self, db, log):
        kept = [json.loads(data) for (data,) in db.execute("SELECT data FROM _ck_signals")]
        seen = self.readers[log.id].keys()
        self.require(len(kept) == sum(map(len, log.waits.unread.values())), "a signal went unread")
        self.require(len({*kept, *seen}) == len(kept) + len(seen), "a signal was stored twice")
        # A run may have been replaced between recording a signal and seeing it.
        missing = self.acknowledged[log.id] - {*kept, *seen}
        self.require(len(missing) <= log.waits.reads - len(seen), f"{missing} were lost")
