"""The table of calls that wait, or once waited, for an answer."""

import attrs

from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.events import CallAnswered, CallPending
from cellkeep.store_sqlite.values.records import AnswerKind, PendingCall
from cellkeep.store_sqlite.values.stored import Question


def find(tx: Transaction, call_id: str) -> Question | None:
    return tx.one(Question, "SELECT body FROM _ck_questions WHERE call_id = ?", call_id)


def open_questions(tx: Transaction) -> list[Question]:
    return tx.all(Question, "SELECT body FROM _ck_questions WHERE is_open ORDER BY rowid")


def ask(
    tx: Transaction, pending: PendingCall, child_call_id: str | None = None, *, is_guarded: bool
) -> None:
    seq = tx.emit(CallPending(run_id=tx.head.run_id, **attrs.asdict(pending, recurse=False)))
    question = Question(
        pending=pending,
        seq=seq,
        asked_at=round(tx.now, 3),
        child_call_id=child_call_id,
        is_guarded=is_guarded,
    )
    # A child keeps its own deadlines, and reports when they pass.
    due = None if pending.child else pending.deadline
    tx.write(
        "INSERT INTO _ck_questions VALUES (?, 1, ?, ?, ?)",
        pending.call_id,
        due,
        pending.child,
        codec.pack(question),
    )


def close(
    tx: Transaction,
    question: Question,
    answer: AnswerKind,
    digest: str | None = None,
    reason: str | None = None,
) -> None:
    call_id = question.pending.call_id
    closed = attrs.evolve(question, answer_digest=digest, closed=answer)
    tx.write(
        "UPDATE _ck_questions SET is_open = 0, body = ? WHERE call_id = ?",
        codec.pack(closed),
        call_id,
    )
    by = tx.caller.subject if digest else None
    tx.emit(
        CallAnswered(run_id=tx.head.run_id, call_id=call_id, answer=answer, by=by, reason=reason)
    )
