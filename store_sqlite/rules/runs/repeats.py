"""When retrying a failed turn may do some work twice. Only a person can tell whether it would."""

from msgspec.structs import replace

from cellkeep.store_sqlite.rules.runs import failed_turns, run_table
from cellkeep.store_sqlite.rules.transcript import message_log
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import Entry, StoredRun

TOOL_CUT_OFF, GRAPH_STARTS_OVER = "tool_cut_off", "graph_starts_over"


def note_new_input(tx: Transaction, entry: Entry) -> None:
    """It may stand for a turn that was set aside, as a resend or an alarm's next ring does."""
    said = _said(entry.messages[-1:])
    for run in failed_turns.set_aside(tx):
        moves_on = failed_turns.shows_moving_on(entry) and not run.is_an_alarm_s
        if run.caller != entry.caller or (run.was_overtaken and not moves_on):
            continue
        is_the_same = bool(said & _said(failed_turns.messages_of(tx, run)))
        if is_the_same and moves_on:
            failed_turns.drop(tx, run)
        elif (is_the_same or moves_on) and not run.was_overtaken:
            run_table.save(tx, replace(run, was_overtaken=True))


def _said(messages: list[Message] | tuple[Message, ...]) -> set[tuple[str, ...]]:
    inputs = (message for message in messages if message.role == "user")
    return {(each.text.strip(), *message_log.artifact_ids(each)) for each in inputs}


def caution(run: StoredRun) -> str | None:
    kind, cause = (run.error.type, run.error.cause) if run.error else (None, None)
    if run.parent is not None:
        return "It is a sub-agent's turn, and its parent may have asked again. Retry the parent."
    if run.was_overtaken and run.is_an_alarm_s:
        return "The same input has run since, as when its alarm rings again."
    if run.was_overtaken:
        return "Its caller has since sent it again, or has gone on without it."
    if cause == TOOL_CUT_OFF or (kind, cause) == ("ToolCallError", "unknown"):
        return "A tool that may have had its effect would run again."
    if cause == GRAPH_STARTS_OVER:
        return "Its graph would start again from the top."
    return None
