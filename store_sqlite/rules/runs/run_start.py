"""The run-start commit: the one way that a run comes to be.

An *entry* is a request to start a run. It may come from a caller, an alarm, a parent session, a
wait that has ended, or a recovery. A run is *live* while it is running or suspended. A live run is
*owned* while something is working for it: its own task, a sub-agent, or a durable wait.
"""

import attrs
from msgspec.structs import replace

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.rules import telemetry_spans
from cellkeep.store_sqlite.rules.runs import (
    endings,
    failed_turns,
    handoffs,
    queue,
    repeats,
    run_table,
    screening,
)
from cellkeep.store_sqlite.rules.transcript import message_log, rewinds
from cellkeep.store_sqlite.rules.waits import earlier_reads, journal, suspension, wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.errors import (
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RunStartConflictError,
    RunStartRejectedError,
)
from cellkeep.store_sqlite.values.events import RunStarted
from cellkeep.store_sqlite.values.records import Run
from cellkeep.store_sqlite.values.session_ids import digest_of_used_id
from cellkeep.store_sqlite.values.stored import Entry, StoredRun

_HAS_RECORDS = """SELECT 1 FROM _ck_steps UNION ALL SELECT 1 FROM _ck_waits
    UNION ALL SELECT 1 FROM _ck_earlier_reads LIMIT 1"""
_IS_KNOWN = """SELECT 1 FROM _ck_runs WHERE id = ?1 UNION ALL SELECT 1 FROM _ck_queue
    WHERE run_id = ?1 UNION ALL SELECT 1 FROM _ck_tombstones WHERE run_id = ?1
    UNION ALL SELECT 1 FROM _ck_deleted_runs WHERE digest = ?2"""


@attrs.frozen
class Started:
    """What an entry answers. `replayed` says that its run id was already known."""

    run: Run
    replayed: bool


def start_run(tx: Transaction, entry: Entry) -> Started:
    """Take the seven steps in order. If one refuses the entry, nothing is written."""
    # 1. Replay. A run id that is sent again with the same request is the same run.
    if known := _replay(tx, entry):
        return Started(known, replayed=True)
    _undo_later_handoffs(tx, entry)
    agent = _choose_agent(tx, entry)

    # 2. Expectation. The current run must be the one that the entry says it saw.
    _check_expectation(tx, entry)

    # 3. Owner. An owned run gives way only to its owner's token, or if `on_busy` says so.
    _check_owner(tx, entry)

    # 4. Status. The session must be in a status that this kind of entry may start from.
    _check_session_status(tx, entry)
    entry = _with_files(tx, screening.screened_entry(tx, entry, agent))
    if entry.on_busy in ("enqueue", "steer") and tx.live_run and not entry.steers:
        return Started(queue.push(tx, attrs.evolve(entry, agent=agent)), replayed=False)

    # 5. Supersede. The live run closes. Unless its turn goes on, each open call gets a result.
    _supersede(tx, entry)
    entry, previous = _leave_the_last_turn(tx, entry)
    run = _create(tx, entry, agent, previous)  # Ahead of rule 7, so `run_started` comes first.

    # 6. Rewind. If the entry names a checkpoint, the session goes back to it.
    if entry.checkpoint_id is not None:
        rewinds.rewind(tx, entry.checkpoint_id)
        _check_something_remains(tx, entry)

    # 7. Create. The new run is the current one, and its input joins the transcript.
    message_log.append_history(tx, entry.messages, run.id)
    # In the middle of a step there is no valid transcript to go back to.
    if entry.kind not in ("continue", "recover"):
        message_log.checkpoint(tx, "input")
    return Started(run.public(), replayed=False)


def start_queued(tx: Transaction) -> None:
    """Start the oldest queued input, in the commit that left no run live."""
    for entry in queue.waiting(tx, limit=1):
        queue.remove(tx, entry.run_id)
        start_run(tx, attrs.evolve(entry, expect=None, accepted=True))


def _replay(tx: Transaction, entry: Entry) -> Run | None:
    if not tx.value(_IS_KNOWN, entry.run_id, digest_of_used_id(tx.head.id, entry.run_id)):
        return None
    known = run_table.find(tx, entry.run_id) or queue.find(tx, entry.run_id)
    if known is None:
        check_not_abandoned(tx, entry.run_id)
        raise RunStartRejectedError(
            f"The run id {entry.run_id!r} was used before this session was deleted. Use a new one.",
            cause="already_applied",
        )
    if not screening.is_same_request(known.digest, entry.digest):
        raise RunStartRejectedError(
            f"The run id {entry.run_id!r} was used for a different request. Use a new one.",
            cause="idempotency_mismatch",
        )
    return known.public() if isinstance(known, StoredRun) else queue.as_run(known)


def check_not_abandoned(tx: Transaction, run_id: str) -> None:
    if tx.value("SELECT 1 FROM _ck_tombstones WHERE run_id = ?", run_id):
        raise RunStartRejectedError(
            f"The run id {run_id!r} was abandoned. Use a new one.", cause="entry_abandoned"
        )


