"""What a run waits on, and the one rule that decides when it goes on.

A run that has nothing to do but wait is suspended: it has no task, and its session may sleep.
A driver asks to suspend its run, which happens only if `can_go_on` is false.
`continuing.continue_if_ready` continues it in the commit that makes `can_go_on` true.
"""

from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.records import Wait
from cellkeep.store_sqlite.values.stored import OpenCall

_IS_ASKING = "child IS NULL AND json_extract(body, '$.stage') = 'asking'"
_WAITS = f"""
    SELECT 'answer', json_extract(body, '$.name'),
        (SELECT due FROM _ck_questions WHERE call_id = id), id, 1
        FROM _ck_open_calls WHERE {_IS_ASKING}
    UNION ALL SELECT 'child', json_extract(body, '$.plan.child'), NULL, id,
        child IN (SELECT child FROM _ck_questions WHERE is_open AND child NOT NULL)
        FROM _ck_open_calls WHERE child NOT NULL
    UNION ALL SELECT json_extract(body, '$.kind'), json_extract(body, '$.name'), due, NULL, 0
        FROM _ck_waits WHERE ready_at IS NULL AND coalesce(signal, due) NOT NULL
    LIMIT ?"""


def current(tx: Transaction, *, limit: int = -1) -> list[Wait]:
    if tx.live_run is None:
        return []  # A stopped turn keeps its waits, but only for a `resume` or a `retry`.
    return [
        Wait(kind=kind, name=name, until=until, call_id=call_id, needs_a_caller=bool(is_asking))
        for kind, name, until, call_id, is_asking in tx.db.execute(_WAITS, (limit,))
    ]


def can_go_on(tx: Transaction) -> bool:
    """A run can go on if it waits on nothing, or has something to do in the meantime."""
    return not current(tx, limit=1) or wait_table.any_is_ready(tx) or bool(ready_calls(tx))


def ready_calls(tx: Transaction) -> list[OpenCall]:
    """The calls that may run now. Approved ones wait until the step has all of its answers."""
    is_asking = tx.value(f"SELECT 1 FROM _ck_open_calls WHERE {_IS_ASKING} LIMIT 1")
    stages = ("started",) if is_asking else ("started", "approved")
    own = tx.all(OpenCall, "SELECT body FROM _ck_open_calls WHERE child IS NULL ORDER BY rowid")
    return [call for call in own if call.stage in stages]
