"""Named wake-ups, which queue a turn or call a cell's method."""

import datetime
import logging
import operator
from typing import Any

import attrs

from cellkeep.store_sqlite.cells import failures, methods
from cellkeep.store_sqlite.cells.frames import Origin
from cellkeep.store_sqlite.rules.delivery import undelivered
from cellkeep.store_sqlite.rules.delivery.undelivered import Delivery
from cellkeep.store_sqlite.rules.runs import queue, run_table, screening
from cellkeep.store_sqlite.rules.runs.run_start import check_agent, start_run
from cellkeep.store_sqlite.rules.transcript.inputs import messages_from
from cellkeep.store_sqlite.rules.waits import schedules
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.arguments import Name, Period, Seconds
from cellkeep.store_sqlite.values.errors import CellkeepError, ForbiddenError, TooLargeError
from cellkeep.store_sqlite.values.events import AlarmChanged, AlarmFailed
from cellkeep.store_sqlite.values.records import Alarm, failure_of
from cellkeep.store_sqlite.values.stored import Entry

# Readers are told of so many failures, and not of three days' worth.
_ANNOUNCED_FAILURES = 6
_WAIT_FOR_A_DEPLOY = 60.0


@attrs.frozen
class AlarmSet:
    """The alarm as it was stored."""

    alarm: Alarm


@attrs.frozen
class AlarmCancelled:
    """Whether there was such an alarm."""

    cancelled: bool


def set_alarm(
    tx: Transaction,
    name: Name,
    input: str,
    *,
    at: datetime.datetime | str | None = None,
    delay: Seconds | None = None,
    every: Period | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    agent: Name | None = None,
) -> AlarmSet:
    """Queue `input` as a turn at a later time. An alarm replaces any other of the same name.

    One that repeats keeps its next time if its schedule is the same. Cancel it to start it anew.

    Give one of `at` (a time in ISO 8601), `delay` (seconds), `every` (seconds) and `cron`.
    `timezone`, such as "Europe/Paris", applies to `cron`, and to an `at` that has no offset.
    `agent` is the agent to run; by default it is the session's current one.
    """
    if (agent := agent or tx.caller.agent) is not None:
        check_agent(tx, agent)
    _check_may_change(tx, name)
    alarm = plan(tx.now, name, input, at=at, delay=delay, every=every, cron=cron, timezone=timezone)
    check_room(tx, {alarm.name})
    alarm = screening.screened_alarm(tx, attrs.evolve(alarm, agent=agent), None)
    return AlarmSet(put(tx, alarm, None))


def cancel_alarm(tx: Transaction, name: Name) -> AlarmCancelled:
    """Remove an alarm. An input that it has already queued stays queued."""
    _check_may_change(tx, name)
    return AlarmCancelled(remove(tx, name, None))


def _check_may_change(tx: Transaction, name: str) -> None:
    if tx.caller.has_session_token and (alarm := _find(tx, name)) and alarm.method:
        raise ForbiddenError(
            "This token cannot change an alarm that calls a method.", cause="scope"
        )


def _find(tx: Transaction, name: str) -> Alarm | None:
    return tx.one(Alarm, "SELECT body FROM _ck_alarms WHERE name = ?", name)


def plan(now: float, name: str, input: str, **when: Any) -> Alarm:
    """Check an alarm that queues `input`."""
    messages_from(input)
    return attrs.evolve(schedules.first_ring(now, name, **when), input=input)


def check_room(tx: Transaction, names: set[str]) -> None:
    limit = tx.env.limits.alarms
    if len(names.union(tx.values("SELECT name FROM _ck_alarms"))) > limit:
        raise TooLargeError(f"A session can have {limit} alarms. Cancel some first.")


def put(tx: Transaction, alarm: Alarm, run_id: str | None) -> Alarm:
    """Code that sets an hourly alarm on every visit must not put it off for ever."""
    known = _find(tx, alarm.name) if alarm.every or alarm.cron else None
    schedule = operator.attrgetter("every", "cron", "timezone")
    if known is None or schedule(known) != schedule(alarm):
        _store(tx, alarm, run_id)
    elif (alarm := attrs.evolve(alarm, due=known.due, failures=known.failures)) != known:
        _update(tx, alarm)
        tx.emit(AlarmChanged(run_id=run_id, name=alarm.name, alarm=alarm))
    return alarm


def _update(tx: Transaction, alarm: Alarm) -> None:
    """Its row keeps its time, which may be that of a retry."""
    tx.write("UPDATE _ck_alarms SET body = ? WHERE name = ?", codec.pack(alarm), alarm.name)


def _store(tx: Transaction, alarm: Alarm, run_id: str | None) -> None:
    tx.write("REPLACE INTO _ck_alarms VALUES (?, ?, ?)", alarm.name, alarm.due, codec.pack(alarm))
    tx.emit(AlarmChanged(run_id=run_id, name=alarm.name, alarm=alarm))


