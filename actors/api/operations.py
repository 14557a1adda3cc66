"""The table of operations. Python, HTTP and the websocket all serve exactly these."""

from cellkeep.actors.api import artifact_bytes, forking, inspection
from cellkeep.actors.api.operation_row import BaseOperation, EntryOperation, Operation
from cellkeep.actors.api.policy import (
    Policy,
    a_condition_needs_its_lane,
    approvals_need_their_scope,
    only_as_the_user,
)
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.board import artifacts, claims, documents, facts, locks
from cellkeep.store_sqlite.cells import invocations
from cellkeep.store_sqlite.inspection import annotations, cells, shared, traces, turns
from cellkeep.store_sqlite.rules import deletion, labels, reads, state
from cellkeep.store_sqlite.rules.delivery import redelivery
from cellkeep.store_sqlite.rules.runs import entries, failed_turns, interrupts
from cellkeep.store_sqlite.rules.transcript import answers, model_calls
from cellkeep.store_sqlite.rules.waits import alarms, signals
from cellkeep.store_sqlite.values.errors import NotFoundError


class BoardOperations:
    """The rows that a board has too. Each names its rule, and its `Policy`."""

    invoke = Operation(
        invocations.invoke, Policy("invoke", repeatable=True, id_argument="request_id")
    )

    signal = Operation(
        signals.signal,
        Policy("state", repeatable=True, id_argument="signal_id", stores="data", is_small=True),
    )

    add_fact = Operation(facts.add_fact, Policy("state", stores="value"))
    fact_log = Operation(facts.fact_log, Policy("read"))
    facts = Operation(facts.facts, Policy("read"))

    add_work = Operation(claims.add_work, Policy("state", repeatable=True, stores="payload"))
    claim = Operation(claims.claim, Policy("state", is_still_held=claims.is_still_held))
    renew_claim = Operation(claims.renew_claim, Policy("state", repeatable=True))
    release_claim = Operation(claims.release_claim, Policy("state"))
    complete_claim = Operation(
        claims.complete_claim, Policy("state", repeatable=True, stores="result")
    )
    revive_work = Operation(claims.revive_work, Policy("state"))
    work = Operation(claims.work, Policy("read"))

    read_document = Operation(documents.read_document, Policy("read"))
    write_document = Operation(documents.write_document, Policy("state", stores="value"))
    escalate = Operation(documents.escalate, Policy("state", stores="value"))
    documents = Operation(documents.documents, Policy("read"))

    acquire_lock = Operation(locks.acquire_lock, Policy("state", is_still_held=locks.is_still_held))
    renew_lock = Operation(locks.renew_lock, Policy("state", repeatable=True))
    release_lock = Operation(locks.release_lock, Policy("state"))

    add_artifact = Operation(
        artifacts.add_artifact, Policy("chat", repeatable=True, transfer="upload")
    )
    read_artifact = Operation(artifact_bytes.read_artifact, Policy("read", transfer="download"))
    list_artifacts = Operation(artifacts.list_artifacts, Policy("read"))
    remove_artifact = Operation(artifacts.remove_artifact, Policy("state"))


class Operations(BoardOperations):
    """The rest of the table: what only a whole session does."""

    execute = EntryOperation(
        entries.execute,
        Policy("chat", takes_input=True, is_small=True, token_check=only_as_the_user),
    )
    resume = EntryOperation(
        entries.resume, Policy("chat", takes_input=True, token_check=only_as_the_user)
    )
    retry = EntryOperation(entries.retry, Policy("chat"))
    # It overtakes, because its purpose is to settle an entry that is stuck.
    abandon = Operation(entries.abandon, Policy("chat", Lane.STOP, repeatable=True, overtakes=True))
    interrupt = Operation(interrupts.interrupt, Policy("chat", Lane.STOP))
    abort = Operation(interrupts.abort, Policy("chat", Lane.STOP))
    submit = Operation(
        answers.submit, Policy("chat", repeatable=True, scope_for=approvals_need_their_scope)
    )

    snapshot = Operation(reads.snapshot, Policy("read"))
    messages = Operation(reads.messages, Policy("read"))
    find_message = Operation(reads.find_message, Policy("read"))
    runs = Operation(reads.runs, Policy("read"))
    checkpoints = Operation(reads.checkpoints, Policy("read"))
    model_calls = Operation(model_calls.model_calls, Policy("admin", only_reads=True))
    read_turn = Operation(reads.read_turn, Policy("read", Lane.UNBOUNDED, is_small=True))
    read_events = Operation(reads.read_events, Policy("read", Lane.UNBOUNDED))

    save_state = Operation(state.save_state, Policy("state", stores="state", is_small=True))
    compare_and_set_status = Operation(state.compare_and_set_status, Policy("admin"))
    set_alarm = Operation(alarms.set_alarm, Policy("state", takes_input=True))
    cancel_alarm = Operation(alarms.cancel_alarm, Policy("state"))
    deliveries = Operation(redelivery.deliveries, Policy("admin", only_reads=True))
    retry_delivery = Operation(redelivery.retry_delivery, Policy("admin", Lane.DELIVERY))
    drop_delivery = Operation(redelivery.drop_delivery, Policy("admin", Lane.DELIVERY))
    drop_failed_turn = Operation(failed_turns.drop_failed_turn, Policy("admin"))
    failed_turns = Operation(failed_turns.failed_turns, Policy("read"))
    set_labels = Operation(labels.set_labels, Policy("admin", repeatable=True))
    fork = Operation(forking.fork, Policy("admin"))
    delete = Operation(
        deletion.delete, Policy("admin", Lane.DELETE, lane_for=a_condition_needs_its_lane)
    )


class InspectorOperations:
    """What only the inspector reads. They are private, so no handle or document has them."""

    _turns = Operation(turns.turns, Policy("read"))
    _annotations = Operation(annotations.annotations, Policy("read"))
    _shared = Operation(shared.shared, Policy("read"))
    _methods = Operation(inspection.methods, Policy("invoke", only_reads=True))
    # These show instructions, code or whole tables.
    _trace = Operation(traces.trace, Policy("admin", only_reads=True))
    _sent = Operation(traces.sent, Policy("admin", only_reads=True))
    _doing = Operation(traces.doing, Policy("admin", only_reads=True, is_small=True))
    _cell = Operation(cells.cell, Policy("admin", only_reads=True))
    _query = Operation(cells.query, Policy("admin", only_reads=True))


def _rows_of(*tables: type) -> dict[str, BaseOperation]:
    found = {name: row for table in tables for name, row in vars(table).items()}
    return {name: row for name, row in found.items() if isinstance(row, BaseOperation)}


OPERATIONS = _rows_of(BoardOperations, Operations)
_EVERY_OPERATION = OPERATIONS | _rows_of(InspectorOperations)


def find_operation(name: str) -> BaseOperation:
    if name not in _EVERY_OPERATION:
        raise NotFoundError(
            f"There is no operation {name!r:.80}. The operations are: {', '.join(OPERATIONS)}.",
            cause="unknown_operation",
        )
    return _EVERY_OPERATION[name]
