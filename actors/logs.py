"""The one logger. Records carry `session_id` and `run_id` where there are such."""

from __future__ import annotations

import logging

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    ToolError,
    describe,
    first_in,
    quoted_in,
    without_its_text,
)

log = logging.getLogger("cellkeep")


def about(session_id: str, run_id: str | None = None) -> logging.LoggerAdapter[logging.Logger]:
    return logging.LoggerAdapter(log, {"session_id": session_id, "run_id": run_id})


def for_everyone(error: Exception, what: str, log: logging.LoggerAdapter[logging.Logger]) -> str:
    """What a model, and so whoever reads the session, may be told. The rest goes to the log."""
    if (raised := quoted_in(error)) is None:
        log.debug("%s raised.", what, exc_info=error)
        said = first_in(error)
        return str(codec.repair(said.message if isinstance(said, ToolError) else describe(said)))[
            :10_000
        ]
    id = codec.digest(what, dict(log.extra or {}))[:12]
    log.warning("%s raised (error %s).", what, id, exc_info=error)
    return without_its_text(raised, id)