def _undo_later_handoffs(tx: Transaction, entry: Entry) -> None:
    if entry.checkpoint_id is not None and handoffs.listed(tx):
        count, _ = message_log.locate(tx, entry.checkpoint_id)
        handoffs.store(tx, *handoffs.as_of(tx, count))


def _choose_agent(tx: Transaction, entry: Entry) -> str:
    confined_to = tx.caller.agent if entry.kind == "execute" else None
    own = tx.run.agent if entry.continues_turn and tx.run else None
    agent = entry.agent or own or confined_to or tx.head.agent or next(iter(tx.env.agents), "")
    if entry.checkpoint_id is not None and own and tx.run and tx.run.handed_from:
        agent = tx.head.agent or agent
    if not entry.continues_turn:
        agent = handoffs.follow(tx, agent)
    # What was accepted earlier is never dropped: it waits for its agent to come back.
    if not entry.accepted:
        check_agent(tx, agent)
    return agent


def check_agent(tx: Transaction, agent: str) -> None:
    named = tx.caller.agent
    if named not in (None, agent) and handoffs.follow(tx, named or "") != agent:
        raise ForbiddenError(f"This token is for the agent {tx.caller.agent!r}, not {agent!r}.")
    if agent not in tx.env.agents:
        raise NotFoundError(
            f"There is no agent {agent!r}. The agents are: {', '.join(tx.env.agents) or 'none'}.",
            cause="unknown_agent",
        )


def _check_expectation(tx: Transaction, entry: Entry) -> None:
    expect, current = entry.expect or {}, tx.run
    if expect.get("run_id", tx.head.run_id) != tx.head.run_id:
        message = f"The current run is {tx.head.run_id!r}, not {expect['run_id']!r}."
        if tx.live_run:
            raise _conflict(tx, f"{message} Follow it.", "expected_mismatch")
        raise RunStartRejectedError(
            f"{message} Read the session again.", cause="expected_mismatch_idle"
        )
    status = current.status if current else None
    if expect.get("run_status") not in (None, status):
        message = f"The current run is {status}, not {expect['run_status']}. Read it again."
        raise _conflict(tx, message, "expected_mismatch")


def _check_owner(tx: Transaction, entry: Entry) -> None:
    run = tx.live_run
    if run is None or entry.on_busy != "reject" or entry.kind in ("continue", "recover"):
        return
    if _is_owned(tx, run) and (entry.owner is None or entry.owner != run.owner):
        advice = "Follow it, or pass on_busy."
        if run.agent not in tx.env.agents:
            advice = f"It waits for the agent {run.agent!r} to come back. Stop it, or pass on_busy."
        raise _conflict(tx, f"Run {run.id!r} has this session. {advice}", "run_active")


def _is_owned(tx: Transaction, run: StoredRun) -> bool:
    """Also while a deploy lacks the run's agent, since the next may bring it back."""
    # A new message may take the place of an answer in a chat, but must not end a workflow.
    if run.status == "running" or endings.has_a_workflow(tx):
        return True
    return any(wait.kind == "child" and not wait.needs_a_caller for wait in suspension.current(tx))


def _check_session_status(tx: Transaction, entry: Entry) -> None:
    status = tx.head.status
    if entry.statuses == ():
        raise RunStartRejectedError(
            "That is not a failed turn which you can retry.", cause="entry_status_changed"
        )
    for allowed in (entry.statuses, (entry.expect or {}).get("session_statuses")):
        if allowed is not None and status not in allowed:
            raise RunStartRejectedError(
                f"The session is {status}, and this {entry.kind} needs it to be"
                f" {' or '.join(allowed) or 'in no status'}. Read the session again.",
                cause="entry_status_changed",
            )
    if entry.continues_turn and tx.run is None:
        raise RunStartRejectedError(
            f"The session has no turn to {entry.kind}.", cause="entry_status_changed"
        )


def _conflict(tx: Transaction, message: str, cause: str) -> RunStartConflictError:
    return RunStartConflictError(message, cause=cause, current_run_id=tx.head.run_id)


def _with_files(tx: Transaction, entry: Entry) -> Entry:
    if not (entry.files or any(map(message_log.refers_to_artifacts, entry.messages))):
        return entry
    for artifact, data in entry.files:
        artifacts.attach(tx, artifact, data)
    messages = tuple(message_log.with_artifacts(tx, message) for message in entry.messages)
    for message in () if entry.accepted else messages:
        for artifact_id in message_log.artifact_ids(message) if message.role == "user" else ():
            artifacts.check_is_readable(tx, artifact_id)
    return attrs.evolve(entry, messages=messages, files=())


def _supersede(tx: Transaction, entry: Entry) -> None:
    if (run := tx.live_run) is None:
        return
    if entry.on_busy == "interrupt" and _is_owned(tx, run):
        endings.stop(tx, run, "interrupted")
    else:
        endings.give_way(
            tx, run, entry, goes_on=entry.steers or entry.kind in ("continue", "recover")
        )


