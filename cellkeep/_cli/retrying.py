"""Trying many failures again, no faster than a provider that has just come back can take."""

import itertools
import time
from collections.abc import Sequence

import attrs
import click
import trio

from cellkeep._cli.terminal import printable
from cellkeep.actors.api.handles import Session, Sessions
from cellkeep.store_sqlite.rules.given_up import FailureInfo
from cellkeep.store_sqlite.values.errors import CellkeepError
from cellkeep.store_sqlite.values.records import Failure, Wait, failure_of

_SESSIONS_AT_ONCE = 50
# For a session that is at work, as on the turn that was retried just before.
_PATIENCE_SECONDS = 600


@attrs.frozen
class Left:
    failure: FailureInfo
    error: Failure


@attrs.frozen
class Outcome:
    retried: list[FailureInfo] = attrs.Factory(list)
    left: list[Left] = attrs.Factory(list)


async def retry_all(
    source: Sessions, failures: Sequence[FailureInfo], rate: float, force: bool
) -> Outcome:
    outcome, pace = Outcome(), trio.StrictFIFOLock()
    room = trio.Semaphore(_SESSIONS_AT_ONCE)
    due = trio.current_time()

    async def start(failure: FailureInfo) -> None:
        nonlocal due
        async with pace:
            await trio.sleep_until(due)
            due = trio.current_time() + 1 / rate
        session = source.session(failure.session_id)
        if failure.kind == "turn":
            await session.retry(turn_id=failure.id, careful=not force)
        else:
            await session.retry_delivery(failure.id)

    async def in_order(own: list[FailureInfo]) -> None:
        for failure in own:
            try:
                if failure.kind == "turn" and (force or not failure.caution):
                    await _until_at_rest(source.session(failure.session_id))
                await start(failure)
                outcome.retried.append(failure)
            except CellkeepError as error:
                why = failure_of(error)
                if why.cause == "entry_status_changed":
                    why = attrs.evolve(why, message="It has been retried or dropped meanwhile.")
                outcome.left.append(Left(failure, why))
        room.release()

    by_session: dict[str, list[FailureInfo]] = {}
    for failure in failures:
        by_session.setdefault(failure.session_id, []).append(failure)
    async with trio.open_nursery() as nursery:
        for own in by_session.values():
            await room.acquire()
            nursery.start_soon(in_order, own)
    return outcome


async def _until_at_rest(session: Session) -> None:
    """If it is still busy then, or waits for someone, the retry says so."""
    with trio.move_on_after(_PATIENCE_SECONDS):
        for looks in itertools.count():
            snapshot = await session.snapshot(0)
            goes_on = snapshot.waits and all(map(_ends_by_itself, snapshot.waits))
            if not (snapshot.status == "active" or goes_on):
                return
            if looks == 10:
                click.echo(printable(f"Waiting for the turn in {session.id} to end."), err=True)
            await trio.sleep(0.2)


def _ends_by_itself(wait: Wait) -> bool:
    if wait.kind == "time":
        return (wait.until or 0) < time.time() + _PATIENCE_SECONDS
    return wait.kind == "child" and not wait.needs_a_caller
