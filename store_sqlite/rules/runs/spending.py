"""Spending that no call's record has. A sub-agent may tell its total any number of times."""

from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.delivery import outbox
from cellkeep.store_sqlite.rules.runs import run_table, usage_log
from cellkeep.store_sqlite.rules.runs.fence import fence
from cellkeep.store_sqlite.transaction import Transaction, load_event
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.records import NO_USAGE, Usage, estimated, tokens_in
from cellkeep.store_sqlite.values.stored import Envelope, Parent, Screened, StoredRun

_LAST_CALL = """SELECT seq, coalesce(json_extract(body, '$[4][0]'), 0) FROM _ck_model_calls
    WHERE json_extract(body, '$[0]') NOT NULL ORDER BY number DESC LIMIT 1"""
_MESSAGES_SINCE = """SELECT body FROM _ck_messages JOIN _ck_events USING (seq)
    WHERE seq > ? ORDER BY position DESC LIMIT 200"""


def add(tx: Transaction, run_id: str, usage: Usage) -> None:
    """For what has no record of a model call."""
    run = fence(tx.run, run_id)
    usage_log.add_unrecorded(tx, run.agent, usage)
    run_table.save(tx, replace(run, usage=run.usage + usage))


def add_beside_a_turn(tx: Transaction, usage: Usage) -> None:
    """For input that started no turn. It counts in the session's newest, as a sub-agent's would."""
    if tx.run is not None and usage != NO_USAGE:
        run_table.save(tx, replace(tx.run, child_usage=tx.run.child_usage + usage))


def add_for_refused_input(tx: Transaction, screened: Screened) -> None:
    """It must not bring a session into being."""
    if tx.head.epoch is not None:
        usage_log.add_all(tx, screened.calls)
        add_beside_a_turn(tx, screened.usage)


def add_lost_call(tx: Transaction, run: StoredRun) -> StoredRun:
    """A loop with no open call was asking its model, which is paid for and has left no record.

    Its request was about the last one, with the messages that have come since.
    """
    if not run.is_a_loop or tx.value("SELECT 1 FROM _ck_open_calls"):
        return run
    seq, last = tx.db.execute(_LAST_CALL).fetchone() or (0, 0)
    since = [load_event(body).message for body in tx.values(_MESSAGES_SINCE, seq)]
    size = sum(len(each.text) + len(str(each.result or "")) for each in since)
    usage_log.add_unrecorded(tx, run.agent, lost := estimated(max(1, last + tokens_in(size))))
    return run_table.save(tx, replace(run, usage=run.usage + lost, is_a_loop=False))


def count_child(tx: Transaction, run_id: str | None, child: str, total: Any) -> None:
    """A child that was stopped tells its total after its call has closed, or even its turn."""
    run = run_table.find(tx, run_id) if run_id else None
    if run is None or not _raise_total(
        tx, run, child, msgspec.convert(total, Usage, from_attributes=True)
    ):
        return
    is_live = tx.live_run is not None and tx.live_run.turn_id == run.turn_id
    if run.parent is not None and not is_live:  # A live turn has yet to report.
        total = run_table.result_of(tx, run).total_usage
        body = {"run_id": run.parent.run_id, "child": tx.head.id, "total": total}
        outbox.post(tx, Envelope(to=run.parent.session_id, kind="usage", body=body))


def turn_total(
    tx: Transaction, link: Parent, child: str, total: Usage
) -> tuple[Usage, Parent | None]:
    """Count a child's total so far. Give that of the turn which it works for, and its parent."""
    count_child(tx, link.run_id, child, total)
    if (run := run_table.find(tx, link.run_id or "")) is None:
        return NO_USAGE, None
    return run_table.result_of(tx, run).total_usage, run.parent


def _raise_total(tx: Transaction, run: StoredRun, child: str, total: Usage) -> bool:
    # Formats 1 and 2 counted a child once, at its end, and noted that among the ids.
    if tx.value("SELECT 1 FROM _ck_call_ids WHERE id = ?", f"usage of {child}"):
        return False
    known = tx.value("SELECT usage FROM _ck_children WHERE id = ?", child)
    before = codec.unpack(known, Usage) if known else NO_USAGE
    pairs = zip(attrs.astuple(total), attrs.astuple(before), strict=True)
    if (more := Usage(*(max(0, now - then) for now, then in pairs))) == NO_USAGE:
        return False
    if not tx.write(
        "UPDATE _ck_children SET usage = ? WHERE id = ?", codec.pack(before + more), child
    ):
        return False
    run_table.save(tx, replace(run, child_usage=run.child_usage + more))
    return True
