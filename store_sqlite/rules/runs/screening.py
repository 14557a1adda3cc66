"""Showing input to its agent's `on_input` middleware, before any of it is stored."""

import attrs

from cellkeep.store_sqlite.rules.runs import handoffs, spending, usage_log
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.rules.transcript.inputs import messages_from
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import CellkeepError, RunFailedError
from cellkeep.store_sqlite.values.records import NO_USAGE, Alarm, Message, Usage
from cellkeep.store_sqlite.values.stored import Entry, NewInput, Screened, StoredRun

# Someone who has the file could find a redacted number by trying each against a whole digest.
_DIGEST_OF_CHANGED_INPUT = 4


def screened_entry(tx: Transaction, entry: Entry, agent: str) -> Entry:
    if (done := entry.screened) is not None:
        usage_log.add_all(tx, done.calls)
        return attrs.evolve(entry, messages=done.messages, usage=done.usage, screened=None)
    was_screened = entry.accepted and entry.kind != "spawn"
    agents = _screening(tx, agent)
    if not agents or was_screened or not entry.messages:
        return entry
    context = entry.context
    if context is None and entry.continues_turn and tx.run is not None:
        context = tx.run.context
    given = NewInput(
        session_id=tx.head.id,
        agent=agent,
        messages=entry.messages,
        files=entry.files,
        caller=entry.caller,
        claims=entry.claims,
        context=context,
    )
    messages, usage = _through(tx, agents, given)
    entry = attrs.evolve(entry, usage=usage)
    if messages == entry.messages:
        return entry
    kept = {id for message in messages for id in message_log.artifact_ids(message)}
    return attrs.evolve(
        entry,
        messages=messages,
        files=tuple(file for file in entry.files if file[0].id in kept),
        digest=entry.digest[:_DIGEST_OF_CHANGED_INPUT],
    )


def _screening(tx: Transaction, agent: str) -> list[str]:
    """A handoff must not let input past the middleware of the agent that the caller named."""
    names = *handoffs.givers(tx, agent), agent
    return [name for name in names if name in tx.env.screening_agents]


def _through(
    tx: Transaction, agents: list[str], given: NewInput
) -> tuple[tuple[Message, ...], Usage]:
    messages, usage = given.messages, NO_USAGE
    for name in agents:
        done = (tx.screen or tx.env.screen)(attrs.evolve(given, agent=name, messages=messages))
        messages, usage = done.messages, usage + done.usage
        usage_log.add_all(tx, done.calls)
    return messages, usage


def is_same_request(stored_digest: str, digest: str) -> bool:
    return stored_digest in (digest, digest[:_DIGEST_OF_CHANGED_INPUT])


def screened_alarm(tx: Transaction, alarm: Alarm, run: StoredRun | None) -> Alarm:
    """An alarm stores its input when it is set. `run` is the run that sets it, if one does."""
    agent = alarm.agent or tx.head.agent or next(iter(tx.env.agents), "")
    if tx.env.screening_agents:
        # If it followed the session to another agent, it would get past that one's middleware.
        alarm = attrs.evolve(alarm, agent=agent)
    if not (agents := _screening(tx, handoffs.follow(tx, agent))):
        return alarm
    given = NewInput(
        session_id=tx.head.id,
        agent=agent,
        messages=(Message(id="", role="user", text=alarm.input),),
        caller=run.caller if run else tx.caller.subject,
        claims=run.claims if run else tx.caller.claims,
        context=run.context if run else None,
    )
    try:
        done = Screened(*_through(tx, agents, given))
    except CellkeepError as error:
        if run is None:
            raise
        said = f"Middleware refused the input of the alarm {alarm.name!r}. {error.message}"
        raise RunFailedError(said, cause="middleware") from None
    messages_from(done.text)
    spending.add_beside_a_turn(tx, done.usage)
    return attrs.evolve(alarm, input=done.text)
