"""Named wake-ups: once, repeating, or on a cron schedule."""

import datetime
import zoneinfo

import attrs
import cronsim

from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError, TooLargeError
from cellkeep.store_sqlite.events import AlarmChanged
from cellkeep.store_sqlite.records import Alarm
from cellkeep.store_sqlite.rules import queue
from cellkeep.store_sqlite.rules.arguments import Name, Period, Seconds
from cellkeep.store_sqlite.rules.inputs import messages_from
from cellkeep.store_sqlite.rules.run_start import check_agent, start_run
from cellkeep.store_sqlite.stored import Entry
from cellkeep.store_sqlite.transaction import Transaction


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
    at: datetime.datetime | None = None,
    delay: Seconds | None = None,
    every: Period | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    agent: Name | None = None,
) -> AlarmSet:
    """Enqueue `input` later. Give one of `at`, `delay`, `every` and `cron`."""
    if (agent := agent or tx.caller.agent) is not None:
        check_agent(tx, agent)
    alarm = plan(tx.now, name, input, at, delay, every, cron, timezone)
    alarm = attrs.evolve(alarm, agent=agent)
    store(tx, alarm, None)
    return AlarmSet(alarm)


def cancel_alarm(tx: Transaction, name: Name) -> AlarmCancelled:
    """Remove an alarm. An input that it has already queued stays queued."""
    return AlarmCancelled(remove(tx, name, None))


def plan(
    now: float,
    name: str,
    input: str,
    at: datetime.datetime | None = None,
    delay: float | None = None,
    every: float | None = None,
    cron: str | None = None,
    timezone: str | None = None,
) -> Alarm:
    """Check a schedule, and work out when it first falls due."""
    messages_from(input)
    if sum(value is not None for value in (at, delay, every, cron)) != 1:
        raise InvalidRequestError("An alarm needs exactly one of at, delay, every and cron.")
    zone = _zone(timezone)
    if at is not None:
        if at.tzinfo is None and timezone is None:
            raise InvalidRequestError(
                f"The time {at.isoformat()} has no offset. Add one, such as Z, or pass timezone."
            )
        due = at.replace(tzinfo=at.tzinfo or zone).timestamp()
    elif cron is not None:
        due = _next_cron(cron, zone, now)
    else:
        due = now + (delay or every or 0)
    return Alarm(name=name, input=input, due=due, every=every, cron=cron, timezone=timezone)


def check_room(tx: Transaction, names: set[str]) -> None:
    limit = tx.env.limits.alarms
    if len(names.union(tx.values("SELECT name FROM alarms"))) > limit:
        raise TooLargeError(f"A session can have {limit} alarms. Cancel some first.")


def store(tx: Transaction, alarm: Alarm, run_id: str | None) -> None:
    check_room(tx, {alarm.name})
    tx.write("REPLACE INTO alarms VALUES (?, ?, ?)", alarm.name, alarm.due, codec.pack(alarm))
    tx.emit(AlarmChanged(run_id=run_id, name=alarm.name, alarm=alarm))


def remove(tx: Transaction, name: str, run_id: str | None) -> bool:
    if removed := bool(tx.write("DELETE FROM alarms WHERE name = ?", name)):
        tx.emit(AlarmChanged(run_id=run_id, name=name))
    return removed


def all_alarms(tx: Transaction) -> list[Alarm]:
    return tx.all(Alarm, "SELECT body FROM alarms ORDER BY due")


def fire_due(tx: Transaction) -> None:
    for alarm in tx.all(Alarm, "SELECT body FROM alarms WHERE due <= ? ORDER BY due", tx.now):
        if (due := _next_due(alarm, tx.now)) is None:
            remove(tx, alarm.name, None)
        else:
            tx.write("DELETE FROM alarms WHERE name = ?", alarm.name)
            store(tx, attrs.evolve(alarm, due=due), None)
        # Repeats collapse while an earlier one still waits its turn.
        if due is not None and any(entry.alarm == alarm.name for entry in queue.waiting(tx)):
            continue
        entry = Entry(
            run_id=f"alarm-{codec.digest(alarm.name, alarm.due, alarm.input)[:20]}",
            kind="alarm",
            agent=alarm.agent,
            messages=messages_from(alarm.input),
            on_busy="enqueue",
            alarm=alarm.name,
            accepted=True,
        )
        if not tx.value("SELECT 1 FROM tombstones WHERE run_id = ?", entry.run_id):
            start_run(tx, entry)


def _next_due(alarm: Alarm, now: float) -> float | None:
    if alarm.every is not None:
        return max(now + 0.001, alarm.due + alarm.every * ((now - alarm.due) // alarm.every + 1))
    return _next_cron(alarm.cron, _zone(alarm.timezone), now) if alarm.cron else None


def _next_cron(cron: str, zone: datetime.tzinfo, after: float) -> float:
    try:
        return next(cronsim.CronSim(cron, datetime.datetime.fromtimestamp(after, zone))).timestamp()
    except (cronsim.CronSimError, StopIteration, ValueError) as error:
        reason = str(error)[:80] or "it never matches"
        raise InvalidRequestError(f"The cron {cron!r:.80} is not valid: {reason}.") from None


def _zone(name: str | None) -> datetime.tzinfo:
    try:
        return zoneinfo.ZoneInfo(name) if name else datetime.UTC
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequestError(
            f"There is no time zone {name!r}. Use a name such as 'Europe/Paris'."
        ) from None
