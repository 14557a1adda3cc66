"""Bugs to plant, each by taking out one guard. `python -m tests.sabotage` plants them."""

import dataclasses

RULES, DISK = "store_sqlite/rules", "store_sqlite/disk"
CELLS = "store_sqlite/cells"
RUNTIME, WORKFLOWS = "actors/runtime", "actors/workflows"


@dataclasses.dataclass
class Plant:
    """`tests` is a test file and a pattern for `pytest -k`. `bug` replaces the text `guard`."""

    promise: str
    name: str
    tests: str
    file: str
    guard: str
    bug: str
    # The simulation has no threads or power cuts, and does not measure memory or fairness.
    is_simulated: bool = True


PLANTS = [
    Plant("P1", "owner guard", "store/test_run_start p1",
          f"{RULES}/run_start.py", "    _check_owner(tx, entry)\n", ""),
    Plant("P2", "savepoint", "store/test_run_start p2",
          "store_sqlite/transaction.py", 'tx.db.execute(f"ROLLBACK TO part{self._depth}")', "pass"),
    Plant("P3", "known run id", "store/test_run_start p3",
          f"{RULES}/run_start.py", "if known := _replay(tx, entry):", "if known := None:"),
    Plant("P4", "fence", "actors/test_fence p4",
          f"{RULES}/fence.py", 'current.id != run_id or current.status != "running"', "False"),
    Plant("P4", "held previews", "actors/test_fence p4",
          f"{RUNTIME}/fenced_stream.py", 'fence(self.run, event.run_id or "")', "pass"),
    Plant("P4", "tool gate", "actors/test_fence p4",
          f"{RUNTIME}/actor.py", "while self._state in UNCERTAIN:", "while False:"),
    Plant("P4", "forwarding", "actors/test_children p4",
          f"{RUNTIME}/fenced_stream.py", "event.child in self._children and ", ""),
    Plant("P5", "commit first", "actors/test_fence p5",
          f"{RUNTIME}/actor.py", "            self._platform.commit(self._file, batch)\n",
          "            self.stream.publish(batch.events)\n            self._platform.commit(self._file, batch)\n"),
    Plant("P5", "folder sync", "faults/test_power_cuts p5",
          f"{DISK}/durable.py", "    if sync:\n", "    if False:\n", is_simulated=False),
    Plant("P6", "catching up", "transport/test_client p6",
          f"{RUNTIME}/stream.py", "                reader.fall_behind()\n", "                pass\n"),
    Plant("P7", "index mark", "actors/test_recovery p7",
          f"{RUNTIME}/wake_index.py", "view, AT_ONCE)", "view, None)"),
    Plant("P8", "on_crash", "actors/test_recovery p8",
          "actors/tools/calls.py", "if was_cut_off and", "if False and"),
    Plant("P9", "giving up calls", "actors/test_waiting p9",
          f"{RULES}/endings.py", 'calls.give_up(tx, "a newer run took the session")', "pass"),
    Plant("P10", "containment", "store/test_files p10",
          f"{RUNTIME}/actor.py", "await self._reset(error)", "raise"),
    Plant("P10", "threads per session", "actors/test_loop p10",
          "actors/bridges/user_code.py", '("threads", session_id)', '"threads"', is_simulated=False),
    Plant("P10", "reader's bound", "actors/test_stream p10",
          f"{RUNTIME}/stream.py", "if self._buffer and (", "if False and (", is_simulated=False),
    Plant("P10", "family's share", "actors/test_features_together share",
          f"{RUNTIME}/pool.py", "return max(room, int(own == 0))", "return 1000", is_simulated=False),
    Plant("P11", "repairs", "models/test_repairs p11",
          "actors/models/calls.py", "if not repairs.after(refusal):", "if True:"),
    Plant("P12", "receipts", "cells/test_methods sent_again",
          f"{CELLS}/invocations.py", "if wrote and receipt:", "if False:"),
    Plant("P12", "senders' numbers", "cells/test_alarms_and_sends p12_sends",
          f"{RULES}/sends.py", "    if send.number <= (", "    if False and send.number <= ("),
    Plant("P12", "refusals stop", "simulation/test_simulation quick_batch",
          f"{RULES}/sends.py", "return Received(done + 1, ", "return Received(len(sends), "),
    Plant("P12", "lost transaction", "cells/test_methods harms_no_neighbour",
          f"{CELLS}/methods.py", "        if tx.db.in_transaction:\n", "        if True:\n"),
    Plant("P12", "method's savepoint", "simulation/test_simulation quick_batch",
          f"{CELLS}/methods.py", "suppress(_OnlyReadError), tx.savepoint():", "suppress(_OnlyReadError):"),
    Plant("P12", "sends on a full disk", "cells/test_hard_cases full_disk",
          f"{RUNTIME}/salvage.py", " and owes_sends.answers[0]:", " and False:", is_simulated=False),
    Plant("P12", "method as a tool", "cells/test_with_agents stopped_turn",
          "store_sqlite/values/stored.py", "= self.plan.is_method or ", "= "),
    Plant("P13", "steps side by side", "actors/test_replay side_by_side",
          f"{WORKFLOWS}/replay.py", "@{fingerprints.of_all_values(step.function, step.arguments)}", "@"),
    Plant("P13", "changed arguments", "actors/test_replay changed_code",
          f"{WORKFLOWS}/replay.py", "record.note.get(compared) != note[compared]:", "False:"),
    Plant("P13", "twins", "actors/test_replay nothing_tells_apart",
          f"{WORKFLOWS}/replay.py", 'if self._marks[f"twins {base}"] or (is_twin and was_begun) or has_lost_its_order:', "if False:"),
    Plant("P13", "forgetting failures", "actors/test_replay retry_forgets",
          f"{RULES}/journal.py", ' if note.get("fatal")}', " if False}"),
    Plant("P13", "recorded order", "actors/test_replay_paths order_that_they_returned",
          f"{WORKFLOWS}/recorder.py", "        await self.replay.take_turn(path, record)\n", ""),
    Plant("P13", "changed neighbours", "actors/test_replay_paths changed_code",
          f"{WORKFLOWS}/replay.py", "if self._is_stuck:\n                self._diverge(step, _LOOKS",
          "if False:\n                self._diverge(step, _LOOKS", is_simulated=False),
    Plant("waits", "stored due time", "workflows/test_waits holds_no_file and trio",
          f"{WORKFLOWS}/durable_waits.py", "(wait := recorder.journal.waits.get(place.path)) is None", "True"),
    Plant("waits", "waking on time", "workflows/test_waits holds_no_file and trio",
          f"{RULES}/timers.py", "if open_waits.fire_due(tx):", "if open_waits.fire_due(tx) and False:"),
    Plant("waits", "early signals", "workflows/test_waits read_once and trio",
          f"{RULES}/open_waits.py", "    if signal is not None:\n", "    if False:\n"),
    Plant("waits", "signal ids", "workflows/test_waits read_once and trio",
          f"{RULES}/signals.py", "    if receipt:\n", "    if False:\n"),
    Plant("waits", "reading a signal", "workflows/test_waits read_once and trio",
          f"{RULES}/waiting.py", 'has_read_its_signal=record.outcome == "returned"', "has_read_its_signal=False"),
    Plant("waits", "losers keep signals", "workflows/test_waits racing and trio",
          f"{RULES}/waiting.py", "    open_waits.remove(tx, wait.path)\n",
          "    open_waits.remove(tx, wait.path, has_read_its_signal=True)\n"),
    Plant("waits", "late signals", "workflows/test_waits timeout_that_has_passed",
          f"{RULES}/open_waits.py", "WHERE ready_at IS NULL AND signal = ? ORDER", "WHERE NOT has_signal AND signal = ? ORDER"),
    Plant("waits", "a new turn's waits", "workflows/test_waits new_turn_has_none",
          f"{RULES}/run_start.py", "        open_waits.remove_all(tx)\n", ""),
    Plant("P1", "owned while waiting", "workflows/test_waits holds_no_file and trio",
          f"{RULES}/run_start.py", "and open_waits.any_is_open(tx):", "and False:"),
    Plant("P9", "overlapping calls", "workflows/test_calls_and_retries p9 and trio",
          "actors/models/window.py", "if places == sorted(places):", "if True:"),
    Plant("P13", "text stored once", "workflows/test_waits holds_no_file and trio",
          f"{WORKFLOWS}/speech.py", "[*self._unstored_marks, _mark_of(", "[_mark_of("),
    Plant("P13", "equal sleeps", "workflows/test_same_way equal_deadlines",
          f"{WORKFLOWS}/trio_tasks.py", "return _origin.get()", 'return ""'),
    Plant("P13", "settling", "workflows/test_same_way acts_on_its_result and trio",
          f"{WORKFLOWS}/tasks.py", "if not self._another_may_run(ticks):", "if True:", is_simulated=False),
    Plant("P13", "moved waits", "workflows/test_changed_code moved and trio",
          f"{WORKFLOWS}/replay.py", "            self._check_wait_has_not_moved(step, place)\n", "            pass\n",
          is_simulated=False),
    Plant("formats", "one migration commit", "released/test_older_formats power_cut",
          f"{DISK}/schema.py", "    _run(db, _FORMAT_2)\n",
          '    db.conn.commit()\n    db.execute("BEGIN")\n    _run(db, _FORMAT_2)\n', is_simulated=False),
    Plant("alarms", "repeated hour", "actors/test_features_together comes_twice",
          f"{RULES}/schedules.py", "if each.timestamp() > after:", "if True:"),
    Plant("retention", "dropped messages", "models/test_repairs retention",
          f"{RUNTIME}/history.py", "self._forget(max(0, first_stored - self._start))", "pass"),
]  # fmt: skip
