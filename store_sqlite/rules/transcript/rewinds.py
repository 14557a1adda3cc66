"""Going back to a checkpoint. Only what runs did to the state is undone."""

from cellkeep.store_sqlite.rules import state
from cellkeep.store_sqlite.rules.runs import failed_turns
from cellkeep.store_sqlite.rules.transcript import framework_history, message_log, middleware_memory
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.events import Rewound


def rewind(tx: Transaction, checkpoint_id: int) -> None:
    head = tx.head
    head.message_count, state_seq = message_log.locate(tx, checkpoint_id)
    # The state may count refunds, which an edit of the chat must not forget.
    kept = None if tx.caller.has_session_token else state.keys_written_outside_runs(tx, state_seq)
    now = state.current(tx).value()
    then = message_log.state_at(tx, state_seq)
    if kept is not None and (not kept or (isinstance(now, dict) and isinstance(then, dict))):
        head.state_seq = state_seq
    # The records of model calls name messages by position, and new ones will take these.
    tx.write(
        "INSERT INTO _ck_rewound SELECT seq, position, id, ? FROM _ck_messages WHERE position >= ?",
        head.seq + 1,
        head.message_count,
    )
    tx.write("DELETE FROM _ck_messages WHERE position >= ?", head.message_count)
    middleware_memory.drop_after(tx, head.message_count)
    failed_turns.drop_after(tx, head.message_count)
    framework_history.drop_after(tx, head.message_count)
    tx.write("DELETE FROM _ck_checkpoints WHERE id > ?", checkpoint_id)
    if kept and head.state_seq == state_seq:
        undone = {key: value for key, value in then.items() if key in now or key not in kept}
        state.store(tx, undone | {key: now[key] for key in now if key in kept}, head.run_id)
    tx.emit(
        Rewound(
            run_id=head.run_id,
            checkpoint_id=checkpoint_id,
            message_count=head.message_count,
            state=state.current(tx).value(),
        )
    )
    message_log.checkpoint(tx, "truncate")
