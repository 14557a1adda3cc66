"""What callers, tools, models and the disk report, held against each other."""

import collections
import contextlib
import hashlib
import itertools
import json
import sqlite3

from tests.simulation.checker.boards import Boards
from tests.simulation.checker.handoffs import Handoffs
from tests.simulation.checker.ledger import Ledger
from tests.simulation.checker.loop import Loop
from tests.simulation.checker.session_log import SessionLog
from tests.simulation.checker.spending import Spending
from tests.simulation.checker.steps import Steps
from tests.simulation.checker.view import View
from tests.simulation.checker.waits import Waits


class _Logs(dict):
    def __init__(self, checker):
        self.checker = checker

    def __missing__(self, id):
        return self.setdefault(id, SessionLog(id, self.checker))


class Checker:
    def __init__(self, folder):
        self.folder = folder
        self.problems, self.on_problem = [], lambda: None
        self.logs, self.steps, self.boards = _Logs(self), Steps(self), Boards(self)
        self.ledger, self.waits, self.loop = Ledger(self), Waits(self), Loop(self)
        self.handoffs = Handoffs(self)
        self.attempts = collections.Counter()
        self.on_busy, self.agents, self.accepted = {}, {}, {}
        self.sends, self.refusals = collections.Counter(), collections.Counter()
        self.fork_sources, self.doomed, self.deleted = {}, set(), set()
        self.has_middleware, self.deploys = False, [None]
        self.views, self.hooks_heard, self.spending = [], set(), Spending(self)

    def require(self, condition, promise, detail):
        # Noted rather than raised, because inside a tool or a model it would be swallowed.
        if not condition:
            self.problems.append(f"{promise}: {detail}")
            self.on_problem()

    def raise_problems(self):
        assert not self.problems, self.problems[0]

    # What happens during a run of the simulation.

    def landed(self, session_id, events, first_position, trimmed_seq, notes):
        self.logs[session_id].add(events, first_position, trimmed_seq)
        self.ledger.committed(self.logs[session_id], events)
        self.handoffs.committed(self.logs[session_id], events)
        self.loop.committed_to(self.logs[session_id], events, notes)

    def met(self, session_id, feature):
        self.logs[session_id].features.add(feature)

    def met_where_busy(self, feature):
        for log in self.logs.values():
            if log.live or any(log.alarms.values()):
                log.features.add(feature)

    def entry_sent(self, run_id, on_busy, agent):
        self.on_busy[run_id], self.agents[run_id] = on_busy, agent
        self.sends[run_id] += 1

    def entry_refused(self, run_id):
        self.refusals[run_id] += 1

    def entry_accepted(self, session_id, run_id):
        self.accepted[run_id] = session_id
        durable = any(event.get("turn_id") == run_id for event in self.logs[session_id].events)
        self.require(durable, "P5", f"{run_id} was acknowledged before it was stored")

    def fork_asked(self, source, fork):
        self.fork_sources[fork] = source
        for session_id in (source, fork):
            self.met(session_id, "forks")

    def delete_asked(self, session_id):
        self.doomed.add(session_id)

    def delete_done(self, session_id):
        self.deleted.add(session_id)

    def tool_started(self, name, session_id, run_id, call_id, key):
        log = self.logs[session_id]
        self.require(log.running == run_id, "P4", f"{run_id} started a tool after it had ended")
        for message in (event["message"] for event in log.of_type("message")):
            self.require(message["call_id"] != call_id, "P8", f"{call_id} ran after its result")
            if any(call["id"] == call_id for call in message["tool_calls"]):
                is_whole = message.get("finish_reason", "tool_calls") == "tool_calls"
                self.require(is_whole, "P8", f"{call_id} ran from a reply that was not finished")
        self.attempts[key] += 1
        self.require(self.attempts[key] == 1 or name == "again", "P8", f"{name} ran twice")
        answers = [(event["call_id"], event["answer"]) for event in log.of_type("call_answered")]
        is_allowed = (call_id, "approved") in answers or name in ("once", "again")
        self.require(is_allowed, "P8", f"{call_id} ran unapproved")

    def model_asked(self, request, run_id):
        unanswered = []
        for message in request.messages:
            if message.role == "tool":
                self.require(message.call_id in unanswered, "P9", "a result without its call")
                unanswered = [id for id in unanswered if id != message.call_id]
            else:
                self.require(not unanswered, "P9", "a call without its result")
                unanswered = [call.id for call in message.tool_calls]
                self.require(len(set(unanswered)) == len(unanswered), "P9", "two calls share an id")
        self.require(not unanswered, "P9", "a call without its result")
        log = self.logs[request.session_id]
        if log.running == run_id:
            kept = {message["id"] for message in log.transcript[log.first_position[run_id] :]}
            is_kept = all(message.id in {*kept, "cellkeep.summary"} for message in request.messages)
            self.require(is_kept, "retention", "a dropped message reached the model")

    def new_view(self, session_id):
        self.views.append(view := View(self, session_id))
        return view

    # What must hold once the faults have stopped.

    def living(self):
        return [
            id for id, log in self.logs.items() if log.events and not self._is_in(id, self.doomed)
        ]

    def with_repeating_alarms(self):
        return [id for id in self.living() if self.logs[id].alarms.get("repeats")]

    def waiting_for_callers(self):
        logs = [self.logs[id] for id in self.living()]
        return [log.id for log in logs if log.pending or log.waits.needs_a_signal()]

    def _is_in(self, session_id, families):
        return session_id.partition("~")[0] in families

    def check_progress(self):
        for log in (self.logs[id] for id in self.living()):
            self.require(not log.live, "progress", f"the turn of {log.id} never ended")
            self.require(not log.queued, "progress", f"{log.queued} never started")
            withdrawn = {event["turn_id"] for event in log.of_type("input_withdrawn")}
            texts = {e["text"] for e in log.of_type("input_queued") if e["turn_id"] in withdrawn}
            silent = log.alarms.keys() - log.rung.keys() - texts - {"repeats"}
            self.require(not silent, "alarms", f"{silent} never rang")
            self.boards.check(log)
        self.ledger.check_sends()

    async def check_failed_turns(self, session):
        listed = {run.turn_id for run in (await session.failed_turns()).runs}
        log = self.logs[session.id]
        failed = {turn for turn, status in log.endings.items() if status == "failed"}
        self.require(
            log.unseen_failures <= listed <= failed, "P7", f"{listed} are listed as failed"
        )

    def _each_file(self):
        for path in sorted(self.folder.glob("sessions/*/*.sqlite")):
            if path.name.startswith("damaged"):
                self.require(path.read_bytes() == b"damaged", "P10", "the damaged file was changed")
                continue
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
                yield *db.execute("SELECT id, status FROM _ck_session").fetchone(), db

    def check_files(self):
        found = set()
        for session_id, status, db in self._each_file():
            found.add(session_id)
            self.require(not self._is_in(session_id, self.deleted), "P7", f"{session_id} remains")
            self._check_events(db, self.logs[session_id])
            self._check_at_rest(db, session_id, status)
            self.ledger.check_rows(db, self.logs[session_id])
            self.waits.check_signals(db, self.logs[session_id])
        self.require(found >= set(self.living()), "P5", "a file is missing")
        self._check_entries()

    def check_only_file_is(self, session_id):
        # A deletion that failed may have left a paused session, which retention rightly keeps.
        found = [id for id, _, _ in self._each_file() if not self._is_in(id, self.doomed)]
        found = [id for id in found if not id.startswith("cellkeep-budget:")]  # Kept for a month.
        self.require(found == [session_id], "retention", f"{found} outlived keep_days")

    def _check_events(self, db, log):
        query = (
            "SELECT seq, json_extract(body, '$.type') FROM _ck_events WHERE seq > ? ORDER BY seq"
        )
        landed = [(event["seq"], event["type"]) for event in log.events[log.trimmed_seq :]]
        self.require(
            db.execute(query, (log.trimmed_seq,)).fetchall() == landed, "P2", "stray events"
        )

    def _check_at_rest(self, db, session_id, status):
        def count(rows):
            return db.execute(f"SELECT count(*) FROM _ck_{rows}").fetchone()[0]

        family = [id for id in self.waiting_for_callers() if id.startswith(f"{session_id}~")]
        awaits = count("questions WHERE is_open") or count("waits WHERE signal NOT NULL") or family
        if not (status == "paused" and awaits):
            self.require(status not in ("active", "paused"), "P7", f"{session_id} is {status}")
            self.require(not count("queue"), "P7", f"{session_id} has queued input")
        owes = count("outbox") or count("deliveries") or count("alarms WHERE name != 'repeats'")
        self.require(not owes, "P7", f"{session_id} still owes work")
        log = self.logs[session_id]
        for event in log.of_type("run_finished"):
            has_hook = log.runs[event["run_id"]]["agent"] in ("root", "second")
            if event["status"] == "completed" and has_hook:
                self.require(
                    (session_id, event["run_id"]) in self.hooks_heard, "hooks", "one was lost"
                )

    def _check_entries(self):
        landings = collections.Counter(
            event["message"]["text"]
            for log in self.logs.values()
            for event in log.of_type("message")
            if event["message"]["role"] == "user" and event["run_id"]
            # A failed turn that others have passed says its input again.
            if log.runs[event["run_id"]]["entry"] != "retry"
        )
        for run_id, sends in self.sends.items():
            self.require(landings[run_id] <= 1, "P3", f"{run_id} landed twice")
            if self.refusals[run_id] == sends:
                self.require(not landings[run_id], "P2", f"{run_id} lost, and was stored")
        for run_id, session_id in self.accepted.items():
            queued = any(
                e["turn_id"] == run_id for e in self.logs[session_id].of_type("input_queued")
            )
            self.require(landings[run_id] or queued, "P3", f"{run_id} was accepted and lost")

    # What happened, for the report.

    def fingerprint(self):
        logs = {id: log.events for id, log in self.logs.items()}
        everything = [logs, [view.seen for view in self.views], sorted(self.attempts.items())]
        return hashlib.sha256(json.dumps(everything).encode()).hexdigest()

    def tally(self):
        runs = [event for log in self.logs.values() for event in log.runs.values()]
        ends = [event for log in self.logs.values() for event in log.of_type("run_finished")]
        return collections.Counter(
            [f"runs by {event['entry']}" for event in runs]
            + [f"runs that failed by {e['error']['cause']}" for e in ends if e["error"]]
        )

    def pairs(self):
        """The pairs of features that really occurred together in one session."""
        return {
            pair
            for log in self.logs.values()
            for pair in itertools.combinations(sorted(log.features), 2)
        }
