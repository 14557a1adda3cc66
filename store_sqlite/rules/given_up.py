"""What has failed in a session, and will not be tried again unless someone asks."""

from typing import Literal

import attrs

from cellkeep.store_sqlite.rules.delivery import undelivered
from cellkeep.store_sqlite.rules.runs import failed_turns, repeats
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values.records import Failure

_MESSAGE_CHARS = 300


@attrs.frozen(kw_only=True)
class FailureInfo:
    """A failed turn, or a send, an alarm or a hook that is parked.

    id: the turn's, for `retry`, or the delivery's, for `retry_delivery`.
    name: of the agent, or of the method.
    cause: the error's, or its `code` if it has none. After a colon it has the exception's class, or
        the provider's status, as in `http_error:503`.
    message: the start of the error's.
    caution: why a retry might do some work twice, if it might.
    """

    session_id: str
    kind: Literal["turn", "send", "alarm", "hook"]
    id: str
    name: str
    cause: str
    message: str
    failed_at: float
    caller: str | None = None
    caution: str | None = None


def failures(tx: Transaction, has_parked: bool) -> tuple[FailureInfo, ...]:
    """A sub-agent's parent has had its failure as a result, and an abort was meant."""
    if not (has_parked or tx.head.failed_turns or tx.head.status == "failed") or tx.head.deleting:
        return ()
    turns = [
        FailureInfo(
            session_id=tx.head.id,
            kind="turn",
            id=run.turn_id,
            name=run.agent,
            failed_at=run.ended_at or tx.head.updated_at,
            caller=run.caller,
            caution=repeats.caution(run),
            **_why(run.error),
        )
        for run in failed_turns.all_of(tx)
        if run.parent is None and not (run.error and run.error.cause == "aborted")
    ]
    parked = [
        FailureInfo(
            session_id=tx.head.id,
            kind=delivery.kind,
            id=delivery.id,
            name=delivery.name,
            failed_at=delivery.parked_at or tx.head.updated_at,
            **_why(delivery.error),
        )
        for delivery in (undelivered.parked(tx) if has_parked else ())
    ]
    return (*turns, *parked)


def _why(error: Failure | None) -> dict[str, str]:
    if error is None:
        return {"cause": "unknown", "message": ""}
    cause = error.cause or error.code
    # One outage has one name, whether it came through a framework or a sub-agent.
    if error.status and cause in ("http_error", "exception", "error"):
        cause = "rate_limited" if error.status == 429 else f"http_error:{error.status}"
    elif cause == "exception" and error.raised:
        cause += f":{error.raised}"
    return {"cause": cause, "message": error.message[:_MESSAGE_CHARS]}