def _check_something_remains(tx: Transaction, entry: Entry) -> None:
    if not (tx.head.message_count or entry.messages):
        raise InvalidRequestError(
            f"Checkpoint {entry.checkpoint_id} is the empty transcript, so it needs an input."
        )


def _leave_the_last_turn(tx: Transaction, entry: Entry) -> tuple[Entry, StoredRun | None]:
    """Unless the entry continues it. Give the run that the entry does continue, if any."""
    last = tx.run
    goes_on = entry.continues_turn and entry.retries is None
    if last is not None and not goes_on and last.status != "completed":
        if last.status == tx.head.status == "failed" and failed_turns.is_passed_unseen(last, entry):
            failed_turns.put_aside(tx, last)
        else:
            run_table.save(tx, run_table.without_what_was_lent(last))
    if (not goes_on or entry.checkpoint_id is not None) and tx.value(_HAS_RECORDS):
        journal.clear(tx)
        wait_table.remove_all(tx)
        if last is not None and not tx.head.failed_turns:
            earlier_reads.forget_all(tx)
    if tx.head.failed_turns and not entry.continues_turn:
        repeats.note_new_input(tx, entry)
    if entry.retries is None:
        return entry, last if goes_on else None
    earlier = run_table.find(tx, entry.retries)
    assert earlier is not None
    messages, input_before = failed_turns.bring_back(tx, earlier)
    earlier = replace(earlier, was_set_aside=True, input_before=input_before)
    return attrs.evolve(entry, messages=messages), earlier


def _create(tx: Transaction, entry: Entry, agent: str, previous: StoredRun | None) -> StoredRun:
    run = StoredRun(
        id=entry.run_id,
        turn_id=entry.run_id,
        agent=agent,
        entry=entry.kind,
        status="running",
        digest=entry.digest,
        owner=entry.owner,
        caller=entry.caller,
        claims=entry.claims,
        context=entry.context,
        span=telemetry_spans.span_for(tx, entry),
        parent=entry.parent,
        started_at=tx.now,
        start_seq=tx.head.seq + 1,
        client_tools=entry.client_tools,
        usage=entry.usage,
        is_a_loop=agent in tx.env.loop_agents,
        began_in=journal.FORMAT,
        handed_from=handoffs.givers(tx, agent),
        # They name messages by position, and a rewind gives the positions to new messages.
        omissions=tx.run.omissions if tx.run and entry.checkpoint_id is None else None,
    )
    if previous is not None:
        run_table.save(tx, run_table.without_what_was_lent(replace(previous, continued_by=run.id)))
        run = _carry_on(previous, run, entry)
        if entry.checkpoint_id is None:
            run = _with_handoffs_of(previous, run)
        if entry.kind in ("retry", "resume"):
            journal.prepare_another_try(tx, previous, has_new_input=bool(entry.messages))
    run_table.create(tx, run)
    # An alarm's turn does not change whom the user is talking to.
    is_a_new_turn = not (entry.kind == "alarm" or entry.continues_turn)
    if agent != tx.head.agent and (is_a_new_turn or not tx.head.agent):
        handoffs.store(tx, [], agent)
    run_table.set_session_status(tx, "active")
    tx.emit(
        RunStarted(
            run_id=run.id,
            turn_id=run.turn_id,
            agent=agent,
            entry=entry.kind,
            continues=run.continues,
        )
    )
    return run


def _with_handoffs_of(previous: StoredRun, run: StoredRun) -> StoredRun:
    if run.agent != previous.agent:
        givers = handoffs.after(previous.handed_from, previous.agent, run.agent)
        return replace(run, handed_from=givers)
    return replace(
        run,
        began_in=previous.began_in,
        handed_from=previous.handed_from,
        hands_to=previous.hands_to,
    )


def _carry_on(previous: StoredRun, run: StoredRun, entry: Entry) -> StoredRun:
    offered = run.client_tools or previous.client_tools
    context = previous.context if run.context is None else run.context
    run = replace(
        run, turn_id=previous.turn_id, continues=previous.id, client_tools=offered, context=context
    )
    run = replace(run, was_set_aside=previous.was_set_aside)
    if not (entry.messages or entry.checkpoint_id is not None):
        run = replace(run, input_before=previous.input_before)
    if entry.steers:
        # The turn still answers whoever it did, but its tools act for the one who spoke last.
        return replace(run, owner=run.owner or previous.owner, parent=previous.parent)
    if run.entry not in ("continue", "recover"):
        # A caller asked for this one, so it gets the step and recovery limits afresh.
        return run
    return replace(
        run,
        owner=previous.owner,
        caller=previous.caller,
        claims=previous.claims,
        parent=previous.parent,
        steps=previous.steps,
        cut_offs=previous.cut_offs,
        recoveries=previous.recoveries if run.entry == "recover" else 0,
        parked=previous.parked,
    )
