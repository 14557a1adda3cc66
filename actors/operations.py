"""The table of operations. Python, HTTP and the websocket all serve exactly these."""

from cellkeep.actors import procedures
from cellkeep.actors.operation import EntryOperation, Operation, Row
from cellkeep.actors.runtime.mailbox import Lane
from cellkeep.store_sqlite.errors import NotFoundError
from cellkeep.store_sqlite.rules import alarms, answers, deletion, entries, reads, state, stops


class Operations:
    """Each row names its rule, and the scope that a session token needs for it."""

    execute = EntryOperation(entries.execute, "chat")
    resume = EntryOperation(entries.resume, "chat")
    retry = EntryOperation(entries.retry, "chat")
    abandon = Operation(entries.abandon, "chat", Lane.STOP, repeatable=True)
    interrupt = Operation(stops.interrupt, "chat", Lane.STOP)
    abort = Operation(stops.abort, "chat", Lane.STOP)
    submit = Operation(answers.submit, "chat", repeatable=True)

    snapshot = Operation(reads.snapshot, "read")
    messages = Operation(reads.messages, "read")
    runs = Operation(reads.runs, "read")
    checkpoints = Operation(reads.checkpoints, "read")
    read_turn = Operation(reads.read_turn, "read", Lane.OWN)
    read_events = Operation(reads.read_events, "read", Lane.OWN)

    save_state = Operation(state.save_state, "state")
    compare_and_set_status = Operation(state.compare_and_set_status, "admin")
    set_alarm = Operation(alarms.set_alarm, "state")
    cancel_alarm = Operation(alarms.cancel_alarm, "state")
    fork = Operation(procedures.fork, "admin")
    delete = Operation(deletion.delete, "admin", Lane.DELETE)


OPERATIONS: dict[str, Row] = {
    name: row
    for table in reversed(Operations.__mro__)
    for name, row in vars(table).items()
    if isinstance(row, Row)
}


def find_operation(name: str) -> Row:
    if name not in OPERATIONS:
        raise NotFoundError(
            f"There is no operation {name!r:.80}. The operations are: {', '.join(OPERATIONS)}.",
            cause="unknown_operation",
        )
    return OPERATIONS[name]
