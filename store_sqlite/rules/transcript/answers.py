"""Answers to approvals and client tools, and the deadlines that stand in for them."""

import logging
from typing import Any

import attrs
from msgspec import UNSET
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.rules.runs.continuing import continue_if_ready
from cellkeep.store_sqlite.rules.transcript import pending_calls, tool_calls
from cellkeep.store_sqlite.rules.waits import wait_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    AnswerConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RunSupersededError,
)
from cellkeep.store_sqlite.values.records import AnswerKind
from cellkeep.store_sqlite.values.stored import Envelope, OpenCall, Question


@attrs.frozen
class Submitted:
    """`replayed` says that the call already had this answer."""

    replayed: bool


def submit(
    tx: Transaction,
    call_id: str,
    *,
    approved: bool | None = None,
    reason: str | None = None,
    result: Any = UNSET,
    error: str | None = None,
) -> Submitted:
    """Answer a pending call. The turn goes on once all of its pending calls have answers.

    For an approval, give `approved`. A `reason` is stored with the answer, and the model is told
    that for a denial. For a client tool, give `result` or `error`.

    The same answer twice is harmless. Raises `AnswerConflictError` if the call has another answer
    or is past its deadline, and `RunSupersededError` if its turn no longer waits for it.
    """
    given = {"approved": approved, "reason": reason, "error": error}
    answer: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if result is not UNSET:
        answer["result"] = result
    question = _question_for(tx, call_id, answer)
    if question.is_guarded and not tx.caller.may_approve:
        raise ForbiddenError("To answer this call needs the scope 'approve'.", cause="scope")
    _check_agent_is_here(tx, question)
    return take(tx, call_id, answer)


def take(tx: Transaction, call_id: str, answer: dict[str, Any]) -> Submitted:
    """An answer that a parent passes on was accepted there, so it comes straight here."""
    question, approved = _question_for(tx, call_id, answer), answer.get("approved")
    digest = codec.digest(answer)
    if question.closed is not None:
        _check_is_repeat(question, digest)
        return Submitted(replayed=True)
    kind: AnswerKind = "approved" if approved else "denied"
    if approved is None:
        kind = "result" if "result" in answer else "error"
    pending_calls.close(tx, question, kind, digest, answer.get("reason"))
    if (child := question.pending.child) is not None:
        body = {"call_id": question.child_call_id, "answer": answer, "caller": tx.caller.subject}
        outbox.post(tx, Envelope(to=child, kind="answer", body=body))
    else:
        _take_answer(tx, call_id, kind, answer)
    continue_if_ready(tx)
    return Submitted(replayed=False)


def expire_due(tx: Transaction) -> None:
    overdue = tx.all(Question, "SELECT body FROM _ck_questions WHERE is_open AND due <= ?", tx.now)
    for question in overdue:
        pending_calls.close(tx, question, "expired")
        call = tool_calls.find(tx, question.pending.call_id)
        assert call is not None
        if question.pending.kind == "approval":
            tool_calls.close(tx, call, "denied", "Nobody approved this call before its deadline.")
        else:
            unknown = "The client did not answer in time. It may or may not have happened."
            tool_calls.settle(tx, call, "unknown", unknown)
    if overdue:
        continue_if_ready(tx)


def _question_for(tx: Transaction, call_id: str, answer: dict[str, Any]) -> Question:
    if set(answer) not in ({"approved"}, {"approved", "reason"}, {"result"}, {"error"}):
        raise InvalidRequestError(
            "Give exactly one of approved (with an optional reason), result and error."
        )
    question = pending_calls.find(tx, call_id)
    if question is None:
        raise NotFoundError(f"No call {call_id!r} has asked for an answer in this session.")
    is_approval = question.pending.kind == "approval"
    if is_approval != ("approved" in answer):
        wanted = "approved" if is_approval else "result or error"
        raise InvalidRequestError(f"The call {call_id!r} must be answered with {wanted}.")
    return question


def _check_agent_is_here(tx: Transaction, question: Question) -> None:
    """Otherwise the answer would be taken, and then nothing would happen."""
    if question.closed is not None or tx.run is None:
        return
    agents = [tx.run.agent]
    if (child := question.pending.child) is not None:
        asking = tx.all(OpenCall, "SELECT body FROM _ck_open_calls WHERE child = ?", child)
        agents += [call.plan.child or "" for call in asking]
    if missing := [agent for agent in agents if agent not in tx.env.agents]:
        message = (
            f"The session {tx.head.id!r} waits for the agent {missing[0]!r}, which is not"
            " registered. Register it under that name and answer again, or start a new turn."
        )
        logging.getLogger("cellkeep").warning("%s", message)
        raise NotFoundError(message, cause="unknown_agent")


def _check_is_repeat(question: Question, digest: str) -> None:
    call_id = question.pending.call_id
    if question.closed == "withdrawn":
        raise RunSupersededError(f"The turn that asked about {call_id!r} no longer waits for it.")
    if question.closed == "expired":
        raise AnswerConflictError(f"The deadline of {call_id!r} has passed.", cause="expired")
    if question.answer_digest != digest:
        was = f"was {question.closed}" if question.pending.kind == "approval" else "was answered"
        raise AnswerConflictError(
            f"The call {call_id!r} {was} already, with a different answer or reason."
        )


def _take_answer(tx: Transaction, call_id: str, kind: AnswerKind, answer: dict[str, Any]) -> None:
    call = tool_calls.find(tx, call_id)
    assert call is not None
    if kind == "approved":
        tool_calls.save(tx, replace(call, stage="approved"))
        if call.plan.path is not None:
            wait_table.set_ready(tx, call.plan.path)
    elif kind == "denied":
        tool_calls.close(tx, call, "denied", answer.get("reason") or "The call was denied.")
    else:
        tool_calls.settle(tx, call, "ok" if kind == "result" else "error", answer[kind])