def remove(tx: Transaction, name: str, run_id: str | None) -> bool:
    if removed := bool(tx.write("DELETE FROM _ck_alarms WHERE name = ?", name)):
        tx.emit(AlarmChanged(run_id=run_id, name=name))
    return removed


def all_alarms(tx: Transaction) -> list[Alarm]:
    return tx.all(Alarm, "SELECT body FROM _ck_alarms ORDER BY due")


def fire_due(tx: Transaction) -> None:
    due = "FROM _ck_alarms WHERE due <= ?"
    for name in tx.values(f"SELECT name {due} ORDER BY due", tx.now):
        # An earlier alarm's method may have moved or cancelled this one.
        if (alarm := tx.one(Alarm, f"SELECT body {due} AND name = ?", tx.now, name)) is None:
            continue
        if alarm.method is None:
            _queue_input(tx, alarm)
        else:
            _call_method(tx, alarm, alarm.method)


def _move_on(tx: Transaction, alarm: Alarm) -> bool:
    """Set a repeating alarm for its next ring, or remove it. Say whether it repeats."""
    if (due := schedules.next_due(alarm, tx.now)) is None:
        remove(tx, alarm.name, None)
    else:
        _store(tx, attrs.evolve(alarm, due=due, failures=0), None)
    return due is not None


def _queue_input(tx: Transaction, alarm: Alarm) -> None:
    # Repeats collapse while an earlier one still waits its turn.
    if _move_on(tx, alarm) and any(entry.alarm == alarm.name for entry in queue.waiting(tx)):
        return
    entry = Entry(
        run_id=_run_id(tx, alarm),
        kind="alarm",
        agent=alarm.agent,
        messages=messages_from(alarm.input),
        on_busy="enqueue",
        alarm=alarm.name,
        accepted=True,
    )
    if not tx.value("SELECT 1 FROM _ck_tombstones WHERE run_id = ?", entry.run_id):
        start_run(tx, entry)


def _call_method(tx: Transaction, alarm: Alarm, method: str) -> None:
    try:
        with tx.savepoint():
            _move_on(tx, alarm)  # First, so that the method can set the alarm anew.
            methods.call(tx, methods.find(tx, method), alarm.arguments or {}, Origin())
    except methods.REFUSALS as error:
        _after_failure(tx, alarm, method, error)


def ring_parked(tx: Transaction, delivery: Delivery) -> None:
    alarm = codec.unpack(undelivered.payload_of(tx, delivery), Alarm)
    try:
        with tx.savepoint():
            methods.call(tx, methods.find(tx, delivery.name), alarm.arguments or {}, Origin())
            undelivered.remove(tx, delivery.id)
    except methods.REFUSALS as error:
        undelivered.put_off(tx, attrs.evolve(delivery, error=failure_of(error)))


def _after_failure(tx: Transaction, alarm: Alarm, method: str, error: CellkeepError) -> None:
    log = logging.LoggerAdapter(logging.getLogger("cellkeep"), {"session_id": tx.head.id})
    if failures.awaits_a_deploy(error):
        wait = _WAIT_FOR_A_DEPLOY
    elif (tries := alarm.failures + 1) < undelivered.MOST_TRIES:
        wait, failed = undelivered.wait_after(tries), attrs.evolve(alarm, failures=tries)
        _update(tx, failed)
        if tries <= _ANNOUNCED_FAILURES:
            tx.emit(AlarmChanged(name=alarm.name, alarm=failed))
    else:
        refusal = failure_of(failures.for_session_tokens(error))
        tx.emit(AlarmFailed(name=alarm.name, method=method, error=refusal))
        id = f"alarm-{codec.digest(alarm.name, alarm.due)[:16]}"
        parked = Delivery(
            id=id, kind="alarm", name=method, tries=alarm.failures, error=failure_of(error)
        )
        undelivered.put_off(tx, parked, alarm)
        _move_on(tx, alarm)
        return
    log.warning("The alarm %r will ring again in %d s. %s", alarm.name, wait, error)
    # Its body keeps the time that it was set for, so that a repeating alarm keeps its beat.
    tx.write("UPDATE _ck_alarms SET due = ? WHERE name = ?", tx.now + wait, alarm.name)


def _run_id(tx: Transaction, alarm: Alarm) -> str:
    run_id = f"alarm-{codec.digest(alarm.name, alarm.due, alarm.input)[:20]}"
    # A stored run of a caller's may have this id.
    taken = run_table.find(tx, run_id) or queue.find(tx, run_id)
    return f"{run_id}-{tx.env.new_id()}" if taken and taken.digest else run_id
