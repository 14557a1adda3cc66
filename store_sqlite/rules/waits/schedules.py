"""When an alarm falls due: once, repeating, or on a cron schedule."""

import contextlib
import datetime
import logging
import zoneinfo
from typing import Any

import cronsim

from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.records import Alarm

_CRON_NAMES = {
    **dict.fromkeys(("@yearly", "@annually"), "0 0 1 1 *"),
    **dict.fromkeys(("@daily", "@midnight"), "0 0 * * *"),
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@hourly": "0 * * * *",
}


def first_ring(
    now: float,
    name: str,
    at: datetime.datetime | str | None = None,
    delay: float | None = None,
    every: float | None = None,
    cron: str | None = None,
    timezone: str | None = None,
) -> Alarm:
    """Check a schedule, and work out when it first falls due. The alarm has nothing to do yet."""
    if sum(value is not None for value in (at, delay, every, cron)) != 1:
        raise InvalidRequestError("An alarm needs exactly one of at, delay, every and cron.")
    zone = _zone(timezone)
    if at is not None:
        due = unix_time(at, "at", timezone, remedy="Add one, such as Z, or pass timezone.")
    elif cron is not None:
        due = _next_cron(cron, zone, now, has_rung=False)
    else:
        due = now + (delay or every or 0)
    return Alarm(name=name, input="", due=due, every=every, cron=cron, timezone=timezone)


def unix_time(
    at: datetime.datetime | str, name: str, timezone: str | None, *, remedy: str
) -> float:
    at = _time(at, name) if isinstance(at, str) else at
    if at.tzinfo is None and timezone is None:
        raise InvalidRequestError(f"The time {at.isoformat()} has no offset. {remedy}")
    return at.replace(tzinfo=at.tzinfo or _zone(timezone)).timestamp()


def in_plain_terms(**when: Any) -> dict[str, Any]:
    """Python code may give a length of time as a `timedelta`, and `at` as a Unix time."""
    if isinstance(at := when.get("at"), int | float):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            when["at"] = datetime.datetime.fromtimestamp(at, datetime.UTC)
    return {
        name: value.total_seconds() if isinstance(value, datetime.timedelta) else value
        for name, value in when.items()
    }


def next_due(alarm: Alarm, now: float) -> float | None:
    if alarm.every is not None:
        return max(now + 0.001, alarm.due + alarm.every * ((now - alarm.due) // alarm.every + 1))
    try:
        return (
            _next_cron(alarm.cron, _zone(alarm.timezone), now, has_rung=True)
            if alarm.cron
            else None
        )
    except InvalidRequestError as error:
        # As when this machine lacks the time zone. The session's other alarms must still ring.
        logging.getLogger("cellkeep").error(
            "The alarm %r rings for the last time. %s", alarm.name, error
        )
        return None


def _next_cron(cron: str, zone: datetime.tzinfo, after: float, *, has_rung: bool) -> float:
    """When clocks go back, an hour comes twice. A daily alarm rings in only one of them."""
    expression = _CRON_NAMES.get(cron.strip().lower(), cron)
    try:
        for time in cronsim.CronSim(expression, datetime.datetime.fromtimestamp(after, zone)):
            for each in (time,) if has_rung else (time, time.replace(fold=1)):
                if each.timestamp() > after:
                    return each.timestamp()
        reason = "it never matches"
    except (cronsim.CronSimError, ValueError) as error:
        reason = str(error)[:80]
    raise InvalidRequestError(f"The cron {cron!r:.80} is not valid: {reason}.")


def _time(text: str, name: str) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise InvalidRequestError(
            f"The time {text!r:.80} is not in ISO 8601. Write `{name}` as 2030-01-31T10:00Z."
        ) from None


def _zone(name: str | None) -> datetime.tzinfo:
    try:
        return zoneinfo.ZoneInfo(name) if name else datetime.UTC
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequestError(
            f"There is no time zone {name!r}. Use a name such as 'Europe/Paris'."
        ) from None
