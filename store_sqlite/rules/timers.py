"""Everything in a session that falls due at a time."""

from cellkeep.store_sqlite.rules import alarms, answers
from cellkeep.store_sqlite.transaction import Transaction

NEXT_DUE = """SELECT min(due) FROM (
    SELECT min(due) AS due FROM alarms
    UNION ALL SELECT min(due) FROM questions WHERE is_open)"""


def fire_due(tx: Transaction) -> None:
    answers.expire_due(tx)
    alarms.fire_due(tx)
