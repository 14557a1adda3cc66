"""Everything in a session that falls due at a time."""

from cellkeep.store_sqlite.board import claims
from cellkeep.store_sqlite.rules.delivery import redelivery
from cellkeep.store_sqlite.rules.runs.continuing import continue_if_ready
from cellkeep.store_sqlite.rules.transcript import answers
from cellkeep.store_sqlite.rules.waits import alarms, wait_table
from cellkeep.store_sqlite.transaction import Transaction

NEXT_DUE = """SELECT min(due) FROM (
    SELECT min(due) AS due FROM _ck_alarms
    UNION ALL SELECT min(due) FROM _ck_deliveries
    UNION ALL SELECT min(due) FROM _ck_questions WHERE is_open
    UNION ALL SELECT min(due) FROM _ck_waits WHERE ready_at IS NULL
    UNION ALL SELECT min(expires_at) FROM _ck_work WHERE status = 'claimed')"""


def fire_due(tx: Transaction) -> None:
    claims.sweep(tx)
    answers.expire_due(tx)
    if wait_table.fire_due(tx):
        continue_if_ready(tx)
    alarms.fire_due(tx)
    redelivery.fire_due(tx)
